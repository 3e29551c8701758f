"""Where each of `sandloop`'s names comes from."""

from sandloop.actors.envs.protocol import EpisodeSandbox, Grade
from sandloop.actors.envs.terminal_turns import Terminal
from sandloop.actors.envs.tools import Environment, ToolError, tool
from sandloop.actors.errors import BadInputError, OutOfTokensError, RunError, TaskBrokenError
from sandloop.actors.records import Blame, Episode, File, Outcome, Segment, Task, Turn
from sandloop.actors.sandboxes.protocol import CommandResult
from sandloop.actors.tokens.generate import Generate, Reply
from sandloop.actors.tokens.tool_calls import ToolCall
from sandloop.orchestrator.api import RolloutService, evaluate, train
from sandloop.orchestrator.client.blocking import Client
from sandloop.orchestrator.compat.trl import TrlRollouts
from sandloop.orchestrator.config import Config, load_config
from sandloop.orchestrator.rollouts.groups import Group
from sandloop.orchestrator.training.results import EvaluationResult, TrainingResult
