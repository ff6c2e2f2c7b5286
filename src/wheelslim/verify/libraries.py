"""The library level: prove edited libraries against their originals, wherever they lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from wheelslim.errors import MalformedError, VerificationError, in_member
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers
from wheelslim.verify import device
from wheelslim.verify.containers import Container, Slice
from wheelslim.verify.content import Definitions, definitions
from wheelslim.verify.drivers import DriverRule
from wheelslim.verify.host import verify_host
from wheelslim.verify.layout import Layout, Site, edited_strays, follow, read_layout
from wheelslim.verify.reader import read_image
from wheelslim.verify.request import LibraryEdit
from wheelslim.verify.service import Service, check_move

STAGE = "verify"


class LibraryProof(NamedTuple):
    """What was re-read from one library and found right."""

    fatbins: int = 0
    slices: int = 0
    compressed_slices: int = 0  # kept slices that were compressed in the input


class _Original(NamedTuple):
    layout: Layout
    drivers: DriverRule


class _Followed(NamedTuple):
    """A library whose host code and headers are proved, and whose contents are not yet."""

    edit: LibraryEdit
    original: _Original
    containers: dict[Site, Container]
    comparisons: list[device.Comparison]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """What cannot be read back has failed verification, whichever reader says so."""
    with in_member(name):
        try:
            yield
        except MalformedError as error:
            raise VerificationError(str(error)) from error


class LibraryVerifier:
    """Verifies edits. It keeps what it learns of each original, whose file must not change."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._originals: dict[Span, _Original] = {}
        self._contents = device.Contents()
        self._definitions: dict[Slice, Definitions] = {}

    def verify(self, edits: Sequence[LibraryEdit]) -> list[LibraryProof]:
        """Raise `VerificationError` unless each edit is one that its request allows."""
        libraries = self._workers.map(STAGE, self._follow, edits, lambda edit: len(edit.old) // 64)
        equal = self._compare([library for library in libraries if library])
        return [self._judge(library, equal) if library else LibraryProof() for library in libraries]

    def _follow(self, edit: LibraryEdit) -> _Followed | None:
        with _blaming(edit.name):
            unchanged = not edit.elsewhere and (edit.old == edit.new or _are_equal(edit))
            if edit.request.excluded:
                if not unchanged:
                    raise VerificationError("it changed, though it was to stay as it is")
                return None
            if not (original := self._originals.get(edit.old)):
                layout = read_layout(read_image(edit.old))
                fresh = _Original(layout, DriverRule(layout))
                original = self._originals.setdefault(edit.old, fresh)
            layout = original.layout
            if unchanged:
                containers = {site: site.container for site in layout.sites}
            else:
                new = read_image(edit.new)
                verify_host(layout.image, new, edited_strays(layout, new), edit.request.strip)
                containers = follow(layout, new, edit.elsewhere)
            comparisons = [
                comparison
                for site, container in containers.items()
                for comparison in device.comparisons(site, container, edit.request.strip != "none")
            ]
            return _Followed(edit, original, containers, comparisons)

    def _compare(self, libraries: Sequence[_Followed]) -> dict[Slice, set[Slice]]:
        """For each new slice, the old ones whose content it holds."""
        names = {job: library.edit.name for library in libraries for job in library.comparisons}

        def compare(job: device.Comparison) -> bool:
            with _blaming(names[job]):
                return self._contents.are_equal(job)

        equal = defaultdict(set)
        answers = self._workers.map(STAGE, compare, list(names), lambda job: job.memory)
        for job, is_equal in zip(names, answers, strict=True):
            if is_equal:
                equal[job.new].add(job.old)
        return equal

    def _judge(self, library: _Followed, equal: Mapping[Slice, set[Slice]]) -> LibraryProof:
        edit, (layout, drivers), containers, _ = library
        with _blaming(edit.name):
            kept = {site: device.pair_slices(site, new, equal) for site, new in containers.items()}
            pairs = [(site, *pair) for site, own in kept.items() for pair in own.items()]
            for site, old, new in pairs:
                if old is not new:
                    drivers.check(site, old, new, edit.request.min_driver)
            arm = _may_be_arm(edit.platform) if layout.is_arm is None else layout.is_arm
            service = Service(layout, kept, edit.request, arm)
            service.check()
            moves = service.moves()
            self._read_definitions({s for move in moves for s in (*move.before, *move.after)})
            for move in moves:
                check_move(move, self._definitions)
        return LibraryProof(len(kept), len(pairs), sum(old.is_compressed for _, old, _ in pairs))

    def _read_definitions(self, slices: set[Slice]) -> None:
        unread = list(slices - self._definitions.keys())
        found = self._workers.map(STAGE, definitions, unread, lambda slice_: slice_.memory)
        self._definitions.update(zip(unread, found, strict=True))


def _are_equal(edit: LibraryEdit) -> bool:
    return len(edit.old) == len(edit.new) and edit.old.equals(edit.new)


def _may_be_arm(platform: str) -> bool:
    return platform == "any" or "aarch64" in platform or "arm" in platform
