"""How an env worker samples from the vLLM servers that a service's clients have registered.

Such a server has no engine actor. Each episode comes with the server's address and version, and its worker calls the
server itself.
"""

import asyncio
import time
from functools import partial

import aiohttp

from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import Completion, Request, Vocabulary
from sandloop.actors.engines.vllm_api import VllmApi, new_session
from sandloop.actors.errors import EngineLostError
from sandloop.actors.images.single_flight import SingleFlight
from sandloop.actors.records import ClientServer, Emit
from sandloop.actors.tokens.template import ChatTemplate
from sandloop.actors.worker.policy import EngineRouter
from sandloop.actors.worker.settings import WorkerSpec

# A large tokenizer takes some hundred megabytes.
_MAX_MODELS = 8
_LONGEST_PAUSE = 5.0


class ClientServers:
    """Gives an episode the template and the engine of its client. The env worker owns it.

    Workers call these servers themselves, so a client needs no actor, and its failures touch no other's episodes.
    """

    def __init__(self, spec: WorkerSpec, emit: Emit) -> None:
        self._variables = spec.rollout.template_variables
        self._patience = spec.server_timeout
        self._emit = emit
        self._latest: dict[str, ClientServer] = {}
        self._templates: dict[str, ChatTemplate] = {}
        self._loading = SingleFlight[ChatTemplate]()
        self._session: aiohttp.ClientSession | None = None
        self._failing: set[str] = set()
        self.in_flight = 0

    def note(self, client: str, server: ClientServer) -> None:
        """The news of a client's weights comes with its episodes and apart from them, in any order."""
        if client not in self._latest or server.news > self._latest[client].news:
            self._latest[client] = server

    async def for_episode(self, client: str, server: ClientServer) -> tuple[ChatTemplate, EngineRouter]:
        self.note(client, server)
        template = self._templates.get(server.model)
        if template is None:
            template = await self._loading.run(server.model, partial(self._load, server))
        # The whole episode keeps the salt of its start, so new weights do not make its context be computed again.
        generate = partial(self._generate, client, self._latest[client].salt, server, template)
        return template, EngineRouter({0: generate}, lambda _number, _why: None)

    async def _load(self, server: ClientServer) -> ChatTemplate:
        vocabulary: Vocabulary = await server.vocabulary
        template = await asyncio.to_thread(ChatTemplate, vocabulary, self._variables)
        if len(self._templates) >= _MAX_MODELS:
            del self._templates[next(iter(self._templates))]
        self._templates[server.model] = template
        return template

    async def _generate(
        self, client: str, salt: str, server: ClientServer, template: ChatTemplate, request: Request
    ) -> Completion:
        """A trainer may be restarting its server, so a request that fails is tried again for a while."""
        if self._session is None:
            self._session = new_session(silence=self._patience)
        api = VllmApi(self._session, server.url, server.key, is_trusted=False)
        end_ids = template.vocabulary.end_ids
        deadline = time.monotonic() + self._patience
        pause = 0.25
        self.in_flight += 1
        try:
            while True:
                reply = PartialCompletion(request, template.tokenizer, end_ids)
                try:
                    completion = await api.complete(
                        server.served_name, request, reply, end_ids, salt, lambda: self._latest[client].version
                    )
                except EngineLostError as error:
                    self._report_failure(client, error)
                    if time.monotonic() + pause > deadline:
                        raise
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    self._failing.discard(client)
                    return completion
        finally:
            self.in_flight -= 1

    def _report_failure(self, client: str, error: EngineLostError) -> None:
        if client not in self._failing:
            self._failing.add(client)
            self._emit("client_server_failed", client=client, error=str(error))

    async def close(self) -> None:
        await self._loading.close()
        if self._session:
            await self._session.close()
