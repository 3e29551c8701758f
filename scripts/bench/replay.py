"""How often a replay matches, on episodes that run pytest, compile, commit and start servers, and whether it notices
a difference that was planted. Each episode's sandbox is really destroyed before its last turn.

It needs bubblewrap, git, gcc, g++ and make, and pytest in the Python that runs it.

Two of the masks were written for episodes of this list, so expect fewer matches on others.
"""

import argparse
import asyncio
import json
import sys
import uuid

from sandloop.actors.engines.protocol import Completion, Request
from sandloop.actors.engines.scripted import ScriptedEngine
from sandloop.actors.engines.settings import EngineSettings, EngineSpec
from sandloop.actors.envs.bash_tool import SUBMIT_MARKER
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.records import Assignment, File, Task
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.actors.worker.env_worker import EnvWorker
from sandloop.actors.worker.settings import RolloutSettings, WorkerSpec

SEEDS = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "from calc import add\n\n\ndef test_add():\n    assert add(1, 2) == 3\n",
    "test_tmp.py": "def test_file(tmp_path):\n    assert (tmp_path / 'x').exists()\n",
    "unit.py": "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual({'a', 'b'}, {1})\n",
    "main.c": '#include <stdio.h>\nint main(void) { int x; printf("%d\\n", 6 * 7); }\n',
    "crash.c": "int main(void) { return *(volatile int *)0; }\n",
    "where.c": '#include <stdio.h>\nint main(void) { int x; printf("%p\\n", &x); }\n',
    "main.cpp": '#include <cstdio>\nint main() { std::puts("hi"); }\n',
    "Makefile": "app: main.o\n\tgcc -o app main.o\nclean:\n\trm -f app *.o\n",
}
FIX = "sed -i 's/a - b/a + b/' calc.py"
PYTEST = "python3 -m pytest"
REPO = "git init -q . && git config user.name n && git config user.email e@x && git add -A && git commit -m first"
SERVE = "python3 -m http.server 8000"
GET = "sleep 1; python3 -c \"import urllib.request as r; print(r.urlopen('http://localhost:8000/calc.py').{})\""
EPISODES = {
    "pytest: fails, then passes": [f"{PYTEST} test_calc.py", FIX, f"{PYTEST} test_calc.py"],
    "pytest: verbose": [FIX, f"{PYTEST} -v -rA test_calc.py"],
    "pytest: durations": [f"{PYTEST} -q --durations=0 -vv test_calc.py"],
    "pytest: tmp_path": [f"{PYTEST} test_tmp.py"],
    "pytest: output to a file": [f"{PYTEST} test_calc.py > out.txt", "tail -n 3 out.txt"],
    "pytest: last failed": [f"{PYTEST} -q", FIX, f"{PYTEST} -q --lf"],
    "pytest: unittest": ["python3 -m unittest -v unit"],
    "compile: gcc": ["gcc -Wall -o app main.c", "./app", "ls -l app"],
    "compile: debug symbols": ["gcc -g -O2 -o app main.c && sha256sum app"],
    "compile: g++": ["g++ -o app main.cpp && ./app"],
    "compile: make": ["make", "make", "make clean; make"],
    "compile: a library": ["gcc -c main.c && ar rcs libm.a main.o && gcc -shared -fPIC -o libm.so main.c"],
    "compile: a link error": ["echo 'int f(void); int main(void) { return f(); }' > bad.c", "gcc bad.c"],
    "compile: a crash": ["gcc -o crash crash.c", "./crash"],
    "compile: prints an address": ["gcc -o where where.c && ./where"],
    "compile: bytecode": ["python3 -m compileall calc.py", "ls -R"],
    "git: commits": [REPO, FIX, "git diff", "git commit -am fix; git log --stat"],
    "git: a merge": [REPO, f"git switch -c fix; {FIX}; git commit -am fix", "git switch -; git merge --no-ff -m m fix"],
    "git: stash and tag": [REPO, f"{FIX}; git stash; git stash list", "git tag -a v1 -m v1; git show v1 --stat"],
    "git: clone and gc": [REPO, "git clone -q . copy; git gc -q; git -C copy log --oneline"],
    "git: a bare remote": [REPO, "git init -q --bare remote.git; git push remote.git HEAD:main"],
    "server: a log": [f"{SERVE} > server.log 2>&1 &", GET.format("read()"), "cat server.log"],
    "server: headers": [f"nohup {SERVE} &>/dev/null &", GET.format("headers")],
    "server: a pid file": [f"{SERVE} &>/dev/null & echo $! > s.pid", GET.format("status"), "kill $(cat s.pid)"],
    "server: prints its pid": [f"{SERVE} &>/dev/null & echo started $!", GET.format("status")],
    "server: a free port": ["python3 -um http.server 0 > server.log 2>&1 &", "sleep 1; cat server.log"],
}
NOISE = "$RANDOM$RANDOM$RANDOM"
PLANTED = {
    "a new file": f"echo {NOISE} > data",
    "a seed": f"echo '# '{NOISE} >> calc.py",
    "a file in the home": f"echo {NOISE} > ~/.token",
    "a name": f"touch name-{NOISE}.log",
    "a link": f"ln -s {NOISE} link",
    "modes": "for n in $(seq 30); do : > $n; chmod 6$((RANDOM % 8))0 $n; done",
    "deletions": "touch $(seq 40); for n in $(seq 40); do ((RANDOM % 2)) && rm $n; done; true",
    "a file with its time put back": f"echo {NOISE} > main.c; touch -d 2020-01-01 main.c",
    "a binary": f'echo "long n = 1{NOISE};" > /tmp/n.c; gcc -o app main.c /tmp/n.c',
    "a commit": f"{{ {REPO}; git commit --allow-empty -m {NOISE}; }} >/dev/null",
    "an output": f"echo {NOISE}",
    "a test's result": f'{FIX}; echo "def test_it(): assert 0, {NOISE!r}" > /tmp/test_n.py; {PYTEST} -q /tmp/test_n.py',
}


