"""Work out what a joiner lays out from the installed packs, and check the form of these files."""

from __future__ import annotations

import hashlib
import posixpath
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple, cast

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.image import EXECUTABLE, WRITABLE, Image, SectionView
from wheelslim.verify.read.library import read_image

# The SHA-256 of each committed build of the joiner's code.
BUILDS = {
    "x86-64": "3b77669c61158755b84ab9a94aa7c10b4d95cc67f272afe333c2defeb7c3e3cb",
    "aarch64": "67a5a74fd6cf7d0eef4712a1d1a046cfaf5135af1d6d58fbf4b1c9937675cb60",
}
_PAGES = {"x86-64": 2**12, "aarch64": 2**16}
# What a function that is called through a pointer may start with: endbr64, or bti c or paciasp.
_LANDING_PADS = {
    "x86-64": (b"\xf3\x0f\x1e\xfa",),
    "aarch64": (b"\x5f\x24\x03\xd5", b"\x3f\x23\x03\xd5"),
}
# Version 1 in both places, the System V or GNU ABI, no flags, and rows of the usual sizes.
_PLAIN_HEADER = re.compile(
    rb"\x7fELF\x02\x01\x01[\0\x03]\0{8}\x03\0..\x01\0{3}.{24}\0{4}\x40\0\x38\0..\x40\0", re.DOTALL
)
_READABLE = 0x4
_TABLE_SECTION, _DATA_SECTION = ".wheelslim.table", ".wheelslim.data"
_BUILD_SIZE, _JOIN_OFFSET, _TABLE_DISTANCE, _STUB_SIZE = 0x2000, 0x100, 0x12000, 16
# The functions whose addresses follow the table's head. A process may lack the optional ones.
_FUNCTIONS = (
    *("access", "asprintf", "calloc", "close", "closedir", "dl_iterate_phdr", "dprintf", "free"),
    *("getenv", "getpagesize", "memcmp", "memcpy", "mmap", "mprotect", "munmap", "open"),
    *(
        "opendir",
        "pread",
        "readdir",
        "readlink",
        "realpath",
        "strcspn",
        "strlen",
        "strncmp",
        "strstr",
    ),
)
_OPTIONAL_FUNCTIONS = (
    *("secure_getenv", "PyThreadState_GetUnchecked", "_PyThreadState_UncheckedGet"),
    *("PyGILState_GetThisThreadState", "PySys_GetObject", "PyList_Size", "PyList_GetItem"),
    *("PyList_GetItemRef", "PyUnicode_EncodeFSDefault", "PyBytes_AsString", "Py_IncRef"),
    *("Py_DecRef", "PyErr_Clear", "PyErr_Fetch", "PyErr_Restore"),
)
_MAGIC = b"joiner/2"
_HEAD, _PACK = struct.Struct("<8s8x24s16q"), struct.Struct("<8s5q16s40s")
_RUN, _CONTAINER, _WORD = struct.Struct("<7q"), struct.Struct("<5q"), struct.Struct("<q")
_PACK_NAME = re.compile(
    r"libpack-[0-9a-f]{12}-(?P<group>[\w-]+?)(-part\d+)?\.(?P<mark>\w{16})\.so\.1"
)
_SMALLEST_PAGE, _LONGEST_TEXT = 2**12, 2**14
_PAGE_SIZES = (_SMALLEST_PAGE, 2**14, 2**16)
_OBJECT, _FUNCTION, _INDIRECT_FUNCTION = 0x11, 0x12, 0x1A  # all global
_WEAK_OBJECT, _WEAK_FUNCTION = 0x21, 0x22
_PASSIVE_TAGS = {Tag.NEEDED, Tag.RUNPATH, Tag.SONAME, Tag.GNU_HASH}
_PASSIVE_TAGS |= {Tag.STRTAB, Tag.STRSZ, Tag.SYMTAB, Tag.SYMENT}
_JOINER_TAGS = {Tag.RELA, Tag.RELASZ, Tag.RELAENT, Tag.INIT_ARRAY, Tag.INIT_ARRAYSZ}


class Exported(NamedTuple):
    """What a library's symbol leads to."""

    data: Span  # starts with the container
    address: int  # in the library; a joiner may add a multiple of 8 to a fatbin's


class Knowledge(NamedTuple):
    """What a joiner knows of its release, by which it seeks add-ons and reports their lack."""

    addon_prefix: str
    groups: list[str]
    gpu_nodes: list[str]
    cures: dict[str, str]  # by group
    default_packs: set[str]  # the file names of those that a plain install is to bring


