"""Where every thread and asyncio task of this process is."""

import asyncio
import gc
import inspect
import sys
import threading
import traceback
from typing import Any


def format_stacks(loop: asyncio.AbstractEventLoop) -> str:
    """Safe to call from any thread, also while `loop` is blocked."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = [
        f"thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    ]
    # A worker has hundreds of tasks that wait on the same line.
    tasks: dict[str, list[str]] = {}
    for task in asyncio.all_tasks(loop):
        tasks.setdefault(_awaiting(task.get_coro()), []).append(task.get_name())
    parts += [f"{len(alike)} asyncio task(s) like {alike[0]}:\n{stack}" for stack, alike in tasks.items()]
    return "\n".join(parts)


def _awaiting(coroutine: Any) -> str:
    """`Task.get_stack` gives only the outermost frame of a suspended task, so follow the awaits."""
    frames = []
    while coroutine is not None:
        if inspect.iscoroutine(coroutine):
            frame, coroutine = coroutine.cr_frame, coroutine.cr_await
        elif inspect.isasyncgen(coroutine):
            frame, coroutine = coroutine.ag_frame, coroutine.ag_await
        else:
            # What `async for` awaits has no attribute that leads to its generator.
            frame, coroutine = None, next(filter(inspect.isasyncgen, gc.get_referents(coroutine)), None)
        frames += [(frame, frame.f_lineno)] if frame else []
    return "".join(traceback.StackSummary.extract(iter(frames)).format())
