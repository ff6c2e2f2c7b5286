"""Read a joiner and its packs without running it."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.tables import Tables
from wheelslim.formats.joiner import table
from wheelslim.formats.joiner.table import CONTAINER, HEAD, PACK, RUN, ContainerRow, RunRow
from wheelslim.support.spans import Span, align_up

Kind = Literal["joiner", "pack", "stand-in"]
State = Literal["present", "absent", "unusable"]

_KINDS: dict[str, Kind] = {
    table.TABLE_SECTION: "joiner",  # first, since a joiner has a data section too
    table.DATA_SECTION: "pack",
    table.STAND_IN_SECTION: "stand-in",
}
_WORD = struct.Struct("<Q")


class Place(NamedTuple):
    """One of a joiner's packs."""

    path: str  # from the joiner's folder
    targets: tuple[str, ...]
    state: State


class Joined(NamedTuple):
    """What a joiner lays out from the packs at hand."""

    containers: dict[str, Span]  # by symbol
    places: dict[str, Place]


def kind_of(data: Span) -> Kind | None:
    """What a file is. None for any other, and for one whose headers are cut off."""
    with suppress(MalformedError):
        names = Tables(data).names
        return next((kind for name, kind in _KINDS.items() if name.encode() in names), None)
    return None


def read_joiner(joiner: Span, open_pack: Callable[[str], Span | None]) -> Joined:
    """`open_pack` gives the file at a path from the joiner's folder, if there is one."""
    rows = _section(joiner, table.TABLE_SECTION)
    head = table.Head(*rows.unpack(HEAD))
    packs = PACK.iter_unpack(rows.read(head.packs, head.pack_count * PACK.size))
    sources: list[Span | None] = [_section(joiner, table.DATA_SECTION)]
    places, containers = {}, {}
    try:
        index = json.loads(_section(joiner, table.INDEX_SECTION).read())
        for (place, name, targets), row in zip(index["packs"], list(packs)[1:], strict=True):
            path = f"{table.PACK_FOLDER}/{name}"
            file = open_pack(path)
            data = None if file is None else _pack_data(file, table.PackRow(*row))
            state: State = "absent" if file is None else "unusable" if data is None else "present"
            places[place] = Place(path, tuple(targets), state)
            sources.append(data)
        for symbol, number in index["symbols"].items():
            held = ContainerRow(*rows.unpack(CONTAINER, head.containers + number * CONTAINER.size))
            size = (held.end_run - held.first_run) * RUN.size
            runs = RUN.iter_unpack(rows.read(head.runs + held.first_run * RUN.size, size))
            containers[symbol] = _lay_out(held, list(map(RunRow._make, runs)), sources)
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise MalformedError("the joiner's tables are damaged") from error
    return Joined(containers, places)


def _section(data: Span, name: str) -> Span:
    tables = Tables(data)
    if name.encode() not in tables.names:
        raise MalformedError(f"it has no section {name}")
    row = tables.sections[tables.names.index(name.encode())]
    return data.part(row.offset, row.size)


def _pack_data(file: Span, row: table.PackRow) -> Span | None:
    with suppress(MalformedError):
        data = _section(file, table.DATA_SECTION)
        return data if data.read(row.size, table.MARK_SIZE) == row.mark else None
    return None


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
