"""Check edited libraries against their originals, whether they are in a wheel or in a folder.

There are three steps. The first checks each library's host code and finds its fatbins again. The
second compares the slices of all libraries, in parallel; a slice is a fatbin's code for one target.
The third checks that every GPU and driver still gets the slices that it needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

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
from wheelslim.verify.same.definitions import Definitions, definitions
from wheelslim.verify.same.drivers import DriverRule
from wheelslim.verify.same.gpu_coverage import (
    GpuCoverage,
    Substitution,
    Switch,
    check_switch,
    missing_code_error,
)
from wheelslim.verify.same.host_code import check_host_code
from wheelslim.verify.same.sections import DEBUG_PREFIXES
from wheelslim.verify.same.slices import (
    Comparison,
    ComparisonKey,
    check_concatenations_stay,
    compare_decoded,
    compare_stored,
    comparisons,
    pair_slices,
)
from wheelslim.verify.same.twins import are_twins

STAGE = "verify"  # the name under which the verifier reports its progress
# The first bytes of the files that may be edited: ELF, PE, fatbin files and static archives.
_EDITABLE_MAGICS = (b"\x7fELF", b"MZ", b"\x50\xed\x55\xba", ARCHIVE_START)


class LibraryProof(NamedTuple):
    """The numbers of fatbins and slices that were verified in one library."""

    fatbins: int = 0
    slices: int = 0
    compressed_slices: int = 0  # kept slices that were compressed in the input

    @classmethod
    def total(cls, proofs: Sequence[LibraryProof]) -> LibraryProof:
        """Return the sum of the counts of several libraries."""
        return cls(
            sum(proof.fatbins for proof in proofs),
            sum(proof.slices for proof in proofs),
            sum(proof.compressed_slices for proof in proofs),
        )


class Stripped(NamedTuple):
    """A library from which debug sections or symbol tables were removed."""

    name: str
    old: Image
    lost_debug_info: bool  # False if only symbols were removed


class _Original(NamedTuple):
    """An input library as the verifier parsed it. Every edit of the library reuses this."""

    layout: Layout
    drivers: DriverRule


class _PendingLibrary(NamedTuple):
    """A library whose host code has been verified, and whose GPU code is still to be compared."""

    edit: LibraryEdit
    original: _Original
    containers: dict[Site, Container]  # each fatbin of the input, and what it became in the output
    comparisons: list[Comparison]


class _ComparisonTask(NamedTuple):
    """Two slices for a worker to compare, with the name of their library for error messages."""

    library: str
    comparison: Comparison

    def memory(self) -> int:
        return self.comparison.memory

    def compare_stored(self) -> bool | ComparisonKey:
        with _in_library(self.library):
            return compare_stored(self.comparison)

    def compare_decoded(self) -> bool:
        with _in_library(self.library):
            return compare_decoded(self.comparison)


@contextmanager
def _in_library(name: str) -> Iterator[None]:
    """Name the library in any error, and turn a `MalformedError` into a `VerificationError`."""
    with in_member(name):
        try:
            yield
        except MalformedError as error:
            raise VerificationError(str(error)) from error


class LibraryVerifier:
    """Verifies edited libraries. Results are cached, so the files must not change between calls."""

    def __init__(self, workers: Workers) -> None:
        self.stripped: dict[Span, Stripped] = {}  # the stripped libraries so far, by their original
        self._workers = workers
        self._originals: dict[Span, _Original] = {}
        self._checked_images: dict[object, Image] = {}
        self._comparison_results: dict[ComparisonKey, bool] = {}
        self._definitions: dict[Slice, Definitions] = {}
        self._twins: dict[tuple[Slice, Slice], bool] = {}

    def verify(self, edits: Sequence[LibraryEdit]) -> list[LibraryProof]:
        """Check that the options allow each edit, and return the counts for each library."""
        libraries = self._workers.map(
            STAGE, self._check_structure, edits, lambda edit: len(edit.old) // 64
        )
        equal = self._compare_slices([library for library in libraries if library])
        return [
            self._check_gpu_code(library, equal) if library else LibraryProof()
            for library in libraries
        ]

    def layout_of(self, old: Span) -> Layout:
        """Return where the fatbins of an input library lie. Each library is read only once."""
        return self._original(old).layout

    def _original(self, old: Span) -> _Original:
        if old not in self._originals:
            layout = self._workers.call(_read_original, old)
            self._originals.setdefault(old, _Original(layout, DriverRule(layout)))
        return self._originals[old]

    def _check_structure(self, edit: LibraryEdit) -> _PendingLibrary | None:
        """Check a library's host code and fatbin headers, and return what is left to compare.

        If --exclude matches the library, check only that it is unchanged, and return None.
        """
        request = edit.request
        with _in_library(edit.name):
            is_changed = _is_changed(edit)
            if is_changed and not edit.old.peek(0, 8).startswith(_EDITABLE_MAGICS):
                raise VerificationError("this file is not a library, but its content changed")
            if request.excluded:
                if is_changed:
                    raise VerificationError("this file matches --exclude, but it changed")
                return None
            original = self._original(edit.old)
            layout = original.layout
            if is_changed and layout.image.is_signed and not request.remove_signature:
                raise VerificationError("this signed DLL was edited without --remove-signature")
            if is_changed:
                new = self._checked_image(edit, layout)
                found = self._workers.call(_new_containers, layout, new, dict(edit.detached))
                containers = {layout.sites[index]: found[index] for index in found}
            else:
                containers = {site: site.container for site in layout.sites}
            to_compare: list[Comparison] = []
            for site, container in containers.items():
                to_compare += comparisons(site, container, may_strip=request.strip != "none")
            return _PendingLibrary(edit, original, containers, to_compare)

    def _checked_image(self, edit: LibraryEdit, layout: Layout) -> Image:
        """Return the parsed edited library, after checking its host code. The result is cached."""
        settings = (edit.request.strip, edit.joiner, edit.joiner_folders)
        key = (edit.old, edit.new, settings)
        if key not in self._checked_images:
            new = self._workers.call(_read_and_check, layout, edit.new, *settings)
            self._checked_images[key] = new
            if removed := _unloaded_sections(layout.image) - _unloaded_sections(new):
                lost_debug_info = any(name.startswith(DEBUG_PREFIXES) for name in removed)
                self.stripped[edit.old] = Stripped(edit.name, layout.image, lost_debug_info)
        return self._checked_images[key]

    def _compare_slices(self, libraries: Sequence[_PendingLibrary]) -> dict[Slice, set[Slice]]:
        """Return, for each output slice, the input slices that have the same content."""
        names = {each: library.edit.name for library in libraries for each in library.comparisons}
        tasks = [_ComparisonTask(name, comparison) for comparison, name in names.items()]
        memory = _ComparisonTask.memory
        outcomes = self._workers.map(
            STAGE, _ComparisonTask.compare_stored, tasks, memory, picklable=True
        )
        # An outcome is either the result, or a key. Decompress one pair of slices for each new key.
        undecided = {}
        for task, outcome in zip(tasks, outcomes, strict=True):
            if isinstance(outcome, tuple) and outcome not in self._comparison_results:
                undecided[outcome] = task
        results = self._workers.map(
            STAGE, _ComparisonTask.compare_decoded, list(undecided.values()), memory, picklable=True
        )
        self._comparison_results.update(zip(undecided, results, strict=True))
        equal = defaultdict(set)
        for task, outcome in zip(tasks, outcomes, strict=True):
            is_equal = self._comparison_results[outcome] if isinstance(outcome, tuple) else outcome
            if is_equal:
                equal[task.comparison.new].add(task.comparison.old)
        return equal

    def _check_gpu_code(
        self, library: _PendingLibrary, equal: Mapping[Slice, set[Slice]]
    ) -> LibraryProof:
        """Check that a library's slices come from the input, and that no GPU or driver is lost."""
        edit = library.edit
        layout, drivers = library.original
        min_driver = edit.request.min_driver
        with _in_library(edit.name):
            kept = {site: pair_slices(site, new, equal) for site, new in library.containers.items()}
            _check_concatenations(edit, kept)
            for site, pairs in kept.items():
                for old, new in pairs.items():
                    if old is not new:
                        drivers.check(site, old, new, min_driver)
            is_arm = _may_be_arm(edit.platform) if layout.is_arm is None else layout.is_arm
            coverage = GpuCoverage(layout, kept, edit.request, is_arm)
            substitutions = coverage.check_removed_slices()
            self._check_substitutions(substitutions)
            for site, removed, substitute in substitutions:
                drivers.check(site, removed, kept[site][substitute], min_driver)
            self._check_switches(coverage.switches())
        slices = [old for pairs in kept.values() for old in pairs]
        compressed = [old for old in slices if old.is_compressed]
        return LibraryProof(len(kept), len(slices), len(compressed))

    def _check_substitutions(self, substitutions: Mapping[Substitution, Gpu]) -> None:
        """Check that each removed cubin has the same code as the cubin that replaces it."""
        pairs = list({(s.removed, s.substitute) for s in substitutions} - self._twins.keys())
        found = self._workers.map(
            STAGE, _are_twins, pairs, lambda pair: sum(s.memory for s in pair), picklable=True
        )
        self._twins.update(zip(pairs, found, strict=True))
        for (site, removed, substitute), gpu in substitutions.items():
            if not self._twins[removed, substitute]:
                raise missing_code_error(gpu, site, removed)

    def _check_switches(self, switches: Sequence[Switch]) -> None:
        """Check that each GPU which now loads different slices still gets all of its kernels."""
        slices = {slice_ for switch in switches for slice_ in (*switch.before, *switch.after)}
        unread = list(slices - self._definitions.keys())
        found = self._workers.map(STAGE, definitions, unread, lambda s: s.memory, picklable=True)
        self._definitions.update(zip(unread, found, strict=True))
        for switch in switches:
            check_switch(switch, self._definitions)


