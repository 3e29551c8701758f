"""How often a real agent goes on with its tokens untouched after its sandbox is destroyed, and whether a planted
difference is noticed. The sandbox dies while a reply is sampled, just after one, or when grading starts.

It needs bubblewrap, git and the agents, and pytest in the Python that runs it.
"""

import argparse
import asyncio
import json
import sys
import uuid
from dataclasses import dataclass

from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.engines.scripted import ScriptedEngine
from sandloop.actors.engines.settings import EngineSettings, EngineSpec
from sandloop.actors.envs.agent.presets import PRESETS
from sandloop.actors.envs.bash_tool import SUBMIT_MARKER
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.records import Assignment, Episode, File, Task
from sandloop.actors.sandboxes.bubblewrap import Bubblewrap
from sandloop.actors.sandboxes.local.base import LocalSandbox
from sandloop.actors.sandboxes.protocol import Grader, SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.actors.worker.env_worker import EnvWorker
from sandloop.actors.worker.settings import RolloutSettings, WorkerSpec


@dataclass(frozen=True)
class Case:
    """An episode's commands, one a turn, and the moment at which its first sandbox dies."""

    commands: list[str]
    dies: str
    turn: int = -1


# With the default, opencode spends most of its time collecting garbage.
MEMORY = 4 << 30
SHELL_TOOLS = {"claude-code": ("Bash", "command"), "codex": ("exec_command", "cmd")}
SEEDS = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "from calc import add\n\n\ndef test_add():\n    assert add(1, 2) == 3\n",
    "sales.csv": "item,count\nfig,3\nplum,5\nfig,4\n",
}
FIX = "sed -i 's/a - b/a + b/' calc.py"
PYTEST = "python3 -m pytest"
REPO = "git init -q . && git config user.name n && git config user.email e@x && git add -A && git commit -m first"
TOTALS = "import csv, json\nprint(json.dumps(sum(int(row['count']) for row in csv.DictReader(open('sales.csv')))))"
QUERY = (
    "python3 -c \"import sqlite3; db = sqlite3.connect('shop.db'); print(db.execute('{}').fetchall()); db.commit()\""
)
GET = "sleep 1; python3 -c \"import urllib.request as r; print(r.urlopen('http://localhost:8000/calc.py').read())\""
EPISODES = {
    "files: look and edit": Case(["ls -la", "cat calc.py", FIX, "grep -n return *.py"], "sampling", 3),
    "files: a tree": Case(["mkdir -p a/b && cp *.py a/b", "mv a/b a/c; ls -lR a", "find . -type f | sort"], "grading"),
    "files: stat and date": Case(["touch note; stat note", "date", "wc -l *"], "command", 2),
    "files: an archive": Case(["tar czf all.tgz *.py", "tar tvf all.tgz", "du -sh ."], "sampling", 2),
    "files: a long output": Case(["seq 30000", "tail -n 1 sales.csv"], "sampling", 2),
    "python: a script": Case(
        [f"cat > totals.py <<'E'\n{TOTALS}\nE", "python3 totals.py > out", "cat out"], "command", 2
    ),
    "python: a traceback": Case(["python3 -c 'import calc; calc.add(1)'", "time python3 calc.py", FIX], "sampling", 2),
    "python: sqlite": Case([QUERY.format("create table t (n)"), QUERY.format("select * from t"), "ls -l"], "grading"),
    "python: a server": Case(["nohup python3 -m http.server 8000 > server.log 2>&1 &", GET, GET], "sampling", 2),
    "git: commits": Case([REPO, FIX, "git diff", "git commit -am fix; git log --stat"], "sampling", 4),
    "git: a branch": Case([REPO, f"git switch -c fix; {FIX}", "git status", "git stash; git stash list"], "command", 3),
    "git: blame": Case([REPO, "git blame calc.py", f"{FIX}; git commit -am fix", "git show"], "grading"),
    "pytest: fails, then passes": Case([PYTEST, FIX, PYTEST], "sampling", 3),
    "pytest: verbose": Case([FIX, f"{PYTEST} -v --durations=0", "ls -la"], "command", 2),
    "pytest: output to a file": Case([f"{PYTEST} > out.txt", "tail -n 3 out.txt", FIX], "sampling", 2),
}
# mini-swe-agent runs commands with sh, which has no $RANDOM.
NOISE = "$(od -An -N4 -tu4 /dev/urandom)"
PLANTED = {
    "an output": Case([f"echo {NOISE}", "ls"], "sampling", 2),
    "the last output": Case(["ls", f"echo {NOISE}"], "sampling", 2),
    "a new file": Case([f"echo {NOISE} > data", "cat calc.py"], "command", 1),
    "a seed, in the last turn": Case(["ls", f"echo '# '{NOISE} >> calc.py"], "sampling", 2),
    "a file in the home": Case([f"mkdir -p ~/.config; echo {NOISE} > ~/.config/token"], "grading"),
    "work named like the agents' own": Case(
        [f"for d in .claude .codex .config/opencode .config/mini-swe-agent; do mkdir -p $d; echo {NOISE} > $d/f; done"],
        "sampling",
        1,
    ),
}


