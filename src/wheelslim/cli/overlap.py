"""Work on later wheels while the first is finished, and still report on them in order."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from wheelslim.support.workers import TICK, Pool, Progress

Result = TypeVar("Result")
Work = Callable[[Progress | None], Result]

_MOST_AT_ONCE = 4  # each wheel lies unpacked in the scratch folder


def can_overlap(command: str, paths: Sequence[Path]) -> bool:
    """Only distinct wheels do. Splits and installed files take locks, and would only wait."""
    wheels = {os.path.realpath(path) for path in paths if path.suffix == ".whl"}
    return command != "split" and len(wheels) == len(paths) > 1


@contextmanager
def overlapped(works: Sequence[Work[Result]], pool: Pool) -> Iterator[list[Work[Result]]]:
    """Start these. Each that is given back waits for its result, and shows its progress."""
    executor = ThreadPoolExecutor(min(pool.jobs, _MOST_AT_ONCE))
    try:
        yield [_start(work, executor, pool) for work in works]
    finally:
        pool.close()  # so that any that still run give up, and clear their files away
        executor.shutdown(cancel_futures=True)


def _start(work: Work[Result], executor: Executor, pool: Pool) -> Work[Result]:
    reports: list[tuple[str, int, int]] = []
    has_turn = threading.Event()

    def note(stage: str, done: int, total: int) -> None:
        # No wheel is published before the earlier ones are reported, in case the run ends there.
        while stage == "publish" and not (has_turn.wait(TICK) or pool.is_closed):
            pass
        reports.append((stage, done, total))

    future = executor.submit(work, note)

    def finish(progress: Progress | None) -> Result:
        has_turn.set()
        is_done = False
        while not is_done:
            is_done = bool(wait([future], TICK).done)
            while progress and reports:
                progress(*reports.pop(0))
        return future.result()

    return finish