def _check_concatenations(edit: LibraryEdit, kept: Mapping[Site, Mapping[Slice, Slice]]) -> None:
    """Check that slices which were compressed together are still together.

    They may be taken apart if --arch or --drop-arch names an NVIDIA architecture, or if their
    fatbin moves to add-ons.
    """
    if any(item.vendor == NVIDIA for item in (*edit.request.arch, *edit.request.drop_arch)):
        return
    for site, pairs in kept.items():
        if site.container.span.offset not in edit.detached:
            check_concatenations_stay(site, pairs)


def _read_original(old: Span) -> Layout:
    return read_layout(read_image(old))


def _read_and_check(
    layout: Layout, data: Span, strip: Strip, joiner: str | None, joiner_folders: tuple[str, ...]
) -> Image:
    """Read an edited library, and check its host code against the original in `layout`."""
    new = read_image(data)
    check_host_code(layout.image, new, edited_strays(layout, new), strip, joiner, joiner_folders)
    return new


def _new_containers(
    layout: Layout, new: Image, detached: Mapping[int, Span]
) -> dict[int, Container]:
    """Return the fatbins and HIP bundles of an edited library, including those moved to add-ons.

    Each key is the index of the original in `layout.sites`. The `Site` itself cannot be the key,
    because this may run in a worker process, which has only copies of the sites.
    """
    found = follow(layout, new, detached)
    return {index: found[site] for index, site in enumerate(layout.sites) if site in found}


def _are_twins(pair: tuple[Slice, Slice]) -> bool:
    return are_twins(*pair)


def _unloaded_sections(image: Image) -> set[str]:
    return {section.name for section in image.sections if not section.loaded}


def _is_changed(edit: LibraryEdit) -> bool:
    """Return whether a library's bytes changed, or any of its fatbins moved to add-ons."""
    if edit.detached:
        return True
    if edit.old == edit.new:
        return False
    return len(edit.old) != len(edit.new) or not edit.old.equals(edit.new)


def _may_be_arm(platform: str) -> bool:
    """Return whether a wheel with this platform tag can be installed on an Arm machine."""
    return platform == "any" or "aarch64" in platform or "arm" in platform
