"""An environment whose episodes a test can hold in their slots."""

import asyncio
import os
import random
from pathlib import Path

from tests.support.plugins import even_bytes


async def even_bytes_unless_held(task, sandbox, generate):
    """An episode that starts while the gate's folder exists leaves a file there, and never ends.

    The others' rewards all differ, so that every group moves a trainer's weights.
    """
    gate = Path(task.data["gate"])
    if gate.is_dir():
        (gate / os.urandom(8).hex()).touch()
        await asyncio.Event().wait()
    return (await even_bytes(task, sandbox, generate) + random.random()) / 2
