"""An object file or a static archive: code that is still to be linked."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from wheelslim.formats import ar
from wheelslim.formats.cuts import Cuts
from wheelslim.formats.elf.object_file import ElfObject, is_object
from wheelslim.formats.elf.tables import EM_AARCH64
from wheelslim.formats.host import Edit, Host, Outcome, Patched
from wheelslim.support.spans import Span, stream, write_file

THIN_ARCHIVE = "it is a thin static ar, which only names its objects"


class Unlinked(Host):
    """The ELF objects in a file. Its other members, and all host debug info, stay as they are."""

    is_linked = False
    links_elsewhere = True

    def __init__(self, data: Span) -> None:
        self.data = data
        self._members: list[ar.Member] = []
        self._index: list[ar.IndexEntry] = []
        self._objects: list[ElfObject] = []
        contents, head = [data], data.peek(0, len(ar.MAGIC))
        if head == ar.THIN_MAGIC:
            self.why_left_alone = THIN_ARCHIVE
            return
        if head == ar.MAGIC:
            self._members = list(ar.read_members(data))
            if ar.is_for_windows(self._members):
                self.why_left_alone = "it is a static archive for Windows"
                return
            self._index = ar.read_index(self._members)
            contents = [member.data for member in self._members]
        objects = map(ElfObject, filter(is_object, contents))
        self._objects = [unit for unit in objects if unit.is_editable]
        if head != ar.MAGIC and not self._objects:
            self.why_left_alone = "it is an object file of a form that is not edited"
        self.device_regions = [region for unit in self._objects for region in unit.device_regions]
        self.wrappers = [wrapper for unit in self._objects for wrapper in unit.wrappers]
        self.pinned = frozenset(offset for unit in self._objects for offset in unit.pinned)
        self.is_arm = any(unit.tables.header.machine == EM_AARCH64 for unit in self._objects)

    def host_data(self) -> Iterable[tuple[int, int]]:
        return (place for unit in self._objects for place in unit.host_data)

    def write(self, edit: Edit, path: Path) -> Outcome:
        edited = Patched(self.data, edit.patches)
        cuts = Cuts(cut for unit in self._objects for cut in unit.cuts(edit))
        patches = [patch for unit in self._objects for patch in unit.patches(edit, edited, cuts)]
        # Cuts are multiples of eight, so the members keep their padding and alignment.
        for member in self._members:
            start, end = cuts.moved(member.start), cuts.moved(member.end)
            if end - start < member.end - member.start:
                patches.append(member.resized(start, end))
        patches += [(place, word.pack(cuts.moved(member))) for place, word, member in self._index]
        write_file(path, stream(cuts.apply(Patched(edited, patches), len(self.data))))
        freed = sum(region.size - size for region, size in edit.used.items())
        return Outcome(zeroed=freed - cuts.size)