class DiesAtGrading(Bubblewrap):
    """Its first sandbox is destroyed when the grader is asked for."""

    has_died = False

    async def create(self, spec: SandboxSpec) -> LocalSandbox:
        sandbox = await super().create(spec)
        open_grader = sandbox.grader

        async def grader() -> Grader:
            if not self.has_died:
                self.has_died = True
                await sandbox.destroy()
            return await open_grader()

        sandbox.grader = grader  # type: ignore[method-assign]
        return sandbox


def script_for(agent: str, commands: list[str]) -> list[str]:
    def call(command: str) -> str:
        if agent == "codex" and command.startswith("nohup"):
            command = f"setsid {command} sleep 0.2"  # Codex would kill the server as the command ends.
        tool, argument = SHELL_TOOLS.get(agent, ("bash", "command"))
        return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': {argument: command}})}\n</tool_call>"

    return [*map(call, commands), call(f"echo {SUBMIT_MARKER}") if agent == "mini-swe-agent" else "Done."]


async def play(agent: str, case: Case, slim: bool) -> tuple[Episode, list[Request], list[str]]:
    """Also returns the requests that the engine answered, and why any replay failed."""
    script = script_for(agent, case.commands)
    engine = ScriptedEngine(EngineSpec(EngineSettings(script=script), ModelSettings(), Hardware(), 1 << 20))
    tags = {"run": uuid.uuid4().hex}
    answered: list[Request] = []
    kills: list[asyncio.Task[None]] = []

    async def kill() -> None:
        await asyncio.sleep(0.01)
        backend = worker._supplier.backend
        for sandbox_id in await backend.find(tags):
            await backend.destroy(sandbox_id)

    async def generate(request: Request) -> Completion:
        if request.turn == case.turn and not kills:
            kills.append(asyncio.create_task(kill()))
            if case.dies == "sampling":
                await asyncio.Event().wait()
        answered.append(request)
        return await engine.generate(request)

    backend = f"{__name__}:DiesAtGrading" if case.dies == "grading" else "bubblewrap"
    env = EnvSettings.model_validate({"kind": "agent", "agent": agent, "slim_agent": slim, "restarts": 0})
    sandbox = SandboxSettings(backend=backend, python=sys.prefix, memory=MEMORY)
    worker = EnvWorker(WorkerSpec(env, sandbox, RolloutSettings(max_tokens=1 << 20), tags), {0: generate})
    files = {f"seeds/{name}": File(text.encode()) for name, text in SEEDS.items()}
    files["tests/test.sh"] = File(b"echo 1 > /logs/verifier/reward.txt")
    await worker.start(await engine.start())
    task = Task("task", "terminal", ({"role": "user", "content": "Go."},), files)
    episode = await worker.run_episode(task, Assignment("episode", "group"))
    events = (await worker.close()).events
    assert episode.deaths == 1, episode
    # A program that is missing would give the same error twice, and so pass for a match.
    seen = str([segment.messages for segment in episode.segments])
    assert ": command not found" not in seen and "No module named" not in seen, seen
    return episode, answered, [str(event["error"]) for event in events if event["event"] == "replay_failed"]


def is_untouched(episode: Episode, answered: list[Request], case: Case) -> bool:
    """Each turn was sampled once, from a prompt that the one segment starts with."""
    if episode.reward != 1 or len(episode.segments) != 1 or len(answered) != len(case.commands) + 1:
        return False
    tokens = episode.segments[0].token_ids.tolist()
    return all(tokens[: len(request.prompt_ids)] == request.prompt_ids.tolist() for request in answered)


async def measure(agent: str, slim: bool, only: str) -> dict[str, object]:
    episodes = {name: case for name, case in EPISODES.items() if only in name}
    planted = {name: case for name, case in PLANTED.items() if only in name}
    unmatched = {}
    for name, case in episodes.items():
        episode, answered, failures = await play(agent, case, slim)
        if not is_untouched(episode, answered, case):
            unmatched[name] = failures or [episode.outcome]
        print(f"{agent}, {name}: {unmatched.get(name, 'went on')}", file=sys.stderr)
    missed = []
    for name, case in planted.items():
        episode, _, failures = await play(agent, case, slim)
        if episode.reward is not None or not failures:
            missed.append(name)
        print(f"{agent}, {name}: {failures or 'missed'}", file=sys.stderr)
    return {"episodes": len(episodes), "unmatched": unmatched, "planted": len(planted), "missed": missed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=list(PRESETS), default=list(PRESETS))
    parser.add_argument("--slim", action="store_true", help="set env.slim_agent")
    parser.add_argument("--only", default="", help="play only the episodes with this in their names")
    arguments = parser.parse_args()
    results = {agent: asyncio.run(measure(agent, arguments.slim, arguments.only)) for agent in arguments.agents}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
