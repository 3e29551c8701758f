"""The names for an engine of your own."""

from sandloop.actors.engines.protocol import CacheSize, Completion, Engine, Request, Vocabulary
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.errors import EngineLostError
from sandloop.actors.records import RawTensor

__all__ = ["CacheSize", "Completion", "Engine", "EngineLostError", "EngineSpec", "RawTensor", "Request", "Vocabulary"]
