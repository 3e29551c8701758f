"""The `env` section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from sandloop.actors.envs.catalog import CATALOG, SETTING_OWNERS, EnvTraits, traits_of
from sandloop.actors.envs.protocol import RewardRange
from sandloop.actors.plugins import check_name, check_own_name
from sandloop.actors.records import SLOW_OR_SILENT, Outcome, Task
from sandloop.actors.settings import Duration, Settings

ENVIRONMENTS = {name: traits.path for name, traits in CATALOG.items()}
DEFAULT_MAX_TURNS = 64
DEFAULT_GRADER_TIMEOUT = 600.0


class EnvSettings(Settings):
    """Which environment runs the tasks, the limits of an episode, and what its ways of ending earn."""

    kind: Annotated[str, AfterValidator(lambda name: check_name(name, ENVIRONMENTS))] = Field(
        "auto",
        description="`terminal`, `code`, `math`, `agent`, `openenv`, `reply` or `package.module:Name`. `auto` goes by "
        "`agent`, `command` and `url`, and then by the tasks' format.",
    )
    system_prompt: str | None = Field(None, description="Replaces the task's system message, or the default one.")
    max_turns: int | None = Field(None, ge=1, description="Replies in an episode. Unset: the task's limit, else 64.")
    command_timeout: Duration | None = Field(
        None,
        description="For one command or OpenEnv step (unset: 120 s), one test's call of a code answer (20 s), the "
        "CPU time to compare a maths answer (10 s), or a whole agent, without its waits for the model (the task's "
        "limit, else an hour). Also for a tool or `set_up` of your own (600 s).",
    )
    grader_timeout: Duration | None = Field(
        None, description="For all the tests, and for a reward function. Unset: the task's, and at least 600 s."
    )
    episode_timeout: Duration = Field(6 * 3600, description="An episode that takes longer than this is excluded.")
    action_format: Literal["auto", "tools", "fenced"] = Field(
        "auto", description="How the model gives commands. `auto` uses tool calls if its template's can be read back."
    )
    on_malformed_call: Literal["tell", "end"] = Field(
        "tell", description="After a reply with no valid action: tell the model and go on, or end the episode."
    )
    grade_at_limit: bool = Field(
        True, description="Grade an episode that did not submit. Otherwise it gets the lowest reward."
    )
    breaker_timeouts: int = Field(
        3, ge=0, description="Command timeouts in a row that end an episode with the lowest reward; 0 is off."
    )
    exclude_breaker_trips: bool = Field(False, description="Exclude such an episode instead of penalising it.")
    exclude_timeouts: bool = Field(False, description="Exclude those, and also grader timeouts and missing rewards.")
    replay: bool = Field(
        True,
        description="Replay an episode that lost its sandbox, its worker or its job, to go on with it and to see if it "
        "killed that sandbox. Turn it off for tasks with side effects outside the sandbox.",
    )
    recoveries: int = Field(5, ge=0, description="Fresh sandboxes that an episode may use to go on where it was.")
    restarts: int = Field(
        1, ge=0, description="How often one that cannot be recovered starts again from its first turn."
    )
    code_rewards: Literal["binary", "shaped"] = Field(
        "binary", description="For `code`: 1 and 0, or +1 pass, -0.5 failed or raised, -1 does not parse."
    )
    agent: Literal["opencode", "claude-code", "mini-swe-agent", "codex"] | None = Field(
        None, description="For `agent`: `opencode`, `claude-code`, `mini-swe-agent` or `codex`. Else use `command`."
    )
    agent_path: str | None = Field(None, description="Your copy of it on the workers' nodes. Unset: from `PATH`.")
    slim_agent: bool = Field(
        False, description="Give that agent a short prompt, only its shell tool, and no compaction."
    )
    command: str | None = Field(None, description="For `agent`: any other, in bash. It gets the instruction on stdin.")
    url: str | None = Field(None, pattern="^(http|ws)s?://[^/]", description="For `openenv`: the server.")
    step_rewards: Literal["sum", "by_turn"] = Field(
        "sum", description="For `openenv`: every turn is trained on the steps' sum, or each step rewards its own turn."
    )
    reward: Annotated[str, AfterValidator(check_own_name)] | None = Field(
        None, description="A function, as `package.module:name`, that has the last word on each reward."
    )
    lowest_reward: float | None = Field(
        None, description="What a policy's fault earns, and the least that any reward is. Unset: the environment's own."
    )
    highest_reward: float | None = Field(
        None, description="What counts as a pass, and the most that any reward is. Unset: the environment's own."
    )
    options: dict[str, Any] = Field({}, description="Settings for an environment of your own.")

    @property
    def stated_kind(self) -> str:
        """`kind`, or the one that another setting implies. It is `auto` only where the tasks decide."""
        if self.kind != "auto":
            return self.kind
        return next((owner for setting, owner in SETTING_OWNERS.items() if getattr(self, setting)), "auto")

    @property
    def traits(self) -> EnvTraits:
        return traits_of(self.stated_kind)

    @property
    def takes_plain_rows(self) -> bool:
        """Whether tasks without tests can be graded."""
        return self.traits.takes_plain_rows or (bool(self.reward) and self.traits.reward_takes_plain_rows)

    def takes(self, task_kind: str) -> bool:
        traits = self.traits
        if traits.task_kinds is None or task_kind in traits.task_kinds:
            return True
        return bool(self.reward) and task_kind in traits.task_kinds_with_reward

    def reward_range(self, default_lowest: float, default_highest: float) -> RewardRange:
        return RewardRange(
            default_lowest if self.lowest_reward is None else self.lowest_reward,
            default_highest if self.highest_reward is None else self.highest_reward,
        )

    def for_judging_code(self) -> "EnvSettings":
        """An agent's timeout is not that of a test's call."""
        return self.model_copy(update={"command_timeout": None})

    def max_turns_for(self, task: Task) -> int:
        return self.max_turns or task.max_turns or DEFAULT_MAX_TURNS

    def grades(self, outcome: Outcome) -> bool:
        """Whether an episode whose turns ended this way is graded. Otherwise it gets the lowest reward."""
        return outcome is Outcome.SUBMITTED or self.grade_at_limit

    def excludes(self, outcome: Outcome) -> bool:
        """Whether this fault of the policy's excludes the episode, in place of earning the lowest reward."""
        if self.exclude_timeouts and outcome in SLOW_OR_SILENT:
            return True
        return self.exclude_breaker_trips and outcome is Outcome.BREAKER

    def grader_timeout_for(self, task: Task) -> float:
        return self.grader_timeout or max(task.grader_timeout or 0, DEFAULT_GRADER_TIMEOUT)

    def opening_messages(self, task: Task, default_system_prompt: str | None) -> list[Any]:
        """The task's messages. The system prompt is the run's, else the task's own, else the default."""
        has_own = bool(task.messages) and task.messages[0]["role"] == "system"
        system = self.system_prompt or (None if has_own else default_system_prompt)
        if not system:
            return list(task.messages)
        rest = task.messages[1:] if has_own else task.messages
        return [{"role": "system", "content": system}, *rest]
