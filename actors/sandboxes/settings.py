"""The `sandbox` section."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from actors.plugins import check_name
from actors.settings import Duration, Settings, Size

BACKENDS = {"bubblewrap": "actors.sandboxes.bubblewrap:Bubblewrap", "nono": "actors.sandboxes.nono:Nono"}


class SandboxSettings(Settings):
    backend: Annotated[str, AfterValidator(lambda name: check_name(name, BACKENDS))] = Field(
        "auto", description="`bubblewrap`, `nono` or `package.module:Name`. `auto` takes the first of them that works."
    )
    network: bool = Field(False, description="Share the machine's network with sandboxes.")
    memory: Size = Field(2 << 30, ge=64 << 20, description="Memory for all of a sandbox's processes together.")
    disk: Size = Field(1 << 30, ge=1 << 20, description="Space for a sandbox's files.")
    processes: int = Field(256, ge=8, description="Processes and threads in a sandbox.")
    python: str | None = Field(
        None,
        description="The interpreter or virtual environment behind `python3` in local sandboxes. "
        "Unset: the system's, else the one that runs sandloop.",
    )
    ignore_needs: bool = Field(
        False, description="Run tasks even though the backend lacks their image or private paths."
    )
    lease: Duration = Field(900, description="A sandbox dies this long after its last renewal.")
    create_timeout: Duration = Field(600, description="Deadline for one attempt to create a sandbox.")
    create_retries: int = Field(3, ge=0, description="Further attempts after a failed create.")
    creates_in_flight: int = Field(64, ge=1, description="Creates at one time, in the whole run.")
    probe_timeout: Duration = Field(
        15, description="During a call the sandbox is probed this often, and is lost if a probe takes this long."
    )
    options: dict[str, Any] = Field({}, description="Settings for a backend of your own.")
