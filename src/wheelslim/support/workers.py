"""Run tasks in parallel, within a memory budget."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]
# Running tasks together hold at most this much. A heavier task runs alone.
MEMORY_BUDGET = 700 * 2**20
_TICK = 0.1  # seconds between reports of progress


def available_cores() -> int:
    """The cores that this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Workers:
    """Runs batches of tasks on threads. The codecs release the GIL."""

    def __init__(self, jobs: int | None = None, progress: Progress | None = None) -> None:
        self.jobs = jobs or available_cores()
        self.progress: Progress = progress or (lambda stage, done, total: None)

    def map(
        self,
        stage: str,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        memory: Callable[[Item], int],
    ) -> list[Result]:
        """Run `task` on each item, heaviest first. Results keep the items' order."""
        if not items:
            return []
        batch = _Batch(task, items, [memory(item) for item in items])
        # Daemon threads, so that Ctrl-C need not wait for a long call into a codec.
        count = min(self.jobs, len(items))
        threads = [threading.Thread(target=batch.work, daemon=True) for _ in range(count)]
        try:
            self.progress(stage, 0, len(items))
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_TICK)
                    self.progress(stage, len(batch.results), len(items))
        finally:
            batch.cancel()
        if batch.errors:
            raise batch.errors[min(batch.errors)]
        return [batch.results[index] for index in range(len(items))]


class _Batch(Generic[Item, Result]):
    """The tasks of one call of `Workers.map`."""

    def __init__(
        self, task: Callable[[Item], Result], items: Sequence[Item], weights: list[int]
    ) -> None:
        self.task, self.items, self.weights = task, items, weights
        self.waiting = deque(sorted(range(len(items)), key=lambda index: -weights[index]))
        self.results: dict[int, Result] = {}
        self.errors: dict[int, BaseException] = {}
        self.memory = 0
        self.changed = threading.Condition()

    def cancel(self) -> None:
        with self.changed:
            self.waiting.clear()
            self.changed.notify_all()

    def work(self) -> None:
        while (index := self._take()) is not None:
            try:
                self.results[index] = self.task(self.items[index])
            except BaseException as error:
                self.errors[index] = error
                self.cancel()
            with self.changed:
                self.memory -= self.weights[index]
                self.changed.notify_all()

    def _take(self) -> int | None:
        """The heaviest task if it fits the budget, or else the lightest."""
        with self.changed:
            while self.waiting:
                for end, pop in ((0, self.waiting.popleft), (-1, self.waiting.pop)):
                    weight = self.weights[self.waiting[end]]
                    if not self.memory or self.memory + weight <= MEMORY_BUDGET:
                        self.memory += weight
                        return pop()
                self.changed.wait()
            return None
