"""The verifier's reader of static archives."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span

ARCHIVE_START = b"!<arch>\n"
_HEADER = re.compile(rb"(?P<label>(?:#1/(?P<length>\d+))?.*)(?P<size>.{10})`\n", re.DOTALL)
_HEADER_SIZE = 60
_BSD_INDEX = re.compile(rb"__\.SYMDEF(_64)?( SORTED)?\0*")


class ArchiveMember(NamedTuple):
    """A member, by what no edit may change, and its content."""

    label: bytes  # its name, time, owner and mode, and the byte that pads it
    data: Span
    listing: tuple[object, ...] | None = None  # if it is the index: its content, free of offsets


def read_archive(data: Span) -> list[ArchiveMember]:
    """Read every member. An index comes to name members by their numbers."""
    found: list[tuple[bytes, ArchiveMember]] = []
    numbers, position = {}, len(ARCHIVE_START)
    while position < len(data):
        numbers[position] = len(found)
        header = _HEADER.fullmatch(data.read(position, _HEADER_SIZE))
        if not header:
            raise MalformedError("no archive member starts here", offset=position)
        whole = data.part(position + _HEADER_SIZE, int(header["size"]))
        length = int(header["length"] or 0)
        name = whole.read(0, length) or header["label"][:16].rstrip()
        position += _HEADER_SIZE + len(whole)
        label = header["label"] + name + data.peek(position, position % 2)
        found.append((name, ArchiveMember(label, whole.part(length))))
        position += position % 2
    return [member._replace(listing=_index(name, member.data, numbers)) for name, member in found]


def _index(name: bytes, data: Span, numbers: dict[int, int]) -> tuple[object, ...] | None:
    bsd = _BSD_INDEX.fullmatch(name)
    if not bsd and name not in (b"/", b"/SYM64/"):
        return None
    order, letter = "<" if bsd else ">", "Q" if b"64" in name else "I"
    width = struct.calcsize(order + letter)
    (first,) = struct.unpack(order + letter, data.read(0, width))
    count = first // width if bsd else first
    table = data.read(width, count * width)
    words = struct.unpack(f"{order}{count}{letter}", table)
    names, offsets = (words[::2], words[1::2]) if bsd else ((), words)
    if not numbers.keys() >= set(offsets):
        raise MalformedError("its index points between its members")
    return first, names, [numbers[offset] for offset in offsets], data.read(width + len(table))