class Joined(NamedTuple):
    """What a joiner lays out."""

    containers: dict[str, Exported]  # by symbol
    packs: list[str]  # the installed paths of those that it uses
    stand_ins: list[str]  # of those that are loaded in place of the others
    knowledge: Knowledge


class _Head(NamedTuple):
    magic: bytes
    state: bytes  # which the joiner fills in
    packs: int
    pack_count: int
    runs: int
    run_count: int
    containers: int
    container_count: int
    room: int
    room_size: int
    smallest_mapped: int
    data_address: int
    top_folder: int
    addon_prefix: int
    groups: int
    gpu_nodes: int
    no_addon_advice: int
    no_sys_path_advice: int


class _Pack(NamedTuple):
    linked: bytes  # which the loader fills in
    size: int
    name: int
    group: int
    cure: int
    is_default: int
    mark: bytes
    state: bytes  # which the joiner fills in


class _Run(NamedTuple):
    pack: int
    source: int
    size: int
    alignment: int
    weight: int
    entry: int
    placed: int  # which the joiner fills in


class _Container(NamedTuple):
    start: int
    spare: int
    counter: int
    first_run: int
    end_run: int


class _Import(NamedTuple):
    """A symbol that the loader is to find in another library."""

    name: str
    info: int  # its binding and type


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


def check_mark(pack: tuple[str, Span]) -> None:
    """Raise unless the mark of a pack, given as its path and its file, is a hash of its data.

    A joiner takes any pack with the right mark, and `check` finds damage by it.
    """
    path, file = pack
    stem, mark, *_ = posixpath.basename(path).split(".")
    (section,) = (s for s in read_image(file).sections if s.name == _DATA_SECTION)
    digest = hashlib.sha256(stem.encode())
    for chunk in section.data.part(0, len(section.data) - len(mark)).chunks():
        digest.update(chunk)
    if not digest.hexdigest().startswith(mark):
        raise VerificationError("its mark is no hash of its data", member=path)


def read_joiner(path: str, installed: Mapping[str, Span]) -> Joined:
    """Raise if the joiner installed at `path` is unsound, or finds a pack that it cannot use."""
    try:
        return _Reader(path, installed).read()
    except (MalformedError, LookupError) as error:
        why = error if isinstance(error, MalformedError) else "its table names what is not there"
        raise VerificationError(f"the joiner {path} cannot be read: {why}") from error


