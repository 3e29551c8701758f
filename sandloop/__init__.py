"""sandloop's public names. Importing them loads neither torch nor Ray."""

from actors.envs.protocol import Environment, EpisodeSandbox, Generate, Grade, Reply
from actors.errors import BadInputError, RunError, TaskBrokenError
from actors.records import Blame, Episode, File, Outcome, Task, Turn
from orchestrator.config import Config, load_config
from orchestrator.jobs import evaluate, train

__all__ = [
    "BadInputError",
    "Blame",
    "Config",
    "Environment",
    "Episode",
    "EpisodeSandbox",
    "File",
    "Generate",
    "Grade",
    "Outcome",
    "Reply",
    "RunError",
    "Task",
    "TaskBrokenError",
    "Turn",
    "evaluate",
    "load_config",
    "train",
]
