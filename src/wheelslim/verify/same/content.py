"""What a slice's content holds, and whether two hold the same code, debug info aside."""

from __future__ import annotations

import hashlib
import io
import re
from itertools import filterfalse
from typing import NamedTuple

from wheelslim.gpus.table import AMD
from wheelslim.verify.read.containers import Slice
from wheelslim.verify.read.device_elf import DeviceElf, read_device_elf

_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$]+)")
_PTX_DEFINITIONS = (b".entry", b".func", b".global", b".const")
_CODE_AND_VARIABLES = (b".text", b".nv.global", b".nv.constant")
_CUDA_KERNEL_MARK = 0x10  # in a symbol's st_other
_AMD_DESCRIPTOR = b".kd"  # ends the name of the symbol by which a kernel is launched
# A line that is one directive and nothing else: no statement, and no edge of a comment.
_IS_LINE_DIRECTIVE = re.compile(rb'[ \t]*\.(?:loc[ \t][\w$ \t,+]*|file[ \t][^*\n]*"[\d, \t]*)\r?\n')
_MENTION = re.compile(rb"\.(?:loc(?!\w)|file(?!\w)|debug_)")
_TARGET_OPTIONS = re.compile(rb"\.target([\w\s,]*)")
_QUOTED = re.compile(rb'"[^"]*"')
_LABEL = re.compile(rb"([\w$]+):")
_BYTES = re.compile(rb"\.b8[ \t][\d, \t]*")
_NUMBERS = b"0123456789, \t\r\n"


class Definitions(NamedTuple):
    """What a GPU would miss without a slice."""

    kernels: frozenset[bytes] | None  # None if the slice cannot be read
    is_empty: bool = False  # it has no function or variable at all


def definitions(slice_: Slice) -> Definitions:
    """Decode a slice and list its kernels."""
    if not slice_.understood or not slice_.target:
        return Definitions(None)
    content = slice_.content()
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
    filled = any(row.size and row.name.startswith(_CODE_AND_VARIABLES) for row in elf.sections)
    return Definitions(kernels, not filled)


def fingerprint(content: bytes) -> bytes:
    """A digest that stripping a cubin or PTX, or padding PTX, does not change."""
    if elf := read_device_elf(content):
        return _elf_fingerprint(elf)
    return hashlib.sha256((without_line_info(content) or content).rstrip(b"\0")).digest()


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
    digest = hashlib.sha256()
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
