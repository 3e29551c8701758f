"""A run's settings, and how they are read."""

from orchestrator.config.checks import refuse_budget_without_price
from orchestrator.config.loading import RECIPES, load_config
from orchestrator.config.messages import problem_with_value
from orchestrator.config.model import OWN_SECTIONS, Config, RunSettings, sections

__all__ = [
    "OWN_SECTIONS",
    "RECIPES",
    "Config",
    "RunSettings",
    "load_config",
    "problem_with_value",
    "refuse_budget_without_price",
    "sections",
]
