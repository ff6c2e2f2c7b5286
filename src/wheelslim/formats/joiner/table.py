"""The records that joiner.c reads, and the names of the sections and folders that hold them."""

from __future__ import annotations

import struct
from typing import NamedTuple

PACK_FOLDER, STAND_IN_FOLDER = "packs", "stand-ins"
TABLE_SECTION, INDEX_SECTION = ".wheelslim.table", ".wheelslim.index"
DATA_SECTION, STAND_IN_SECTION = ".wheelslim.data", ".wheelslim.none"
LIBC_FUNCTIONS = (
    *("access", "close", "closedir", "dl_iterate_phdr", "dprintf", "getenv", "getpagesize"),
    *("memcpy", "mmap", "mprotect", "open", "opendir", "pread", "readdir", "snprintf"),
    *("strncmp", "strrchr"),
)
MARK_SIZE = 16

# Pad bytes are what the loader or the joiner fills in.
HEAD = struct.Struct(f"<{8 * (len(LIBC_FUNCTIONS) + 1)}x10q")
PACK = struct.Struct(f"<24x3q8x2q{MARK_SIZE}s")
RUN = struct.Struct("<6q8x")
CONTAINER = struct.Struct("<5q")


class Head(NamedTuple):
    """The start of the table. What it locates, it gives as a distance from itself."""

    packs: int
    pack_count: int
    runs: int
    containers: int
    container_count: int
    room: int
    room_size: int
    smallest_mapped: int
    advice: int
    nodes: int


class PackRow(NamedTuple):
    """A pack. The first row is for the data in the joiner itself."""

    size: int
    name: int
    stem_size: int  # of the part of its name that all builds share
    file: int
    is_usable: int
    mark: bytes


class RunRow(NamedTuple):
    """Bytes of a pack that follow one another in a container too."""

    pack: int
    source: int
    size: int
    alignment: int
    weight: int  # what it adds to the counter in the container's header
    entry: int  # the run that starts with this one's offset, or 0


class ContainerRow(NamedTuple):
    """A container, as a range of runs."""

    start: int
    may_shift: int
    counter: int  # the offset of the header's count of bytes or entries
    first_run: int
    end_run: int
