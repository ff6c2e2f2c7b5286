"""Tell whether a cubin or a PTX text is the same code as another, apart from its debug info."""

from __future__ import annotations

import io
import re
from itertools import filterfalse

from blake3 import blake3

from wheelslim.verify.read.device_elf import DeviceElf, read_device_elf

# A line with only a .loc or .file directive: no statement, and no start or end of a comment.
_LINE_DIRECTIVE = re.compile(rb'[ \t]*\.(?:loc[ \t][\w$ \t,+]*|file[ \t][^*\n]*"[\d, \t]*)\r?\n')
_DEBUG_MENTION = re.compile(rb"\.(?:loc(?!\w)|file(?!\w)|debug_)")
_TARGET_OPTIONS = re.compile(rb"\.target([\w\s,]*)")
_QUOTED = re.compile(rb'"[^"]*"')
_LABEL = re.compile(rb"([\w$]+):")
_BYTES_DIRECTIVE = re.compile(rb"\.b8[ \t][\d, \t]*")
_NUMBER_CHARACTERS = b"0123456789, \t\r\n"


def fingerprint(content: bytes) -> bytes:
    """Return a hash of a cubin or PTX text that ignores debug info and the padding after PTX."""
    if elf := read_device_elf(content):
        return _elf_fingerprint(elf)
    code = _without_line_info(content) or content
    return blake3(code.rstrip(b"\0")).digest()


def lost_only_line_info(old: bytes, new: bytes) -> bool:
    """Return whether `new` is the PTX `old` without its line info. The zero padding may differ."""
    code = _without_line_info(old)
    lost_terminator = old.endswith(b"\0") and not new.endswith(b"\0")
    if code is None or lost_terminator:
        return False
    return code.rstrip(b"\0") == new.rstrip(b"\0")


def lost_only_debug_sections(old: bytes, new: bytes) -> bool:
    """Return whether `new` is the cubin `old` with some of its debug sections emptied."""
    before = read_device_elf(old)
    after = read_device_elf(new)
    if not before or not after or _elf_fingerprint(before) != _elf_fingerprint(after):
        return False
    for old_section, new_section in zip(before.sections, after.sections, strict=True):
        is_kept_debug = new_section.is_debug and new_section.size
        if is_kept_debug and before.bytes_of(old_section) != after.bytes_of(new_section):
            return False
    return True


def _elf_fingerprint(elf: DeviceElf) -> bytes:
    """Return a hash of a cubin that ignores file offsets and the content of debug sections."""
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
            # A section must also keep its alignment, and its position in each segment.
            positions = [offset - start for start, end in extents if start <= offset < end]
            facts.append((offset % (alignment or 1), positions))
            digest.update(elf.content[offset : offset + size])
    digest.update(repr(facts).encode())
    return digest.digest()


def _without_line_info(ptx: bytes) -> bytes | None:
    """Return PTX without its .loc and .file lines and its .debug_str section.

    Return None if the PTX has no line info, or if removing it is not clearly safe.
    """
    if ptx.rfind(b".file") < 0 or b"@@DWARF" in ptx:
        return None
    if any(b"debug" in options for options in _TARGET_OPTIONS.findall(ptx)):
        return None
    if any(b"\n" in text for text in _QUOTED.findall(ptx)):
        return None
    output = io.BytesIO()
    output.writelines(filterfalse(_LINE_DIRECTIVE.fullmatch, io.BytesIO(ptx)))
    code = _without_debug_str(output.getvalue())
    if code is None or _DEBUG_MENTION.search(code):
        return None
    return code


def _without_debug_str(ptx: bytes) -> bytes | None:
    """Return PTX without its .debug_str section, or unchanged if it has no section.

    Return None if the PTX has any other section, if .debug_str holds more than labelled strings,
    or if the code refers to one of those labels.
    """
    before, *sections = re.split(rb"\.section\b", ptx)
    if not sections:
        return ptx
    name, _, rest = sections[0].partition(b"{")
    if len(sections) > 1 or name.strip() != b".debug_str":
        return None
    body, _, rest = rest.partition(b"}")
    end_of_line, _, after = rest.partition(b"\n")
    before = before.rstrip(b" \t")
    is_on_own_lines = before.endswith(b"\n") and not end_of_line.strip()
    body = _BYTES_DIRECTIVE.sub(b" ", body)
    has_only_strings = not _LABEL.sub(b"", body).translate(None, _NUMBER_CHARACTERS)
    if not is_on_own_lines or not has_only_strings:
        return None
    code = before + after
    return None if _uses_any_label(code, set(_LABEL.findall(body))) else code


def _uses_any_label(code: bytes, labels: set[bytes]) -> bool:
    # Labels are numbered, so one search for each stem finds every use of them.
    for stem in {label.rstrip(b"0123456789") for label in labels}:
        if not labels.isdisjoint(re.findall(re.escape(stem) + rb"\d*", code)):
            return True
    return False
