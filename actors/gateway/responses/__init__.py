"""OpenAI's Responses API, without stored state. Sampling settings in a request are ignored: they are the run's."""

from sandloop.actors.gateway.openai import KEEP_ALIVE, error
from sandloop.actors.gateway.responses.reply import error_event, streamed, whole
from sandloop.actors.gateway.responses.request import read

__all__ = ["KEEP_ALIVE", "PATH", "error", "error_event", "read", "streamed", "whole"]

PATH = "/v1/responses"
