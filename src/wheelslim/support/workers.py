"""Run tasks in parallel: so many at once, within a memory budget."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from itertools import accumulate, count
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from wheelslim.errors import MachineError
from wheelslim.support.machine import available_memory, usable_cores
from wheelslim.support.processes import Processes
from wheelslim.support.sizes import MIB

Item = TypeVar("Item")
Result = TypeVar("Result")
OtherResult = TypeVar("OtherResult")
Arguments = ParamSpec("Arguments")
Progress = Callable[[str, int, int], None]

MEMORY_PER_JOB = 350 * MIB
SMALLEST_FOR_PROCESSES = 32 * MIB  # bytes of libraries, from which processes pay off
_MEMORY_PER_PROCESS = 150 * MIB  # the least that a process and a usual task take together
_USUAL_ALLOWANCE = 700 * MIB  # for the running tasks of a batch in which few are heavy
_ALWAYS_THERE = 64 * MIB  # so a small input need not ask how much memory there is
_SHARES_PER_JOB, _LARGEST_SHARE = 16, 64
_ISOLATED_TIMEOUT = 300  # seconds, after which an isolated task is taken to hang
TICK = 0.1  # seconds between reports of progress


class Pool:
    """The threads and processes of one command, which all its inputs share."""

    def __init__(self, jobs: int | None = None) -> None:
        self.jobs = jobs or usable_cores()
        self.processes = Processes()
        self.isolated = Processes()  # one process, for native code that may crash
        self.isolated_turn = threading.Lock()  # held by the task that runs there
        self.is_closed = False
        self.ranks = count()
        self._batches: list[_Batch[Any, Any]] = []
        self._threads = self._memory = 0
        self._changed = threading.Condition()

    @cached_property
    def budget(self) -> int:
        """The most that running tasks hold together. A heavier task runs alone."""
        return min(available_memory() // 2, self.jobs * MEMORY_PER_JOB)

    def start_processes(self, modules: Sequence[str] = ()) -> None:
        """Start a process for each job, with fewer jobs if memory is short.

        The processes import `modules` while they wait for their first task.
        """
        self.jobs = max(1, min(self.jobs, self.budget // _MEMORY_PER_PROCESS))
        self.processes.start(self.jobs, modules)

    def add(self, batch: _Batch[Any, Any]) -> None:
        """Start on a batch, as soon as those of earlier inputs leave room."""
        with self._changed:
            self._batches = sorted([*self._batches, batch], key=lambda each: each.rank)
            for _ in range(min(len(batch.waiting), self.jobs - self._threads)):
                self._threads += 1
                # Daemon threads, so that Ctrl-C need not wait for a long call into a codec.
                threading.Thread(target=self._work, daemon=True).start()
            self._changed.notify_all()

    def remove(self, batch: _Batch[Any, Any]) -> None:
        """Start no more of a batch's tasks."""
        with self._changed:
            self._batches.remove(batch)
            self._changed.notify_all()

    def close(self) -> None:
        """End the processes, and make whoever waits for a batch give up."""
        self.is_closed = True
        self.processes.close()
        self.isolated.close()

    def _work(self) -> None:
        while taken := self._take():
            batch, share = taken
            batch.run(share)
            with self._changed:
                self._memory -= share.memory
                batch.unfinished -= 1
                if batch.errors:
                    batch.unfinished -= len(batch.waiting)
                    batch.waiting.clear()
                if not batch.unfinished:
                    batch.ended.set()
                self._changed.notify_all()

    def _take(self) -> tuple[_Batch[Any, Any], _Share] | None:
        """Wait until the first batch's heaviest or lightest share fits the budget, and take it."""
        with self._changed:
            while batch := next((batch for batch in self._batches if batch.waiting), None):
                if self._threads > self.jobs:
                    break
                for end, pop in ((0, batch.waiting.popleft), (-1, batch.waiting.pop)):
                    total = self._memory + batch.waiting[end].memory
                    if not self._memory or self._has_room(total, batch):
                        self._memory = total
                        return batch, pop()
                self._changed.wait()
            self._threads -= 1
            return None

    def _has_room(self, total: int, batch: _Batch[Any, Any]) -> bool:
        """Whether running tasks may hold `total` bytes together.

        Every job has room for a typical task of the batch. The few that are far heavier take turns
        among the light ones, since running them all at once would set the peak.
        """
        allowance = max(_USUAL_ALLOWANCE, self.jobs * batch.typical_memory)
        return total <= _ALWAYS_THERE or total <= min(allowance, self.budget)


