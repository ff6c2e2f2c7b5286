"""Search a program's code and data for addresses."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from wheelslim.formats.references import aarch64, x86
from wheelslim.formats.references.model import Loaded, Program, Sought
from wheelslim.formats.references.ranges import Windows, words

_LONGEST_OFFSET_TABLE = 1024
# Of 128 compressed bytes about 100 differ from each other. Of tables and text, far fewer do.
_SURROUNDINGS, _MOST_DISTINCT_BYTES = 64, 85


def find_references(program: Program, sought: Sought) -> set[int]:
    """The sought addresses that the program uses. Its machine must be one that can be searched."""
    found = set((x86 if program.machine == "x86-64" else aarch64).search(program, sought))
    for section in program.constants:
        found.update(_plain_addresses(section, sought))
    for section in program.offset_tables:
        found.update(_table_entries(section, sought))
    return found


def _plain_addresses(section: Loaded, sought: Sought) -> Iterator[int]:
    near, starts = Windows(sought.near), Windows((start, start + 1) for start in sought.starts)
    for _, piece in section.pieces():
        for kind, windows in (("<i8", near), ("<u4", starts)):
            values = words(piece, kind, 4)
            for index in windows.select(values).tolist():
                around = piece[max(0, 4 * index - _SURROUNDINGS) : 4 * index + _SURROUNDINGS]
                if kind == "<i8" or len(set(around)) <= _MOST_DISTINCT_BYTES:
                    yield int(values[index])


def _table_entries(section: Loaded, sought: Sought) -> Iterator[int]:
    """Clang turns a switch that picks a pointer into 32-bit distances from the table's start."""
    starts = np.array(sought.starts, np.int64)
    windows = Windows((start, start + _LONGEST_OFFSET_TABLE) for start in sought.starts)
    for address, piece in section.pieces():
        entries = words(piece, "<i4", 4)
        places = np.arange(address, address + 4 * len(entries), 4, dtype=np.int64)
        # An entry's own address plus its value overshoots by the entry's position in the table.
        indices = windows.select(places + entries)
        owners = starts[np.searchsorted(starts, places[indices] + entries[indices], "right") - 1]
        tables = owners - entries[indices]
        for table in tables[1:][(np.diff(tables) == 0) & (np.diff(owners) != 0)]:
            yield from owners[tables == table].tolist()
