"""Check a joiner without running it, and work out the fatbins that it would assemble.

A joiner is the small library that assembles a host library's containers (fatbins or HIP bundles)
at load time. It takes their bytes from "packs", the data files that add-ons install. An empty
"stand-in" is loaded in place of a pack that is not installed. A pack's "mark" is a hash of its
data, which appears in its file name and again after the data.
"""

from __future__ import annotations

import hashlib
import posixpath
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple, cast

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import Span, align_up
from wheelslim.verify.read import joiner_table as table
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.generated_libraries import LARGEST_PAGES, check_form, is_joiner
from wheelslim.verify.read.image import EXECUTABLE, WRITABLE, Image
from wheelslim.verify.read.joiner_table import ContainerRow, Head, PackRow, RunRow
from wheelslim.verify.read.library import read_image

# The SHA-256 of each committed build of the joiner's code.
BUILDS = {
    "x86-64": "3b77669c61158755b84ab9a94aa7c10b4d95cc67f272afe333c2defeb7c3e3cb",
    "aarch64": "67a5a74fd6cf7d0eef4712a1d1a046cfaf5135af1d6d58fbf4b1c9937675cb60",
}
_BUILD_SIZE = 0x2000
_JOIN_OFFSET = 0x100  # of the constructor, from the start of the build
_TABLE_DISTANCE = 0x12000  # from the start of the build
_STUB_SIZE = 16
# Under branch protection, a function that is called through a pointer must start with one of
# these: endbr64 on x86-64, and bti c or paciasp on aarch64.
_LANDING_PADS = {
    "x86-64": (b"\xf3\x0f\x1e\xfa",),
    "aarch64": (b"\x5f\x24\x03\xd5", b"\x3f\x23\x03\xd5"),
}
_PACK_NAME = re.compile(
    r"libpack-[0-9a-f]{12}-(?P<group>[\w-]+?)(-part\d+)?\.(?P<mark>\w{16})\.so\.1"
)
_SEARCH_PATH = ["$ORIGIN/packs", "$ORIGIN/stand-ins"]
_SMALLEST_PAGE = 2**12
_PAGE_SIZES = (_SMALLEST_PAGE, 2**14, 2**16)
_LONGEST_TEXT = 2**14
# Values of a symbol's st_info. The first three have global binding.
_OBJECT, _FUNCTION, _INDIRECT_FUNCTION = 0x11, 0x12, 0x1A
_WEAK_OBJECT, _WEAK_FUNCTION = 0x21, 0x22


class Exported(NamedTuple):
    """The fatbin or bundle that a library exports under a symbol."""

    data: Span  # starts with the container
    address: int  # in the library; a joiner may shift a fatbin from here by a multiple of 8


class Knowledge(NamedTuple):
    """What a joiner, the library that loads add-ons, records about them, such as their names."""

    addon_prefix: str  # how the add-ons' names start, as in demo_device_
    groups: list[str]  # the GPU groups that have an add-on, such as sm90
    gpu_nodes: list[str]  # the device files that show that a machine has a GPU
    cures: dict[str, str]  # by group, the sentence that says how to reinstall its add-on
    default_packs: set[str]  # the file names of the packs that an install without extras brings


class Joined(NamedTuple):
    """The files that an add-on loader would open, and the fatbins that it would assemble."""

    containers: dict[str, Exported]  # by symbol
    packs: list[str]  # the installed paths of the packs that it uses
    stand_ins: list[str]  # the installed paths of the stand-ins for the other packs
    knowledge: Knowledge


class _Import(NamedTuple):
    """A symbol that the dynamic linker must find in another library."""

    name: str
    info: int  # its binding and type


def check_mark(pack: tuple[str, Span]) -> None:
    """Check that the hash in a pack's file name is the hash of its data.

    A pack is an add-on's file of GPU code, and `pack` is its path and content. The hash must be
    right, because packs are chosen by it at load time, and `wheelslim check` uses it to detect
    damage.
    """
    path, file = pack
    stem, mark, *_ = posixpath.basename(path).split(".")
    (section,) = (s for s in read_image(file).sections if s.name == table.DATA_SECTION)
    digest = hashlib.sha256(stem.encode())
    for chunk in section.data.part(0, len(section.data) - len(mark)).chunks():
        digest.update(chunk)
    if not digest.hexdigest().startswith(mark):
        raise VerificationError("the hash in its file name does not match its data", member=path)


