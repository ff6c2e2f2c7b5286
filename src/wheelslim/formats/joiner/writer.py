"""Write a host library's joiner: the small library that assembles its fatbins at load time.

The joiner takes the slices from "packs", the files that add-ons install. Each pack has a label,
such as sm90. The host wheel has an empty "stand-in" for each pack, which is loaded if that pack is
absent.
"""

from __future__ import annotations

import hashlib
import json
import re
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

from wheelslim.formats.binary import Binary
from wheelslim.formats.elf import dynamic as tags
from wheelslim.formats.elf import tables as elf
from wheelslim.formats.elf.builder import WRITABLE, LibraryBuilder, segment_of
from wheelslim.formats.elf.detach import ABSOLUTE_RELOCATIONS, add_string
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.tables import Section, Segment
from wheelslim.formats.joiner import table
from wheelslim.formats.joiner.arrangement import Arrangement, Placed
from wheelslim.formats.joiner.pack import Pack, data_address, symbol_of, write_pack
from wheelslim.formats.joiner.table import CONTAINER, HEAD, PACK, RUN
from wheelslim.support.spans import Piece, align_up

# A machine that has one of these device files has a GPU: NVIDIA's, one under WSL, or AMD's.
GPU_NODES = ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg", "/dev/kfd")

_LABEL = re.compile(r"[\w-]{1,40}", re.ASCII)
_GLIBC = "libc.so.6"
_ANY_LIBC = re.compile(r"libc\.(so|musl-).*")
_BUILDS = {elf.EM_X86_64: "x86_64.bin", elf.EM_AARCH64: "aarch64.bin"}
_RELATIVE_RELOCATIONS = {elf.EM_X86_64: 8, elf.EM_AARCH64: 1027}
_JOIN_OFFSET, _TABLE_GAP = 0x100, 0x10000  # as in joiner.ld
_TRAMPOLINE_SIZE = 16
_SEGMENTS = 7
_RELATIVE_COUNT = 2  # relative relocations: for the joiner's own data, and for its constructor
_GLOBAL_FUNCTION, _GLOBAL_INDIRECT, _WEAK_FUNCTION, _WEAK_OBJECT = 0x12, 0x1A, 0x22, 0x21
_SHT_INIT_ARRAY, _ABI_GNU = 14, 3
_DT_RELASZ, _DT_RELAENT, _DT_INIT_ARRAY, _DT_INIT_ARRAYSZ = 8, 9, 25, 27


class ReleaseFacts(NamedTuple):
    """The facts about a release's add-ons that each joiner needs at load time.

    A joiner is the small library that reassembles one host library's fatbins from the add-ons.
    """

    folder: str  # the top-level folder of joiners and packs, such as demo.device
    addon_prefix: str  # how the add-ons' .dist-info folders start, such as demo_device_
    cures: Mapping[str, str]  # for each group, a sentence that says how to install it again
    default: Collection[str]  # the groups that an install without extras brings
    no_addon_advice: str  # printed on a machine that has a GPU and no add-on
    no_sys_path_advice: str  # printed if a default group is absent and sys.path is unreadable
    gpu_nodes: Sequence[str] = GPU_NODES


class Joiner:
    """The small library that reassembles one host library's fatbins from add-ons at load time.

    `packs` has the add-on files that it reads, by a label such as sm90. `library` identifies the
    host library, and must be the same in every release and for every Python version.
    """

    def __init__(
        self, host: Binary, library: str, containers: Sequence[Placed], release: ReleaseFacts
    ) -> None:
        assert isinstance(host, Elf)
        self.host = host
        self.release = release
        # Shifting a fatbin needs an indirect function (IFUNC), which only glibc supports.
        self.arrangement = Arrangement(containers, host.page_size, may_shift=_GLIBC in host.needed)
        self.packs: dict[str, Pack] = {}
        for label, data in self.arrangement.pack_data.items():
            if label is None:
                continue
            if not _LABEL.fullmatch(label):
                raise ValueError(f"{label!r} is not a valid pack label")
            self.packs[label] = write_pack(host, library, label, data.pieces)
        self._targets = _targets_by_label(containers)

    def write(self, soname: str, renamed: Mapping[str, str] | None = None) -> list[Piece]:
        """Return the joiner's file. `renamed` maps each container's symbol to a new name."""
        symbols = self.arrangement.symbols
        if renamed:
            symbols = {renamed[symbol]: number for symbol, number in symbols.items()}
        # The index is for `show`, which needs to know more than the joiner does.
        packs = [[label, pack.name, self._targets[label]] for label, pack in self.packs.items()]
        index = json.dumps({"symbols": symbols, "packs": packs}).encode()
        return _Library(self, symbols).write(soname, index)


