"""The data layout and names of the joiner, the library that reassembles fatbins at load time.

The joiner has a table that says which bytes to take from which add-on file. `joiner.h` declares the
same records for the C code, and explains each field.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

PACK_FOLDER, STAND_IN_FOLDER = "packs", "stand-ins"
TABLE_SECTION, INDEX_SECTION = ".wheelslim.table", ".wheelslim.index"
DATA_SECTION, STAND_IN_SECTION = ".wheelslim.data", ".wheelslim.none"
MAGIC = b"joiner/2"
MARK_SIZE = 16

# The loader puts the addresses of these functions after the table's head, in this order.
LIBC_FUNCTIONS = (
    *("access", "asprintf", "calloc", "close", "closedir", "dl_iterate_phdr", "dprintf", "free"),
    *("getenv", "getpagesize", "memcmp", "memcpy", "mmap", "mprotect", "munmap", "open"),
    *(
        "opendir",
        "pread",
        "readdir",
        "readlink",
        "realpath",
        "strcspn",
        "strlen",
        "strncmp",
        "strstr",
    ),
)
# The addresses of these functions come next. Each is null if the process lacks the function.
OPTIONAL_FUNCTIONS = (
    *("secure_getenv", "PyThreadState_GetUnchecked", "_PyThreadState_UncheckedGet"),
    *("PyGILState_GetThisThreadState", "PySys_GetObject", "PyList_Size", "PyList_GetItem"),
    *("PyList_GetItemRef", "PyUnicode_EncodeFSDefault", "PyBytes_AsString", "Py_IncRef"),
    *("Py_DecRef", "PyErr_Clear", "PyErr_Fetch", "PyErr_Restore"),
)

# The pad bytes (x) are the fields that the loader or the joiner fills in at load time.
HEAD = struct.Struct("<8s8s24x16q")
PACK = struct.Struct(f"<8x5q{MARK_SIZE}s40x")
RUN = struct.Struct("<6q8x")
CONTAINER = struct.Struct("<5q")


class Head(NamedTuple):
    """The header of the table for reassembling fatbins. Offsets count from the header's start."""

    magic: bytes
    package: bytes
    packs: int
    pack_count: int
    runs: int
    run_count: int
    containers: int
    container_count: int
    room: int
    room_size: int
    smallest_mapped: int
    data_address: int
    top_folder: int
    addon_prefix: int
    groups: int
    gpu_nodes: int
    no_addon_advice: int
    no_sys_path_advice: int


class PackRow(NamedTuple):
    """The table's row for one add-on file of GPU code.

    Row 0 is not for an add-on. It is for the data in the joiner, the library that holds this table.
    """

    size: int
    name: int = 0
    group: int = 0
    cure: int = 0
    is_default: bool = False
    mark: bytes = b""


class RunRow(NamedTuple):
    """A byte range that is copied or mapped from a file into a fatbin or bundle at load time."""

    pack: int
    source: int
    size: int
    alignment: int
    weight: int  # what it adds to the counter in the container's header
    entry: int  # for a HIP bundle's code object, the run of the entry that holds its offset; else 0


class ContainerRow(NamedTuple):
    """A fatbin or HIP bundle, made of the `RunRow` ranges from `first_run` up to `end_run`."""

    start: int
    spare: int  # 0, or a page size: the container may start up to so many bytes later
    counter: int  # the offset of the header's count of bytes or entries
    first_run: int
    end_run: int


def group_of(label: str) -> str:
    """Return the GPU group in an add-on file's label: sm90 for both "sm90" and "sm90-part2"."""
    return label.partition("-part")[0]
