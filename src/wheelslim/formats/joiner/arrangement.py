"""Decide where the pieces of each fatbin or HIP bundle lie, in add-on files and in memory.

The layout assumes that every add-on is installed. This module uses these terms:

- A fragment is one of those pieces.
- The joiner is the library that puts the fragments back together at load time.
- The room is the block of memory in which the joiner does that.
- A pack is the file with one add-on's code for one library. A label such as sm90 names it.
- A run is a series of fragments that are adjacent both in their pack and in the room.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from wheelslim.formats.joiner.pack import DATA_OFFSET
from wheelslim.formats.joiner.parts import Fragment, Separated
from wheelslim.formats.joiner.table import ContainerRow, RunRow
from wheelslim.gpus.table import NVIDIA
from wheelslim.support.spans import Piece, Span, align_up

# A container, and the pack label of each of its slices. A slice with None stays in the joiner.
Placed = tuple[Separated, Sequence[str | None]]

_PAGE_SIZES = (2**12, 2**14, 2**16)
# Only this many of a library's runs are mapped into memory, the largest ones. The rest are copied.
# joiner.c has a further limit for the whole process.
_MOST_MAPPED = 2048
_PAGES_WORTH_PADDING = 2  # a run of fewer pages is copied, and so needs no padding


class _Run(NamedTuple):
    """Consecutive pieces of one fatbin or bundle that go to the same add-on file."""

    label: str | None  # None if they stay in the joiner
    fragments: tuple[Fragment, ...]

    @property
    def size(self) -> int:
        return sum(len(fragment.data) for fragment in self.fragments)

    @property
    def digest(self) -> bytes:
        return b"".join(fragment.digest for fragment in self.fragments)


class PackData:
    """The GPU code for one add-on file, collected piece by piece. Equal pieces are stored once."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._sources: dict[bytes, int] = {}

    def add(self, run: _Run, address: int, page: int) -> int:
        """Append the bytes of `run` to this add-on file's data, and return their offset.

        If equal bytes were added before, return the offset of those instead.

        `address` is where the bytes will lie in memory. Padding gives them the same position within
        a `page` in the file as in memory. They can then be mapped instead of copied.
        """
        if run.digest not in self._sources:
            padding = (address - DATA_OFFSET - self.size) % page
            self.pieces += [Span.of_zeros(padding), *(fragment.data for fragment in run.fragments)]
            self._sources[run.digest] = self.size + padding
            self.size += padding + run.size
        return self._sources[run.digest]


class Arrangement:
    """The layout of one library's fatbins and bundles, both in add-on files and in memory.

    The joiner is the library that reassembles the code at load time, in a reserved block of memory.
    This class gives the data of the add-on files, and the rows of the joiner's table. Each `start`
    in `containers` is an offset into the reserved block.

    `may_shift` lets the joiner move a fatbin's start. The fatbin's slices can then still be mapped
    when some add-ons are absent.
    """

    def __init__(self, placed: Sequence[Placed], largest_page: int, may_shift: bool) -> None:
        used = {label for _, labels in placed for label in labels if label is not None}
        # By label. The first, under None, is the data in the joiner itself.
        self.pack_data: dict[str | None, PackData] = {
            label: PackData() for label in (None, *sorted(used))
        }
        self.runs: list[RunRow] = []
        self.containers: list[ContainerRow] = []
        self.symbols: dict[str, int] = {}  # the index in `containers` that each symbol leads to
        self.room_size = 0
        self._pages = [page for page in _PAGE_SIZES if page <= largest_page]
        self._may_shift = may_shift
        all_runs = [_runs_of(separated, labels) for separated, labels in placed]
        self.smallest_mapped = _smallest_mapped(chain.from_iterable(all_runs))
        indices: dict[object, int] = {}  # so that equal containers are laid out only once
        for (separated, _), runs in zip(placed, all_runs, strict=True):
            key = tuple((run.label, run.digest, run.fragments[0].alignment) for run in runs)
            if key not in indices:
                indices[key] = len(self.containers)
                self._add(separated, runs)
            self.symbols[separated.symbol] = indices[key]

    def _add(self, separated: Separated, runs: Sequence[_Run]) -> None:
        """Place one fatbin or bundle in memory, after those that are placed already.

        `runs` are its pieces. Each is added to the data of the file that will hold it.
        """
        container = separated.container
        first_run = len(self.runs)
        labels = list(self.pack_data)
        start = address = align_up(self.room_size, container.alignment)
        for run in runs:
            lead = run.fragments[0]
            address = align_up(address, lead.alignment)
            row = RunRow(
                pack=labels.index(run.label),
                source=self.pack_data[run.label].add(run, address, self._page_for(run)),
                size=run.size,
                alignment=lead.alignment,
                weight=sum(fragment.weight for fragment in run.fragments),
                entry=first_run + lead.entry if lead.entry else 0,
            )
            self.runs.append(row)
            address += run.size
        spare = 0
        page = max(self._page_for(run) for run in runs)
        if self._may_shift and container.vendor == NVIDIA and page > 1:
            spare = page
        self.room_size = address + spare
        end_run = len(self.runs)
        self.containers.append(ContainerRow(start, spare, separated.counter, first_run, end_run))

    def _page_for(self, run: _Run) -> int:
        """Return the page size to align `run` to for mapping, or 1 if `run` is to be copied."""
        if run.label is None or run.size < self.smallest_mapped:
            return 1
        return max(page for page in self._pages if run.size >= _PAGES_WORTH_PADDING * page)


def _runs_of(separated: Separated, labels: Sequence[str | None]) -> list[_Run]:
    """Group the consecutive pieces of a fatbin that go to the same add-on file.

    `labels` has one item for each slice: the add-on file's label, such as "sm90", or None if the
    slice stays in the host wheel. The pieces of a HIP bundle are never grouped.
    """
    separable = {fragment.owner for fragment in separated.parts}
    leaving = {number for number, label in enumerate(labels) if label is not None}
    if len(labels) != len(separated.container.slices) or not leaving <= separable:
        raise ValueError(f"the slices of {separated.symbol} cannot have the labels {labels}")
    runs: list[_Run] = []
    for fragment in separated.parts:
        label = None if fragment.owner is None else labels[fragment.owner]
        # A bundle's fragments refer to one another by index, so each is a run by itself.
        if runs and runs[-1].label == label and separated.container.vendor == NVIDIA:
            runs[-1] = _Run(label, (*runs[-1].fragments, fragment))
        else:
            runs.append(_Run(label, (fragment,)))
    return runs


def _smallest_mapped(runs: Iterable[_Run]) -> int:
    """Return the smallest size at which a piece of code is mapped into memory instead of copied.

    The size is chosen so that at most `_MOST_MAPPED` of `runs` are mapped.
    """
    sizes = sorted((run.size for run in runs if run.label is not None), reverse=True)
    largest_copied = sizes[_MOST_MAPPED] if len(sizes) > _MOST_MAPPED else 0
    return max(largest_copied + 1, _PAGES_WORTH_PADDING * _PAGE_SIZES[0])
