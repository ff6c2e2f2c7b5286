"""The data that passes from the writer to the verifier, and from the verifier to publishing.

An output is first staged, which means written under a temporary name. It is published, which means
renamed to its real name, only after it has been verified.
"""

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
    """The kind of an output file, which decides how the verifier checks it."""

    WHEEL = auto()
    DEVICE_WHEEL = auto()  # an add-on wheel
    VARIANT_INDEX = auto()  # the JSON file that lists the wheels of --naming variant
    LIBRARY = auto()  # a library outside a wheel
    RECORD = auto()  # an installed package's RECORD, or its file in conda-meta
    DEBUG_FILE = auto()  # a file in --debug-dir
    REMOVAL = auto()  # an installed file that is to be deleted


class StagedFile(NamedTuple):
    """An output file that still has a temporary name, or a file that is to be deleted."""

    path: Path  # where the file will be published
    kind: FileKind
    temporary: Path | None  # where the file is now, or None if `path` is to be deleted
    links: tuple[Path, ...] = ()  # more paths that are to become hard links to the file

    @property
    def data(self) -> Span:
        """The content of the temporary file."""
        assert self.temporary
        return Span.of_file(self.temporary)


class Input(NamedTuple):
    """The wheel, folder or library that an output was made from."""

    path: Path  # as the user gave it
    location: Path  # the wheel itself, or the folder that the member names are relative to
    members: Collection[str]
    # The wheel's bytes, or None for a folder or library. The file is held open, because another
    # run may replace it.
    wheel: Span | None
    # Libraries that are already unpacked. The verifier checks each against the CRC in the zip.
    unpacked: Mapping[str, Span]


class Submission(NamedTuple):
    """What the writer gives to the verifier: one output's temporary files, and its input."""

    input: Input
    files: Sequence[StagedFile]
    # Libraries to verify and count even if they are unchanged. Changed ones are always verified.
    examined: frozenset[str] = frozenset()
    # The GPUs that the output is for, if it is one complete wheel of a split.
    group: GpuList | None = None
    # A wheel's edited libraries before they were zipped. The verifier checks these while it reads
    # the zip back, and also checks that the zip holds the same bytes.
    edited: Mapping[str, Span] = MappingProxyType({})

    def of_kind(self, kind: FileKind) -> list[StagedFile]:
        """Return the staged files of one kind."""
        return [file for file in self.files if file.kind is kind]


class Verified(NamedTuple):
    """Staged files that passed verification, and so may be published."""

    files: Sequence[StagedFile]
    proofs: Sequence[Verification]  # the counts of what was checked, one for each submission
    # The inode that each installed file must have after --in-place. Other outputs are not locked,
    # so another run may replace them at once, and they only have to exist.
    installed: Mapping[Path, os.stat_result]

    def check_published(self) -> None:
        """After publishing, check that each verified file is in place and each deletion is done."""
        for file in self.files:
            for path in (file.path, *file.links):
                if not self._is_published(file, path):
                    raise VerificationError(
                        f"verification failed: after the output was moved into place, {path} "
                        "is not what was verified"
                    )

    def _is_published(self, file: StagedFile, path: Path) -> bool:
        should_exist = file.temporary is not None
        if os.path.lexists(path) != should_exist:
            return False
        if path in self.installed:
            return os.path.samestat(path.lstat(), self.installed[path])
        return True
