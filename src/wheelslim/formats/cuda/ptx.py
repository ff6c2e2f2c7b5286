"""Line information in PTX, which only debuggers and profilers read."""

from __future__ import annotations

import re

# Each pattern takes whole lines, from the line break before them. A path with a `*` is not
# matched, since its line could open or close a comment.
_PLACE = rb"\d+[ \t]+\d+[ \t]+\d+"
_LOC = rb"loc[ \t]+%b(?:, ?function_name [\w$]+(?:\+\d+)?, ?inlined_at %b)?" % (_PLACE, _PLACE)
_FILE = rb'file[ \t]+\d+(?:[ \t]+"[^"*\n]*"){1,2}(?:, ?\d+, ?\d+)?'
_DIRECTIVE_LINE = re.compile(rb"\n[ \t]*\.(?:%b|%b)[ \t]*\r?(?=\n)" % (_LOC, _FILE))
_FUNCTION_NAMES = re.compile(
    rb"\.section[ \t]+\.debug_str\s*\{"
    rb"(?:\s|[\w$]*info_string\d+:|\.b8[ \t][\d, ]+(?=\r?\n))*"
    rb"\}[ \t]*\r?\n"
)
_STRING = re.compile(rb'"[^"\n]*("?)')  # gives its closing quote, if that is on the same line
_REMAINS = re.compile(rb"\.(?:loc\b|file\b|section\b|debug_|target\b[^.]*\bdebug\b)")
_NAME_OF_STRING = re.compile(rb"info_string\d")


def strip_line_info(content: bytes) -> bytes:
    """PTX without .loc and .file, and the names of inlined functions that only .loc uses.

    They refer to one another, so all go or none does: `content` itself is returned if it was
    built with -G, or if anything that stays could refer to them. The options in a slice's header
    need no change, since ptxas takes --generate-line-info for PTX that has none.
    """
    if content.rfind(b".file") < 0 or b"@@DWARF" in content:  # nvcc lists the files last
        return content
    if not all(_STRING.findall(content)):
        return content  # a string might run over several lines
    stripped = _DIRECTIVE_LINE.sub(b"", content)
    if names := _FUNCTION_NAMES.search(stripped):
        line_start = stripped.rfind(b"\n", 0, names.start()) + 1
        if not stripped[line_start : names.start()].strip(b" \t"):
            stripped = stripped[:line_start] + stripped[names.end() :]
    return content if _REMAINS.search(stripped) or _NAME_OF_STRING.search(stripped) else stripped
