"""Work on later wheels while the first is finished, and still report on them in order."""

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
Work = Callable[[Invocation], Result]

_MOST_AT_ONCE = 4  # each wheel lies unpacked in the scratch folder


def can_overlap(command: str, paths: Sequence[Path]) -> bool:
    """Whether the inputs are distinct wheels. Splits and installed files would wait for locks."""
    wheels = {os.path.realpath(path) for path in paths if path.suffix == ".whl"}
    return command != "split" and len(wheels) == len(paths) > 1


@contextmanager
def overlapped(
    works: Sequence[Work[Result]], invocation: Invocation
) -> Iterator[list[Work[Result]]]:
    """Start the works, and give a function for each that shows its progress and waits for it."""
    executor = ThreadPoolExecutor(min(invocation.pool.jobs, _MOST_AT_ONCE))
    try:
        yield [_start(work, executor, invocation) for work in works]
    finally:
        invocation.pool.close()  # so that any that still run give up, and clear their files away
        executor.shutdown(cancel_futures=True)


def _start(work: Work[Result], executor: Executor, invocation: Invocation) -> Work[Result]:
    unshown: list[tuple[str, int, int]] = []
    turn = threading.Event()

    def note(stage: str, done: int, total: int) -> None:
        unshown.append((stage, done, total))

    future = executor.submit(work, replace(invocation, progress=note, turn=turn))

    def finish(reporting: Invocation) -> Result:
        turn.set()
        is_done = False
        while not is_done:
            is_done = bool(wait([future], TICK).done)
            while reporting.progress and unshown:
                reporting.progress(*unshown.pop(0))
        return future.result()

    return finish
