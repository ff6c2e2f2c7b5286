"""A thread pool with a memory budget. The codecs release the GIL, so threads suffice."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]

# Running tasks together hold at most this much. A heavier task runs alone.
MEMORY_BUDGET = 700 * 2**20
_READ_AHEAD = 8  # chunks
_TICK = 0.1  # seconds between reports of progress


def available_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Workers:
    """Runs batches of tasks. Batches that run at once share the cores and the memory budget."""

    def __init__(self, jobs: int | None = None, progress: Progress | None = None) -> None:
        self.jobs = jobs or available_cores()
        self.progress: Progress = progress or (lambda stage, done, total: None)
        self._pool = _Pool(self.jobs)

    def map(
        self,
        stage: str,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        memory: Callable[[Item], int],
    ) -> list[Result]:
        """Run `task` on each item, heaviest first. Results keep the items' order.

        A task must not call this itself, or it may wait for its own core.
        """
        if not items:
            return []
        caller = threading.current_thread()
        progress = caller.note if isinstance(caller, _HeadStart) else self.progress
        batch = _Batch(self._pool, task, items, [memory(item) for item in items])
        # Daemon threads, so that Ctrl-C need not wait for a long call into a codec.
        threads = [
            threading.Thread(target=batch.work, daemon=True)
            for _ in range(min(self.jobs, len(items)))
        ]
        try:
            progress(stage, 0, len(items))
            batch.enlist()
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_TICK)
                    progress(stage, len(batch.results), len(items))
        finally:
            batch.cancel()
        if batch.errors:
            raise batch.errors[min(batch.errors)]
        return [batch.results[index] for index in range(len(items))]

    def read_ahead(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """The same chunks, each made while the caller works on the one before it."""
        if self.jobs == 1:
            yield from chunks
            return
        with ThreadPoolExecutor(1) as reader:
            coming = deque(reader.submit(next, chunks, None) for _ in range(_READ_AHEAD))
            while (chunk := coming.popleft().result()) is not None:
                coming.append(reader.submit(next, chunks, None))
                yield chunk

    @contextmanager
    def head_start(self, prepare: Callable[[], object]) -> Iterator[None]:
        """Run `prepare` beside the block, on cores that it leaves idle, and wait for both.

        `prepare` may only fill caches for a later stage, which has to work without them: it is
        skipped on one core, and its errors are dropped, since that stage will meet them again.
        """
        if self.jobs == 1:
            yield
            return
        helper = _HeadStart(prepare)
        helper.start()
        try:
            yield
            is_running = True
            while is_running:
                helper.join(_TICK)
                is_running = helper.is_alive()
                if helper.state:
                    self.progress(*helper.state)
        finally:
            helper.is_wanted = False


class _HeadStart(threading.Thread):
    """A thread whose work nobody depends on."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.prepare = prepare
        self.is_wanted = True
        self.state: tuple[str, int, int] | None = None

    def run(self) -> None:
        with suppress(Exception):
            self.prepare()

    def note(self, stage: str, done: int, total: int) -> None:
        """Take the place of `Progress` for its batches, and stop them once the run has failed."""
        if not self.is_wanted:
            raise InterruptedError
        self.state = stage, done, total


class _Pool:
    """What the running tasks hold."""

    def __init__(self, cores: int) -> None:
        self.free_cores, self.memory = cores, 0
        self.batches: list[_Batch[Any, Any]] = []
        self.changed = threading.Condition()


class _Batch(Generic[Item, Result]):
    """The tasks of one call of `Workers.map`."""

    def __init__(
        self, pool: _Pool, task: Callable[[Item], Result], items: Sequence[Item], weights: list[int]
    ) -> None:
        self.pool, self.task, self.items, self.weights = pool, task, items, weights
        self.waiting = deque(sorted(range(len(items)), key=lambda index: -weights[index]))
        self.results: dict[int, Result] = {}
        self.errors: dict[int, BaseException] = {}
        self.running = 0

    def enlist(self) -> None:
        with self.pool.changed:
            self.pool.batches.append(self)

    def cancel(self) -> None:
        with self.pool.changed:
            self.waiting.clear()
            self.pool.batches = [batch for batch in self.pool.batches if batch is not self]
            self.pool.changed.notify_all()

    def work(self) -> None:
        while (index := self._take()) is not None:
            try:
                self.results[index] = self.task(self.items[index])
            except BaseException as error:
                self.errors[index] = error
                self.cancel()
            with self.pool.changed:
                self._count(index, -1)

    def _take(self) -> int | None:
        with self.pool.changed:
            while self.waiting:
                for end, pop in ((0, self.waiting.popleft), (-1, self.waiting.pop)):
                    if self._may_start(self.weights[self.waiting[end]]):
                        self._count(index := pop(), 1)
                        return index
                self.pool.changed.wait()
            return None

    def _may_start(self, weight: int) -> bool:
        pool = self.pool
        fits = not pool.memory or pool.memory + weight <= MEMORY_BUDGET
        # Every batch gets a core, so that work in Python runs beside work in a codec.
        is_fair = not self.running or all(b.running or not b.waiting for b in pool.batches)
        return pool.free_cores > 0 and fits and is_fair

    def _count(self, index: int, change: int) -> None:
        self.running += change
        self.pool.free_cores -= change
        self.pool.memory += change * self.weights[index]
        self.pool.changed.notify_all()
