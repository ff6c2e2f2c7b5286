"""What a slice defines, and whether two slices hold the same code: as stripped, or as twins."""

from __future__ import annotations

import io
import re
import struct
from itertools import filterfalse, zip_longest
from typing import NamedTuple

from blake3 import blake3

from wheelslim.gpus.table import AMD
from wheelslim.verify.read.containers import Slice
from wheelslim.verify.read.device_elf import DeviceElf, Section, read_device_elf

_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$]+)")
_PTX_DEFINITIONS = (b".entry", b".func", b".global", b".const")
_CODE_AND_VARIABLES = (b".text", b".nv.global", b".nv.constant")
_CUDA_KERNEL_MARK = 0x10  # in a symbol's st_other
_TILE_PLACEHOLDER = b"__$dummy_kernel"  # all that nvcc writes for a file without Tile kernels
_AMD_DESCRIPTOR = b".kd"  # ends the name of the symbol by which a kernel is launched
# A line that is one directive and nothing else: no statement, and no edge of a comment.
_IS_LINE_DIRECTIVE = re.compile(rb'[ \t]*\.(?:loc[ \t][\w$ \t,+]*|file[ \t][^*\n]*"[\d, \t]*)\r?\n')
_MENTION = re.compile(rb"\.(?:loc(?!\w)|file(?!\w)|debug_)")
_TARGET_OPTIONS = re.compile(rb"\.target([\w\s,]*)")
_QUOTED = re.compile(rb'"[^"]*"')
_LABEL = re.compile(rb"([\w$]+):")
_BYTES = re.compile(rb"\.b8[ \t][\d, \t]*")
_NUMBERS = b"0123456789, \t\r\n"
_RECORD = struct.Struct("<BBH")  # of an attribute: format, attribute, value or length
_WITH_PAYLOAD = 4
_SUFFIX_FLAGS = {7: 0x800, 8: 0x8}  # by the ABI version of the cubin
_IS_SUFFIXED = {(2, 9, 0), (2, 9, 1)}  # ptxas calls it EICOMPAT_ATTR_CUDA_ACCELERATOR_TARGET


class Definitions(NamedTuple):
    """What a GPU would miss without a slice."""

    kernels: frozenset[bytes] | None  # None if the slice cannot be read
    is_empty: bool = False  # it has no function or variable at all


def definitions(slice_: Slice) -> Definitions:
    """Decode a slice and list its kernels."""
    if not slice_.understood or not slice_.target:
        return Definitions(None)
    content = slice_.content()
    if slice_.is_bytecode:
        return Definitions(None, is_empty=_TILE_PLACEHOLDER in content)
    if slice_.target.ptx:
        defined = frozenset(
            match[1]
            for match in _PTX_KERNEL.finditer(content)
            if not content[max(0, match.start() - 16) : match.start()].rstrip().endswith(b".extern")
        )
        return Definitions(defined, not any(word in content for word in _PTX_DEFINITIONS))
    elf = read_device_elf(content)
    if not elf:
        return Definitions(None)
    symbols = (symbol for symbol in elf.symbols() if symbol.section)
    if slice_.target.vendor == AMD:
        names = (symbol.name for symbol in symbols if symbol.name.endswith(_AMD_DESCRIPTOR))
        return Definitions(frozenset(name.removesuffix(_AMD_DESCRIPTOR) for name in names))
    kernels = frozenset(symbol.name for symbol in symbols if symbol.other & _CUDA_KERNEL_MARK)
    if kernels == {_TILE_PLACEHOLDER}:
        return Definitions(frozenset(), is_empty=True)
    filled = any(row.size and row.name.startswith(_CODE_AND_VARIABLES) for row in elf.sections)
    return Definitions(kernels, not filled)


def fingerprint(content: bytes) -> bytes:
    """A digest that stripping a cubin or PTX, or padding PTX, does not change."""
    if elf := read_device_elf(content):
        return _elf_fingerprint(elf)
    return blake3((without_line_info(content) or content).rstrip(b"\0")).digest()


def lost_only_line_info(old: bytes, new: bytes) -> bool:
    """Whether `new` is the PTX `old` without its line information. It may be padded anew."""
    code = without_line_info(old)
    terminated = new.endswith(b"\0") or not old.endswith(b"\0")
    return code is not None and terminated and code.rstrip(b"\0") == new.rstrip(b"\0")