async def is_recovered(commands: list[str]) -> bool:
    script = [f"```bash\n{command}\n```" for command in (*commands, f"echo {SUBMIT_MARKER}")]
    engine = ScriptedEngine(EngineSpec(EngineSettings(script=script), ModelSettings(), Hardware(), 1 << 20))
    tags = {"run": uuid.uuid4().hex}

    async def generate(request: Request) -> Completion:
        if request.turn == len(commands):
            await worker.sweep(tags, "benchmark")
        return await engine.generate(request)

    sandbox = SandboxSettings(backend="bubblewrap", python=sys.prefix)
    spec = WorkerSpec(EnvSettings(kind="terminal", restarts=0), sandbox, RolloutSettings(max_tokens=1 << 20), tags)
    files = {f"seeds/{name}": File(text.encode()) for name, text in SEEDS.items()}
    files["tests/test.sh"] = File(b"echo 1 > /logs/verifier/reward.txt")
    worker = EnvWorker(spec, {0: generate})
    await worker.start(await engine.start())
    task = Task("task", "terminal", ({"role": "user", "content": "Go."},), files)
    episode = await worker.run_episode(task, Assignment("episode", "group"))
    await worker.close()
    assert episode.deaths, episode
    # A program that is missing would give the same error twice, and so pass for a match.
    assert not any(turn.exit_code == 127 or "No module" in turn.observation for turn in episode.turns), episode
    return episode.recoveries == 1


async def measure(limit: int | None) -> dict[str, object]:
    episodes = list(EPISODES.items())[:limit]
    planted = list(PLANTED.items())[:limit]
    unmatched = [name for name, commands in episodes if not await is_recovered(commands)]
    missed = [name for name, command in planted if await is_recovered([command, "ls calc.py"])]
    return {"episodes": len(episodes), "unmatched": unmatched, "planted": len(planted), "missed": missed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--limit", type=int, help="play only the first of each list")
    print(json.dumps(asyncio.run(measure(parser.parse_args().limit)), indent=1))


if __name__ == "__main__":
    main()
