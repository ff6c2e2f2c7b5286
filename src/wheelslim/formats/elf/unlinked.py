"""Edit the device code in an object file, or in the objects of a static archive."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from wheelslim.formats import ar
from wheelslim.formats.binary import (
    Binary,
    Edit,
    EditOutcome,
    Patched,
)
from wheelslim.formats.cuts import Cuts
from wheelslim.formats.elf.object_file import ElfObject, is_object, registers_device_code
from wheelslim.formats.elf.tables import (
    EM_AARCH64,
)
from wheelslim.support.spans import Span, stream, write_file

THIN_ARCHIVE = "it is a thin static archive, which holds only the paths of its objects"
_BITCODE_MAGIC = b"BC\xc0\xde"
_IN_LTO_DATA = (
    "it was compiled with -flto, which stores device code as LTO data, and wheelslim cannot edit "
    "that data; repair the linked library, or compile without -flto"
)


class Unlinked(Binary):
    """An object file or a static archive, in which only the ELF objects' device code is edited.

    Host debug info, and archive members of other kinds, stay as they are.
    """

    is_linked = False
    links_elsewhere = True

    def __init__(self, data: Span) -> None:
        self.data = data
        self._members: list[ar.Member] = []
        self._index: list[ar.IndexEntry] = []
        self._objects: list[ElfObject] = []
        head = data.peek(0, len(ar.MAGIC))
        if head == ar.THIN_MAGIC:
            self.why_left_alone = THIN_ARCHIVE
            return
        is_archive = head == ar.MAGIC
        contents = [data]
        if is_archive:
            self._members = list(ar.read_members(data))
            if ar.is_for_windows(self._members):
                self.why_left_alone = "it is a static archive for Windows, which is not supported"
                return
            self._index = ar.read_index(self._members)
            contents = [member.data for member in self._members]
        objects = [ElfObject(content) for content in contents if is_object(content)]
        self._objects = [obj for obj in objects if obj.is_editable]
        if not is_archive and not self._objects:
            self.why_left_alone = (
                "it is an object file with an unsupported machine or an unusual layout, "
                "so it is not edited"
            )
        in_lto_sections = any(obj.has_code_in_lto_data for obj in objects)
        if in_lto_sections or any(_is_bitcode_with_device_code(content) for content in contents):
            self.why_left_alone = _IN_LTO_DATA
        self.device_regions = [region for obj in self._objects for region in obj.device_regions]
        self.wrappers = [wrapper for obj in self._objects for wrapper in obj.wrappers]
        self.pinned = frozenset(offset for obj in self._objects for offset in obj.pinned)
        self.is_arm = any(obj.tables.header.machine == EM_AARCH64 for obj in self._objects)

    def host_data(self) -> Iterable[tuple[int, int]]:
        for obj in self._objects:
            yield from obj.host_data

    def write(self, edit: Edit, path: Path) -> EditOutcome:
        edited = Patched(self.data, edit.patches)
        cuts = Cuts(cut for obj in self._objects for cut in obj.cuts(edit))
        patches = [patch for obj in self._objects for patch in obj.patches(edit, edited, cuts)]
        # Every cut is a multiple of 8 bytes, so the members keep their padding and alignment.
        for member in self._members:
            new_size = cuts.moved(member.end) - cuts.moved(member.start)
            if new_size < member.end - member.start:
                patches.append(member.size_patch(new_size))
        for entry in self._index:
            patches.append((entry.offset, entry.word.pack(cuts.moved(entry.member_start))))
        write_file(path, stream(cuts.apply(Patched(edited, patches), len(self.data))))
        return EditOutcome(zeroed=edit.freed - cuts.size)


def _is_bitcode_with_device_code(data: Span) -> bool:
    return data.peek(0, len(_BITCODE_MAGIC)) == _BITCODE_MAGIC and registers_device_code(data)
