"""A backend that keeps its own books, against which the journal's readers are checked."""

import asyncio
import json
import signal
import time
from collections import Counter, defaultdict

from sandloop.actors import errors
from sandloop.actors.leases import supplier
from sandloop.actors.records import Need
from sandloop.actors.sandboxes.bubblewrap import Bubblewrap
from sandloop.actors.sandboxes.protocol import Takes
from tests.support.processes import signal_sandboxes
from tests.support.runs import json_lines

FIRST_TURN = "echo first-turn"


class Bookkeeper(Bubblewrap):
    """Real sandboxes. It notes in `sandbox.options.ledger` what happens to each, as a service's own records would.

    The first word of a task's image says what goes wrong: `missing`, `unpullable` and `stuck` (in its destroy) always;
    `flaky`, `full` and `mortal` once; `forgetful` once, and its successor's replay differs.
    """

    takes = Takes.NAMES

    def __init__(self, settings):
        super().__init__(settings)
        self._options, self._asked, self._hosts = settings.options, Counter(), {}
        self.outlives_worker = self._options.get("outlives_worker", False)
        supplier._FIRST_BACK_OFF = 0.01
        self.provides |= {Need.IMAGE}

    def provides_for(self, task):
        return self.provides

    def _note(self, what, **fields):
        with open(self._options["ledger"], "a") as ledger:
            print(json.dumps({"what": what, "at": time.time(), **fields}), file=ledger)

    def host_of(self, sandbox_id):
        return self._hosts[sandbox_id]

    async def create(self, spec):
        fault, asked = (spec.image or "").partition("-")[0], time.time()
        self._asked[spec.image] += 1
        first = self._asked[spec.image] == 1
        refusals = {"missing": errors.TaskBrokenError, "unpullable": errors.CreateFailedError}
        refusals |= {"flaky": errors.CreateFailedError, "full": errors.ServiceFullError} if first else {}
        if refusal := refusals.get(fault):
            # A service that is full while it holds nothing would get one create at a time, for long.
            await asyncio.sleep(2 * (fault == "full"))
            self._note(refusal.__name__)
            raise refusal(f"{spec.image} was refused")
        sandbox = await super().create(spec)
        doomed = fault in ("mortal", "forgetful") and first
        self._hosts[sandbox.id] = "preemptible" if doomed else "steady"
        self._note("created", id=sandbox.id, asked=asked)
        if fault == "forgetful" and first:
            await sandbox.run("echo only here > /tmp/mark", timeout=60)
        self._keep_books(sandbox, doomed, stuck=fault == "stuck")
        return sandbox

    def _keep_books(self, sandbox, doomed, stuck):
        destroy, open_grader = sandbox.destroy, sandbox.grader

        def kill():
            signal_sandboxes(sandbox.id, signal.SIGKILL)
            self._note("killed", id=sandbox.id)

        def timed(call):
            async def timed_call(*arguments, **options):
                began = time.time()
                result = await call(*arguments, **options)
                self._note("call", id=sandbox.id, seconds=time.time() - began)
                if doomed and FIRST_TURN in str(arguments):
                    asyncio.get_running_loop().call_later(self._options["kill_after"], kill)
                return result

            return timed_call

        def with_timed_calls(shell):
            if not hasattr(shell, "is_timed"):
                shell.run, shell.upload, shell.download = map(timed, (shell.run, shell.upload, shell.download))
                shell.is_timed = True
            return shell

        async def grader():
            return with_timed_calls(await timed(open_grader)())

        async def destroy_or_refuse():
            if stuck:
                self._note("refused_destroy", id=sandbox.id)
                raise errors.ServiceError("HTTP 500")
            await destroy()
            self._note("destroyed", id=sandbox.id)

        with_timed_calls(sandbox).grader, sandbox.destroy = grader, destroy_or_refuse
        sandbox.digest, sandbox.reset_grader = timed(sandbox.digest), timed(sandbox.reset_grader)

    async def destroy(self, sandbox_id):
        await super().destroy(sandbox_id)
        self._note("destroyed", id=sandbox_id)


class Books:
    def __init__(self, path):
        self.entries = defaultdict(list)
        for entry in json_lines(path):
            self.entries[entry["what"]].append(entry)

    def count(self, what):
        return len(self.entries[what])

    def hours(self, at_most_until=float("inf")):
        """From each request to the first sign of that sandbox's end."""
        ends = defaultdict(lambda: at_most_until)
        for entry in self.entries["killed"] + self.entries["destroyed"]:
            ends[entry["id"]] = min(ends[entry["id"]], entry["at"])
        return sum(ends[entry["id"]] - entry["asked"] for entry in self.entries["created"]) / 3600
