"""The library level: prove edited libraries against their originals, wherever they lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from wheelslim.errors import MalformedError, VerificationError, in_member
from wheelslim.gpus.table import NVIDIA
from wheelslim.options.model import Strip
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers
from wheelslim.verify.gpus import Gpu
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.image import Image
from wheelslim.verify.read.library import (
    Layout,
    Site,
    edited_strays,
    follow,
    read_image,
    read_layout,
)
from wheelslim.verify.read.objects import ARCHIVE_START
from wheelslim.verify.request import LibraryEdit
from wheelslim.verify.same.content import Definitions, are_twins, definitions
from wheelslim.verify.same.host_code import DEBUG_PREFIXES, verify_host
from wheelslim.verify.same.service import Fallback, Service, check_move, not_loaded
from wheelslim.verify.same.slices import (
    Comparison,
    DriverRule,
    Question,
    answer_or_question,
    check_concatenations_stay,
    comparisons,
    have_equal_content,
    pair_slices,
)

Result = TypeVar("Result")

STAGE = "verify"
# How libraries, programs and files of fatbins start.
_BINARY_STARTS = (b"\x7fELF", b"MZ", b"\x50\xed\x55\xba")


class LibraryProof(NamedTuple):
    """What was re-read from one library and found right."""

    fatbins: int = 0
    slices: int = 0
    compressed_slices: int = 0  # kept slices that were compressed in the input

    @classmethod
    def total(cls, proofs: Iterable[LibraryProof]) -> LibraryProof:
        """The sum of several."""
        return cls(*map(sum, zip(*proofs, strict=True)))


class Stripped(NamedTuple):
    """A library that lost sections which are not loaded."""

    name: str
    old: Image
    lost_debug_info: bool  # and not only symbols


class _Original(NamedTuple):
    layout: Layout
    drivers: DriverRule


class _Followed(NamedTuple):
    """A library whose host code and headers are proved, and whose contents are not yet."""

    edit: LibraryEdit
    original: _Original
    containers: dict[Site, Container]
    comparisons: list[Comparison]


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
        self._hosts: dict[object, Image] = {}
        self.stripped: dict[Span, Stripped] = {}  # among the edits so far, by original
        self._answers: dict[Question, bool] = {}
        self._definitions: dict[Slice, Definitions] = {}
        self._twins: dict[tuple[Slice, Slice], bool] = {}

    def verify(self, edits: Sequence[LibraryEdit]) -> list[LibraryProof]:
        """Raise `VerificationError` unless each edit is one that its request allows."""
        libraries = self._workers.map(STAGE, self._follow, edits, lambda edit: len(edit.old) // 64)
        equal = self._compare([library for library in libraries if library])
        return [self._judge(library, equal) if library else LibraryProof() for library in libraries]

    def original(self, old: Span) -> _Original:
        """What is known of an original."""
        if old not in self._originals:
            layout = self._workers.call(_read_original, old)
            self._originals.setdefault(old, _Original(layout, DriverRule(layout)))
        return self._originals[old]

    def _follow(self, edit: LibraryEdit) -> _Followed | None:
        with _blaming(edit.name):
            unchanged = not edit.elsewhere and (edit.old == edit.new or _are_equal(edit))
            if not (unchanged or edit.old.peek(0, 8).startswith((*_BINARY_STARTS, ARCHIVE_START))):
                raise VerificationError("its content changed")
            if edit.request.excluded:
                if not unchanged:
                    raise VerificationError("it changed, though it was to stay as it is")
                return None
            original = self.original(edit.old)
            layout = original.layout
            if layout.image.is_signed and not (unchanged or edit.request.remove_signature):
                raise VerificationError("it changed, though it was signed")
            if unchanged:
                containers = {site: site.container for site in layout.sites}
            else:
                new = self._proved_host(edit, layout)
                found = self._workers.call(_new_containers, layout, new, {**edit.elsewhere})
                containers = {layout.sites[position]: found[position] for position in found}
            to_compare = [
                comparison
                for site, container in containers.items()
                for comparison in comparisons(site, container, edit.request.strip != "none")
            ]
            return _Followed(edit, original, containers, to_compare)

    def _proved_host(self, edit: LibraryEdit, layout: Layout) -> Image:
        """The new library, whose host code needs one proof however it is installed."""
        host = edit.request.strip, edit.device_library, edit.device_folders
        if (key := (edit.old, edit.new, host)) not in self._hosts:
            self._hosts[key] = new = self._workers.call(_read_proved_host, layout, edit.new, *host)
            if gone := _unloaded(layout.image) - _unloaded(new):
                is_debug = any(name.startswith(DEBUG_PREFIXES) for name in gone)
                self.stripped[edit.old] = Stripped(edit.name, layout.image, is_debug)
        return self._hosts[key]

    def _compare(self, libraries: Sequence[_Followed]) -> dict[Slice, set[Slice]]:
        """For each new slice, the old ones whose content it holds."""
        names = {job: library.edit.name for library in libraries for job in library.comparisons}

        def each(task: Callable[[Comparison], Result], jobs: Iterable[Comparison]) -> list[Result]:
            named, blamed = [(names[job], job) for job in jobs], partial(_blamed, task)
            return self._workers.map(STAGE, blamed, named, lambda n: n[1].memory, picklable=True)

        asked = dict(zip(names, each(answer_or_question, names), strict=True))
        new = {
            q: job for job, q in asked.items() if isinstance(q, tuple) and q not in self._answers
        }
        self._answers.update(zip(new, each(have_equal_content, new.values()), strict=True))
        equal = defaultdict(set)
        for job, question in asked.items():
            if self._answers[question] if isinstance(question, tuple) else question:
                equal[job.new].add(job.old)
        return equal

    def _judge(self, library: _Followed, equal: Mapping[Slice, set[Slice]]) -> LibraryProof:
        edit, (layout, drivers), containers, _ = library
        with _blaming(edit.name):
            kept = {site: pair_slices(site, new, equal) for site, new in containers.items()}
            pairs = [(site, *pair) for site, own in kept.items() for pair in own.items()]
            _check_concatenations(edit, kept)
            for site, old, new in pairs:
                if old is not new:
                    drivers.check(site, old, new, edit.request.min_driver)
            arm = _may_be_arm(edit.platform) if layout.is_arm is None else layout.is_arm
            service = Service(layout, kept, edit.request, arm)
            fallbacks = service.check()
            self._prove_twins(fallbacks)
            for site, gone, instead in fallbacks:
                drivers.check(site, gone, kept[site][instead], edit.request.min_driver)
            moves = service.moves()
            self._read_definitions({s for move in moves for s in (*move.before, *move.after)})
            for move in moves:
                check_move(move, self._definitions)
        return LibraryProof(len(kept), len(pairs), sum(old.is_compressed for _, old, _ in pairs))

    def _prove_twins(self, fallbacks: Mapping[Fallback, Gpu]) -> None:
        """Raise unless each cubin that is gone was a twin of the one that its GPU now loads."""
        pairs = list({(gone, instead) for _, gone, instead in fallbacks} - self._twins.keys())
        found = self._workers.map(
            STAGE, _are_twins, pairs, lambda pair: sum(s.memory for s in pair), picklable=True
        )
        self._twins.update(zip(pairs, found, strict=True))
        for (site, gone, instead), gpu in fallbacks.items():
            if not self._twins[gone, instead]:
                raise not_loaded(gpu, site, gone)

    def _read_definitions(self, slices: set[Slice]) -> None:
        unread = list(slices - self._definitions.keys())
        found = self._workers.map(STAGE, definitions, unread, lambda s: s.memory, picklable=True)
        self._definitions.update(zip(unread, found, strict=True))


def _check_concatenations(edit: LibraryEdit, kept: Mapping[Site, Mapping[Slice, Slice]]) -> None:
    """Raise if a concatenated slice was taken apart, unless for a choice of GPUs or for a split."""
    if any(item.vendor == NVIDIA for item in (*edit.request.arch, *edit.request.drop_arch)):
        return
    for site, pairs in kept.items():
        if site.container.span.offset not in edit.elsewhere:
            check_concatenations_stay(site, pairs)


def _read_original(old: Span) -> Layout:
    return read_layout(read_image(old))


def _read_proved_host(
    layout: Layout, data: Span, strip: Strip, soname: str | None, folders: tuple[str, ...]
) -> Image:
    new = read_image(data)
    verify_host(layout.image, new, edited_strays(layout, new), strip, soname, folders)
    return new


def _new_containers(
    layout: Layout, new: Image, elsewhere: Mapping[int, Span]
) -> dict[int, Container]:
    """By the position of their sites, since a worker has only copies of those."""
    found = follow(layout, new, elsewhere)
    return {position: found[site] for position, site in enumerate(layout.sites) if site in found}


def _blamed(task: Callable[[Comparison], Result], named: tuple[str, Comparison]) -> Result:
    with _blaming(named[0]):
        return task(named[1])


def _are_twins(pair: tuple[Slice, Slice]) -> bool:
    return are_twins(*pair)


def _unloaded(image: Image) -> set[str]:
    return {section.name for section in image.sections if not section.loaded}


def _are_equal(edit: LibraryEdit) -> bool:
    return len(edit.old) == len(edit.new) and edit.old.equals(edit.new)


def _may_be_arm(platform: str) -> bool:
    return platform == "any" or "aarch64" in platform or "arm" in platform
