"""Work out what a joiner lays out from the installed packs, and check the form of these files."""

from __future__ import annotations

import hashlib
import posixpath
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.image import EXECUTABLE, WRITABLE, Image, SectionView
from wheelslim.verify.read.library import read_image

# The SHA-256 of each committed build of joiner.c.
BUILDS = {
    "x86-64": "ef8bd877ed5ffbd22a53a155514c55473485dcaa7237b8fa934a148248d11e5b",
    "aarch64": "312e65a507a0b04d638579b5b9c89396b42d1dde5fe25030f5c9ed7cc31c9309",
}
_PAGES = {"x86-64": 2**12, "aarch64": 2**16}
# Version 1 in both places, the System V or GNU ABI, no flags, and rows of the usual sizes.
_PLAIN_HEADER = re.compile(
    rb"\x7fELF\x02\x01\x01[\0\x03]\0{8}\x03\0..\x01\0{3}.{24}\0{4}\x40\0\x38\0..\x40\0", re.DOTALL
)
_READABLE = 0x4
_TABLE_SECTION = ".wheelslim.table"
_BUILD_SIZE, _JOIN_OFFSET, _TABLE_DISTANCE, _STUB_SIZE = 0x1000, 0x100, 0x11000, 16
_FUNCTIONS = (
    *("access", "close", "closedir", "dl_iterate_phdr", "dprintf", "getenv", "getpagesize"),
    *("memcpy", "mmap", "mprotect", "open", "opendir", "pread", "readdir", "snprintf"),
    *("strncmp", "strrchr"),
)
_HEAD = struct.Struct("<144x7q")
_PACK = struct.Struct("<24xq24x2q16s")
_RUN, _CONTAINER = struct.Struct("<6q8x"), struct.Struct("<5q")
_OBJECT, _INDIRECT_FUNCTION = 0x11, 0x1A  # both global
_PASSIVE_TAGS = {Tag.NEEDED, Tag.RUNPATH, Tag.SONAME, Tag.GNU_HASH}
_PASSIVE_TAGS |= {Tag.STRTAB, Tag.STRSZ, Tag.SYMTAB, Tag.SYMENT}
_JOINER_TAGS = {Tag.RELA, Tag.RELASZ, Tag.RELAENT, Tag.INIT_ARRAY, Tag.INIT_ARRAYSZ}


class Exported(NamedTuple):
    """What a library's symbol leads to."""

    data: Span  # starts with the container
    address: int  # in the library; a joiner may add a multiple of 8 to a fatbin's


class Joined(NamedTuple):
    """What a joiner lays out."""

    containers: dict[str, Exported]  # by symbol
    packs: list[str]  # the installed paths of those that it uses
    stand_ins: list[str]  # of those that are loaded in place of the others


class _Run(NamedTuple):
    pack: int
    source: int
    size: int
    alignment: int
    weight: int
    entry: int


def is_joiner(image: Image) -> bool:
    """Whether a library has a joiner's table."""
    return any(section.name == _TABLE_SECTION for section in image.sections)


def check_form(name: str, image: Image) -> None:
    """Raise unless a device library, pack or joiner loads anywhere, and runs nothing unknown."""
    joins, page = is_joiner(image), _PAGES.get(image.machine)
    tags = _PASSIVE_TAGS | _JOINER_TAGS if joins else _PASSIVE_TAGS
    code = [mapping.flags for mapping in image.mappings if mapping.flags & EXECUTABLE]
    if not page:
        raise VerificationError(f"{name} would not load: it is no library for this machine")
    faults = list(image.faults)
    if any(mapping.alignment < page for mapping in image.mappings):
        faults.append(f"it is not aligned for pages of {page // 1024} KiB")
    if len(code) > joins or any(flags & WRITABLE for flags in code) or image.has_executable_stack:
        faults.append("it asks for executable memory")
    if not _PLAIN_HEADER.match(image.data.peek(0, 64)):
        faults.append("its ELF header is not that of a plain library")
    dynamic = (image.mapping_at(s.address) for s in image.sections if s.kind == "SHT_DYNAMIC")
    if not all(mapping and mapping.flags & WRITABLE for mapping in dynamic):
        faults.append("older loaders would write to its read-only dynamic section")
    if not all(mapping.flags & _READABLE for mapping in image.mappings):
        faults.append("a segment may not be read")
    if any(tag not in tags for tag, _ in image.dynamic):
        faults.append("it has an unexpected dynamic entry")
    if DynamicTables(image).texts(Tag.SONAME) != [name]:
        faults.append("its soname is not its name")
    if faults:
        raise VerificationError(f"{name} would not load as it should: {faults[0]}")