class Workers:
    """One input's use of the pool.

    A picklable task is a top-level function whose arguments and result can be pickled. It runs in a
    process if the input has large libraries. Any other task runs on a thread, which suits those
    that spend their time in codecs and hashes, since these release the GIL.
    """

    def __init__(self, pool: Pool, progress: Progress | None = None) -> None:
        self.pool, self._progress, self._rank = pool, progress, next(pool.ranks)
        self._library_sizes: list[int] = []
        self._own_thread = threading.get_ident()
        self.uses_processes = False

    def expect(self, size: int) -> bool:
        """Count a library's size, and return whether the input is large enough for processes."""
        if not self.uses_processes:
            self._library_sizes.append(size)
            if sum(self._library_sizes) >= SMALLEST_FOR_PROCESSES:
                self.uses_processes = True
        return self.uses_processes

    def progress(self, stage: str, done: int, total: int) -> None:
        """Report progress. This is also where an input learns that the command has ended."""
        if self._progress and threading.get_ident() == self._own_thread:
            self._progress(stage, done, total)
        if self.pool.is_closed:
            raise MachineError("the run was stopped")

    def call(
        self, task: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run one picklable task. Call this from inside a task of `map`, which holds the slot."""
        bound = partial(task, *args, **kwargs)
        return self.pool.processes.call(bound) if self.uses_processes else bound()

    def isolated(self, task: Callable[[], Result]) -> Result:
        """Run a task in the process that is kept for native code, and wait for its turn there.

        Raises `CrashError` if the task brings that process down. The next task gets a new one.
        """
        with self.pool.isolated_turn:
            return self.pool.isolated.call(task, _ISOLATED_TIMEOUT)

    def together(
        self, first: Callable[[], Result], second: Callable[[], OtherResult]
    ) -> tuple[Result, OtherResult]:
        """Run two steps that do not depend on each other, and return both results.

        Each may call `map`, so one fills the cores that the other leaves idle. Only the progress
        of `second` is reported. If both fail, the error of `first` is raised.
        """
        outcome: Future[Result] = Future()

        def run_first() -> None:
            try:
                outcome.set_result(first())
            except BaseException as error:
                outcome.set_exception(error)

        # Not an executor, whose thread Ctrl-C would have to wait for.
        helper = threading.Thread(target=run_first, daemon=True)
        helper.start()
        try:
            second_result = second()
        except Exception:
            _wait_for(helper)
            outcome.result()
            raise
        _wait_for(helper)
        return outcome.result(), second_result

    def map(
        self,
        stage: str,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        memory: Callable[[Item], int],
        picklable: bool = False,
    ) -> list[Result]:
        """Run `task` on each item, heaviest first. Results keep the items' order.

        A task must not call `map` itself, since it would wait for its own slot.
        """
        if not items:
            return []
        each: Callable[[list[Item]], list[Result]] = partial(_each, task)
        run = (lambda share: self.call(each, share)) if picklable else each
        shares = deque(_shares([memory(item) for item in items], self.pool.jobs))
        batch: _Batch[Item, Result] = _Batch(self._rank, run, items, shares)
        self.progress(stage, 0, len(items))
        self.pool.add(batch)
        try:
            while not batch.ended.wait(TICK):
                self.progress(stage, len(batch.results), len(items))
        finally:
            self.pool.remove(batch)
        if batch.errors:
            raise batch.errors[min(batch.errors)]
        self.progress(stage, len(items), len(items))
        return [batch.results[index] for index in range(len(items))]


def _wait_for(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(TICK)  # on Windows, Ctrl-C cannot end a wait that has no timeout


class _Share(NamedTuple):
    """The items that a worker takes at once, by index."""

    indices: list[int]
    memory: int


def _shares(weights: Sequence[int], jobs: int) -> Iterator[_Share]:
    """Heavy items go singly. Light ones go together, or handing them over would cost too much."""
    most = (sum(weights) + len(weights)) / (jobs * _SHARES_PER_JOB)
    order, start = sorted(range(len(weights)), key=lambda index: -weights[index]), 0
    while start < len(order):
        weight = weights[order[start]]
        size = max(1, min(_LARGEST_SHARE, int(most / (weight + 1))))
        yield _Share(order[start : start + size], weight)
        start += size


def _typical_memory(shares: Sequence[_Share]) -> int:
    """Return what a task needs at the middle of the work, taking its memory for its length."""
    work_done = list(accumulate(share.memory * len(share.indices) for share in shares))
    return shares[bisect_left(work_done, work_done[-1] / 2)].memory


def _each(task: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    return list(map(task, items))


class _Batch(Generic[Item, Result]):
    """The tasks of one call of `Workers.map`."""

    def __init__(
        self,
        rank: int,
        run: Callable[[list[Item]], list[Result]],
        items: Sequence[Item],
        shares: deque[_Share],
    ) -> None:
        self.rank, self._run, self._items = rank, run, items
        self.waiting, self.unfinished = shares, len(shares)
        self.typical_memory = _typical_memory(shares)
        self.results: dict[int, Result] = {}
        self.errors: dict[tuple[int, int], BaseException] = {}  # by the order of starting
        self.ended = threading.Event()

    def run(self, share: _Share) -> None:
        try:
            results = self._run([self._items[index] for index in share.indices])
            self.results.update(zip(share.indices, results, strict=True))
        except BaseException as error:
            self.errors[-share.memory, share.indices[0]] = error
