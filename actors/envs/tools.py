"""`sandloop.Environment`: an environment that is a few tools and a reward."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, PydanticUserError, ValidationError, create_model

from sandloop.actors.envs.functions.guard import timed
from sandloop.actors.envs.functions.notes import Call
from sandloop.actors.envs.protocol import EpisodeSandbox, Grade
from sandloop.actors.envs.rewards import Reward
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import BadInputError, EpisodeError, OutOfTokensError
from sandloop.actors.records import Message, Outcome, Task, Turn
from sandloop.actors.tokens.generate import Generate, Reply
from sandloop.actors.tokens.tool_calls import ToolCall, with_declared_types

F = TypeVar("F", bound=Callable[..., Any])
_DEFAULT_TOOL_TIMEOUT = 600.0


def tool(method: F) -> F:
    """Offers a method to the policy, under its name, docstring and annotations. It may be async."""
    method.is_tool = True  # type: ignore[attr-defined]
    return method


class ToolError(Exception):
    """Raised by a tool to tell the policy what it did wrong. Any other exception excludes the episode."""


class OwnEnvironment:
    """What `Environment` and `Terminal` share. Each episode has an instance."""

    lowest_reward: ClassVar[float] = 0.0
    highest_reward: ClassVar[float] = 1.0

    task: Task
    sandbox: EpisodeSandbox
    options: Mapping[str, Any]
    """`env.options`."""
    messages: list[Message]
    last_reply: Reply
    """In a tool, the reply that called it. `self.last_reply.add_reward` rewards that turn."""
    done = False

    async def set_up(self) -> None:
        """Runs before the first reply, and may change `messages`."""


class Environment(OwnEnvironment):
    """One instance for each episode. That ends at a reply without a call, or once a tool sets `done`.

    Mark its tools with `sandloop.tool`, and write a `reward` method. The model is told about wrong arguments. A model
    without tool calls is told about the tools in its system prompt.

    A tool or `set_up` may take `env.command_timeout`, and `reward` may take `env.grader_timeout`. Waits for the sandbox
    do not count.
    """

    needs_sandbox: ClassVar[bool] = True

    async def reward(self) -> Reward:
        """Grades the episode. Returns a number, or a mapping with the key `reward` and named parts."""
        raise NotImplementedError


def _arguments_model(name: str, method: Callable[..., Any]) -> type[BaseModel]:
    parameters = list(inspect.signature(method, eval_str=True).parameters.values())[1:]
    fields: dict[str, Any] = {}
    for parameter in parameters:
        annotation = str if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[parameter.name] = (annotation, default)
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)


def _described(name: str, method: Callable[..., Any], model: type[BaseModel]) -> dict[str, Any]:
    schema = {key: value for key, value in model.model_json_schema().items() if key != "title"}
    for parameter in schema["properties"].values():
        parameter.pop("title", None)
    function = {"name": name, "description": inspect.getdoc(method) or "", "parameters": schema}
    return {"type": "function", "function": function}


class Toolbox:
    """The tools of one class: it describes them, checks a call's arguments, and calls the method under a deadline."""

    def __init__(self, environment_class: type[OwnEnvironment], settings: EnvSettings) -> None:
        self._kind = settings.kind
        self.timeout = settings.command_timeout or _DEFAULT_TOOL_TIMEOUT
        methods = dict(inspect.getmembers(environment_class, lambda member: hasattr(member, "is_tool")))
        try:
            self._models = {name: _arguments_model(name, method) for name, method in methods.items()}
            self.schemas = [_described(name, methods[name], model) for name, model in self._models.items()]
        except (PydanticUserError, NameError) as error:
            why = str(error).partition("\n")[0]
            raise BadInputError(
                f"env.kind: a tool of {settings.kind} has an annotation unfit for JSON: {why}"
            ) from None
        self.names = list(methods)

    async def call(self, episode: OwnEnvironment, method: str, seconds: float, /, *given: Any, **named: Any) -> Any:
        """For any method of the user's."""
        call = Call(f"{self._kind}.{method}", episode.task.id)
        return await timed(call, lambda: getattr(episode, method)(*given, **named), seconds, episode.sandbox)

    async def carry_out(self, episode: OwnEnvironment, call: ToolCall) -> Turn:
        """The caller records the turn, unless the call ends the episode."""
        if call.name not in self._models:
            return Turn(None, f"There is no tool named {call.name!r}. There are: {', '.join(self._models)}.")
        try:
            arguments = self._models[call.name].model_validate(with_declared_types(call, self.schemas).arguments)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
            return Turn(None, "; ".join(problems))
        command = f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})"
        try:
            result = await self.call(episode, call.name, self.timeout, **dict(arguments))
        except ToolError as error:
            return Turn(command, str(error), 1)
        except EpisodeError:
            episode.sandbox.record(Turn(command, ""))
            raise
        return Turn(command, result if isinstance(result, str) else json.dumps(result, default=str), 0)


class ToolLoop:
    """The `Rollout` for a subclass of `Environment`. It makes an instance for each episode, and calls its tools."""

    def __init__(self, environment_class: type[Environment], settings: EnvSettings) -> None:
        self._environment_class = environment_class
        self._settings = settings
        self.lowest_reward = environment_class.lowest_reward
        self.highest_reward = environment_class.highest_reward
        self.needs_sandbox = environment_class.needs_sandbox
        if environment_class.reward is Environment.reward:
            raise BadInputError(f"env.kind: {settings.kind} has no reward method.")
        self._toolbox = Toolbox(environment_class, settings)

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """Each instance does its own, in `rollout`, since it may change the prompt."""

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade:
        episode = self._environment_class()
        episode.task = task
        episode.sandbox = sandbox
        episode.options = self._settings.options
        episode.messages = self._settings.opening_messages(task, None)
        await self._toolbox.call(episode, "set_up", self._toolbox.timeout)
        outcome = await self._play(episode, generate)
        if not self._settings.grades(outcome):
            return Grade(self.lowest_reward, outcome)
        return Grade(await self._toolbox.call(episode, "reward", self._settings.grader_timeout_for(task)), outcome)

    async def _play(self, episode: Environment, generate: Generate) -> Outcome:
        for _ in range(self._settings.max_turns_for(episode.task)):
            try:
                reply = await generate(episode.messages, tools=self._toolbox.schemas)
            except OutOfTokensError:
                return Outcome.TOKEN_LIMIT
            episode.last_reply = reply
            episode.messages.append(reply.message)
            if not (reply.tool_calls or reply.malformed):
                return Outcome.SUBMITTED
            for call in reply.tool_calls or (None,):  # A malformed reply has no calls, and is answered once.
                turn = await self._toolbox.carry_out(episode, call) if call else Turn(None, str(reply.malformed))
                episode.sandbox.record(turn)
                episode.messages.append({"role": "tool", "content": turn.observation})
                if episode.done:
                    return Outcome.SUBMITTED
                if turn.command is None and self._settings.on_malformed_call == "end":
                    return Outcome.MALFORMED_CALL
        return Outcome.TURN_LIMIT
