"""The verifier's own description of the table in a joiner, which `joiner.h` declares.

A joiner is the small library that assembles fatbins at load time from "packs", the data files
that add-ons install. Its table lists the packs, the containers (fatbins or HIP bundles), and the
"runs": the byte ranges of packs from which each container is made. `joiner.h` explains each field.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

TABLE_SECTION = ".wheelslim.table"
DATA_SECTION = ".wheelslim.data"
MAGIC = b"joiner/2"

HEAD = struct.Struct("<8s8x24s16q")
PACK = struct.Struct("<8s5q16s40s")
RUN = struct.Struct("<7q")
CONTAINER = struct.Struct("<5q")
WORD = struct.Struct("<q")

# The functions whose addresses follow the table's head. A process may lack the optional ones.
FUNCTIONS = (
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
OPTIONAL_FUNCTIONS = (
    *("secure_getenv", "PyThreadState_GetUnchecked", "_PyThreadState_UncheckedGet"),
    *("PyGILState_GetThisThreadState", "PySys_GetObject", "PyList_Size", "PyList_GetItem"),
    *("PyList_GetItemRef", "PyUnicode_EncodeFSDefault", "PyBytes_AsString", "Py_IncRef"),
    *("Py_DecRef", "PyErr_Clear", "PyErr_Fetch", "PyErr_Restore"),
)


class Head(NamedTuple):
    """The start of the table. Each location in it is an offset from the table's start."""

    magic: bytes
    state: bytes  # zeros in the file; the joiner sets it at load time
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
    """The table's row for a pack, an add-on's file of GPU code. Row 0 is the joiner's own data."""

    linked: bytes  # the dynamic linker puts the address of the pack's data here
    size: int
    name: int
    group: int
    cure: int
    is_default: int
    mark: bytes
    state: bytes  # zeros in the file; the joiner sets it at load time


class RunRow(NamedTuple):
    """A range of bytes that is copied or mapped at load time into a fatbin or bundle."""

    pack: int
    source: int
    size: int
    alignment: int
    weight: int
    entry: int
    placed: int  # zeros in the file; the joiner sets it at load time


class ContainerRow(NamedTuple):
    """A fatbin or HIP bundle, made of the byte ranges in the rows `first_run` up to `end_run`."""

    start: int
    spare: int
    counter: int
    first_run: int
    end_run: int
