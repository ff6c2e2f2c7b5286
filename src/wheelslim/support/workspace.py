"""What a command holds while it works: workers, scratch space, the cache, open inputs, locks."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from wheelslim.errors import MachineError
from wheelslim.support.cache import Cache, trimmed_afterwards
from wheelslim.support.scratch import Scratch, open_scratch
from wheelslim.support.workers import TICK, Pool, Progress, Workers


@dataclass(frozen=True)
class Invocation:
    """What the inputs of one command line share. Close it after the last."""

    pool: Pool = field(default_factory=Pool)
    progress: Progress | None = None
    inputs: Sequence[Path] = ()
    # Whether anyone sees what each step saved and an output's digest, which take time to work out.
    shows_details: bool = True
    # Where inputs overlap, this is set once the earlier ones are reported.
    turn: threading.Event | None = None
    # By an old file's inode and state: what replaced it. Its other hard links follow.
    replaced: dict[tuple[int, ...], Path] = field(default_factory=dict)
    _caches: dict[Path, Cache] = field(default_factory=dict)
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def cache(self, folder: Path) -> Cache:
        """The cache in a folder. It is trimmed once, however many inputs use it."""
        if folder not in self._caches:
            self._caches[folder] = self._cleanup.enter_context(trimmed_afterwards(folder))
        return self._caches[folder]

    def wait_for_turn(self) -> None:
        """Wait until the earlier inputs are reported, since the run may end at one of them."""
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
        """The same workspace, with a scratch folder that lasts only for the block."""
        with open_scratch() as scratch:
            yield replace(self, scratch=scratch)


@contextmanager
def open_workspace(invocation: Invocation, cache_dir: Path | None = None) -> Iterator[Workspace]:
    """A workspace that is cleared afterwards, whatever happens."""
    workers = Workers(invocation.pool, invocation.progress)
    cache = invocation.cache(cache_dir) if cache_dir else None
    with ExitStack() as locks, open_scratch() as scratch, ExitStack() as open_inputs:
        yield Workspace(invocation, workers, scratch, cache, open_inputs, locks)
