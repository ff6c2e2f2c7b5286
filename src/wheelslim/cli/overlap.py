"""Work on later wheels while the first is finished, and still report on them in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from wheelslim.support.workers import TICK, Pool, Progress

Result = TypeVar("Result")
Work = Callable[[Progress | None], Result]

_MOST_AT_ONCE = 4  # each wheel lies unpacked in the scratch folder


@contextmanager
def overlapped(works: Sequence[Work[Result]], pool: Pool) -> Iterator[list[Work[Result]]]:
    """Start these. Each that is given back waits for its result, and shows its progress."""
    executor = ThreadPoolExecutor(min(pool.jobs, _MOST_AT_ONCE))
    try:
        yield [_start(work, executor) for work in works]
    finally:
        pool.close()  # so that any that still run give up, and clear their files away
        executor.shutdown(cancel_futures=True)


def _start(work: Work[Result], executor: Executor) -> Work[Result]:
    reports: list[tuple[str, int, int]] = []
    future = executor.submit(work, lambda *report: reports.append(report))

    def finish(progress: Progress | None) -> Result:
        is_done = False
        while not is_done:
            is_done = bool(wait([future], TICK).done)
            while progress and reports:
                progress(*reports.pop(0))
        return future.result()

    return finish
