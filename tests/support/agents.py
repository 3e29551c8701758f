"""The real agents, and the small one of the manual."""

import asyncio
import contextlib
import re
import shlex
import shutil

import pytest

from sandloop.actors.envs.agent.presets import PRESETS
from tests.conftest import ROOT


def examples(language):
    """Those of docs/environments.md, by the file name in their first line, and those in the projects' `more/`."""
    page = (ROOT / "docs/environments.md").read_text()
    blocks = re.findall(rf"```{language}\n(# (\S+)\n.*?)```", page, re.DOTALL)
    files = ROOT.glob("docs/examples/*/more/*.py") if language == "python" else ()
    return {name: text for text, name in blocks} | {file.name: file.read_text() for file in files}


def small_agent():
    return f"python3 -c {shlex.quote(examples('python')['agent.py'])}"


def require(agent):
    if not shutil.which(PRESETS[agent].program):
        pytest.skip(f"{agent} is not installed ({PRESETS[agent].install})")
    return agent


def shell_call(agent, command):
    """The name and the arguments with which the agent's shell tool runs the command."""
    if agent == "codex":
        return "exec_command", {"cmd": command}
    if agent == "claude-code":
        return "Bash", {"command": command}
    return "bash", {"command": command, "description": "A step"}


def dying_at(rig, *turns):
    """The rig's sandbox is destroyed when each of these turns is first asked for, and that request gets no reply."""
    left = set(turns)
    answer = rig.engines[0]
    open_worker = rig.worker
    killing = []

    @contextlib.asynccontextmanager
    async def worker():
        async def generate(request):
            if request.turn in left:
                left.remove(request.turn)
                killing.append(asyncio.create_task(rig.kill_sandbox(opened)))
                await asyncio.Event().wait()
            return await answer(request)

        rig.engines = {0: generate}
        async with open_worker() as opened:
            yield opened
            await asyncio.gather(*killing)
        assert not left

    rig.worker = worker
    return rig