def read_joiner(path: str, installed: Mapping[str, Span]) -> Joined:
    """Return the fatbins that the joiner at `path` would assemble from the `installed` add-ons.

    Raises VerificationError if the joiner is malformed, or would load a file that it cannot use.
    """
    try:
        return _Reader(path, installed).read()
    except MalformedError as error:
        raise joiner_error(path, f"cannot be read: {error}") from error
    except OverflowError as error:
        raise joiner_error(path, "cannot be read: a number in its table is out of range") from error
    except LookupError as error:
        problem = "cannot be read: a section, relocation or table entry that it needs is missing"
        raise joiner_error(path, problem) from error


def joiner_error(path: str, problem: str) -> VerificationError:
    """Return an error about the joiner at `path`. `problem` continues the sentence."""
    return VerificationError(f"{path}, the library that loads the add-ons, {problem}")


class _Reader:
    """Reads the table of a joiner, the library that loads add-ons, as the joiner's C code does.

    It also checks everything that the C code assumes about the table.
    """

    def __init__(self, path: str, installed: Mapping[str, Span]) -> None:
        self._path = path
        self._installed = installed
        self._image = read_image(installed[path])
        check_form(posixpath.basename(path), self._image)
        self._dynamic = DynamicTables(self._image)
        sections = {section.name: section for section in self._image.sections}
        self._code = sections[".text"]
        self._address = sections[table.TABLE_SECTION].address
        self._table = self._image.bytes_from(self._address)
        self._head = Head(*self._table.unpack(table.HEAD))
        # Each check removes the pointers that it expects, so any that remain are unexpected.
        self._pointers = self._read_pointers()
        self._stored_runs: set[tuple[int, int]] = set()  # the pack and source of each run so far

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise joiner_error(self._path, problem)

    def _read_pointers(self) -> dict[int, int | _Import]:
        """Return the pointers that the relocations fill in, keyed by each pointer's own address.

        Each value is the pointer's target: an address in this library, or an imported symbol.
        """
        dynamic = self._dynamic
        pointers: dict[int, int | _Import] = {}
        for row in dynamic.relocations():
            if row.kind == dynamic.relative_kind:
                pointers[row.slot] = row.addend
                continue
            symbol = dynamic.symbol(row.symbol)
            is_pointer = row.kind == dynamic.absolute_kind and row.addend == 0
            self._require(is_pointer, "has a relocation of an unexpected type or addend")
            is_import = not symbol.section and not symbol.other
            self._require(is_import, "has a relocation whose symbol is not an ordinary import")
            pointers[row.slot] = _Import(dynamic.text(symbol.name_offset), symbol.info)
        return pointers

    def read(self) -> Joined:
        """Check the whole joiner, and return what it would assemble."""
        self._check_code()
        self._check_imports()
        self._check_head()
        self._joined = Joined({}, [], [], self._read_knowledge())
        self._check_room()
        sources: list[Span | None] = [self._own_data()]
        sources += [self._pack_data(number) for number in range(1, self._head.pack_count)]
        self._require(not self._pointers, "has more relocations than it should")
        containers = self._containers(sources)
        for symbol in self._dynamic.all_symbols():
            if symbol.section:
                name = self._dynamic.text(symbol.name_offset)
                is_found = self._dynamic.look_up(name) == symbol
                self._require(is_found, "defines a symbol that the dynamic linker would not find")
                self._joined.containers[name] = containers[symbol.info, symbol.value]
        return self._joined

    def _check_code(self) -> None:
        """Check that the joiner holds only the expected machine code.

        That is one tiny function for each fatbin, followed by the compiled C code that wheelslim
        ships.
        """
        text = self._code
        machine = self._image.machine
        count = self._head.container_count
        stubs_fit = 0 <= count * _STUB_SIZE <= len(text.data)
        self._require(stubs_fit, "has too little code for its number of fatbins")
        stubs = b"".join(_stub(machine, number, count) for number in range(count))
        code = self._image.bytes_from(text.address).read()
        digest = hashlib.sha256(code.removeprefix(stubs)).hexdigest()
        is_known = digest == BUILDS[machine] and len(code) == len(stubs) + _BUILD_SIZE
        self._require(is_known, "has code that differs from the build that wheelslim ships")

        mapping = self._image.mapping_at(text.address)
        fills_segment = mapping and mapping.flags & EXECUTABLE and mapping.memory_size == len(code)
        self._require(bool(fills_segment), "has code that does not fill its executable segment")
        build_address = text.address + len(stubs)
        finds_table = self._address == build_address + _TABLE_DISTANCE
        self._require(finds_table, "does not have its table where its code looks for it")
        # aarch64 needs its instructions aligned, and the build relies on that for its constants.
        self._require(text.address % _STUB_SIZE == 0, "has code at a misaligned address")

        self._check_constructor(build_address + _JOIN_OFFSET)
        # The joiner's ELF note turns branch protection on, so the build must be compiled for it.
        has_landing_pad = code.startswith(_LANDING_PADS[machine], len(stubs) + _JOIN_OFFSET)
        self._require(has_landing_pad, "has code that was built without branch protection")

    def _check_constructor(self, expected_address: int) -> None:
        """Check that .init_array has exactly one entry, which points at `expected_address`."""
        size = self._dynamic.values[Tag.INIT_ARRAYSZ]
        address = self._pointers.pop(self._dynamic.values[Tag.INIT_ARRAY])
        is_right = size == table.WORD.size and address == expected_address
        self._require(is_right, "would run the wrong constructors")

    def _check_imports(self) -> None:
        """Check that the joiner imports the functions that its code calls, in the right order."""
        expected = [_Import(name, _FUNCTION) for name in table.FUNCTIONS]
        expected += [_Import(name, _WEAK_FUNCTION) for name in table.OPTIONAL_FUNCTIONS]
        for number, function in enumerate(expected):
            slot = self._address + table.HEAD.size + table.WORD.size * number
            is_right = self._pointers.pop(slot) == function
            self._require(is_right, f"does not import {function.name} as its code expects")

    def _check_head(self) -> None:
        """Check the table's header, and the folders that are searched for the add-ons' files."""
        head = self._head
        self._require(head.magic == table.MAGIC, "has the wrong magic number in its table")
        self._require(not any(head.state), "has nonzero run-time state in its table's header")
        folder = posixpath.basename(posixpath.dirname(self._path))
        knows_folder = self._text(head.top_folder) == folder
        searches_packs = self._dynamic.search_path() == _SEARCH_PATH
        problem = "would search the wrong folders for the add-ons"
        self._require(knows_folder and searches_packs, problem)
        # Reading the two messages checks that they are there.
        self._text(head.no_addon_advice)
        self._text(head.no_sys_path_advice)

    def _read_knowledge(self) -> Knowledge:
        """Return the facts about add-ons that the table's header holds.

        `_check_pack_name` later fills in `cures` and `default_packs`.
        """
        head = self._head
        return Knowledge(
            addon_prefix=self._text(head.addon_prefix),
            groups=self._texts(head.groups),
            gpu_nodes=self._texts(head.gpu_nodes),
            cures={},
            default_packs=set(),
        )

    def _check_room(self) -> None:
        """Check the "room", the memory in which the joiner assembles the containers."""
        address = self._address + self._head.room
        size = self._head.room_size
        mapping = self._image.mappings[-1]
        # The room must start as zeros, since the joiner does not write a bundle's padding.
        zeros_start = mapping.address + mapping.file_size
        zeros_end = mapping.address + mapping.memory_size
        is_zero_filled = zeros_start <= address and address + size <= zeros_end
        # It must be whole pages, since the joiner makes it read-only afterwards.
        page = LARGEST_PAGES[self._image.machine]
        is_aligned = address % page == 0 and size % page == 0
        problem = "does not reserve whole pages of zero-filled memory for the fatbins"
        self._require(is_zero_filled and is_aligned, problem)
        # Joiners that load later look for this table at the start of a writable segment.
        holds_table = bool(mapping.flags & WRITABLE) and mapping.address == self._address
        self._require(holds_table, "does not have its table at the start of its writable memory")

    def _text(self, offset: int) -> str:
        """Return the string at `offset` in the table, which must not be empty."""
        text, terminator, _ = self._table.part(offset).peek(0, _LONGEST_TEXT).partition(b"\0")
        self._require(bool(text and terminator), "has an empty or unterminated string in its table")
        return text.decode(errors="replace")

    def _texts(self, offset: int) -> list[str]:
        """Return the strings of the list at `offset`, a list of offsets that ends with 0."""
        texts: list[str] = []
        while True:
            (text_offset,) = self._table.unpack(table.WORD, offset)
            if not text_offset:
                return texts
            texts.append(self._text(text_offset))
            offset += table.WORD.size

    def _pack_row(self, number: int) -> tuple[PackRow, int | _Import]:
        """Return the table's row for GPU code file `number`, and the target of its data pointer."""
        offset = self._head.packs + number * table.PACK.size
        row = PackRow(*self._table.unpack(table.PACK, offset))
        self._require(not any(row.state), "has nonzero run-time state for a file of GPU code")
        return row, self._pointers.pop(self._address + offset)

    def _own_data(self) -> Span:
        """Return the data that the joiner holds itself, such as the containers' headers."""
        row, target = self._pack_row(0)
        self._require(
            isinstance(target, int),
            "points at an imported symbol where it should point at its own data",
        )
        return self._image.bytes_from(cast(int, target)).part(0, row.size)

    def _pack_data(self, number: int) -> Span | None:
        """Return the GPU code in add-on file `number`, or None if that file is not installed."""
        row, target = self._pack_row(number)
        name = self._dynamic.texts(Tag.NEEDED)[number - 1]
        self._check_pack_name(row, name)
        symbol_name = f"__wheelslim_pack_{row.mark.decode()}"
        is_weak_import = target == _Import(symbol_name, _WEAK_OBJECT)
        self._require(is_weak_import, f"does not import the data of {name} as a weak symbol")
        path, image = self._load(name)
        symbol = DynamicTables(image).look_up(symbol_name)
        if not symbol and posixpath.dirname(path).endswith("/stand-ins"):
            self._joined.stand_ins.append(path)
            return None
        if not symbol or image.bytes_from(symbol.value).peek(row.size, len(row.mark)) != row.mark:
            raise VerificationError(f"the add-on file {path} is damaged, or from another build")
        # If the joiner has to search for the pack itself, it uses this address and not the symbol.
        is_where_expected = symbol.value == self._head.data_address
        self._require(is_where_expected, f"expects the data of {name} at the wrong address")
        self._joined.packs.append(path)
        return image.bytes_from(symbol.value).part(0, row.size)

    def _check_pack_name(self, row: PackRow, name: str) -> None:
        """Check that an add-on file's row in the table matches the file's name, and record the row.

        The joiner relies on file names to find these files, and to tell which add-ons are
        installed.
        """
        group = self._text(row.group)
        parts = _PACK_NAME.fullmatch(name)
        name_fits = parts and parts["group"] == group and parts["mark"].encode() == row.mark
        is_right = bool(name_fits) and self._text(row.name) == name
        self._require(is_right, f"lists the wrong name, GPU group or hash for {name}")
        knowledge = self._joined.knowledge
        cure = self._text(row.cure)
        self._require(group in knowledge.groups, f"lacks {group} in its list of GPU groups")
        is_same_cure = knowledge.cures.setdefault(group, cure) == cure
        self._require(is_same_cure, f"gives two different commands to reinstall the {group} add-on")
        if row.is_default:
            knowledge.default_packs.add(name)

    def _containers(self, sources: list[Span | None]) -> dict[tuple[int, int], Exported]:
        """Assemble each fatbin or HIP bundle.

        Each key is the (st_info, st_value) that a symbol must have to export that fatbin or bundle.
        """
        head = self._head
        found = {}
        free_from = head.room
        next_run = 0
        for number in range(head.container_count):
            offset = head.containers + number * table.CONTAINER.size
            row = ContainerRow(*self._table.unpack(table.CONTAINER, offset))
            follows_previous = row.start >= free_from and row.first_run == next_run
            self._require(follows_previous, "lists fatbins that overlap or are out of order")
            runs = self._runs_of(row)
            free_from = row.start + row.spare + _whole_size(runs)
            next_run = row.end_run
            address = self._address + row.start
            self._check_padding(runs, address)
            if row.spare:  # its stub chooses the address at load time
                key = (_INDIRECT_FUNCTION, self._code.address + number * _STUB_SIZE)
            else:
                key = (_OBJECT, address)
            found[key] = Exported(_lay_out(runs, row.counter, sources), address)
        all_fit = free_from <= head.room + head.room_size
        self._require(all_fit, "reserves too little memory for its fatbins")
        self._require(next_run == head.run_count, "miscounts the pieces of its fatbins")
        return found

    def _runs_of(self, row: ContainerRow) -> dict[int, RunRow]:
        """Check the byte ranges ("runs") that make up a fatbin, and return them by row number."""
        size = (row.end_run - row.first_run) * table.RUN.size
        rows = self._table.read(self._head.runs + row.first_run * table.RUN.size, size)
        runs = {
            number: RunRow(*fields)
            for number, fields in enumerate(table.RUN.iter_unpack(rows), row.first_run)
        }
        header = runs[row.first_run]
        has_header = header.pack == 0 and 0 <= row.counter <= header.size - table.WORD.size
        self._require(has_header, "does not hold the header of one of its fatbins")
        spares_pages = row.spare >= 0 and row.spare % _SMALLEST_PAGE == 0
        self._require(spares_pages, "pads a fatbin by a size that is not whole memory pages")
        if row.spare:
            has_glibc = "libc.so.6" in self._dynamic.texts(Tag.NEEDED)
            self._require(has_glibc, "uses indirect functions, but is not linked to glibc")
        for run in runs.values():
            self._check_run(run, runs, may_shift=bool(row.spare))
        return runs

    def _check_run(self, run: RunRow, runs: Mapping[int, RunRow], may_shift: bool) -> None:
        """Check `run`, one of the byte ranges that a fatbin or HIP bundle is assembled from.

        `may_shift` says that the fatbin's address depends on which add-ons are installed.
        """
        has_pack = 0 <= run.pack < self._head.pack_count
        self._require(has_pack, "takes a piece of a fatbin from a file that it does not list")
        self._require(not run.placed, "has nonzero run-time state for a piece of a fatbin")
        is_power_of_two = run.alignment > 0 and run.alignment.bit_count() == 1
        self._require(is_power_of_two, "gives a piece of a fatbin an invalid alignment")
        if may_shift:  # the start shifts by the sizes of absent runs, and must stay aligned
            keeps_alignment = run.size % 8 == 0 and run.alignment == 1
            self._require(keeps_alignment, "would misalign a fatbin if an add-on were absent")
        if run.entry:
            # The joiner writes to the entry. So the entry must come from the same pack, and must
            # be too small to be mapped read-only.
            entry = runs[run.entry]
            is_writable = entry.pack == run.pack and table.WORD.size <= entry.size < _SMALLEST_PAGE
            self._require(is_writable, "could not fill in an entry of a HIP bundle")

    def _check_padding(self, runs: Mapping[int, RunRow], address: int) -> None:
        """Check that each large piece of a fatbin has the same page offset on disk as in memory.

        Otherwise the piece could not be mapped, and every process would hold a copy of it. If
        several fatbins share one stored piece, only its first use is checked.
        """
        head = self._head
        largest_page = LARGEST_PAGES[self._image.machine]
        for run in runs.values():
            address = align_up(address, run.alignment)
            is_large = run.pack and run.size >= head.smallest_mapped
            if is_large and (run.pack, run.source) not in self._stored_runs:
                self._stored_runs.add((run.pack, run.source))
                distance = address - (head.data_address + run.source)
                pages = (page for page in _PAGE_SIZES if page <= min(largest_page, run.size // 2))
                can_be_mapped = all(distance % page == 0 for page in pages)
                problem = (
                    "could not map an add-on's code into memory, as that code's padding is wrong"
                )
                self._require(can_be_mapped, problem)
            address += run.size

    def _load(self, name: str) -> tuple[str, Image]:
        """Find and check the add-on file `name`. If it is not installed, use its empty stand-in."""
        paths = (posixpath.join(folder, name) for folder in self._dynamic.folders(self._path))
        path = next((path for path in paths if path in self._installed), None)
        if path is None:
            raise VerificationError(
                f"the dynamic linker would find neither the add-on file {name} nor the empty "
                "stand-in that the host wheel provides in case the add-on is not installed"
            )
        try:
            image = read_image(self._installed[path])
        except VerificationError as error:
            raise VerificationError(f"{name} would not load: {error}") from error
        check_form(name, image)
        if image.machine != self._image.machine:
            raise VerificationError(f"{path} is for another CPU architecture than {self._path}")
        if is_joiner(image) or Tag.NEEDED in dict(image.dynamic):
            raise VerificationError(f"{path} should hold only data, but it loads other libraries")
        return path, image


def _stub(machine: str, number: int, count: int) -> bytes:
    """Return the expected machine code of the stub for fatbin `number`, out of `count`.

    A stub is a tiny function that returns its fatbin's address. It passes its number to `start_of`,
    the function that directly follows the last stub.
    """
    ahead = (count - number) * _STUB_SIZE
    if machine == "x86-64":  # endbr64; mov $number, %edi; jmp; padding
        move = b"\xbf" + number.to_bytes(4, "little")
        jump = b"\xe9" + (ahead - 14).to_bytes(4, "little")
        return b"\xf3\x0f\x1e\xfa" + move + jump + b"\0\0"
    high, low = divmod(number, 2**16)  # bti c; mov w0, low; movk w0, high; b
    moves = 0x52800000 + 32 * low, 0x72A00000 + 32 * high
    return struct.pack("<4I", 0xD503245F, *moves, 0x14000000 + ahead // 4 - 3)


def _whole_size(runs: Mapping[int, RunRow]) -> int:
    """Return the size of a fatbin or HIP bundle if every add-on is installed."""
    size = 0
    for run in runs.values():
        size = align_up(size, run.alignment) + run.size
    return size


def _lay_out(runs: Mapping[int, RunRow], counter: int, sources: list[Span | None]) -> Span:
    """Assemble a fatbin or HIP bundle from `runs`, its byte ranges, as the joiner would.

    `sources` has the data of each add-on file, or None for a file that is not installed. Runs from
    such a file are left out. `counter` is the offset of the header field for the total size or the
    number of entries. Each included run adds its `weight` to that field.
    """
    parts: list[Span] = []
    starts: dict[int, int] = {}  # each run's offset in the container, by its number
    words: dict[int, int] = {}  # the values that the joiner writes, by their offsets
    size = weight = 0
    for number, run in runs.items():
        source = sources[run.pack]
        if source is None:
            continue
        start = starts[number] = align_up(size, run.alignment)
        parts += [Span.of_zeros(start - size), source.part(run.source, run.size)]
        size = start + run.size
        weight += run.weight
        if run.entry:
            words[starts[run.entry]] = start
    copied = Span.of_parts(parts)
    words[counter] = int.from_bytes(copied.read(counter, 8), "little") + weight
    return _with_words(copied, words)


def _with_words(data: Span, words: Mapping[int, int]) -> Span:
    """Return `data` with a 64-bit value written at each of the given offsets."""
    parts = []
    end = 0
    for offset, value in sorted(words.items()):
        parts += [data.part(end, offset - end), Span.of_bytes(value.to_bytes(8, "little"))]
        end = offset + 8
    return Span.of_parts([*parts, data.part(end)])
