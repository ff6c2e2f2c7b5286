"""Find twins: cubins for two targets that hold the same instructions and data.

The cubins for sm_120 and sm_120a are often twins, for example. Every byte is compared, with two
exceptions: debug info, and the bytes that only name the target or the build tools.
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
_ERRATUM_RECORD = b"\x01\x35\x00\x00"  # each kernel has this for sm_86, but not for sm_89
_SUFFIX_RECORD = b"\x02\x09"  # in .nv.compat, where CUDA 13 says whether the target ends in `a`
_RECORD_SIZE = 4  # a format, an attribute, and a 16-bit value
_SIZED_FORMAT = 4  # a record of this format is followed by a payload, whose length is its value
# The symbols through which CUB finds out and caches the PTX version of the loaded code.
_PTX_VERSION_SYMBOL = re.compile(rb"PtxVersion|ptx_(?:version|arch|compute_cap)|11EmptyKernelI")


class _FlagLayout(NamedTuple):
    """The bits of a cubin's e_flags that name its target."""

    architecture_shift: int
    capability_bits: int  # the mask of the real and the virtual architecture
    suffix_bit: int  # the `a` suffix


class CubinIdentity(NamedTuple):
    """The fingerprint of a cubin. Cubins with equal identities can replace each other."""

    code: bytes  # a digest of the instructions and data
    capabilities: bytes  # what the driver reports as the cubin's binaryVersion and ptxVersion


_ABI_IN_IDENT = slice(7, 9)  # the OS ABI and its version, which decide the layout of the flags
_FLAG_LAYOUTS = {
    b"\x33\x07": _FlagLayout(0, 0xFF00FF, 0x800),
    b"\x41\x08": _FlagLayout(8, 0xFF00, 0x8),
}


def may_be_twins(size: int, other_size: int) -> bool:
    """Return whether two cubins' decompressed sizes are so close that their code may be equal."""
    # Twins differ only in notes, padding, and four bytes for each kernel.
    tolerance = 2048 + min(size, other_size) // 128
    return abs(size - other_size) <= tolerance


def names_ptx_version(dynamic_names: bytes) -> bool:
    """Return whether a library's dynamic symbols include CUB's lookup of the PTX version.

    CUB, NVIDIA's library of GPU algorithms, caches the PTX version of the loaded code. If two
    libraries have this symbol, the dynamic linker can give one library the other's cached version.
    """
    return bool(_PTX_VERSION_SYMBOL.search(dynamic_names))


def identify(content: bytes) -> CubinIdentity | None:
    """Return the fingerprint of a cubin's code and data, or None if it is not understood.

    Stripping the cubin's debug info does not change the fingerprint.
    """
    tables = cubin.read_tables(content)
    if not tables or tables.header.machine != EM_CUDA:
        return None
    layout = _FLAG_LAYOUTS.get(tables.header.ident[_ABI_IN_IDENT])
    if not layout:
        return None
    capabilities = (tables.header.flags & layout.capability_bits).to_bytes(4, "little")
    digest = blake3(_compared_header(tables, layout))
    view = memoryview(content)
    rows = []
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
    digest.update(tables.pack_sections(rows) + _compared_segments(tables, rows))
    return CubinIdentity(digest.digest(), capabilities)


def _compared_header(tables: Tables, layout: _FlagLayout) -> bytes:
    """Return the parts of a cubin's ELF header that two cubins must share to count as equal.

    Table offsets are left out. Of the target, only the major version is kept: 12 for sm_120a.
    """
    flags = tables.header.flags
    major = (flags >> layout.architecture_shift & 0xFF) // 10
    other_flags = flags & ~(layout.capability_bits | layout.suffix_bit)
    header = tables.header._replace(flags=other_flags, phoff=0, shoff=0)
    return b"%d" % major + tables.header_row.pack(*header)


def _compared_bytes(name: bytes, data: memoryview) -> bytes | memoryview | None:
    """Return the bytes of a section that two cubins must share to count as equal.

    Bytes that depend only on the target are left out. Return None if the section is malformed.
    """
    if name.startswith(_KERNEL_ATTRIBUTES):
        return _without_record(bytes(data), _ERRATUM_RECORD)
    if name == b".nv.compat":
        return _without_record(bytes(data), _SUFFIX_RECORD)
    if name in _TARGET_NOTES:
        return bytes(data[: _TARGET_IN_NOTE.start]) + data[_TARGET_IN_NOTE.stop :]
    return data


def _without_record(records: bytes, unwanted: bytes) -> bytes | None:
    """Return `records` without each record that starts with the bytes `unwanted`.

    `records` is the content of one of a cubin's attribute sections. Return None if the last record
    does not end exactly at the end of the section.
    """
    # A payload may contain the bytes of `unwanted`, so a plain search would not do.
    kept = []
    start = 0
    position = 0
    while position + _RECORD_SIZE <= len(records):
        if records[position] == _SIZED_FORMAT:
            position += records[position + 2] | records[position + 3] << 8  # skip the payload
        elif records.startswith(unwanted, position):
            kept.append(records[start:position])
            start = position + _RECORD_SIZE
        position += _RECORD_SIZE
    if position != len(records):
        return None
    return b"".join([*kept, records[start:]])


def _compared_segments(tables: Tables, compared: list[Section]) -> bytes:
    """Return bytes that summarise a cubin's segments, for its fingerprint.

    The summary lists the sections in each segment. It omits each segment's offset and file size,
    since padding can make those differ between cubins with the same code.
    """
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
