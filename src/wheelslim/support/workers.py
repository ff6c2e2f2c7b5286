"""Run tasks in parallel, limited by the number of jobs (-j) and by a memory budget.

A command has one `Pool`, and each of its inputs uses that pool through its own `Workers`. A call of
`Workers.map` makes one task for each item, and groups the tasks into batches. A batch is what one
thread or process takes at a time. A task is "heavy" if it needs much memory.
"""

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
SMALLEST_FOR_PROCESSES = 32 * MIB  # an input with fewer bytes of libraries uses only threads
_MEMORY_PER_PROCESS = 150 * MIB  # the least that a process and a usual task take together
_USUAL_ALLOWANCE = 700 * MIB  # what running tasks may use together, unless most are heavy
_ALWAYS_AVAILABLE = 64 * MIB  # tasks may use this much without measuring free memory
_BATCHES_PER_JOB = 16
_LARGEST_BATCH = 64  # tasks
_ISOLATED_TIMEOUT = 300  # seconds, after which an isolated task is taken to hang
TICK = 0.1  # seconds between reports of progress


class Pool:
    """The threads and processes of one command, which all its inputs share."""

    def __init__(self, jobs: int | None = None) -> None:
        self.jobs = jobs or usable_cores()
        self.processes = Processes("parallel tasks")
        self.isolated = Processes("native code that may crash")  # has one process at most
        self.isolated_turn = threading.Lock()  # held by the task that runs in `isolated`
        self.is_closed = False
        self.ranks = count()  # numbers the inputs; the tasks of a lower rank start first
        self._calls: list[_MapCall[Any, Any]] = []
        self._threads = 0
        self._memory = 0  # what the running batches need together
        self._changed = threading.Condition()

    @cached_property
    def budget(self) -> int:
        """The most memory that running tasks may use together. A larger task runs alone."""
        return min(available_memory() // 2, self.jobs * MEMORY_PER_JOB)

    def start_processes(self, modules: Sequence[str] = ()) -> None:
        """Start `jobs` (-j) worker processes. If memory is short, lower `jobs` first.

        The processes import `modules` while they wait for their first task.
        """
        self.jobs = max(1, min(self.jobs, self.budget // _MEMORY_PER_PROCESS))
        self.processes.start(self.jobs, modules)

    def add(self, call: _MapCall[Any, Any]) -> None:
        """Queue the batches of a `map` call, behind those of earlier inputs."""
        with self._changed:
            self._calls = sorted([*self._calls, call], key=lambda each: each.rank)
            for _ in range(min(len(call.waiting), self.jobs - self._threads)):
                self._threads += 1
                # Daemon threads, so that Ctrl-C need not wait for a long call into a codec.
                threading.Thread(target=self._work, daemon=True).start()
            self._changed.notify_all()

    def remove(self, call: _MapCall[Any, Any]) -> None:
        """Take a `map` call off the queue. Its running batches finish, and no more start."""
        with self._changed:
            self._calls.remove(call)
            self._changed.notify_all()

    def close(self) -> None:
        """Kill the processes, and make every waiting `map` call raise MachineError."""
        self.is_closed = True
        self.processes.close()
        self.isolated.close()

    def _work(self) -> None:
        """Run batches on this thread until none is waiting."""
        while taken := self._take():
            call, batch = taken
            call.run(batch)
            with self._changed:
                self._memory -= batch.memory
                call.finish_batch()
                self._changed.notify_all()

    def _take(self) -> tuple[_MapCall[Any, Any], _Batch] | None:
        """Wait until a batch fits in memory, then remove it from the queue and return it.

        Return None if this thread should end: no batch is waiting, or there are too many threads.
        """
        with self._changed:
            while self._threads <= self.jobs:
                call = next((call for call in self._calls if call.waiting), None)
                if not call:
                    break
                if batch := self._pop_fitting_batch(call):
                    self._memory += batch.memory
                    return call, batch
                self._changed.wait()
            self._threads -= 1
            return None

    def _pop_fitting_batch(self, call: _MapCall[Any, Any]) -> _Batch | None:
        """Remove and return a waiting batch of `call` that fits in the free memory.

        Only two are tried: first the largest, then the smallest. Return None if neither fits.
        """
        if self._has_room(call.waiting[0], call):
            return call.waiting.popleft()
        if self._has_room(call.waiting[-1], call):
            return call.waiting.pop()
        return None

    def _has_room(self, batch: _Batch, call: _MapCall[Any, Any]) -> bool:
        """Return whether there is enough memory to start `batch` beside the running batches.

        A batch may always start if nothing is running, or if the total stays within
        `_ALWAYS_AVAILABLE`. Otherwise the limit is the memory of `jobs` typical tasks of `call`,
        raised to at least `_USUAL_ALLOWANCE` and then capped at `budget`. Unusually large tasks
        thus take turns, which keeps the peak memory low.
        """
        total = self._memory + batch.memory
        if not self._memory or total <= _ALWAYS_AVAILABLE:
            return True
        allowance = max(_USUAL_ALLOWANCE, self.jobs * call.typical_memory)
        return total <= min(allowance, self.budget)


class Workers:
    """Runs the tasks of one input on the shared `Pool`, and reports that input's progress.

    A picklable task is a top-level function whose arguments and result can be pickled. Such a task
    runs in a process if the input has large libraries. Every other task runs on a thread. Threads
    work well for compression and hashing, which release the GIL.
    """

    def __init__(self, pool: Pool, progress: Progress | None = None) -> None:
        self.pool = pool
        self._progress = progress
        self._rank = next(pool.ranks)
        self._library_sizes: list[int] = []
        self._own_thread = threading.get_ident()
        self.uses_processes = False

    def expect(self, size: int) -> bool:
        """Add a library's size to the input's total, and return whether tasks now run in processes.

        Tasks run on threads until the total reaches `SMALLEST_FOR_PROCESSES`.
        """
        if not self.uses_processes:
            self._library_sizes.append(size)
            if sum(self._library_sizes) >= SMALLEST_FOR_PROCESSES:
                self.uses_processes = True
        return self.uses_processes

    def progress(self, stage: str, done: int, total: int) -> None:
        """Report progress to the callback. Raises MachineError if the pool has been closed."""
        if self._progress and threading.get_ident() == self._own_thread:
            self._progress(stage, done, total)
        if self.pool.is_closed:
            raise MachineError("the run was stopped")

    def call(
        self, task: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run one picklable task, in a process if this input uses processes.

        Call this only from inside a task of `map`, so that it counts against the limit on jobs.
        """
        bound = partial(task, *args, **kwargs)
        return self.pool.processes.call(bound) if self.uses_processes else bound()

    def isolated(self, task: Callable[[], Result]) -> Result:
        """Run a task in the process that is reserved for native code, one task at a time.

        Raises `CrashError` if the task crashes that process. The next task then gets a new process.
        """
        with self.pool.isolated_turn:
            return self.pool.isolated.call(task, _ISOLATED_TIMEOUT)

    def together(
        self, first: Callable[[], Result], second: Callable[[], OtherResult]
    ) -> tuple[Result, OtherResult]:
        """Run two independent steps at the same time, and return both results.

        Each step may call `map`, so one step can use the cores that the other leaves idle. Only the
        progress of `second` is reported. If both fail, the error of `first` is raised.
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
        """Run `task` on each item in parallel, and return the results in the items' order.

        `memory` estimates the bytes that an item needs, and the heaviest items start first.
        `stage` names the work in progress reports. A task must not call `map` itself, since all
        threads could end up waiting.
        """
        if not items:
            return []

        def run_batch(batch_items: list[Item]) -> list[Result]:
            if picklable:
                return self.call(_run_on_each, task, batch_items)
            return _run_on_each(task, batch_items)

        batches = deque(_batches([memory(item) for item in items], self.pool.jobs))
        call = _MapCall(self._rank, run_batch, items, batches)
        self.progress(stage, 0, len(items))
        self.pool.add(call)
        try:
            while not call.ended.wait(TICK):
                self.progress(stage, len(call.results), len(items))
        finally:
            self.pool.remove(call)
        if call.errors:
            raise call.errors[min(call.errors)]
        self.progress(stage, len(items), len(items))
        return [call.results[index] for index in range(len(items))]


def _wait_for(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(TICK)  # on Windows, Ctrl-C cannot end a wait that has no timeout


class _Batch(NamedTuple):
    """A group of items that one thread or process handles in one go, in order."""

    indices: list[int]  # into the items of the `map` call
    memory: int  # what its heaviest item needs


def _batches(weights: Sequence[int], jobs: int) -> Iterator[_Batch]:
    """Group items into batches, and yield first the batch whose items need the most memory.

    `weights` gives the memory that each item needs. An item that needs a large share of the total
    is a batch by itself. Small items are grouped, because sending one to a worker takes longer
    than processing it.
    """
    batch_weight = (sum(weights) + len(weights)) / (jobs * _BATCHES_PER_JOB)
    order = sorted(range(len(weights)), key=lambda index: -weights[index])
    start = 0
    while start < len(order):
        weight = weights[order[start]]
        size = max(1, min(_LARGEST_BATCH, int(batch_weight / (weight + 1))))
        yield _Batch(order[start : start + size], weight)
        start += size


def _typical_memory(batches: Sequence[_Batch]) -> int:
    """Return the median memory need of the tasks, with each task weighted by its running time.

    A task's running time is assumed to be proportional to its memory need.
    """
    work_done = list(accumulate(batch.memory * len(batch.indices) for batch in batches))
    return batches[bisect_left(work_done, work_done[-1] / 2)].memory


def _run_on_each(task: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    return [task(item) for item in items]


class _MapCall(Generic[Item, Result]):
    """The state of one call of `Workers.map`: its waiting batches, results and errors."""

    def __init__(
        self,
        rank: int,
        run: Callable[[list[Item]], list[Result]],
        items: Sequence[Item],
        batches: deque[_Batch],
    ) -> None:
        self.rank = rank
        self._run = run
        self._items = items
        self.waiting = batches  # the heaviest first
        self._unfinished = len(batches)
        self.typical_memory = _typical_memory(batches)
        self.results: dict[int, Result] = {}
        # The keys sort as the batches do, so the smallest is that of the heaviest failed batch.
        self.errors: dict[tuple[int, int], BaseException] = {}
        self.ended = threading.Event()

    def run(self, batch: _Batch) -> None:
        """Run one batch, and store its results or its exception."""
        try:
            results = self._run([self._items[index] for index in batch.indices])
            self.results.update(zip(batch.indices, results, strict=True))
        except BaseException as error:
            self.errors[-batch.memory, batch.indices[0]] = error

    def finish_batch(self) -> None:
        """Count one batch as finished. After an error, the waiting batches are dropped."""
        self._unfinished -= 1
        if self.errors:
            self._unfinished -= len(self.waiting)
            self.waiting.clear()
        if not self._unfinished:
            self.ended.set()
