"""Read a joiner and its packs without running it."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.dynamic import Dynamic
from wheelslim.formats.elf.tables import Tables
from wheelslim.formats.joiner import table
from wheelslim.formats.joiner.pack import mark_of
from wheelslim.formats.joiner.table import CONTAINER, RUN, ContainerRow, RunRow
from wheelslim.support.spans import Span, align_up

Kind = Literal["joiner", "pack", "stand-in"]
# A pack is "lost" if it is absent although its add-on is installed: a part of that add-on is
# missing, or the add-on is from another build.
State = Literal["present", "absent", "lost", "unusable"]

_KINDS: dict[str, Kind] = {
    table.TABLE_SECTION: "joiner",  # first, since a joiner has a data section too
    table.DATA_SECTION: "pack",
    table.STAND_IN_SECTION: "stand-in",
}
_PLACE_IN_NAME = re.compile(r"libpack-[0-9a-f]{12}-([\w-]+)\.")
_WORD = struct.Struct("<Q")


class _Format(NamedTuple):
    """Where one version of the table keeps what a reader needs."""

    head: struct.Struct  # the distance and the count of the packs, and the other two distances
    pack: struct.Struct  # the size and the mark
    marks_hash_data: bool


# By the table's first eight bytes. The first format, which wheelslim 0.1 wrote, has zeros there.
_FORMATS = {
    bytes(8): _Format(struct.Struct("<144x4q"), struct.Struct("<24xq40x16s"), False),
    table.MAGIC: _Format(struct.Struct("<40x3q8xq"), struct.Struct("<8xq32x16s40x"), True),
}


class PackStatus(NamedTuple):
    """One of a joiner's packs."""

    name: str  # of the file that the joiner needs: the pack, or else its stand-in
    targets: tuple[str, ...]
    state: State


class Joined(NamedTuple):
    """What a joiner lays out from the packs at hand."""

    containers: dict[str, Span]  # by symbol
    places: dict[str, PackStatus]


class PackFiles:
    """The packs at hand. Each is known by its mark, since other tools may have renamed it."""

    def __init__(self, files: Iterable[tuple[str, Span]]) -> None:
        """`files` are pairs of a file name and its content. Several may have the same name."""
        self.names: set[str] = set()
        self._data: dict[bytes, list[Span]] = {}
        for name, file in files:
            self.names.add(name)
            with suppress(MalformedError):
                data = _section(file, table.DATA_SECTION)
                size = max(len(data) - table.MARK_SIZE, 0)
                self._data.setdefault(data.read(size), []).append(data.part(0, size))

    def with_mark(self, mark: bytes) -> list[Span]:
        """Return the data of each pack that ends with this mark."""
        return self._data.get(mark, [])


def kind_of(data: Span) -> Kind | None:
    """Return what a file is. None for any other file, and for one whose headers are cut off."""
    with suppress(MalformedError):
        names = Tables(data).names
        return next((kind for name, kind in _KINDS.items() if name.encode() in names), None)
    return None


def read_joiner(joiner: Span, packs: PackFiles, neighbours: Iterable[str] = ()) -> Joined:
    """Return what a joiner lays out from these packs. A damaged pack is left out.

    `neighbours` are the names of the files in the joiner's own folder of packs.
    """
    rows = _section(joiner, table.TABLE_SECTION)
    format_ = _FORMATS.get(rows.read(0, len(table.MAGIC)))
    if not format_:
        raise MalformedError("the joiner's table is damaged, or from a later wheelslim")
    first_pack, pack_count, first_run, first_container = rows.unpack(format_.head)
    pack_rows = format_.pack.iter_unpack(rows.read(first_pack, pack_count * format_.pack.size))
    sources: list[Span | None] = [_section(joiner, table.DATA_SECTION)]
    needed = Dynamic(Tables(joiner)).needed()
    places, containers = {}, {}
    try:
        index = json.loads(_section(joiner, table.INDEX_SECTION).read())
        listed = zip(index["packs"], list(pack_rows)[1:], strict=True)
        for (place, name, targets), (size, mark) in listed:
            found = packs.with_mark(mark)
            data = next((d for d in found if _is_sound(d, name, size, mark, format_)), None)
            # auditwheel adds a hash to each name, and leaves the mark in it.
            needed_name = next((n for n in needed if mark.decode() in n), name)
            state: State = "present"
            if data is None:
                state = "unusable" if found or needed_name in packs.names else "absent"
            places[place] = PackStatus(needed_name, tuple(targets), state)
            sources.append(data)
        for symbol, number in index["symbols"].items():
            held = ContainerRow(*rows.unpack(CONTAINER, first_container + number * CONTAINER.size))
            size = (held.end_run - held.first_run) * RUN.size
            runs = RUN.iter_unpack(rows.read(first_run + held.first_run * RUN.size, size))
            containers[symbol] = _lay_out(held, list(map(RunRow._make, runs)), sources)
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise MalformedError("the joiner's tables are damaged") from error
    return Joined(containers, _with_lost_packs(places, neighbours))


def _with_lost_packs(
    places: dict[str, PackStatus], neighbours: Iterable[str]
) -> dict[str, PackStatus]:
    """An add-on brings all the packs of its group, so one of them vouches for the others."""
    installed = [match[1] for match in map(_PLACE_IN_NAME.match, neighbours) if match]
    installed += [place for place, pack in places.items() if pack.state != "absent"]
    groups = set(map(table.group_of, installed))
    marked = dict(places)
    for place, pack in places.items():
        if pack.state == "absent" and table.group_of(place) in groups:
            marked[place] = pack._replace(state="lost")
    return marked


def _section(data: Span, name: str) -> Span:
    tables = Tables(data)
    if name.encode() not in tables.names:
        raise MalformedError(f"it has no section {name}")
    row = tables.sections[tables.names.index(name.encode())]
    return data.part(row.offset, row.size)


def _is_sound(data: Span, name: str, size: int, mark: bytes, format_: _Format) -> bool:
    if len(data) != size:
        return False
    if not format_.marks_hash_data:
        return True
    return mark_of(name.partition(".")[0], [data]).encode() == mark


def _lay_out(held: ContainerRow, runs: Sequence[RunRow], sources: Sequence[Span | None]) -> Span:
    parts: dict[int, Span] = {}
    paddings: dict[int, Span] = {}
    size = count = 0
    for number, run in enumerate(runs, held.first_run):
        if (source := sources[run.pack]) is None:
            continue
        start = align_up(size, run.alignment)
        paddings[number] = Span.of_zeros(start - size)
        parts[number] = source.part(run.source, run.size)
        if run.entry:
            parts[run.entry] = _with_word(parts[run.entry], 0, start)
        size, count = start + run.size, count + run.weight
    if count:
        parts[held.first_run] = _with_word(parts[held.first_run], held.counter, count)
    return Span.of_parts([span for n, part in parts.items() for span in (paddings[n], part)])


def _with_word(data: Span, offset: int, value: int) -> Span:
    word = Span.of_bytes(_WORD.pack(value))
    return Span.of_parts([data.part(0, offset), word, data.part(offset + _WORD.size)])
