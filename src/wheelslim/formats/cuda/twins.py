"""Tell whether cubins for two targets hold the same instructions and data.

Everything counts as a difference, except what is known to name only the target or the tools.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from blake3 import blake3

from wheelslim.formats.cuda import cubin
from wheelslim.formats.elf.tables import EM_CUDA, Section, Tables

_TOOL_NOTE = b".note.nv.tkinfo"  # the versions and command lines of ptxas and nvlink
_TARGET_NOTES = (b".note.nv.cuinfo", b".note.nv.cuver")
_TARGET_IN_NOTE = slice(26, 28)  # the architecture of the PTX that the cubin was made from
_KERNEL_ATTRIBUTES = b".nv.info."
_ERRATUM_RECORD = b"\x01\x35\x00\x00"  # which sm_86 gives each kernel, and sm_89 does not
_SUFFIX_RECORD = b"\x02\x09"  # in .nv.compat, where CUDA 13 says whether the target ends in `a`
_SIZED_FORMAT = 4  # a record whose value is the length of a payload
# CUB's cache of the loaded PTX version, the functions that ask for it, and the kernel that tells.
_PTX_VERSION_SYMBOL = re.compile(rb"PtxVersion|ptx_(?:version|arch|compute_cap)|11EmptyKernelI")


class _FlagLayout(NamedTuple):
    """Where the ELF header's flags name the target."""

    architecture_shift: int
    capability_bits: int  # the real architecture and the virtual one
    suffix_bit: int  # the `a` suffix


class CubinIdentity(NamedTuple):
    """What tells whether one cubin can replace another."""

    code: bytes  # a digest of the instructions and data
    capabilities: bytes  # what the driver reports as the cubin's binaryVersion and ptxVersion


# By the OS ABI and its version, which are bytes 7 and 8 of the file.
_FLAG_LAYOUTS = {
    b"\x33\x07": _FlagLayout(0, 0xFF00FF, 0x800),
    b"\x41\x08": _FlagLayout(8, 0xFF00, 0x8),
}


def may_be_twins(size: int, other_size: int) -> bool:
    """A test by decoded sizes alone. Twins differ by four bytes a kernel, notes and padding."""
    return abs(size - other_size) <= 2048 + min(size, other_size) // 128


def names_ptx_version(dynamic_names: bytes) -> bool:
    """Whether a library's dynamic symbols let another one see or supply CUB's PTX version."""
    return bool(_PTX_VERSION_SYMBOL.search(dynamic_names))


def identify(content: bytes) -> CubinIdentity | None:
    """Return a cubin's identity, which stripping does not change. None if it is not understood."""
    tables = cubin.read_tables(content)
    if not tables or tables.header.machine != EM_CUDA:
        return None
    header, view = tables.header, memoryview(content)
    if not (layout := _FLAG_LAYOUTS.get(header.ident[7:9])):
        return None
    major = (header.flags >> layout.architecture_shift & 0xFF) // 10
    capabilities = (header.flags & layout.capability_bits).to_bytes(4, "little")
    other_flags = header.flags & ~(layout.capability_bits | layout.suffix_bit)
    header = header._replace(flags=other_flags, phoff=0, shoff=0)
    digest, rows = blake3(b"%d" % major + tables.header_row.pack(*header)), []
    for name, section in zip(tables.names, tables.sections, strict=True):
        size = section.size
        if name in _TARGET_NOTES:
            capabilities += view[section.offset : section.end][_TARGET_IN_NOTE]
        if name == _TOOL_NOTE or cubin.is_debug_section(name):
            size = 0
        elif section.type not in cubin.BYTELESS_TYPES:
            data = _compared_bytes(name, view[section.offset : section.end])
            if data is None or section.end > len(content):
                return None
            digest.update(data)
            size = len(data)
        rows.append(section._replace(offset=0, size=size))
    digest.update(tables.pack_sections(rows) + _segments(tables, rows))
    return CubinIdentity(digest.digest(), capabilities)


def _compared_bytes(name: bytes, data: memoryview) -> bytes | memoryview | None:
    """A section's bytes, less those that differ between twins."""
    if name.startswith(_KERNEL_ATTRIBUTES):
        return _without_record(bytes(data), _ERRATUM_RECORD)
    if name == b".nv.compat":
        return _without_record(bytes(data), _SUFFIX_RECORD)
    if name in _TARGET_NOTES:
        return bytes(data[: _TARGET_IN_NOTE.start]) + data[_TARGET_IN_NOTE.stop :]
    return data


def _without_record(records: bytes, unwanted: bytes) -> bytes | None:
    """None if the records do not add up. A payload may hold the same bytes, so they are walked."""
    kept, start, position = [], 0, 0
    while position + 4 <= len(records):
        if records[position] == _SIZED_FORMAT:
            position += records[position + 2] | records[position + 3] << 8
        elif records.startswith(unwanted, position):
            kept.append(records[start:position])
            start = position + 4
        position += 4
    return b"".join([*kept, records[start:]]) if position == len(records) else None


def _segments(tables: Tables, compared: list[Section]) -> bytes:
    """Segments by the sections that they hold, since their sizes include shifting padding."""
    described = []
    for segment in tables.segments:
        held = [
            index
            for index, section in enumerate(tables.sections)
            if segment.offset <= section.offset < segment.end
            and compared[index].size
            and section.type not in cubin.BYTELESS_TYPES
        ]
        beyond_file = segment.memory_size - segment.file_size
        described.append((segment._replace(offset=0, file_size=0, memory_size=beyond_file), held))
    return repr(described).encode()