class _Reader:
    """Follows the joiner's table as its code does, and checks all that the code takes on trust."""

    def __init__(self, path: str, installed: Mapping[str, Span]) -> None:
        self._path, self._installed = path, installed
        self._image = image = read_image(installed[path])
        check_form(posixpath.basename(path), image)
        self._tables = DynamicTables(image)
        sections = {section.name: section for section in image.sections}
        self._code, self._address = sections[".text"], sections[_TABLE_SECTION].address
        self._table = image.bytes_from(self._address)
        self._head = _Head(*self._table.unpack(_HEAD))
        self._pointers = self._read_pointers()
        self._stored_runs: set[tuple[int, int]] = set()  # the pack and source of those seen so far

    def _require(self, condition: bool, what: str) -> None:
        if not condition:
            raise VerificationError(f"the joiner {self._path} has unexpected {what}")

    def _read_pointers(self) -> dict[int, int | _Import]:
        """Return what the loader puts in each slot: an address in the joiner, or an import's."""
        tables = self._tables
        pointers: dict[int, int | _Import] = {}
        for row in tables.relocations():
            if row.kind == tables.relative_kind:
                pointers[row.slot] = row.addend
                continue
            symbol = tables.symbol(row.symbol)
            is_plain = (row.kind, row.addend) == (tables.absolute_kind, 0)
            self._require(is_plain, "slots")
            self._require(not symbol.section and not symbol.other, "imports")
            pointers[row.slot] = _Import(tables.text(symbol.name_offset), symbol.info)
        return pointers

    def read(self) -> Joined:
        self._check_code(self._code)
        self._check_imports()
        self._check_head()
        self._joined = Joined({}, [], [], self._read_knowledge())
        self._check_room()
        sources = [self._own_data(), *map(self._pack_data, range(1, self._head.pack_count))]
        self._require(not self._pointers, "slots")
        found = self._containers(sources)
        for symbol in self._tables.all_symbols():
            if symbol.section:
                name = self._tables.text(symbol.name_offset)
                self._require(self._tables.look_up(name) == symbol, "symbols")
                self._joined.containers[name] = found[symbol.info, symbol.value]
        return self._joined

    def _check_code(self, text: SectionView) -> None:
        """Check that the code is one stub per container plus the known build of the joiner, and
        that the constructor calls that build."""
        machine, values = self._image.machine, self._tables.values
        count = self._head.container_count
        self._require(0 <= count * _STUB_SIZE <= len(text.data), "code")
        stubs = b"".join(_stub(machine, number, count) for number in range(count))
        code, build = self._image.bytes_from(text.address).read(), text.address + len(stubs)
        mapping = self._image.mapping_at(text.address)
        is_all = mapping and mapping.flags & EXECUTABLE and mapping.memory_size == len(code)
        digest = hashlib.sha256(code.removeprefix(stubs)).hexdigest()
        is_ours = digest == BUILDS[machine] and len(code) == len(stubs) + _BUILD_SIZE
        self._require(bool(is_all) and is_ours and self._address == build + _TABLE_DISTANCE, "code")
        # aarch64 needs its instructions aligned, and the build counts on that for its constants.
        self._require(not text.address % _STUB_SIZE, "code")
        constructor = values[Tag.INIT_ARRAYSZ], self._pointers.pop(values[Tag.INIT_ARRAY])
        self._require(constructor == (8, build + _JOIN_OFFSET), "constructors")
        # The joiner's note turns branch protection on, which the build has to be compiled for.
        has_landing_pad = code.startswith(_LANDING_PADS[machine], len(stubs) + _JOIN_OFFSET)
        self._require(has_landing_pad, "code without branch protection")

    def _check_imports(self) -> None:
        wanted = [_Import(name, _FUNCTION) for name in _FUNCTIONS]
        wanted += [_Import(name, _WEAK_FUNCTION) for name in _OPTIONAL_FUNCTIONS]
        for number, function in enumerate(wanted):
            slot = self._address + _HEAD.size + _WORD.size * number
            self._require(self._pointers.pop(slot) == function, "imports")

    def _check_head(self) -> None:
        head = self._head
        self._require(head.magic == _MAGIC and not any(head.state), "history")
        folder = posixpath.basename(posixpath.dirname(self._path))
        self._require(self._text(head.top_folder) == folder, "folders")
        self._require(
            self._tables.search_path() == ["$ORIGIN/packs", "$ORIGIN/stand-ins"], "folders"
        )
        self._text(head.no_addon_advice)
        self._text(head.no_sys_path_advice)

    def _read_knowledge(self) -> Knowledge:
        """Return what the table's head knows. The rest is added as the packs are read."""
        head = self._head
        groups, nodes = self._texts(head.groups), self._texts(head.gpu_nodes)
        return Knowledge(self._text(head.addon_prefix), groups, nodes, {}, set())

    def _check_room(self) -> None:
        """The room is made read-only by whole pages, and its zeros are a bundle's padding."""
        address, size = self._address + self._head.room, self._head.room_size
        mapping = self._image.mappings[-1]
        zeros = mapping.address + mapping.file_size, mapping.address + mapping.memory_size
        is_inside = zeros[0] <= address and address + size <= zeros[1]
        is_aligned = not (address | size) % _PAGES[self._image.machine]
        # Later joiners look for the table at the start of a writable segment.
        holds_table = mapping.flags & WRITABLE and mapping.address == self._address
        self._require(is_inside and is_aligned and bool(holds_table), "memory")

    def _text(self, distance: int) -> str:
        """Return a string in the table. None of them may be empty."""
        text, terminator, _ = self._table.part(distance).peek(0, _LONGEST_TEXT).partition(b"\0")
        self._require(bool(text and terminator), "texts")
        return text.decode(errors="replace")

    def _texts(self, distance: int) -> list[str]:
        """Return the strings of a list in the table, which ends with a zero."""
        texts = []
        while item := self._table.unpack(_WORD, distance)[0]:
            texts.append(self._text(item))
            distance += _WORD.size
        return texts

    def _pack_row(self, number: int) -> tuple[_Pack, int | _Import]:
        """Return a pack's row, and what the loader puts at its start."""
        distance = self._head.packs + number * _PACK.size
        row = _Pack(*self._table.unpack(_PACK, distance))
        self._require(not any(row.state), "packs")
        return row, self._pointers.pop(self._address + distance)

    def _own_data(self) -> Span:
        row, target = self._pack_row(0)
        self._require(isinstance(target, int), "packs")
        return self._image.bytes_from(cast(int, target)).part(0, row.size)

    def _pack_data(self, number: int) -> Span | None:
        """Return the data of a pack, or None if its stand-in is loaded."""
        row, target = self._pack_row(number)
        name = self._tables.texts(Tag.NEEDED)[number - 1]
        self._check_pack_name(row, name)
        symbol_name = f"__wheelslim_pack_{row.mark.decode()}"
        self._require(target == _Import(symbol_name, _WEAK_OBJECT), "packs")
        path, image = self._load(name)
        symbol = DynamicTables(image).look_up(symbol_name)
        if not symbol and posixpath.dirname(path).endswith("/stand-ins"):
            self._joined.stand_ins.append(path)
            return None
        if not symbol or image.bytes_from(symbol.value).peek(row.size, len(row.mark)) != row.mark:
            raise VerificationError(f"the pack {path} is damaged, or from another build")
        # In another folder, the joiner finds the data by this address and not by the symbol.
        self._require(symbol.value == self._head.data_address, "addresses")
        self._joined.packs.append(path)
        return image.bytes_from(symbol.value).part(0, row.size)

    def _check_pack_name(self, row: _Pack, name: str) -> None:
        """The joiner seeks a pack by its name, and tells by names which add-ons are installed."""
        group = self._text(row.group)
        parts = _PACK_NAME.fullmatch(name)
        is_named_so = parts and (parts["group"], parts["mark"].encode()) == (group, row.mark)
        self._require(bool(is_named_so) and self._text(row.name) == name, "names")
        knowledge, cure = self._joined.knowledge, self._text(row.cure)
        self._require(group in knowledge.groups, "names")
        self._require(knowledge.cures.setdefault(group, cure) == cure, "texts")
        if row.is_default:
            knowledge.default_packs.add(name)

    def _containers(self, sources: list[Span | None]) -> dict[tuple[int, int], Exported]:
        """Return each container, by the kind and the value of the symbols that lead to it."""
        head, found = self._head, {}
        free_from, next_run = head.room, 0
        for number in range(head.container_count):
            distance = head.containers + number * _CONTAINER.size
            row = _Container(*self._table.unpack(_CONTAINER, distance))
            self._require(row.start >= free_from and row.first_run == next_run, "containers")
            runs = self._runs_of(row)
            free_from = row.start + row.spare + _whole_size(runs)
            next_run = row.end_run
            address = self._address + row.start
            self._check_padding(runs, address)
            key = (_OBJECT, address)
            if row.spare:
                key = (_INDIRECT_FUNCTION, self._code.address + number * _STUB_SIZE)
            found[key] = Exported(_lay_out(runs, row.counter, sources), address)
        self._require(free_from <= head.room + head.room_size, "containers")
        self._require(next_run == head.run_count, "runs")
        return found

    def _runs_of(self, row: _Container) -> dict[int, _Run]:
        """Return the runs of a container, by their numbers."""
        size = (row.end_run - row.first_run) * _RUN.size
        rows = self._table.read(self._head.runs + row.first_run * _RUN.size, size)
        runs = dict(enumerate(map(_Run._make, _RUN.iter_unpack(rows)), row.first_run))
        header = runs[row.first_run]
        self._require(header.pack == 0 and 0 <= row.counter <= header.size - 8, "containers")
        self._require(row.spare >= 0 and not row.spare % _SMALLEST_PAGE, "containers")
        # musl has no indirect functions.
        self._require(not row.spare or "libc.so.6" in self._tables.texts(Tag.NEEDED), "containers")
        for run in runs.values():
            self._require(0 <= run.pack < self._head.pack_count and not run.placed, "runs")
            self._require(run.alignment > 0 and run.alignment.bit_count() == 1, "runs")
            if row.spare:  # whatever is absent, the start has to stay aligned
                self._require((run.size % 8, run.alignment) == (0, 1), "runs")
            if run.entry:  # it is written to, so it has to be there, and must not be mapped
                entry = runs[run.entry]
                self._require(entry.pack == run.pack and 8 <= entry.size < _SMALLEST_PAGE, "runs")
        return runs

    def _check_padding(self, runs: Mapping[int, _Run], address: int) -> None:
        """Check that each large run has the same offset in a page in its pack as in its container.

        Otherwise every process would hold a copy of it. Equal runs are stored once, for the first.
        """
        head, largest_page = self._head, _PAGES[self._image.machine]
        for run in runs.values():
            address += -address % run.alignment
            is_large = run.pack and run.size >= head.smallest_mapped
            if is_large and (run.pack, run.source) not in self._stored_runs:
                self._stored_runs.add((run.pack, run.source))
                distance = address - (head.data_address + run.source)
                pages = (page for page in _PAGE_SIZES if page <= min(largest_page, run.size // 2))
                self._require(not any(distance % page for page in pages), "padding in a pack")
            address += run.size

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


def _whole_size(runs: Mapping[int, _Run]) -> int:
    size = 0
    for run in runs.values():
        size += -size % run.alignment + run.size
    return size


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