def lost_only_debug_sections(old: bytes, new: bytes) -> bool:
    """Whether `new` is the cubin `old`, with some of its debug sections emptied."""
    before, after = read_device_elf(old), read_device_elf(new)
    if not before or not after or _elf_fingerprint(before) != _elf_fingerprint(after):
        return False
    return all(
        not now.size or before.bytes_of(was) == after.bytes_of(now)
        for was, now in zip(before.sections, after.sections, strict=True)
        if now.is_debug
    )


def _elf_fingerprint(elf: DeviceElf) -> bytes:
    """Everything but file offsets, and the sizes and bytes of debug sections."""
    facts: list[object] = [elf.header._replace(segments_at=0, sections_at=0)]
    for segment in elf.segments:
        facts += [segment._replace(offset=0), segment.offset == elf.header.segments_at]
    extents = [(segment.offset, segment.offset + segment.file_size) for segment in elf.segments]
    digest = blake3()
    for section in elf.sections:
        name, kind, flags, address, offset, size, link, info, alignment, entry_size = section
        facts.append((name, kind, flags, address, link, info, alignment, entry_size))
        if section.is_debug:
            continue
        facts.append(size)
        if section.has_bytes:
            # It must also keep its alignment, and its place in each segment.
            places = [offset - start for start, end in extents if start <= offset < end]
            facts.append((offset % (alignment or 1), places))
            digest.update(elf.content[offset : offset + size])
    digest.update(repr(facts).encode())
    return digest.digest()


def without_line_info(ptx: bytes) -> bytes | None:
    """PTX less its .loc and .file lines and its .debug_str. None if it has none that may go."""
    if ptx.rfind(b".file") < 0 or b"@@DWARF" in ptx:
        return None
    if any(b"debug" in options for options in _TARGET_OPTIONS.findall(ptx)):
        return None
    if any(b"\n" in text for text in _QUOTED.findall(ptx)):
        return None
    output = io.BytesIO()
    output.writelines(filterfalse(_IS_LINE_DIRECTIVE.fullmatch, io.BytesIO(ptx)))
    code = _without_strings_section(output.getvalue())
    return None if code is None or _MENTION.search(code) else code


def _without_strings_section(ptx: bytes) -> bytes | None:
    """None unless its only section, if it has one, holds just strings that nothing names."""
    before, *sections = re.split(rb"\.section\b", ptx)
    if not sections:
        return ptx
    name, _, rest = sections[0].partition(b"{")
    body, _, rest = rest.partition(b"}")
    end_of_line, _, after = rest.partition(b"\n")
    before = before.rstrip(b" \t")
    on_own_lines = before.endswith(b"\n") and not end_of_line.strip()
    body = _BYTES.sub(b" ", body)
    only_strings = not _LABEL.sub(b"", body).translate(None, _NUMBERS)
    if len(sections) > 1 or name.strip() != b".debug_str" or not (on_own_lines and only_strings):
        return None
    code = before + after
    # Labels are numbered, so one search for each stem finds any use of them.
    labels = set(_LABEL.findall(body))
    for stem in {label.rstrip(b"0123456789") for label in labels}:
        if not labels.isdisjoint(re.findall(re.escape(stem) + rb"\d*", code)):
            return None
    return code


def are_twins(gone: Slice, fallback: Slice) -> bool:
    """Whether two slices are cubins of one capability with the same sections."""
    if not all(s.understood and s.target and not s.target.ptx for s in (gone, fallback)):
        return False
    one, other = read_device_elf(gone.content()), read_device_elf(fallback.content())
    if not one or not other or not _same_header(one, other):
        return False
    pairs = zip_longest(one.sections, other.sections)
    if not all(a and b and _same_section(one, a, other, b) for a, b in pairs):
        return False
    return _segment_contents(one) == _segment_contents(other)


def _same_header(one: DeviceElf, other: DeviceElf) -> bool:
    """Whether two ELF headers agree, but for the flag that stands for the `a` suffix."""
    suffix = _SUFFIX_FLAGS.get(one.header.ident[8])
    if suffix is None or (one.header.flags ^ other.header.flags) & ~suffix:
        return False
    a, b = (elf.header._replace(flags=0, segments_at=0, sections_at=0) for elf in (one, other))
    return a == b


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
    if a.has_bytes and a.name == b".nv.compat":
        attributes = _attributes(first)
        return attributes is not None and attributes == _attributes(second)
    return False


def _attributes(data: bytes) -> list[bytes] | None:
    """A section's attribute records, but for that of the suffix. None if they are malformed."""
    records, start = [], 0
    while len(data) - start >= _RECORD.size:
        form, _, value = head = _RECORD.unpack_from(data, start)
        end = start + _RECORD.size + (value if form == _WITH_PAYLOAD else 0)
        if head not in _IS_SUFFIXED:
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
