"""A library that exports containers. In tests of a host, it stands in for the joiner."""

from collections.abc import Sequence
from typing import NamedTuple

from wheelslim.formats.elf import dynamic as tags
from wheelslim.formats.elf import tables as elf
from wheelslim.formats.elf.builder import WRITABLE, LibraryBuilder, segment_of
from wheelslim.formats.elf.tables import Segment
from wheelslim.support.spans import Piece, align_up, total_size

_SEGMENTS = 6


class Exported(NamedTuple):
    """A container, with the symbol by which a host library finds it."""

    symbol: str
    section_name: str
    alignment: int
    pieces: Sequence[Piece]


def device_library(host, soname, containers):
    """The bytes of a library for the machine of `host`. Each symbol is written once."""
    unique: dict[str, Exported] = {}
    for container in containers:
        unique.setdefault(container.symbol, container)
    builder, page = LibraryBuilder(host.tables, _SEGMENTS), host.page_size
    entries = [(tags.DT_SONAME, builder.string(soname))]
    entries += builder.add_symbol_tables(list(unique))
    for name in dict.fromkeys(container.section_name for container in unique.values()):
        _add_section(builder, name, [c for c in unique.values() if c.section_name == name])
    read_only_size = builder.size
    builder.shift = page  # one page further in memory, a segment needs no padding in the file
    dynamic = builder.add_dynamic(entries)
    builder.add_names()
    segments = [
        Segment(elf.PT_LOAD, elf.PF_R, 0, 0, 0, read_only_size, read_only_size, page),
        segment_of(elf.PT_LOAD, WRITABLE, dynamic, page),
        *builder.usual_segments(dynamic),
    ]
    return builder.finish(segments)


def _add_section(builder: LibraryBuilder, name: str, containers: Sequence[Exported]) -> None:
    pieces: list[Piece] = []
    starts, end = [], 0
    for container in containers:
        starts.append(align_up(end, container.alignment))
        pieces += [bytes(starts[-1] - end), *container.pieces]
        end = starts[-1] + total_size(container.pieces)
    alignment = max(container.alignment for container in containers)
    row = builder.add(name, elf.SHT_PROGBITS, pieces, alignment=alignment)
    for container, start in zip(containers, starts, strict=True):
        size = total_size(container.pieces)
        builder.define(container.symbol, elf.GLOBAL_OBJECT, row, row.address + start, size)
