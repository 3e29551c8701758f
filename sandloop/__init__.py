"""sandloop's public names. Importing them loads neither torch nor Ray."""

from actors.envs.protocol import EpisodeSandbox, Grade
from actors.envs.tools import Environment, ToolError, tool
from actors.errors import BadInputError, OutOfTokensError, RunError, TaskBrokenError
from actors.records import Blame, Episode, File, Outcome, Segment, Task, Turn
from actors.sandboxes.protocol import CommandResult
from actors.tokens.generate import Generate, Reply
from actors.tokens.tool_calls import ToolCall
from orchestrator.compat.trl import TrlRollouts
from orchestrator.config import Config, load_config
from orchestrator.evaluation import EvaluationResult
from orchestrator.jobs import evaluate, train
from orchestrator.run_folder import TrainingResult
from orchestrator.service import Group, RolloutService

__all__ = [
    "BadInputError",
    "Blame",
    "CommandResult",
    "Config",
    "Environment",
    "Episode",
    "EpisodeSandbox",
    "EvaluationResult",
    "File",
    "Generate",
    "Grade",
    "Group",
    "OutOfTokensError",
    "Outcome",
    "Reply",
    "RolloutService",
    "RunError",
    "Segment",
    "Task",
    "TaskBrokenError",
    "ToolCall",
    "ToolError",
    "TrainingResult",
    "TrlRollouts",
    "Turn",
    "evaluate",
    "load_config",
    "tool",
    "train",
]
