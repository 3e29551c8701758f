"""The names for an engine of your own."""

from actors.engines.protocol import Completion, Engine, Request, Vocabulary
from actors.engines.settings import EngineSpec
from actors.errors import EngineLostError
from actors.records import RawTensor

__all__ = ["Completion", "Engine", "EngineLostError", "EngineSpec", "RawTensor", "Request", "Vocabulary"]
