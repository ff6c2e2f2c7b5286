"""What the writer hands to the verifier, and what the verifier hands on to be published."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.reports.repair import Verification
from wheelslim.support.spans import Span

GpuList = tuple[ArchSpec, ...]


class FileKind(Enum):
    """What a file that is to be published is. Each kind has its own proof."""

    WHEEL = auto()
    DEVICE_WHEEL = auto()
    VARIANT_INDEX = auto()
    LIBRARY = auto()
    RECORD = auto()  # of installed files: RECORD, or conda's list
    DEBUG_FILE = auto()
    REMOVAL = auto()


class StagedFile(NamedTuple):
    """A file as it would be published."""

    path: Path
    kind: FileKind
    temporary: Path | None  # where it lies now; None if the file at `path` is to be removed
    links: tuple[Path, ...] = ()  # further names that it is to get

    @property
    def data(self) -> Span:
        """Its content."""
        assert self.temporary
        return Span.of_file(self.temporary)


class Input(NamedTuple):
    """What an output was made from."""

    path: Path  # as the user named it
    location: Path  # the wheel, or the folder that the members' names start from
    members: Collection[str]
    wheel: Span | None  # held open, since another run may replace it
    # Libraries that lie unpacked already. Each is held against the zip's CRC before it is used.
    unpacked: Mapping[str, Span]


class Submission(NamedTuple):
    """The files of one output, handed in for verification."""

    input: Input
    files: Sequence[StagedFile]
    # Libraries to prove and count even if they did not change. Those that did are proved anyway.
    examined: frozenset[str] = frozenset()
    # The GPUs that a whole wheel of a split is for. The verifier checks that none is left out.
    group: GpuList | None = None
    # A wheel's edited libraries as they lay before they were zipped. The verifier proves these
    # while it reads the zip back, which has to hold the same bytes.
    edited: Mapping[str, Span] = MappingProxyType({})

    def of_kind(self, kind: FileKind) -> list[StagedFile]:
        """Return the files of one kind."""
        return [file for file in self.files if file.kind is kind]


class Verified(NamedTuple):
    """Files that may be published, and what was proved of each submission."""

    files: Sequence[StagedFile]
    proofs: Sequence[Verification]
    # The inode that each path is to have after --in-place. Other outputs are not locked, and
    # another run may replace them at once, so they need only exist.
    installed: Mapping[Path, os.stat_result]

    def check_published(self) -> None:
        """Raise `VerificationError` unless each path now exists, or is gone, as it was staged."""
        for file in self.files:
            for path in (file.path, *file.links):
                is_right = os.path.lexists(path) == bool(file.temporary)
                if is_right and path in self.installed:
                    is_right = os.path.samestat(path.lstat(), self.installed[path])
                if not is_right:
                    raise VerificationError(f"verification failed: {path} is not what was verified")
