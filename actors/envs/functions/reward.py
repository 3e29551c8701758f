"""The function that `env.reward` names, in whichever process it runs."""

import asyncio
import inspect
from collections.abc import Mapping
from typing import Any

from sandloop.actors.envs.functions.guard import awaited, raised
from sandloop.actors.errors import BadInputError, EpisodeError
from sandloop.actors.plugins import resolve

_OFFERED = (
    "task",
    "messages",
    "text",
    "reward",
    "parts",
    "outcome",
    "grader_output",
    "turns",
    "replies",
    "prompt_tokens",
    "sampled_tokens",
    "sandbox",
)


class RewardFunction:
    """Imports the user's function, and says which `arguments` it asks for.

    Beyond 20,000 characters, the middle of `grader_output` is cut out. In `turns`, an agent CLI's whole work is one
    item. The token counts are 0 in `sandloop play` and `sandloop check`, which have no model.
    """

    def __init__(self, name: str) -> None:
        self._function = resolve("env.reward", name, {})
        self.arguments = _arguments_wanted(name, self._function)

    async def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """A plain function gets a thread, since it would hold up everything else on the event loop."""
        try:
            if inspect.iscoroutinefunction(self._function):
                return await self._function(**arguments)
            return await awaited(await asyncio.to_thread(self._function, **arguments))
        except EpisodeError:
            raise
        except Exception as error:
            raise raised("env.reward", error) from error

    def call_on_this_thread(self, arguments: Mapping[str, Any], runner: asyncio.Runner) -> Any:
        """No event loop runs during a plain function, which may start one of its own."""
        try:
            result = self._function(**arguments)
            return runner.run(awaited(result)) if inspect.isawaitable(result) else result
        except EpisodeError:
            raise
        except BaseException as error:
            raise raised("env.reward", error) from error


def _arguments_wanted(name: str, function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise BadInputError(f"env.reward: {name} is not a function.") from None
    for one in parameters:
        if one.name not in _OFFERED and one.default is one.empty and one.kind is not one.VAR_KEYWORD:
            raise BadInputError(f"env.reward: {name} wants {one.name}, but can get only {', '.join(_OFFERED)}.")
    named = [one.name for one in parameters if one.name in _OFFERED]
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        # `**keywords` does not get the sandbox, since asking for that makes every episode create one.
        return [argument for argument in _OFFERED if argument != "sandbox" or argument in named]
    return named
