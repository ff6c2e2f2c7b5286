"""Process several wheels at the same time.

Their reports are still printed, and their output files moved into place, in the order of the
command line.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from wheelslim.support.workers import TICK
from wheelslim.support.workspace import Invocation

Result = TypeVar("Result")
Work = Callable[[Invocation], Result]  # runs the command on one input

_MOST_AT_ONCE = 4  # each wheel in progress takes its unpacked size in the temporary folder


def can_overlap(command: str, paths: Sequence[Path]) -> bool:
    """Return whether the inputs may be processed at the same time.

    They must be two or more different wheels, and the command must not be `split`. A split takes a
    lock, and so does a repair of installed files, so several of those would only wait in turn.
    """
    wheels = {os.path.realpath(path) for path in paths if path.suffix == ".whl"}
    return command != "split" and len(paths) > 1 and len(wheels) == len(paths)


@contextmanager
def overlapped(
    works: Sequence[Work[Result]], invocation: Invocation
) -> Iterator[list[Work[Result]]]:
    """Start all `works` on threads, and yield a list with one function for each work.

    Calling such a function waits for its work to finish, and returns the result.
    """
    executor = ThreadPoolExecutor(min(invocation.pool.jobs, _MOST_AT_ONCE))
    try:
        yield [_start(work, executor, invocation) for work in works]
    finally:
        invocation.pool.close()  # makes unfinished work give up and delete its temporary files
        executor.shutdown(cancel_futures=True)


def _start(work: Work[Result], executor: Executor, invocation: Invocation) -> Work[Result]:
    """Start `work` on a thread, and return a function that waits for the work's result.

    That function shows the work's progress while it waits. Until it is called, the work may not
    move its output files into place.
    """
    pending_updates: list[tuple[str, int, int]] = []
    turn = threading.Event()

    def record_progress(stage: str, done: int, total: int) -> None:
        pending_updates.append((stage, done, total))

    future = executor.submit(work, replace(invocation, progress=record_progress, turn=turn))

    def finish(foreground: Invocation) -> Result:
        turn.set()
        is_done = False
        while not is_done:
            is_done = bool(wait([future], TICK).done)
            while foreground.progress and pending_updates:
                foreground.progress(*pending_updates.pop(0))
        return future.result()

    return finish
