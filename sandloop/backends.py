"""The names for a sandbox backend of your own."""

from actors.errors import CreateFailedError, CredentialsError, SandboxGoneError, ServiceFullError, TaskBrokenError
from actors.sandboxes.hosted.backend import HostedBackend
from actors.sandboxes.hosted.link import Link
from actors.sandboxes.protocol import SandboxSpec
from actors.sandboxes.settings import SandboxSettings

__all__ = [
    "CreateFailedError",
    "CredentialsError",
    "HostedBackend",
    "Link",
    "SandboxGoneError",
    "SandboxSettings",
    "SandboxSpec",
    "ServiceFullError",
    "TaskBrokenError",
]
