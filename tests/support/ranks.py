"""Learner ranks in processes that stay up, so that a test can try a setting in a second and not in twenty."""

import multiprocessing
import os
import socket
import traceback
from functools import partial

import torch

from sandloop.actors.learner import zero
from sandloop.actors.learner.trainer import Trainer
from sandloop.actors.learner.zero import join_ranks


@torch.no_grad()
def _descend(optimizer, closure=None):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=group["lr"])


def train(spec, batches, plain_descent=True):
    """Each step's metrics, and the last weights. By plain descent, a weight's change is its gradient."""
    adam = torch.optim.AdamW.step
    torch.optim.AdamW.step = _descend if plain_descent else adam
    try:
        trainer = Trainer(spec)
        stats = [trainer.step(batch) for batch in batches]
    finally:
        torch.optim.AdamW.step = adam
    return stats, weights_of(trainer)


def weights_of(trainer):
    return {name: weight.float().cpu().numpy().copy() for name, weight in trainer.weights()}


def as_for_a_large_model(config_of, *arguments, **keywords):
    """Left alone, ZeRO-3 would keep every weight of a tiny model whole, and never release or prefetch one."""
    config = config_of(*arguments, **keywords)
    limits = {"param_persistence_threshold": 200, "max_reuse_distance": 0, "prefetch_bucket_size": 5000}
    config["zero_optimization"] |= {f"stage3_{name}": value for name, value in limits.items()}
    return config


def _serve(pipe, rank, count, device, port, listener):
    if device == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[rank] if visible else str(rank)
    zero.deepspeed_config = partial(as_for_a_large_model, zero.deepspeed_config)
    join_ranks(rank, count, device, "127.0.0.1", port, listener and listener.detach())
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}\n{traceback.format_exc()}", None))


class RankError(Exception):
    pass


class Ranks:
    def __init__(self, count, device="cpu"):
        self.count, self._device, self._processes = count, device, []

    def _start(self):
        # Ranks are forked from one process that has done the importing.
        context, self._pipes = multiprocessing.get_context("forkserver"), []
        context.set_forkserver_preload([f"tests.support.{'warm' if self._device == 'cpu' else 'ranks'}"])
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(self.count):
                ours, theirs = context.Pipe()
                place = self._device, listener.getsockname()[1], None if rank else listener
                self._processes.append(context.Process(target=_serve, args=(theirs, rank, self.count, *place)))
                self._processes[-1].start()
                self._pipes.append(ours)
                theirs.close()

    def run(self, function, *arguments):
        """Rank 0's result. After a failure the ranks are out of step, so the next call gets new ones."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments))
            results = {}
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                for pipe in multiprocessing.connection.wait(waiting):
                    error, results[pipe] = pipe.recv()
                    if error:
                        raise RankError(error)
        except BaseException:
            self.close()
            raise
        return results[self._pipes[0]]

    def close(self):
        while self._processes:
            (process := self._processes.pop()).kill()
            process.join()
