"""sandloop's public names. Importing them loads neither torch nor Ray.

They load on first use, since this file runs before any other of the package, also in the start of each nono sandbox.
"""

__all__ = [
    "BadInputError",
    "Blame",
    "Client",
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
    "Terminal",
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

# What a client needs comes without the rest, whose packages it may not have installed.
_FOR_CLIENTS = {
    **dict.fromkeys(("BadInputError", "RunError"), "actors.errors"),
    **dict.fromkeys(("Blame", "Episode", "Outcome", "Segment", "Task", "Turn"), "actors.records"),
    "Client": "orchestrator.client.blocking",
    "Group": "orchestrator.rollouts.groups",
    "TrlRollouts": "orchestrator.compat.trl",
}

# Even `typing` would slow that start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandloop._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'sandloop' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"sandloop.{_FOR_CLIENTS.get(name, '_public')}"), name)

    def __dir__() -> list[str]:
        return __all__
