"""Prove that a cubin which is gone was a twin of the one that its GPU loads instead."""

from __future__ import annotations

import struct
from itertools import zip_longest
from typing import NamedTuple

from wheelslim.verify.read.containers import Slice
from wheelslim.verify.read.device_elf import DeviceElf, Section, read_device_elf

_RECORD = struct.Struct("<BBH")  # of an attribute: format, attribute, value or length
_WITH_PAYLOAD = 4
_SM_86_WORKAROUND = {(1, 0x35, 0)}
_IS_SUFFIXED = {(2, 9, 0), (2, 9, 1)}  # ptxas calls it EICOMPAT_ATTR_CUDA_ACCELERATOR_TARGET


class Likeness(NamedTuple):
    """How a cubin compares with its fallback."""

    is_twin: bool
    guides_cub: bool = False  # it holds the empty kernel whose architecture CUB asks for


def compare_cubins(gone: Slice, fallback: Slice) -> Likeness:
    """Compare two slices of the input, section by section."""
    if not all(s.understood and s.target and not s.target.ptx for s in (gone, fallback)):
        return Likeness(False)
    one, other = read_device_elf(gone.content()), read_device_elf(fallback.content())
    if not one or not other or not _same_header(one, other):
        return Likeness(False)
    pairs = zip_longest(one.sections, other.sections)
    if not all(a and b and _same_section(one, a, other, b) for a, b in pairs):
        return Likeness(False)
    if _segment_contents(one) != _segment_contents(other):
        return Likeness(False)
    return Likeness(True, any(b"EmptyKernel" in symbol.name for symbol in one.symbols()))


def _same_header(one: DeviceElf, other: DeviceElf) -> bool:
    """The flags may differ in the architecture, that of the PTX, and the `a` suffix."""
    abi_version, differing = one.header.ident[8], one.header.flags ^ other.header.flags
    real, virtual, suffix = {7: (0xFF, 0xFF0000, 0x800), 8: (0xFF00, 0, 0x8)}.get(
        abi_version, (0, 0, 0)
    )
    a, b = (elf.header._replace(flags=0, segments_at=0, sections_at=0) for elf in (one, other))
    return a == b and bool(real) and not differing & ~(real | virtual | suffix)


def _is_remark(section: Section) -> bool:
    return section.is_debug or section.name == b".note.nv.tkinfo"


def _same_section(one: DeviceElf, a: Section, other: DeviceElf, b: Section) -> bool:
    if a._replace(offset=b.offset, size=b.size) != b:
        return False
    if _is_remark(a):
        return True
    # As bytes, since memory views are compared one element at a time.
    first, second = bytes(one.bytes_of(a)), bytes(other.bytes_of(b))
    if (len(first), len(second)) != (a.size * a.has_bytes, b.size * b.has_bytes):
        return False
    if a.size == b.size and first == second:
        return True
    if a.name in (b".note.nv.cuinfo", b".note.nv.cuver"):
        # After the note's header, its owner and a version comes the architecture of the PTX.
        return a.size == b.size and (first[:26], first[28:]) == (second[:26], second[28:])
    if a.has_bytes and (a.name.startswith(b".nv.info.") or a.name == b".nv.compat"):
        harmless = _IS_SUFFIXED if a.name == b".nv.compat" else _SM_86_WORKAROUND
        attributes = _attributes(first, harmless)
        return attributes is not None and attributes == _attributes(second, harmless)
    return False


def _attributes(data: bytes, harmless: set[tuple[int, int, int]]) -> list[bytes] | None:
    """A section's attribute records, but for the harmless ones. None if they are malformed."""
    records, start = [], 0
    while len(data) - start >= _RECORD.size:
        form, _, value = head = _RECORD.unpack_from(data, start)
        end = start + _RECORD.size + (value if form == _WITH_PAYLOAD else 0)
        if head not in harmless:
            records.append(data[start:end])
        start = end
    return records if start == len(data) else None


def _segment_contents(elf: DeviceElf) -> list[object]:
    starts = [row.offset for row in elf.sections if row.has_bytes and not _is_remark(row)]
    return [
        (
            (segment.type, segment.flags, segment.address, segment.physical_address),
            (segment.alignment, segment.memory_size - segment.file_size),
            [0 <= start - segment.offset < segment.file_size for start in starts],
        )
        for segment in elf.segments
    ]
