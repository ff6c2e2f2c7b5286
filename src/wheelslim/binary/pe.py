"""A Windows library or program, as LIEF models it."""

from __future__ import annotations

import struct
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from wheelslim.binary.model import (
    Edit,
    Host,
    Outcome,
    Patched,
    Region,
    Wrapper,
    find_wrappers,
    moved_wrappers,
)
from wheelslim.binary.modeller import Modeller
from wheelslim.errors import MalformedError
from wheelslim.support.spans import Piece, Span, align_up, gaps, stream, write_file

RELOCATABLE_SECTION = "__nv_rel"
DEVICE_SECTIONS = (".nv_fatb", RELOCATABLE_SECTION, ".hip_fat")
WRAPPER_SECTIONS = (".nvFatBi", ".hipFatB")

_U16, _U32, _U64 = struct.Struct("<H"), struct.Struct("<I"), struct.Struct("<Q")
_FILE_HEADER = struct.Struct("<4sHHIIIHH")
_PE32_PLUS, _ARM64, _PAGE = 0x20B, 0xAA64, 4096
_CERTIFICATES, _DEBUG = 4, 6
# Offsets in the optional header, in a section's row, and in a debug directory's row.
_INITIALISED_SIZE, _SECTION_ALIGNMENT, _CHECKSUM, _DIRECTORIES = 8, 32, 64, 112
_SECTION_ROW, _RAW_SIZE, _RAW_OFFSET = 40, 16, 20
_DEBUG_ROW, _DEBUG_SIZE, _DEBUG_OFFSET = 28, 16, 24


class _Section(NamedTuple):
    name: str
    address: int
    memory_size: int
    offset: int
    size: int


def is_pe64(data: Span) -> bool:
    start = int.from_bytes(data.peek(0x3C, 4), "little")
    head = data.peek(start, _FILE_HEADER.size + 2)
    return head[:4] == b"PE\0\0" and head[_FILE_HEADER.size :] == _U16.pack(_PE32_PLUS)


def checksum(data: Span) -> int:
    """The PE checksum of a file whose checksum field is zero."""
    # Adding 16-bit words with carries is reducing the whole number modulo 0xFFFF.
    total = sum(int.from_bytes(chunk, "little") % 0xFFFF for chunk in data.chunks())
    return ((total % 0xFFFF or 0xFFFF) + len(data)) & 0xFFFFFFFF


