"""Checks the vLLM server that a client registers, and reads its model's tokenizer."""

import asyncio
import glob
from collections.abc import Awaitable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from sandloop.actors.engines.vllm_api import CONNECT_TIMEOUT, NOT_VLLM, VllmApi, WrongKeyError, model_among, new_session
from sandloop.actors.errors import BadInputError, EpisodeError, RunError
from sandloop.actors.images.single_flight import SingleFlight
from sandloop.actors.modeling.settings import ModelSettings
from sandloop.actors.records import ClientServer
from sandloop.actors.remote import Remote, share
from sandloop.actors.worker.vocabulary_reader import VocabularyReader
from sandloop.orchestrator.cluster.ray_session import node_addresses
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.serve.keys import is_loopback
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.tasks.hub import HUB_NAME
from sandloop.orchestrator.wire import Code, Server

_READ_TIMEOUT = 300.0


@dataclass(frozen=True, slots=True)
class CheckedServer:
    """A client's server, as it answered when it was registered."""

    asked: Server
    for_workers: ClientServer
    has_processed_logprobs: bool


@dataclass(frozen=True, slots=True)
class _SharedVocabulary:
    reference: Awaitable[Any]
    context_length: int


def allowed_model(name: str, config: Config) -> ModelSettings:
    """Only the config can name a folder, since a request must not name a file of this machine."""
    if name.rstrip("/") == config.model.name.rstrip("/") and config.model.name:
        return config.model
    for entry in config.serve.models:
        if name.rstrip("/") == entry.rstrip("/") and not glob.has_magic(entry):
            return ModelSettings(name=entry)
    # transformers would take a folder of that name before the Hub's model.
    is_on_the_hub = HUB_NAME.fullmatch(name) and len(name) < 200 and not Path(name).exists()
    if is_on_the_hub and any(fnmatchcase(name, pattern) for pattern in config.serve.models):
        return ModelSettings(name=name)
    allowed = ", ".join(filter(None, [config.model.name, *config.serve.models])) or "none"
    raise RefusedError(
        Code.INVALID, f"server.model: {name!r:.200} is not in the service's serve.models. It allows: {allowed}."
    )


class Servers:
    """Turns what a client says of its server into what env workers need. Each model's tokenizer is read once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._vocabularies: dict[str, _SharedVocabulary] = {}
        self._reading = SingleFlight[_SharedVocabulary]()

    async def check(self, server: Server) -> CheckedServer:
        model = allowed_model(server.model, self._config)
        _refuse_unreachable_for_workers(server.url)
        served, has_processed_logprobs = await _ask(server)
        vocabulary = self._vocabularies.get(model.name)
        if vocabulary is None:
            vocabulary = await self._reading.run(model.name, partial(self._read, model))
        longest = min(self._config.rollout.max_tokens, vocabulary.context_length)
        takes = served.get("max_model_len")
        if isinstance(takes, int) and takes < longest:
            raise RefusedError(
                Code.INVALID,
                f"server.url: an episode may have {longest} tokens (the service's rollout.max_tokens), but "
                f"{server.url} takes {takes}. Raise its --max-model-len.",
            )
        for_workers = ClientServer(server.url, server.api_key, served["id"], model.name, vocabulary.reference)
        return CheckedServer(server, for_workers, has_processed_logprobs)

    async def _read(self, model: ModelSettings) -> _SharedVocabulary:
        reader = Remote[VocabularyReader]("tokenizer reader", f"{VocabularyReader.__module__}:VocabularyReader")
        try:
            async with asyncio.timeout(_READ_TIMEOUT):
                variables = self._config.rollout.template_variables
                vocabulary = await reader.call(VocabularyReader.read, model.for_actors(), variables)
        except BadInputError as error:
            raise RefusedError(Code.INVALID, f"server.model: its tokenizer cannot be used: {error}") from None
        except (RunError, TimeoutError) as error:
            why = str(error) or f"it took over {_READ_TIMEOUT:g} s"
            raise RefusedError(Code.UNAVAILABLE, f"server.model: its tokenizer was not read: {why}", 10) from None
        finally:
            reader.kill()
        shared = _SharedVocabulary(cast(Awaitable[Any], share(vocabulary)), vocabulary.context_length)
        self._vocabularies[model.name] = shared
        return shared

    async def close(self) -> None:
        await self._reading.close()


def _refuse_unreachable_for_workers(url: str) -> None:
    try:
        host = urlsplit(url).hostname or ""
    except ValueError as error:
        raise RefusedError(Code.INVALID, f"server.url: {error}.") from None
    if is_loopback(host) and len(set(node_addresses())) > 1:
        raise RefusedError(
            Code.INVALID, f"server.url: the service runs on several nodes, and only one of them can reach {host}."
        )


async def _ask(server: Server) -> tuple[dict[str, Any], bool]:
    """The model's entry in the server's list, and whether its log-probabilities reflect the temperature."""
    async with new_session(silence=CONNECT_TIMEOUT) as session:
        api = VllmApi(session, server.url, server.api_key, is_trusted=False)
        try:
            served = _served_model(server, await api.models())
            async with asyncio.timeout(2 * CONNECT_TIMEOUT):
                return served, await api.has_processed_logprobs(served["id"])
        except WrongKeyError as error:
            raise RefusedError(Code.INVALID, f"server.api_key: {error}") from None
        except (*NOT_VLLM, EpisodeError) as error:
            why = str(error) or "no answer"
            raise RefusedError(
                Code.SERVER_UNREACHABLE, f"server.url: no vLLM server answers the service at {api.url} ({why})."
            ) from None


def _served_model(server: Server, models: list[dict[str, Any]]) -> dict[str, Any]:
    wanted = server.served_name or server.model
    served = model_among(models, (wanted,), by_root=not server.served_name)
    if served is None:
        listed = ", ".join(model["id"] for model in models) or "none"
        raise RefusedError(
            Code.INVALID,
            f"server.served_name: {server.url} has no model {wanted}. It has: {listed:.500}. "
            "If one of these is that model, set served_name to it.",
        )
    return served
