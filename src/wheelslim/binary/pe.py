"""A Windows library or program."""

from __future__ import annotations

import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from wheelslim.binary import pins
from wheelslim.binary.lief_process import LiefProcess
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
from wheelslim.binary.references.model import Loaded, Machine, Program
from wheelslim.errors import MalformedError
from wheelslim.support.spans import Piece, Span, align_up, gaps, stream, write_file

RELOCATABLE_SECTION = "__nv_rel"
DEVICE_SECTIONS = (".nv_fatb", RELOCATABLE_SECTION, ".hip_fat")
WRAPPER_SECTIONS = (".nvFatBi", ".hipFatB")

_U16, _U32, _U64 = struct.Struct("<H"), struct.Struct("<I"), struct.Struct("<Q")
_FILE_HEADER = struct.Struct("<4sHHIIIHH")
_SECTION = struct.Struct("<8s4I12xI")
_OPTIONAL_HEADER = struct.Struct("<24xQ4xI20xI44xI")
_DIRECTORY = struct.Struct("<II")
_PE32_PLUS, _ARM64, _PAGE, _EXECUTABLE = 0x20B, 0xAA64, 4096, 0x20000000
_MACHINES: dict[int, Machine] = {0x8664: "x86-64", _ARM64: "aarch64"}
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
    flags: int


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
    """A 64-bit PE file. LIEF is asked about it only if it has device code."""

    def __init__(self, path: Path, lief: LiefProcess) -> None:
        self.data = data = Span.of_file(path)
        (self.start,) = data.unpack(_U32, 0x3C)
        _, machine, count, _, self.symbols, _, optional_size, _ = data.unpack(
            _FILE_HEADER, self.start
        )
        self.optional = self.start + _FILE_HEADER.size
        self.table = self.optional + optional_size
        rows = _SECTION.iter_unpack(data.read(self.table, count * _SECTION_ROW))
        self.sections = [
            _Section(name.rstrip(b"\0").decode("latin-1"), address, in_memory, offset, size, flags)
            for name, in_memory, address, size, offset, flags in rows
        ]
        self.image_base, self.file_alignment, self.headers_size, directories = data.unpack(
            _OPTIONAL_HEADER, self.optional
        )
        table = data.read(self.optional + _DIRECTORIES, min(directories, 16) * _DIRECTORY.size)
        self.directories: list[tuple[int, int]] = list(_DIRECTORY.iter_unpack(table))
        if len(self.directories) <= _DEBUG or not self.sections:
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
        self.why_left_alone = self._check_ownership()
        if self.device_regions:
            self._follow_pointers(lief.model("pe", path), _MACHINES.get(machine, "other"))

    def _check_ownership(self) -> str:
        last = max(s.offset + s.size for s in self.sections)
        owned = [(0, self.headers_size), *((r.offset, r.end) for r in self.device_regions)]
        owned += [
            (s.offset, s.offset + s.size) for s in self.sections if s.name not in DEVICE_SECTIONS
        ]
        if self.signed and not last <= self.size <= len(self.data):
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
            if self.data.part(start, end - start).is_zero():
                continue
            if end == len(self.data):
                return f"{end - start:,} bytes are appended after its PE structures"
            return f"{end - start:,} bytes at offset {start:,} belong to no PE structure"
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

    def _loaded(self, section: _Section) -> Loaded:
        size = min(section.size, section.memory_size)
        return Loaded(section.address, self.data.part(section.offset, size))

    def _follow_pointers(self, model: dict[str, Any], machine: Machine) -> None:
        rows = [[s.address, s.memory_size, s.offset, s.size] for s in self.sections]
        if rows != model["sections"]:
            raise MalformedError("LIEF reads its headers differently than they are written")
        wrappers, wrapped = [], []
        for section in self.sections:
            if section.name in WRAPPER_SECTIONS:
                content = self._loaded(section).data.read()
                for position, version, pointer in find_wrappers(content):
                    target = self.offset_of(pointer - self.image_base)
                    if target is None:
                        raise MalformedError("a wrapper points outside the file")
                    wrappers.append(Wrapper(section.address + position, version, target))
                    wrapped.append(pointer - self.image_base)
        self.wrappers = wrappers
        places = map(self.offset_of, {*model["relocations"]} - {w.slot for w in wrappers})
        pointers = {
            int.from_bytes(self.data.peek(place, 8), "little") - self.image_base
            for place in places
            if place is not None
        }
        host = [s for s in self.sections if s.name not in (*DEVICE_SECTIONS, *WRAPPER_SECTIONS)]
        code = [self._loaded(section) for section in host if section.flags & _EXECUTABLE]
        # Addresses here count from the image's base, and code and data may hold those as numbers.
        constants = [self._loaded(section) for section in host if not section.flags & _EXECUTABLE]
        starts = {section.address for section in host}
        device = [
            pins.device_section(address, data, wrapped, address + len(data) in starts)
            for address, data in (
                self._loaded(s) for s in self.sections if s.name in DEVICE_SECTIONS
            )
        ]
        pinned = pins.pinned_addresses(Program(machine, code, constants), device, pointers)
        self.pinned = frozenset(place for place in map(self.offset_of, pinned) if place is not None)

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
