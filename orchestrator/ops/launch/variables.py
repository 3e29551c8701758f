"""A job's environment variables. Whoever can see a job can read its spec, so no secret's value gets into one."""

import os
import re
from collections.abc import Iterable
from typing import Any

from actors.errors import BadInputError
from actors.redaction import SECRET_NAME, redact
from orchestrator.config import Config

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_WITH_IMAGES = ("opensandbox", "modal", "docker", "apptainer")
_PLAIN = {"opensandbox": ("OPEN_SANDBOX_DOMAIN",), "modal": ("MODAL_ENVIRONMENT",)}
_WANDB = ("WANDB_ENTITY", "WANDB_PROJECT", "WANDB_TAGS", "WANDB_BASE_URL")
_SECRETS = {
    "opensandbox": ("OPEN_SANDBOX_API_KEY",),
    "modal": ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET"),
    "aio": ("AIO_API_KEY",),
}


def _backends(config: Config) -> list[str]:
    return sorted({part.sandbox.backend for part in config.parts().values()})


def refuse_secrets_in(value: Any, key: str = "") -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            refuse_secrets_in(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            refuse_secrets_in(item, key)
    elif isinstance(value, str) and (SECRET_NAME.search(key.rpartition(".")[2]) or redact(value) != value):
        raise BadInputError(
            f"{key}: looks like a secret, and all who see the job could read it. Pass it in a variable, with --secret."
        )


def check_name(flag: str, name: str) -> str:
    """The message does not quote it: it may be a value that slipped in."""
    if not _NAME.fullmatch(name):
        raise BadInputError(f"{flag}: should start with a variable's name, of letters, digits and underscores.")
    return name


def plain_variables(config: Config, pairs: Iterable[str]) -> dict[str, str]:
    """Those of this shell that say where the run's services are, with `--env` on top."""
    names = [name for backend in _backends(config) for name in _PLAIN.get(backend, ())]
    names += ["DOCKERHUB_USERNAME"] * any(backend in _WITH_IMAGES for backend in _backends(config))
    names += _WANDB * config.wandb.enabled
    variables = {name: os.environ[name] for name in names if os.environ.get(name)}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise BadInputError("--env: should be NAME=VALUE.")
        variables[check_name("--env", name)] = value
    refuse_secrets_in(variables)
    return variables


def needed_secrets(config: Config, variables: Iterable[str]) -> list[str]:
    names = [name for backend in _backends(config) for name in _SECRETS.get(backend, ())]
    names += ["DOCKER_PAT"] * ("DOCKERHUB_USERNAME" in variables) + ["WANDB_API_KEY"] * config.wandb.enabled
    return [name for name in names if name not in variables]
