"""Faulty engines with a real model, as plug-ins."""

from sandloop.actors.engines.transformers import TransformersEngine
from sandloop.actors.engines.vllm import VllmEngine


class OpenVllm(VllmEngine):
    """Lets a test call a method of its worker."""

    async def in_worker(self, method, *arguments):
        return (await self._llm.collective_rpc(method, args=arguments))[0]


class LosesItsHead(TransformersEngine):
    async def load_weights(self, buckets, version):
        head = self._model.lm_head.weight.clone()
        await super().load_weights(buckets, version)
        if version > 1:
            self._model.lm_head.weight.copy_(head)


class TakesOneUpdate:
    """A user's own engine, with no more than the protocol asks for."""

    def __init__(self, spec):
        self._inner = TransformersEngine(spec)
        self.start = self._inner.start
        self.generate = self._inner.generate
        self.seconds_stuck = self._inner.seconds_stuck
        self.close = self._inner.close

    async def load_weights(self, buckets, version):
        if version == 1:
            await self._inner.load_weights(buckets, version)
