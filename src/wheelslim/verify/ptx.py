"""What is left of PTX without its line information, by the verifier's own reading."""

from __future__ import annotations

import io
import re
from itertools import filterfalse

# A line that is one directive and nothing else: no statement, and no edge of a comment.
_IS_LINE_DIRECTIVE = re.compile(rb'[ \t]*\.(?:loc[ \t][\w$ \t,+]*|file[ \t][^*\n]*"[\d, \t]*)\r?\n')
_MENTION = re.compile(rb"\.(?:loc(?!\w)|file(?!\w)|debug_)")
_TARGET_OPTIONS = re.compile(rb"\.target([\w\s,]*)")
_QUOTED = re.compile(rb'"[^"]*"')
_LABEL = re.compile(rb"([\w$]+):")
_BYTES = re.compile(rb"\.b8[ \t][\d, \t]*")
_NUMBERS = b"0123456789, \t\r\n"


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
