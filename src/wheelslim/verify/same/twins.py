"""Tell whether two cubins are twins: the same code and data for the same compute capability.

A cubin for sm_120a is often a twin of the one for sm_120, and then only one of them has to stay.
"""

from __future__ import annotations

import struct

from wheelslim.verify.read.containers import Slice
from wheelslim.verify.read.device_elf import DeviceElf, Section, read_device_elf

_EI_ABIVERSION = 8
_SUFFIX_FLAGS = {7: 0x800, 8: 0x8}  # the bit of e_flags for the `a` suffix, by ABI version
_ATTRIBUTE = struct.Struct("<BBH")  # format, attribute number, and a value or the payload's size
_FORMAT_WITH_PAYLOAD = 4
# The attribute that records the `a` suffix. ptxas calls it EICOMPAT_ATTR_CUDA_ACCELERATOR_TARGET.
_SUFFIX_ATTRIBUTES = {(2, 9, 0), (2, 9, 1)}


def are_twins(first: Slice, second: Slice) -> bool:
    """Return whether two slices are cubins that differ only in the `a` suffix and in debug info."""
    if not all(s.understood and s.target and not s.target.ptx for s in (first, second)):
        return False
    one = read_device_elf(first.content())
    other = read_device_elf(second.content())
    if not one or not other or not _same_header(one, other):
        return False
    if len(one.sections) != len(other.sections):
        return False
    for section, other_section in zip(one.sections, other.sections, strict=True):
        if not _same_section(one, section, other, other_section):
            return False
    return _describe_segments(one) == _describe_segments(other)


def _same_header(one: DeviceElf, other: DeviceElf) -> bool:
    """Return whether two ELF headers are equal, ignoring offsets and the `a` suffix's flag."""
    suffix_flag = _SUFFIX_FLAGS.get(one.header.ident[_EI_ABIVERSION])
    if suffix_flag is None or (one.header.flags ^ other.header.flags) & ~suffix_flag:
        return False
    header = one.header._replace(flags=0, segments_at=0, sections_at=0)
    return header == other.header._replace(flags=0, segments_at=0, sections_at=0)


def _is_informational(section: Section) -> bool:
    """Return whether a section holds only debug info or the note about the compiler's options."""
    return section.is_debug or section.name == b".note.nv.tkinfo"


def _same_section(
    one: DeviceElf, section: Section, other: DeviceElf, other_section: Section
) -> bool:
    """Return whether two cubins' sections match, ignoring debug info and the `a` suffix."""
    if section._replace(offset=other_section.offset, size=other_section.size) != other_section:
        return False
    if _is_informational(section):
        return True
    content = _whole_content(one, section)
    other_content = _whole_content(other, other_section)
    if content is None or other_content is None:
        return False
    if section.size == other_section.size and content == other_content:
        return True
    if section.has_bytes and section.name == b".nv.compat":
        attributes = _attributes(content)
        return attributes is not None and attributes == _attributes(other_content)
    return False


def _whole_content(elf: DeviceElf, section: Section) -> bytes | None:
    """Return a section's bytes, or None if the cubin ends before the section does."""
    # Copy to bytes, since memory views are compared slowly, one element at a time.
    content = bytes(elf.bytes_of(section))
    expected_size = section.size if section.has_bytes else 0
    return content if len(content) == expected_size else None


def _attributes(data: bytes) -> list[bytes] | None:
    """Return the records of .nv.compat, without the record for the `a` in sm_120a.

    Return None if the section is malformed.
    """
    records = []
    start = 0
    while len(data) - start >= _ATTRIBUTE.size:
        format_, attribute, value = _ATTRIBUTE.unpack_from(data, start)
        end = start + _ATTRIBUTE.size
        if format_ == _FORMAT_WITH_PAYLOAD:
            end += value
        if (format_, attribute, value) not in _SUFFIX_ATTRIBUTES:
            records.append(data[start:end])
        start = end
    return records if start == len(data) else None


def _describe_segments(elf: DeviceElf) -> list[object]:
    """Return each segment's properties and sections, without file offsets, for comparing."""
    starts = [row.offset for row in elf.sections if row.has_bytes and not _is_informational(row)]
    return [
        (
            (segment.type, segment.flags, segment.address, segment.physical_address),
            (segment.alignment, segment.memory_size - segment.file_size),
            [0 <= start - segment.offset < segment.file_size for start in starts],
        )
        for segment in elf.segments
    ]
