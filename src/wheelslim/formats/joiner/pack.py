"""Write a pack (an add-on's GPU code for one library), and the empty stand-in for that pack.

Both files are shared libraries with one symbol, which points at the data at the end of the file.
The data is followed by its "mark", a hash that is also in the file name.

The program headers come after everything else that the loader needs. So a truncated file cannot
crash the loader. Either the loader refuses the file, or the file loads and wheelslim's code then
finds that the mark is missing.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from wheelslim.formats.elf import dynamic as tags
from wheelslim.formats.elf import tables as elf
from wheelslim.formats.elf.builder import WRITABLE, LibraryBuilder, segment_of
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.tables import Segment
from wheelslim.formats.joiner import table
from wheelslim.support.spans import Piece, align_up, stream

DATA_OFFSET = 3072  # within the first page, and large enough for all the tables before it
# patchelf adds a program header with each edit, and grows the table in place. So the table of six
# has room for twelve.
_SEGMENTS, _SEGMENT_ROOM = 6, 12


class Pack(NamedTuple):
    """Two files: a "pack", with one add-on's GPU code for one library, and its "stand-in".

    The stand-in is a library with the same name and no GPU code. It is loaded if the pack is
    absent.
    """

    name: str
    mark: str  # the hash in the name
    pieces: list[Piece]
    stand_in: list[Piece]

    @property
    def path(self) -> str:
        """The path of the add-on's file, relative to the folder of the library that loads it."""
        return f"{table.PACK_FOLDER}/{self.name}"

    @property
    def stand_in_path(self) -> str:
        """The path of the empty file that is loaded if the add-on is absent.

        Like `path`, it is relative to the folder of the library that loads it.
        """
        return f"{table.STAND_IN_FOLDER}/{self.name}"


def write_pack(host: Elf, library: str, label: str, data: Sequence[Piece]) -> Pack:
    """Return an add-on file that holds `data`, together with an empty stand-in for that file.

    The stand-in is loaded if the add-on is absent. `label`, such as "sm90", goes into the file
    name. `library` identifies the host library, and must be the same in every release.
    """
    stem = f"libpack-{hashlib.sha256(library.encode()).hexdigest()[:12]}-{label}"
    mark = mark_of(stem, data)
    name = f"{stem}.{mark}.so.1"
    pack = _data_library(host, name, symbol_of(mark), table.DATA_SECTION, [*data, mark.encode()])
    no_symbol = f"__wheelslim_none_{mark}"
    stand_in = _data_library(host, name, no_symbol, table.STAND_IN_SECTION, [mark.encode()])
    return Pack(name, mark, pack, stand_in)


def mark_of(stem: str, data: Sequence[Piece]) -> str:
    """Return the hash that identifies an add-on file.

    The hash is computed from the file's `data` and from `stem`, the file name up to the first dot.
    It is stored both in the file's name and at the file's end.
    """
    digest = hashlib.sha256(stem.encode())
    for chunk in stream(data):
        digest.update(chunk)
    return digest.hexdigest()[: table.MARK_SIZE]


def symbol_of(mark: str) -> str:
    """Return the name of the symbol for the GPU code in the add-on file whose hash is `mark`."""
    return f"__wheelslim_pack_{mark}"


def data_address(host: Elf) -> int:
    """Return the address of the GPU code within an add-on file that is built for `host`."""
    return DATA_OFFSET + host.page_size


def _data_library(
    host: Elf, soname: str, symbol: str, section: str, pieces: Sequence[Piece]
) -> list[Piece]:
    """Return a shared library without code, whose only symbol points at `pieces`."""
    tables = host.tables
    page = host.page_size
    # Leave space after the ELF header, since GNU strip moves the program headers there.
    builder = LibraryBuilder(tables, _SEGMENT_ROOM)
    entries = [(tags.DT_SONAME, builder.string(soname))]
    entries += builder.add_symbol_tables([symbol])
    dynamic = builder.add_dynamic(entries)
    segment_table = align_up(builder.size, 8)
    # The note goes right after the program headers, so that patchelf has to move it into its first
    # new segment. Otherwise a second edit would leave that segment empty, and strip would then
    # misalign it.
    builder.size = segment_table + _SEGMENTS * tables.segment_row.size
    builder.move_note()
    builder.size = loaded = segment_table + _SEGMENT_ROOM * tables.segment_row.size
    builder.add_names(section)
    section_table = align_up(builder.size, 8)
    builder.size = DATA_OFFSET
    data = builder.add(section, elf.SHT_PROGBITS, pieces, address=data_address(host))
    builder.define(symbol, elf.GLOBAL_OBJECT, data, data.address, data.size)
    segments = [
        Segment(elf.PT_LOAD, WRITABLE, 0, 0, 0, loaded, loaded, page),
        segment_of(elf.PT_LOAD, elf.PF_R, data, page),
        *builder.usual_segments(dynamic),
    ]
    return builder.finish(segments, segment_table, section_table)
