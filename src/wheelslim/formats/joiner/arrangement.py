"""Decide where each part lies: in its pack, and in the joiner's memory once all packs are there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wheelslim.formats.joiner.pack import DATA_OFFSET
from wheelslim.formats.joiner.parts import Fragment, Separated
from wheelslim.formats.joiner.table import ContainerRow, RunRow
from wheelslim.gpus.table import NVIDIA
from wheelslim.support.spans import Piece, Span, align_up

# A container, and the place of each of its slices. Those without one stay in the joiner.
Placed = tuple[Separated, Sequence[str | None]]

_PAGE_SIZES = (2**12, 2**14, 2**16)
# Of one library's runs, only the largest are mapped. joiner.c limits the process as a whole.
_MOST_MAPPED = 2048
_PAGES_WORTH_PADDING = 2


class _Run(NamedTuple):
    place: str | None
    parts: tuple[Fragment, ...]

    @property
    def size(self) -> int:
        return sum(len(part.data) for part in self.parts)

    @property
    def digest(self) -> bytes:
        return b"".join(part.digest for part in self.parts)


class Store:
    """The data of one pack. Equal runs are stored once."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._sources: dict[bytes, int] = {}

    def add(self, run: _Run, address: int, page: int) -> int:
        """Where the run lies. A new one has the same offset in a page as `address` has."""
        if run.digest not in self._sources:
            padding = (address - DATA_OFFSET - self.size) % page
            self.pieces += [Span.of_zeros(padding), *(part.data for part in run.parts)]
            self._sources[run.digest] = self.size + padding
            self.size += padding + run.size
        return self._sources[run.digest]


class Arrangement:
    """The joiner's runs and containers, and the packs' data. Starts count from the room's."""

    def __init__(self, placed: Sequence[Placed], largest_page: int, may_shift: bool) -> None:
        places = sorted({place for _, places in placed for place in places if place is not None})
        self.stores: dict[str | None, Store] = {place: Store() for place in (None, *places)}
        self.runs: list[RunRow] = []
        self.containers: list[ContainerRow] = []
        self.symbols: dict[str, int] = {}  # each one's position in `containers`
        self.room_size = 0
        self._pages = [page for page in _PAGE_SIZES if page <= largest_page]
        self._may_shift = may_shift
        runs = [_runs_of(*each) for each in placed]
        self.smallest_mapped = _smallest_mapped(run for held in runs for run in held)
        numbers: dict[object, int] = {}
        for (separated, _), held in zip(placed, runs, strict=True):
            key = tuple((run.place, run.digest, run.parts[0].alignment) for run in held)
            if key not in numbers:
                numbers[key] = len(self.containers)
                self._add(separated, held)
            self.symbols[separated.symbol] = numbers[key]

    def _add(self, separated: Separated, runs: Sequence[_Run]) -> None:
        container, first, packs = separated.container, len(self.runs), list(self.stores)
        start = address = align_up(self.room_size, container.alignment)
        for run in runs:
            lead, weight = run.parts[0], sum(part.weight for part in run.parts)
            address = align_up(address, lead.alignment)
            source = self.stores[run.place].add(run, address, self._page_for(run))
            entry = lead.entry and first + lead.entry
            pack = packs.index(run.place)
            self.runs.append(RunRow(pack, source, run.size, lead.alignment, weight, entry))
            address += run.size
        spare = 0
        page = max(map(self._page_for, runs))
        if self._may_shift and container.vendor == NVIDIA and page > 1:
            spare = page
        self.room_size = address + spare
        self.containers.append(ContainerRow(start, spare, separated.counter, first, len(self.runs)))

    def _page_for(self, run: _Run) -> int:
        """The largest page size at which the run is to be mapped, or 1."""
        if run.place is None or run.size < self.smallest_mapped:
            return 1
        return max(page for page in self._pages if run.size >= _PAGES_WORTH_PADDING * page)


def _runs_of(separated: Separated, places: Sequence[str | None]) -> list[_Run]:
    owners = {part.owner for part in separated.parts}
    if len(places) != len(separated.container.slices) or any(
        place is not None and number not in owners for number, place in enumerate(places)
    ):
        raise ValueError(f"the slices of {separated.symbol} cannot have the places {places}")
    runs: list[_Run] = []
    for part in separated.parts:
        place = None if part.owner is None else places[part.owner]
        # A bundle's parts refer to one another by position, so they stay apart.
        if runs and runs[-1].place == place and separated.container.vendor == NVIDIA:
            runs[-1] = _Run(place, (*runs[-1].parts, part))
        else:
            runs.append(_Run(place, (part,)))
    return runs


def _smallest_mapped(runs: Iterable[_Run]) -> int:
    sizes = sorted((run.size for run in runs if run.place is not None), reverse=True)
    too_many = sizes[_MOST_MAPPED] if len(sizes) > _MOST_MAPPED else 0
    return max(too_many + 1, _PAGES_WORTH_PADDING * _PAGE_SIZES[0])