def read_joiner(path: str, installed: Mapping[str, Span]) -> Joined:
    """Raise if the joiner installed at `path` is unsound, or finds a pack that it cannot use."""
    try:
        return _Reader(path, installed).read()
    except (MalformedError, LookupError) as error:
        why = error if isinstance(error, MalformedError) else "its table names what is not there"
        raise VerificationError(f"the joiner {path} cannot be read: {why}") from error


class _Reader:
    """Follows the joiner's table as its code does."""

    def __init__(self, path: str, installed: Mapping[str, Span]) -> None:
        self._path, self._installed = path, installed
        self._image = image = read_image(installed[path])
        check_form(posixpath.basename(path), image)
        self._tables = tables = DynamicTables(image)
        sections = {section.name: section for section in image.sections}
        self._text, self._address = sections[".text"], sections[_TABLE_SECTION].address
        self._table = image.bytes_from(self._address)
        self._joined = Joined({}, [], [])
        # By slot: an address in the joiner, or the name of a symbol.
        self._pointers: dict[int, int | str] = {}
        for row in tables.relocations():
            is_relative = row.kind == tables.relative_kind
            self._require(
                is_relative or (row.kind, row.addend) == (tables.absolute_kind, 0), "slots"
            )
            name = tables.text(tables.symbol(row.symbol).name_offset)
            self._pointers[row.slot] = row.addend if is_relative else name

    def _require(self, condition: bool, what: str) -> None:
        if not condition:
            raise VerificationError(f"the joiner {self._path} has unexpected {what}")

    def read(self) -> Joined:
        packs, pack_count, runs, containers, count, room, room_size = self._table.unpack(_HEAD)
        self._check_code(self._text, count)
        sources = [self._source(packs + n * _PACK.size, n) for n in range(pack_count)]
        self._require(not self._pointers, "slots")
        self._check_room(self._address + room, room_size)
        found: dict[tuple[int, int], Exported] = {}
        free_from = room
        for number in range(count):
            row = self._table.unpack(_CONTAINER, containers + number * _CONTAINER.size)
            start, may_shift, counter, first, end = row
            rows = self._table.read(runs + first * _RUN.size, (end - first) * _RUN.size)
            held = dict(enumerate(map(_Run._make, _RUN.iter_unpack(rows)), first))
            self._require(start >= free_from and not held[first].pack, "containers")
            free_from = start + self._whole_size(held, may_shift)
            stub, address = self._text.address + number * _STUB_SIZE, self._address + start
            key = (_INDIRECT_FUNCTION, stub) if may_shift else (_OBJECT, address)
            found[key] = Exported(_lay_out(held, counter, sources), address)
        self._require(free_from <= room + room_size, "containers")
        for symbol in self._tables.all_symbols():
            name = self._tables.text(symbol.name_offset)
            if symbol.section and not name.startswith("__wheelslim_advised_"):
                self._require(self._tables.look_up(name) == symbol, "symbols")
                self._joined.containers[name] = found[symbol.info, symbol.value]
        return self._joined

    def _check_code(self, text: SectionView, count: int) -> None:
        """It has to be a stub for each container and then the committed build, which runs."""
        machine, values = self._image.machine, self._tables.values
        stubs = b"".join(_stub(machine, number, count) for number in range(count))
        code, build = self._image.bytes_from(text.address).read(), text.address + len(stubs)
        mapping = self._image.mapping_at(text.address)
        is_all = mapping and mapping.flags & EXECUTABLE and mapping.memory_size == len(code)
        digest = hashlib.sha256(code.removeprefix(stubs)).hexdigest()
        is_ours = digest == BUILDS[machine] and len(code) == len(stubs) + _BUILD_SIZE
        self._require(bool(is_all) and is_ours and self._address == build + _TABLE_DISTANCE, "code")
        constructor = values[Tag.INIT_ARRAYSZ], self._pointers.pop(values[Tag.INIT_ARRAY])
        self._require(constructor == (8, build + _JOIN_OFFSET), "constructors")
        *called, flag = (
            self._pointers.pop(self._address + 8 * n) for n in range(len(_FUNCTIONS) + 1)
        )
        self._require(
            tuple(called) == _FUNCTIONS and bool(self._tables.look_up(str(flag))), "imports"
        )

    def _check_room(self, address: int, size: int) -> None:
        """It is made read-only by whole pages, and its zeros are a bundle's padding."""
        mapping = self._image.mappings[-1]
        zeros = mapping.address + mapping.file_size, mapping.address + mapping.memory_size
        is_inside = zeros[0] <= address and address + size <= zeros[1]
        is_aligned = not (address | size) % _PAGES[self._image.machine]
        holds_table = mapping.flags & WRITABLE and mapping.address <= self._address
        self._require(is_inside and is_aligned and bool(holds_table), "memory")

    def _whole_size(self, runs: Mapping[int, _Run], may_shift: int) -> int:
        size = 0
        for run in runs.values():
            self._require(run.alignment > 0 and run.alignment.bit_count() == 1, "runs")
            self._require(not may_shift or (run.size % 8, run.alignment) == (0, 1), "runs")
            size += -size % run.alignment + run.size
        return size

    def _source(self, row: int, number: int) -> Span | None:
        """The data of a pack, or None if its stand-in is loaded."""
        size, file, is_usable, mark = self._table.unpack(_PACK, row)
        self._require((file, is_usable) == (-1, number == 0), "packs")
        target = self._pointers.pop(self._address + row)
        if number == 0:
            return self._image.bytes_from(target if isinstance(target, int) else -1).part(0, size)
        stand_in = self._pointers.pop(self._address + row + 8)
        path, image = self._load(self._tables.texts(Tag.NEEDED)[number - 1])
        tables = DynamicTables(image)
        symbol = tables.look_up(str(target))
        if not symbol and tables.look_up(str(stand_in)):
            self._joined.stand_ins.append(path)
            return None
        if not symbol or image.bytes_from(symbol.value).peek(size, len(mark)) != mark:
            raise VerificationError(f"the pack {path} is damaged, or from another build")
        self._joined.packs.append(path)
        return image.bytes_from(symbol.value).part(0, size)

    def _load(self, name: str) -> tuple[str, Image]:
        paths = (posixpath.join(folder, name) for folder in self._tables.folders(self._path))
        path = next((path for path in paths if path in self._installed), None)
        if path is None:
            raise VerificationError(f"neither the pack {name} nor its stand-in would be found")
        try:
            image = read_image(self._installed[path])
        except VerificationError as error:
            raise VerificationError(f"{name} would not load: {error}") from error
        check_form(name, image)
        if (
            image.machine != self._image.machine
            or is_joiner(image)
            or Tag.NEEDED in dict(image.dynamic)
        ):
            raise VerificationError(f"{path} is no pack for its joiner")
        return path, image


