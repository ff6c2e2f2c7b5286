"""The members and the index of a static archive, in the GNU and BSD forms."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span

MAGIC, THIN_MAGIC = b"!<arch>\n", b"!<thin>\n"
_HEADER = struct.Struct("16s32x10s2s")
_SIZE_FIELD, _SIZE_WIDTH = 48, 10
_BSD_NAME = b"#1/"  # followed by the length of a name that precedes the content
_GNU_INDEXES = {b"/": struct.Struct(">I"), b"/SYM64/": struct.Struct(">Q")}
_BSD_INDEXES = {b"__.SYMDEF": struct.Struct("<I"), b"__.SYMDEF_64": struct.Struct("<Q")}


class Member(NamedTuple):
    """One file in an archive."""

    start: int  # of its header, which is how the index names it
    name: bytes  # as stored, so a long GNU name is a number
    data: Span

    @property
    def end(self) -> int:
        return self.data.offset + len(self.data)

    def resized(self, start: int, end: int) -> tuple[int, bytes]:
        """The patch of its header, for when it has come to lie between these offsets."""
        return self.start + _SIZE_FIELD, b"%-*d" % (_SIZE_WIDTH, end - start - _HEADER.size)


class IndexEntry(NamedTuple):
    """A word of the index that holds a member's offset."""

    place: int
    word: struct.Struct
    member: int


def read_members(archive: Span) -> Iterator[Member]:
    """Every member, the index and the table of names included."""
    position = len(MAGIC)
    while position < len(archive):
        name, size, mark = archive.unpack(_HEADER, position)
        if mark != b"`\n" or not size.strip().isdigit():
            raise MalformedError("the header of an archive member is not valid", offset=position)
        name, data = name.rstrip(), archive.part(position + _HEADER.size, int(size))
        if name.startswith(_BSD_NAME) and (length := name.removeprefix(_BSD_NAME)).isdigit():
            name, data = data.read(0, int(length)).rstrip(b"\0"), data.part(int(length))
        member = Member(position, name, data)
        yield member
        position = member.end + member.end % 2


def is_for_windows(members: Sequence[Member]) -> bool:
    """Microsoft's form has a second index, which is laid out differently."""
    return [member.name for member in members[:2]] == [b"/", b"/"]


def read_index(members: Sequence[Member]) -> list[IndexEntry]:
    """Where the index names members."""
    entries = [entry for member in members for entry in _entries(member)]
    if not {entry.member for entry in entries} <= {member.start for member in members}:
        raise MalformedError("the archive's index points at no member")
    return entries


def _entries(index: Member) -> Iterator[IndexEntry]:
    if word := _GNU_INDEXES.get(index.name):
        size, stride = index.data.unpack(word)[0] * word.size, 1
    elif word := _BSD_INDEXES.get(index.name.removesuffix(b" SORTED")):
        size, stride = index.data.unpack(word)[0], 2  # each offset follows that of a name
    else:
        return
    table = index.data.read(word.size, size - size % word.size)
    for number, (member,) in enumerate(word.iter_unpack(table), 1):
        if number % stride == 0:
            yield IndexEntry(index.data.offset + number * word.size, word, member)
