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
        description="The environment: `terminal`, `code`, `math`, `agent`, `openenv`, `reply` or "
        "`package.module:Name`. `auto` chooses by whether `agent`, `command` or `url` is set, and otherwise by the "
        "tasks' format. Your module may be in the current folder on the machine where you start the run.",
    )
    system_prompt: str | None = Field(None, description="Replaces the task's system message, or the default one.")
    max_turns: int | None = Field(
        None, ge=1, description="How many replies an episode may have. Unset: the task's limit, or else 64."
    )
    command_timeout: Duration | None = Field(
        None,
        description="The time limit of one action. Unset: 120 s for a command or an OpenEnv step, 20 s for a test's "
        "call of a code answer, 10 s of CPU time to compare a maths answer, and 600 s for your own tool "
        "or `set_up`. For an agent it limits the whole run without the waits for the model, and is the "
        "task's limit or else an hour.",
    )
    grader_timeout: Duration | None = Field(
        None,
        description="The time limit of a task's tests, and of a reward function. Unset: the task's, and at least 600 "
        "s.",
    )
    episode_timeout: Duration = Field(6 * 3600, description="An episode that takes longer than this is excluded.")
    action_format: Literal["auto", "tools", "fenced"] = Field(
        "auto",
        description="How the model gives commands. `auto` uses tool calls if sandloop can parse the model's, and "
        "otherwise fenced code blocks. It still runs a block in a reply without a call, if the block is the whole "
        "answer or the system prompt shows one.",
    )
    on_malformed_call: Literal["tell", "end"] = Field(
        "tell", description="After a reply with no valid action: tell the model and go on, or end the episode."
    )
    grade_at_limit: bool = Field(
        True,
        description="Grade an episode that did not submit. Otherwise it gets the lowest reward, and no turn rewards.",
    )
    breaker_timeouts: int = Field(
        3,
        ge=0,
        description="After this many command timeouts in a row, an episode ends with the lowest reward. 0 turns that "
        "off.",
    )
    exclude_breaker_trips: bool = Field(
        False, description="Exclude an episode that `breaker_timeouts` ended, instead of giving it the lowest reward."
    )
    exclude_timeouts: bool = Field(
        False, description="Exclude such episodes, and also those whose tests timed out or wrote no reward."
    )
    replay: bool = Field(
        True,
        description="Replay the commands of an episode that lost its sandbox, worker or job, so that it can go on. "
        "The replay also shows whether it killed its own sandbox. Turn it off for tasks with side effects "
        "outside the sandbox.",
    )
    recoveries: int = Field(5, ge=0, description="How many times an episode may go on where it was in a fresh sandbox.")
    restarts: int = Field(
        1, ge=0, description="How many times an episode that cannot go on may start again from its first turn."
    )
    code_rewards: Literal["binary", "shaped"] = Field(
        "binary",
        description="For `code`: `binary` gives 1 or 0. `shaped` gives 1 for a pass, -0.5 for a failure or an "
        "exception, and -1 for code that does not parse or times out.",
    )
    agent: Literal["opencode", "claude-code", "mini-swe-agent", "codex"] | None = Field(
        None,
        description="For `agent`: `opencode`, `claude-code`, `mini-swe-agent` or `codex`. For any other, set "
        "`command`.",
    )
    agent_path: str | None = Field(
        None,
        description="The path of that agent's program on the workers' nodes. Unset: the image's own copy, or else the "
        "one on the worker's `PATH`. A Python under `/usr` is not uploaded with it, so a remote image then needs the "
        "same version.",
    )
    slim_agent: bool = Field(
        False, description="Give that agent a short prompt, only its shell tool, and no compaction."
    )
    command: str | None = Field(
        None, description="For `agent`: a bash command that starts your own agent. It gets the instruction on stdin."
    )
    url: str | None = Field(
        None, pattern="^(http|ws)s?://[^/]", description="For `openenv`: the address of the server."
    )
    step_rewards: Literal["sum", "by_turn"] = Field(
        "sum",
        description="For `openenv`: `sum` trains every turn on the sum of the steps' rewards, and `by_turn` gives "
        "each step's reward to its own turn. A reward function then finds them in `replies`, and not in `reward`.",
    )
    reward: Annotated[str, AfterValidator(check_own_name)] | None = Field(
        None,
        description="Your function that computes each episode's final reward, as `package.module:name`. Each worker "
        "imports it once, so a model or a cache in its module serves all calls.",
    )
    lowest_reward: float | None = Field(
        None,
        description="The lower bound of all rewards. An episode that fails by the model's own fault gets it. Unset: "
        "the environment's own.",
    )
    highest_reward: float | None = Field(
        None,
        description="The upper bound of all rewards. An episode that gets it counts as a pass. If it is set, turn "
        "rewards that would exceed it are scaled down. Unset: the environment's own.",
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