def _targets_by_label(containers: Sequence[Placed]) -> dict[str | None, list[str]]:
    """Return the targets in each add-on file, such as sm_90 and sm_90a, by that file's label."""
    targets: dict[str | None, set[str]] = {}
    for separated, labels in containers:
        for slice_, label in zip(separated.container.slices, labels, strict=True):
            targets.setdefault(label, set()).add(slice_.label)
    return {label: sorted(names) for label, names in targets.items()}


def _trampoline(machine: int, number: int, distance: int) -> bytes:
    """Return the machine code of a trampoline that jumps to `start_of(number)` in joiner.c.

    `distance` is the number of bytes from the start of the trampoline to that function.
    """
    if machine == elf.EM_X86_64:  # endbr64; mov $number, %edi; jmp
        return struct.pack("<5sIBi2x", b"\xf3\x0f\x1e\xfa\xbf", number, 0xE9, distance - 14)
    high, low = divmod(number, 2**16)  # bti c; mov w0, low; movk w0, high; b
    words = 0x52800000 | low << 5, 0x72A00000 | high << 5, 0x14000000 | (distance - 12) // 4
    return struct.pack("<4I", 0xD503245F, *words)


class _Texts:
    """The strings and lists at the end of the table for reassembling fatbins.

    `start` is the offset in the table at which they begin.
    """

    def __init__(self, start: int) -> None:
        self.data = bytearray()
        self._start = start

    def add(self, text: str) -> int:
        """Append a string, and return its offset in the table."""
        return self._start + add_string(self.data, text.encode())

    def add_list(self, texts: Iterable[str]) -> int:
        """Append strings and a zero-terminated list of their offsets. Returns the list's offset."""
        distances = [self.add(text) for text in texts]
        self.data += bytes(-len(self.data) % 8)
        start = self._start + len(self.data)
        self.data += struct.pack(f"<{len(distances)}q8x", *distances)
        return start


