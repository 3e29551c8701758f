"""The `env` section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from actors.plugins import check_name
from actors.records import Task
from actors.settings import Duration, Settings

ENVIRONMENTS = {
    "terminal": "actors.envs.terminal:TerminalEnvironment",
    "code": "actors.envs.code.environment:CodeEnvironment",
}
DEFAULT_MAX_TURNS = 64
DEFAULT_GRADER_TIMEOUT = 600.0


class EnvSettings(Settings):
    kind: Annotated[str, AfterValidator(lambda name: check_name(name, ENVIRONMENTS))] = Field(
        "auto", description="`terminal`, `code` or `package.module:Name`. `auto` goes by the tasks' format."
    )
    system_prompt: str | None = Field(None, description="Replaces the task's system message, or the default one.")
    max_turns: int | None = Field(None, ge=1, description="Replies in an episode. Unset: the task's limit, else 64.")
    command_timeout: Duration | None = Field(
        None, description="For one command (unset: 120 s), or for one test's call of a code answer (unset: 20 s)."
    )
    grader_timeout: Duration | None = Field(
        None, description="For all the tests. Unset: the task's, and at least 600 s."
    )
    episode_timeout: Duration = Field(6 * 3600, description="An episode that takes longer than this is excluded.")
    actions: Literal["auto", "tools", "fenced"] = Field(
        "auto", description="How the model gives commands. `auto` uses tool calls if its chat template has them."
    )
    on_malformed_call: Literal["tell", "end"] = Field(
        "tell", description="After a reply with no valid action: tell the model and go on, or end the episode."
    )
    grade_at_limit: bool = Field(
        True, description="Grade an episode that did not submit. Otherwise it gets the lowest reward."
    )
    breaker_timeouts: int = Field(
        3, ge=1, description="Command timeouts in a row that end an episode with the lowest reward."
    )
    exclude_timeouts: bool = Field(
        False, description="Exclude breaker trips, grader timeouts and missing rewards instead of penalising them."
    )
    replay: bool = Field(
        True,
        description="Replay an episode whose sandbox died, to recover it and to see if it was the cause. Turn it off "
        "for tasks with side effects outside the sandbox.",
    )
    recoveries: int = Field(5, ge=0, description="Fresh sandboxes that an episode may use to go on where it was.")
    restarts: int = Field(
        1, ge=0, description="How often one that cannot be recovered starts again from its first turn."
    )
    rewards: Literal["binary", "shaped"] = Field(
        "binary", description="For `code`: 1 and 0, or +1 pass, -0.5 failed or raised, -1 does not parse."
    )
    options: dict[str, Any] = Field({}, description="Settings for an environment of your own.")

    def grader_timeout_for(self, task: Task) -> float:
        return self.grader_timeout or max(task.grader_timeout or 0, DEFAULT_GRADER_TIMEOUT)

    def opening_messages(self, task: Task, default_system_prompt: str | None) -> list[Any]:
        has_own = bool(task.messages) and task.messages[0]["role"] == "system"
        system = self.system_prompt or (None if has_own else default_system_prompt)
        return [{"role": "system", "content": system}, *task.messages[has_own:]] if system else list(task.messages)
