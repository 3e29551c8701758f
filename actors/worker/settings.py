"""The `rollout` section, and all that an env worker is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.gateway.gateway import Route
from sandloop.actors.gateway.settings import GatewaySettings
from sandloop.actors.images.settings import ImageSettings
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.actors.settings import Settings


class RolloutSettings(Settings):
    """How an episode's replies are sampled, and how many tokens it may have."""

    temperature: float = Field(1.0, ge=0, description="The sampling temperature. Training needs more than 0.")
    turn_tokens: int = Field(1024, ge=1, description="The most tokens in one reply.")
    max_tokens: int = Field(
        8192, ge=2, description="The most tokens in a whole episode, with its prompt and observations."
    )
    prompt_tokens: int | None = Field(
        None, ge=1, description="A task whose first prompt is longer is not run, and counts as broken."
    )
    response_tokens: int | None = Field(
        None, ge=1, description="The most tokens after the first prompt, counting both replies and observations."
    )
    template_variables: dict[str, Any] = Field(
        {}, description="Variables for the chat template, such as `enable_thinking`."
    )


@dataclass(frozen=True)
class WorkerSpec:
    """All that an env worker needs, sent to its actor when that is made."""

    env: EnvSettings
    sandbox: SandboxSettings
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    tags: Mapping[str, str] = field(default_factory=dict)
    engine_wait: float = 0
    """How long a request waits while every engine is being replaced."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The service's credentials, for a node that lacks them. In Ray's `runtime_env` they would show in its logs."""
    gateway: GatewaySettings = field(default_factory=GatewaySettings)
    route: Route | None = field(default=None, repr=False)
    images: ImageSettings = field(default_factory=ImageSettings)
    server_timeout: float = 600
    """How long a request to a client's server may be silent, or go on failing."""