class _Library:
    """Builds the joiner, the shared library that reassembles fatbins at load time.

    The joiner has three parts: precompiled code, a table that tells the code what to assemble, and
    the "room". The room is the zero-filled memory in which the fatbins are assembled.
    """

    def __init__(self, joiner: Joiner, symbols: Mapping[str, int]) -> None:
        self._host = joiner.host
        self._release = joiner.release
        self._arrangement = joiner.arrangement
        self._packs = joiner.packs
        self._symbols = symbols
        self._machine = self._host.tables.header.machine
        self._builder = LibraryBuilder(self._host.tables, _SEGMENTS)
        self._undefined = dict.fromkeys(table.LIBC_FUNCTIONS, _GLOBAL_FUNCTION)
        self._undefined |= dict.fromkeys(table.OPTIONAL_FUNCTIONS, _WEAK_FUNCTION)
        # The symbol whose address the loader writes at each of these offsets in the table.
        self._imports = {HEAD.size + 8 * n: name for n, name in enumerate(self._undefined)}
        self._first_pack = HEAD.size + 8 * len(self._imports)
        for number, pack in enumerate(self._packs.values(), 1):
            self._imports[self._first_pack + number * PACK.size] = symbol_of(pack.mark)
            self._undefined[symbol_of(pack.mark)] = _WEAK_OBJECT

    def write(self, soname: str, index: bytes) -> list[Piece]:
        """Return the library's file. `index` is the JSON that `reader.py` reads."""
        builder = self._builder
        page = self._host.page_size

        # The read-only segment. The relocations are filled in once all addresses are known.
        entries = self._name_entries(soname)
        entries += builder.add_symbol_tables(list(self._symbols), self._undefined)
        blank = [bytes(tags.RELA.size * (len(self._imports) + _RELATIVE_COUNT))]
        rela = builder.add(
            ".rela.dyn", elf.SHT_RELA, blank, link=builder.symbols_index, entry_size=tags.RELA.size
        )
        builder.add(table.INDEX_SECTION, elf.SHT_PROGBITS, [index])
        own_data = self._arrangement.pack_data[None].pieces
        data = builder.add(table.DATA_SECTION, elf.SHT_PROGBITS, own_data)

        # The executable segment.
        builder.shift = page
        trampolines, code = self._code()
        executable = elf.SHF_ALLOC | elf.SHF_EXECINSTR
        text = builder.add(
            ".text",
            elf.SHT_PROGBITS,
            [trampolines, code],
            flags=executable,
            alignment=_TRAMPOLINE_SIZE,
        )

        # The writable segment, which starts with the table and ends with the room.
        builder.shift += _TABLE_GAP
        writable = elf.SHF_ALLOC | elf.SHF_WRITE
        rows = builder.add(table.TABLE_SECTION, elf.SHT_PROGBITS, self._table(0), flags=writable)
        init = builder.add(".init_array", _SHT_INIT_ARRAY, [bytes(8)], flags=writable, entry_size=8)
        entries += [
            (tags.DT_RELA, rela.address),
            (_DT_RELASZ, rela.size),
            (_DT_RELAENT, tags.RELA.size),
            (_DT_INIT_ARRAY, init.address),
            (_DT_INIT_ARRAYSZ, init.size),
        ]
        dynamic = builder.add_dynamic(entries)
        bss_start = dynamic.address + dynamic.size
        room = align_up(bss_start, page)
        bss_end = room + align_up(self._arrangement.room_size, page)
        bss = builder.add(".bss", elf.SHT_NOBITS, [], flags=writable, size=bss_end - bss_start)

        # Fill in whatever depends on the addresses.
        builder.fill(rows, self._table(room - rows.address))
        constructor = text.address + len(trampolines) + _JOIN_OFFSET
        relative = {rows.address + self._first_pack: data.address, init.address: constructor}
        builder.fill(rela, self._relocations(rows.address, relative))
        self._define_containers(text, bss, room)
        writable_segment = segment_of(elf.PT_LOAD, WRITABLE, rows, page)._replace(
            file_size=bss_start - rows.address, memory_size=bss_end - rows.address
        )
        segments = [
            Segment(elf.PT_LOAD, elf.PF_R, 0, 0, 0, data.end, data.end, page),
            segment_of(elf.PT_LOAD, elf.PF_R | elf.PF_X, text, page),
            writable_segment,
            *builder.usual_segments(dynamic),
        ]
        builder.add_names()
        return builder.finish(segments, abi=_ABI_GNU)

    def _name_entries(self, soname: str) -> list[tuple[int, int]]:
        """Return the DT_NEEDED, DT_RUNPATH and DT_SONAME entries.

        DT_NEEDED names the same libc as the host library does. The loader then initialises libc
        before this library.
        """
        needed = [pack.name for pack in self._packs.values()]
        needed += filter(_ANY_LIBC.fullmatch, self._host.needed)
        path = f"$ORIGIN/{table.PACK_FOLDER}:$ORIGIN/{table.STAND_IN_FOLDER}"
        texts = [(tags.DT_NEEDED, name) for name in needed]
        texts += [(tags.DT_RUNPATH, path), (tags.DT_SONAME, soname)]
        return [(tag, self._builder.string(text)) for tag, text in texts]

    def _code(self) -> tuple[bytes, bytes]:
        """Return the two parts of the .text section: the trampolines, and the compiled joiner.c.

        There is one trampoline for each fatbin or HIP bundle. The dynamic linker may call it to
        get that container's address.
        """
        count = len(self._arrangement.containers)
        trampolines = (
            _trampoline(self._machine, n, (count - n) * _TRAMPOLINE_SIZE) for n in range(count)
        )
        build = files("wheelslim.formats.joiner") / _BUILDS[self._machine]
        return b"".join(trampolines), build.read_bytes()

    def _table(self, room: int) -> list[Piece]:
        """Return the table that tells the precompiled code how to reassemble each fatbin.

        `room` is the distance from the table's start to the memory that receives the fatbins.
        """
        arrangement = self._arrangement
        release = self._release
        runs = self._first_pack + PACK.size * len(arrangement.pack_data)
        containers = runs + RUN.size * len(arrangement.runs)
        texts = _Texts(containers + CONTAINER.size * len(arrangement.containers))
        packs = [table.PackRow(arrangement.pack_data[None].size)]
        packs += [self._pack_row(label, texts) for label in self._packs]
        head = table.Head(
            magic=table.MAGIC,
            package=hashlib.sha256(release.no_addon_advice.encode()).digest()[:8],
            packs=self._first_pack,
            pack_count=len(packs),
            runs=runs,
            run_count=len(arrangement.runs),
            containers=containers,
            container_count=len(arrangement.containers),
            room=room,
            room_size=align_up(arrangement.room_size, self._host.page_size),
            smallest_mapped=arrangement.smallest_mapped,
            data_address=data_address(self._host),
            top_folder=texts.add(release.folder),
            addon_prefix=texts.add(release.addon_prefix),
            groups=texts.add_list(release.cures),
            gpu_nodes=texts.add_list(release.gpu_nodes),
            no_addon_advice=texts.add(release.no_addon_advice),
            no_sys_path_advice=texts.add(release.no_sys_path_advice),
        )
        rows = [HEAD.pack(*head).ljust(self._first_pack, b"\0")]
        rows += [PACK.pack(*row) for row in packs]
        rows += [RUN.pack(*row) for row in arrangement.runs]
        rows += [CONTAINER.pack(room + start, *rest) for start, *rest in arrangement.containers]
        return [b"".join(rows), bytes(texts.data)]

    def _pack_row(self, label: str, texts: _Texts) -> table.PackRow:
        pack = self._packs[label]
        group = table.group_of(label)
        return table.PackRow(
            size=self._arrangement.pack_data[label].size,
            name=texts.add(pack.name),
            group=texts.add(group),
            cure=texts.add(self._release.cures[group]),
            is_default=group in self._release.default,
            mark=pack.mark.encode(),
        )

    def _relocations(self, start: int, relative: Mapping[int, int]) -> list[Piece]:
        """Return the content of .rela.dyn.

        It relocates each pointer in `relative`. It also makes the loader write the address of each
        imported symbol into the table for reassembling fatbins, which lies at `start`.
        """
        rows = [(slot, _RELATIVE_RELOCATIONS[self._machine], to) for slot, to in relative.items()]
        for distance, name in self._imports.items():
            info = self._builder.symbol_numbers[name] << 32 | ABSOLUTE_RELOCATIONS[self._machine]
            rows.append((start + distance, info, 0))
        return [tags.RELA.pack(*row) for row in rows]

    def _define_containers(self, text: Section, bss: Section, room: int) -> None:
        """Define the symbol by which the host library finds each fatbin or bundle.

        The symbol is an indirect function (IFUNC) if the fatbin's start may shift at load time.
        Otherwise it has a fixed address.
        """
        for symbol, number in self._symbols.items():
            row = self._arrangement.containers[number]
            if row.spare:
                trampoline = text.address + number * _TRAMPOLINE_SIZE
                self._builder.define(symbol, _GLOBAL_INDIRECT, text, trampoline, _TRAMPOLINE_SIZE)
            else:
                self._builder.define(symbol, elf.GLOBAL_OBJECT, bss, room + row.start, 0)