class Pe(Host):
    def __init__(self, path: Path, modeller: Modeller) -> None:
        self.data = data = Span.of_file(path)
        (self.start,) = data.unpack(_U32, 0x3C)
        _, machine, count, _, self.symbols, _, optional_size, _ = data.unpack(
            _FILE_HEADER, self.start
        )
        self.optional = self.start + _FILE_HEADER.size
        self.table = self.optional + optional_size
        data.part(self.table, count * _SECTION_ROW)
        model = modeller.model("pe", path)
        self.sections = [_Section(*row) for row in model["sections"]]
        self.directories: list[tuple[int, int]] = model["directories"]
        self.file_alignment: int = model["file_alignment"]
        self.image_base: int = model["image_base"]
        if len(self.sections) != count or len(self.directories) <= _DEBUG or not self.sections:
            raise MalformedError("its PE headers are incomplete")
        for section in self.sections:
            data.part(section.offset, section.size)
        if any(b.address < a.address + a.memory_size for a, b in pairwise(self.sections)):
            raise MalformedError("its sections overlap or are out of order")
        stored = sorted((s.offset, s.offset + s.size) for s in self.sections if s.size)
        places = [(0, self.table + count * _SECTION_ROW), *stored]
        if not self.file_alignment or any(
            start < end or start % self.file_alignment for (_, end), (start, _) in pairwise(places)
        ):
            raise MalformedError("its sections overlap or are misaligned in the file")
        self.is_arm = machine == _ARM64
        self.loaded_span = max(s.address + s.memory_size for s in self.sections)
        self.signed = self.directories[_CERTIFICATES][1] > 0
        self.size = self.directories[_CERTIFICATES][0] if self.signed else len(data)
        self.device_regions = [
            Region(s.name, s.offset, min(s.size, s.memory_size))
            for s in self.sections
            if s.name in DEVICE_SECTIONS and s.size
        ]
        self.obstacle = self._find_obstacle()
        if self.device_regions:
            self._follow_pointers(model["relocations"])

    def _find_obstacle(self) -> str:
        owned = [(0, max(s.offset + s.size for s in self.sections))]
        if self.signed and not owned[0][1] <= self.size <= len(self.data):
            raise MalformedError("its signature does not lie after its sections")
        if self.signed:
            owned.append((self.size, self.size + self.directories[_CERTIFICATES][1]))
        if self.symbols:
            strings = self.symbols + 18 * self.data.unpack(_U32, self.start + 16)[0]
            owned.append((self.symbols, strings + self.data.unpack(_U32, strings)[0]))
        for row in self._debug_rows():
            (offset,) = self.data.unpack(_U32, row + _DEBUG_OFFSET)
            owned.append((offset, offset + self.data.unpack(_U32, row + _DEBUG_SIZE)[0]))
        for start, end in gaps(owned, 0, len(self.data)):
            if not self.data.part(start, end - start).is_zero():
                return f"{end - start:,} bytes are appended after its PE structures"
        return ""

    def _debug_rows(self) -> range:
        address, size = self.directories[_DEBUG]
        start = self.offset_of(address) if size else None
        return range(0) if start is None else range(start, start + size, _DEBUG_ROW)

    def offset_of(self, address: int) -> int | None:
        for section in self.sections:
            if 0 <= address - section.address < section.size:
                return address - section.address + section.offset
        return None

    def _follow_pointers(self, relocations: list[int]) -> None:
        wrappers = []
        for section in self.sections:
            if section.name in WRAPPER_SECTIONS:
                content = self.data.read(section.offset, min(section.size, section.memory_size))
                for position, version, pointer in find_wrappers(content):
                    target = self.offset_of(pointer - self.image_base)
                    if target is None:
                        raise MalformedError("a wrapper points outside the file")
                    wrappers.append(Wrapper(section.address + position, version, target))
        self.wrappers = wrappers
        places = map(self.offset_of, set(relocations) - {wrapper.slot for wrapper in wrappers})
        pointers = (int.from_bytes(self.data.peek(p, 8), "little") for p in places if p is not None)
        targets = (self.offset_of(pointer - self.image_base) for pointer in pointers)
        self.pinned = frozenset(target for target in targets if target is not None)

    def write(self, edit: Edit, path: Path) -> Outcome:
        patches = list(edit.patches)

        def add(layout: struct.Struct, offset: int, amount: int) -> None:
            (value,) = self.data.unpack(layout, offset)
            patches.append((offset, layout.pack(max(0, value + amount))))

        for wrapper, distance in moved_wrappers(self.wrappers, edit.moves):
            slot = self.offset_of(wrapper.slot)
            assert slot is not None
            add(_U64, slot, distance)
        cuts = self._cuts(edit)
        offsets = [self.start + 12, *(row + _DEBUG_OFFSET for row in self._debug_rows())]
        for index, section in enumerate(self.sections):
            row = self.table + index * _SECTION_ROW
            offsets.append(row + _RAW_OFFSET)
            own = sum(end - start for start, end in cuts if end == section.offset + section.size)
            add(_U32, row + _RAW_SIZE, -own)
        for offset in offsets:
            (value,) = self.data.unpack(_U32, offset)
            add(_U32, offset, -sum(end - start for start, end in cuts if end <= value))
        removed = sum(end - start for start, end in cuts)
        add(_U32, self.optional + _INITIALISED_SIZE, -removed)
        patches.append((self.optional + _CHECKSUM, bytes(4)))
        if self.signed:
            patches.append((self.optional + _DIRECTORIES + 8 * _CERTIFICATES, bytes(8)))

        source = Patched(self.data, patches)
        pieces: list[Piece] = []
        for start, end in gaps(cuts, 0, self.size):
            pieces += source.between(start, end)
        total = checksum(write_file(path, stream(pieces)))
        with path.open("r+b") as file:
            file.seek(self.optional + _CHECKSUM)
            file.write(_U32.pack(total))
        freed = sum(region.size - size for region, size in edit.used.items())
        notes = ("its Authenticode signature was removed",) if self.signed else ()
        return Outcome((), max(0, freed - removed), notes)

    def _cuts(self, edit: Edit) -> list[tuple[int, int]]:
        """The loader fills a section with zeros from its raw size up to its size in memory."""
        # Below page alignment a file is mapped as it lies, so nothing in it may move.
        if self.data.unpack(_U32, self.optional + _SECTION_ALIGNMENT)[0] < _PAGE:
            return []
        sizes = {region.offset: size for region, size in edit.used.items()}
        cuts = [
            (s.offset + align_up(sizes[s.offset], self.file_alignment), s.offset + s.size)
            for s in self.sections
            if s.size and s.offset in sizes
        ]
        return [(start, end) for start, end in cuts if start < end]
