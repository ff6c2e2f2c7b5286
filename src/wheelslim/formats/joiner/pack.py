"""Write a pack or its stand-in: a library with one symbol, for the data that ends its file.

The program headers follow everything else that the loader reads. So a file that is cut short
either is refused by the loader, or loads without a fault and lacks the mark behind its data.
"""

from __future__ import annotations

from collections.abc import Sequence

from wheelslim.formats.elf import dynamic as tags
from wheelslim.formats.elf import tables as elf
from wheelslim.formats.elf.builder import WRITABLE, LibraryBuilder, segment_of
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.tables import Segment
from wheelslim.support.spans import Piece, align_up

DATA_OFFSET = 2048  # room for all tables, whatever the names
_SEGMENTS = 6


def data_library(
    host: Elf, soname: str, symbol: str, section: str, pieces: Sequence[Piece]
) -> list[Piece]:
    """The bytes of a library for the machine of `host`."""
    tables, page = host.tables, host.page_size
    # The usual place of the program headers stays free, since GNU strip moves them there.
    builder = LibraryBuilder(tables, _SEGMENTS)
    entries = [(tags.DT_SONAME, builder.string(soname))]
    entries += builder.add_symbol_tables([symbol])
    dynamic = builder.add_dynamic(entries)
    segment_table = align_up(builder.size, 8)
    builder.size = loaded = segment_table + _SEGMENTS * tables.segment_row.size
    builder.add_names(section)
    section_table, builder.size = align_up(builder.size, 8), DATA_OFFSET
    data = builder.add(section, elf.SHT_PROGBITS, pieces, address=DATA_OFFSET + page)
    builder.define(symbol, elf.GLOBAL_OBJECT, data, data.address, data.size)
    segments = [
        Segment(elf.PT_LOAD, WRITABLE, 0, 0, 0, loaded, loaded, page),
        segment_of(elf.PT_LOAD, elf.PF_R, data, page),
        *builder.usual_segments(dynamic),
    ]
    return builder.finish(segments, segment_table, section_table)
