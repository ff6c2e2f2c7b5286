"""What a command holds while it works: workers, scratch space, the cache, open inputs, locks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from wheelslim.errors import MachineError
from wheelslim.support.cache import Cache, trimmed_afterwards
from wheelslim.support.scratch import Scratch, open_scratch
from wheelslim.support.workers import TICK, Pool, Progress, Workers


@dataclass(frozen=True)
class Invocation:
    """The state that all inputs of one command share. Close it after the last input."""

    pool: Pool = field(default_factory=Pool)
    progress: Progress | None = None
    inputs: Sequence[Path] = ()
    # Whether the report will show the savings of each step and the outputs' digests. They are slow
    # to compute, so they are skipped otherwise.
    shows_details: bool = True
    # If several inputs run at once, this event is set when all earlier inputs have been reported.
    turn: threading.Event | None = None
    # The new file for each replaced file, by the old file's inode and status. Other hard links to
    # the old file are then linked to the same new file.
    replaced: dict[tuple[int, ...], Path] = field(default_factory=dict)
    _caches: dict[Path, Cache] = field(default_factory=dict)
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def cache(self, folder: Path, salt: Callable[[], bytes]) -> Cache:
        """Return the cache in `folder`. The cache is opened on first use, and trimmed by `close`.

        `salt` is called once. It must return a digest of whatever affects the cached bytes but is
        not in their keys, such as the versions of the encoders.
        """
        if folder not in self._caches:
            self._caches[folder] = self._cleanup.enter_context(trimmed_afterwards(folder, salt()))
        return self._caches[folder]

    def wait_for_turn(self) -> None:
        """Wait until the results of all earlier inputs on the command line have been reported.

        An earlier input may stop the run. In that case the current input's output must not be
        published.
        """
        while self.turn and not self.turn.wait(TICK):
            if self.pool.is_closed:
                raise MachineError("the run was stopped")

    def close(self) -> None:
        """End the workers, and trim the caches."""
        self.pool.close()
        self._cleanup.close()


@dataclass(frozen=True)
class Workspace:
    """The resources for one input, or for the wheels of one release."""

    invocation: Invocation
    workers: Workers
    scratch: Scratch
    cache: Cache | None
    open_inputs: ExitStack
    locks: ExitStack

    @contextmanager
    def with_new_scratch(self) -> Iterator[Workspace]:
        """Yield a copy of this workspace with a new scratch folder, removed after the block."""
        with open_scratch() as scratch:
            yield replace(self, scratch=scratch)


@contextmanager
def open_workspace(invocation: Invocation, cache: Cache | None = None) -> Iterator[Workspace]:
    """Yield a new workspace.

    When the block ends, close its inputs, delete its scratch folder and release its locks.
    """
    workers = Workers(invocation.pool, invocation.progress)
    with ExitStack() as locks, open_scratch() as scratch, ExitStack() as open_inputs:
        yield Workspace(invocation, workers, scratch, cache, open_inputs, locks)
