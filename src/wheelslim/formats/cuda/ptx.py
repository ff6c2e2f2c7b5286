"""Strip from PTX the line information, which only debuggers and profilers read."""

from __future__ import annotations

import re

# Each pattern takes whole lines, from the line break before them. A path with a `*` is not
# matched, since its line could open or close a comment.
_POSITION = rb"\d+[ \t]+\d+[ \t]+\d+"  # a file number, a line and a column
_LOC = rb"loc[ \t]+%b(?:, ?function_name [\w$]+(?:\+\d+)?, ?inlined_at %b)?" % (
    _POSITION,
    _POSITION,
)
_FILE = rb'file[ \t]+\d+(?:[ \t]+"[^"*\n]*"){1,2}(?:, ?\d+, ?\d+)?'
_DIRECTIVE_LINE = re.compile(rb"\n[ \t]*\.(?:%b|%b)[ \t]*\r?(?=\n)" % (_LOC, _FILE))
_FUNCTION_NAMES = re.compile(
    rb"\.section[ \t]+\.debug_str\s*\{"
    rb"(?:\s|[\w$]*info_string\d+:|\.b8[ \t][\d, ]+(?=\r?\n))*"
    rb"\}[ \t]*\r?\n"
)
_STRING = re.compile(rb'"[^"\n]*("?)')  # captures the closing quote, if it is on the same line
# If either of these matches after stripping, the PTX may still refer to what was removed.
_DEBUG_DIRECTIVE = re.compile(rb"\.(?:loc\b|file\b|section\b|debug_|target\b[^.]*\bdebug\b)")
_NAME_OF_STRING = re.compile(rb"info_string\d")


def strip_line_info(content: bytes) -> bytes:
    """Return PTX without its line information.

    That means the .loc directives, the .file directives, and the function names that .loc uses.
    These refer to one another, so either all are removed or none is. None is removed if the PTX was
    built with -G, or if the rest of the PTX could refer to them.

    The options in the slice's header need no change, since ptxas accepts --generate-line-info for
    PTX without line information.
    """
    if content.rfind(b".file") < 0 or b"@@DWARF" in content:  # nvcc lists the files last
        return content
    if not all(_STRING.findall(content)):
        return content  # a string might run over several lines
    stripped = _DIRECTIVE_LINE.sub(b"", content)
    stripped = _without_function_names(stripped)
    if _DEBUG_DIRECTIVE.search(stripped) or _NAME_OF_STRING.search(stripped):
        return content
    return stripped


def _without_function_names(ptx: bytes) -> bytes:
    """Return PTX without its .debug_str section, which holds the names of inlined functions.

    The section is kept if other text comes before it on its first line.
    """
    section = _FUNCTION_NAMES.search(ptx)
    if not section:
        return ptx
    line_start = ptx.rfind(b"\n", 0, section.start()) + 1
    if ptx[line_start : section.start()].strip(b" \t"):
        return ptx
    return ptx[:line_start] + ptx[section.end() :]
