"""Runs one part in a process of its own, and says what came of it however that process ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gpu_checks.plan import ROOT, Part

# For a part to print its stacks, and then for the system to end it.
_GRACE = 2
_LOG_BYTES = 12_000


@dataclass(frozen=True)
class Runner:
    """What all parts of one command share."""

    work: Path
    device: str
    tiny: bool
    site: Path | None
    """Where the staged wheels are installed."""
    deadline: float
    """Of the whole command, by `time.monotonic`."""

    def run(self, part: Part, time_limit: float) -> dict[str, Any]:
        if part.kernels and self.device == "cpu":
            return {"status": "skipped", "reason": "these kernels run only on a GPU"}
        started = time.monotonic()
        time_limit = min(time_limit, self.deadline - started - 2 * _GRACE)
        if time_limit <= 0:
            return {"status": "not run", "reason": "--total-time was used up"}

        folder = self.work / part.name
        folder.mkdir(parents=True)
        code = self._wait_for(self._start(part, folder, time_limit), time_limit)
        path = folder / "findings.json"
        found = json.loads(path.read_text()) if path.exists() else {"cases": {}, "failures": [], "finished": False}
        log = (folder / "log").read_bytes()[-_LOG_BYTES:].decode(errors="replace").splitlines()
        reasons = found["failures"]
        if code is None:
            reasons.append(f"it was stopped after {time_limit:.3g} s; the log says where it was")
        elif code < 0:
            reasons.append(f"its process was ended by a signal: {signal.strsignal(-code)}")
        elif code or not found["finished"]:
            reasons.append(f"its process exited with {code}: {log[-1] if log else 'it printed nothing'}")
        status = "timed out" if code is None else "failed" if reasons else "passed"
        return {
            "status": status,
            "reason": "\n".join(reasons),
            "seconds": round(time.monotonic() - started, 1),
            "ended": datetime.now(UTC).isoformat(timespec="seconds"),
            "tiny": self.tiny,
            "cases": found["cases"],
            "log": log,
        }

    def _start(self, part: Part, folder: Path, time_limit: float) -> subprocess.Popen[bytes]:
        paths = [ROOT / "scripts", ROOT, self.site, os.environ.get("PYTHONPATH")]
        # One rank talks only to itself, and a machine with no network may have no other interface.
        variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
        variables |= {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path), "HF_HUB_OFFLINE": "1"}
        order = {"name": part.name, "device": self.device, "tiny": self.tiny, "work": str(self.work)}
        command = [sys.executable, "-uPm", "gpu_checks.child", json.dumps(order), str(time_limit + 2 * _GRACE)]
        with (folder / "log").open("wb") as log:
            return subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )

    def _wait_for(self, process: subprocess.Popen[bytes], time_limit: float) -> int | None:
        """Its exit code, or None if its time ran out. Compilers that it started end with it."""
        try:
            return process.wait(time_limit)
        except subprocess.TimeoutExpired:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in the GPU's driver may never end.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
