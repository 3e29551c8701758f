"""OpenAI's Responses API, without stored state. Sampling settings in a request are ignored: they are the run's.

Reasoning goes out as a plain-text item, which the agent need not send back. `usage` is exact, except that cached and
reasoning tokens are always 0. A response's `tools` is always empty, and its `tool_choice` is `auto`. A history that is
too long gets the code `context_length_exceeded`, as HTTP 400 or, once a stream has begun, as an `error` event. Item
references and built-in tools such as `web_search` are refused.
"""

from sandloop.actors.gateway.openai import KEEP_ALIVE, error
from sandloop.actors.gateway.responses.reply import error_event, streamed, whole
from sandloop.actors.gateway.responses.request import read

__all__ = ["KEEP_ALIVE", "PATH", "error", "error_event", "read", "streamed", "whole"]

PATH = "/v1/responses"