def _stub(machine: str, number: int, count: int) -> bytes:
    """Passes its number to the function that starts the build, behind the last stub."""
    ahead = (count - number) * _STUB_SIZE
    if machine == "x86-64":
        move, jump = number.to_bytes(4, "little"), (ahead - 14).to_bytes(4, "little")
        return b"\xf3\x0f\x1e\xfa\xbf" + move + b"\xe9" + jump + b"\0\0"
    high, low = divmod(number, 2**16)
    moves = 0x52800000 + 32 * low, 0x72A00000 + 32 * high
    return struct.pack("<4I", 0xD503245F, *moves, 0x14000000 + ahead // 4 - 3)


def _lay_out(runs: Mapping[int, _Run], counter: int, sources: list[Span | None]) -> Span:
    parts: list[Span] = []
    starts: dict[int, int] = {}
    words: dict[int, int] = {}  # that the joiner writes, by their offsets
    size = weight = 0
    for number, run in runs.items():
        if (source := sources[run.pack]) is not None:
            padding = -size % run.alignment
            parts += [Span.of_zeros(padding), source.part(run.source, run.size)]
            starts[number] = size + padding
            size, weight = size + padding + run.size, weight + run.weight
            if run.entry:
                words[starts[run.entry]] = starts[number]
    copied = Span.of_parts(parts)
    words[counter] = int.from_bytes(copied.read(counter, 8), "little") + weight
    parts, end = [], 0
    for offset, value in sorted(words.items()):
        parts += [copied.part(end, offset - end), Span.of_bytes(value.to_bytes(8, "little"))]
        end = offset + 8
    return Span.of_parts([*parts, copied.part(end)])
