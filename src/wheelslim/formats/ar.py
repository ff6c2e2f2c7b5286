"""Read the members and the symbol index of a static archive, in the GNU or BSD format."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span, align_up

MAGIC = b"!<arch>\n"
THIN_MAGIC = b"!<thin>\n"
_HEADER = struct.Struct("16s32x10s2s")  # name, size, end mark
_HEADER_END = b"`\n"
_SIZE_FIELD = 48  # the offset of the size in a member's header
_SIZE_WIDTH = 10
_BSD_NAME = b"#1/"  # followed by the length of the real name, which precedes the content
# The member names that a symbol index can have, each with the format of the index's numbers.
_GNU_INDEXES = {b"/": struct.Struct(">I"), b"/SYM64/": struct.Struct(">Q")}
_BSD_INDEXES = {b"__.SYMDEF": struct.Struct("<I"), b"__.SYMDEF_64": struct.Struct("<Q")}


class Member(NamedTuple):
    """One file in an archive."""

    start: int  # the offset of its header, by which the symbol index refers to it
    name: bytes  # as stored, so a long GNU name is only an offset into the table of names
    data: Span

    @property
    def end(self) -> int:
        return self.data.offset + len(self.data)

    def size_patch(self, total_size: int) -> tuple[int, bytes]:
        """Return the patch that writes a new size into this member's header.

        `total_size` includes the header.
        """
        return self.start + _SIZE_FIELD, b"%-*d" % (_SIZE_WIDTH, total_size - _HEADER.size)


class IndexEntry(NamedTuple):
    """A field of the archive's symbol index that holds the offset of a member."""

    offset: int  # where the field lies in the archive
    word: struct.Struct  # the field's format
    member_start: int  # the field's value


def read_members(archive: Span) -> Iterator[Member]:
    """Yield every member of an archive, including the symbol index and the table of long names."""
    position = len(MAGIC)
    while position < len(archive):
        name, size, end_mark = archive.unpack(_HEADER, position)
        if end_mark != _HEADER_END or not size.strip().isdigit():
            raise MalformedError("the header of an archive member is not valid", offset=position)
        name = name.rstrip()
        data = archive.part(position + _HEADER.size, int(size))
        name_length = name.removeprefix(_BSD_NAME)
        if name.startswith(_BSD_NAME) and name_length.isdigit():
            name = data.read(0, int(name_length)).rstrip(b"\0")
            data = data.part(int(name_length))
        member = Member(position, name, data)
        yield member
        position = align_up(member.end, 2)


def is_for_windows(members: Sequence[Member]) -> bool:
    """Return whether an archive is in Microsoft's format, which starts with two symbol indexes."""
    return [member.name for member in members[:2]] == [b"/", b"/"]


def read_index(members: Sequence[Member]) -> list[IndexEntry]:
    """Return every field of the archive's symbol index that holds the offset of a member."""
    entries = [entry for member in members for entry in _index_entries(member)]
    starts = {member.start for member in members}
    if any(entry.member_start not in starts for entry in entries):
        raise MalformedError("an entry of the archive's symbol index points at no member")
    return entries


def _index_entries(member: Member) -> Iterator[IndexEntry]:
    """Yield the entries of `member` if it is a symbol index, and nothing otherwise."""
    if word := _GNU_INDEXES.get(member.name):
        (count,) = member.data.unpack(word)
        size = count * word.size
        words_per_entry = 1
    elif word := _BSD_INDEXES.get(member.name.removesuffix(b" SORTED")):
        (size,) = member.data.unpack(word)
        words_per_entry = 2  # the offset of the symbol's name, and then that of the member
    else:
        return
    table = member.data.read(word.size, size - size % word.size)
    for number, (value,) in enumerate(word.iter_unpack(table), 1):
        if number % words_per_entry == 0:
            yield IndexEntry(member.data.offset + number * word.size, word, value)
