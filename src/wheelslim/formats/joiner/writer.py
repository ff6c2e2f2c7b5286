"""Write a host library's joiner, with a pack and a stand-in for each place."""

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

GPU_NODES = ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg", "/dev/kfd")

_PLACE = re.compile(r"[\w-]{1,40}", re.ASCII)
_GLIBC, _ANY_LIBC = "libc.so.6", re.compile(r"libc\.(so|musl-).*")
_BUILDS = {elf.EM_X86_64: "x86_64.bin", elf.EM_AARCH64: "aarch64.bin"}
_RELATIVE_RELOCATIONS = {elf.EM_X86_64: 8, elf.EM_AARCH64: 1027}
_JOIN_OFFSET, _TABLE_GAP = 0x100, 0x10000  # as in joiner.ld
_STUB_SIZE, _SEGMENTS = 16, 7
_GLOBAL_FUNCTION, _GLOBAL_INDIRECT, _WEAK_FUNCTION, _WEAK_OBJECT = 0x12, 0x1A, 0x22, 0x21
_SHT_INIT_ARRAY, _ABI_GNU = 14, 3
_DT_RELASZ, _DT_RELAENT, _DT_INIT_ARRAY, _DT_INIT_ARRAYSZ = 8, 9, 25, 27


class ReleaseFacts(NamedTuple):
    """What each joiner of a release knows about its add-ons."""

    folder: str  # the top-level folder of joiners and packs, such as demo.device
    addon_prefix: str  # how the add-ons' .dist-info folders start, such as demo_device_
    cures: Mapping[str, str]  # for each group, a sentence that says how to install it again
    default: Collection[str]  # the groups that a plain install brings
    no_addon_advice: str  # printed on a machine that has a GPU and no add-on
    no_sys_path_advice: str  # printed if a default group is absent, and Python cannot be asked
    gpu_nodes: Sequence[str] = GPU_NODES


class Joiner:
    """The joiner of one detachable host library, and its packs by place.

    `library` identifies the host in every release and for every Python version.
    """

    def __init__(
        self, host: Binary, library: str, containers: Sequence[Placed], release: ReleaseFacts
    ) -> None:
        assert isinstance(host, Elf)
        self.host, self.release = host, release
        # Only glibc lets a function choose a symbol's address.
        self.arrangement = Arrangement(containers, host.page_size, may_shift=_GLIBC in host.needed)
        self.packs: dict[str, Pack] = {}
        for place, store in self.arrangement.stores.items():
            if place is None:
                continue
            if not _PLACE.fullmatch(place):
                raise ValueError(f"{place!r} cannot be the name of a place")
            self.packs[place] = write_pack(host, library, place, store.pieces)
        self._targets = _targets_by_place(containers)

    def write(self, soname: str, renamed: Mapping[str, str] | None = None) -> list[Piece]:
        """Return the joiner's file. `renamed` gives each container's symbol a new name."""
        symbols = self.arrangement.symbols
        if renamed:
            symbols = {renamed[symbol]: number for symbol, number in symbols.items()}
        # The index is for `show`, which needs to know more than the joiner does.
        packs = [[place, pack.name, self._targets[place]] for place, pack in self.packs.items()]
        index = json.dumps({"symbols": symbols, "packs": packs}).encode()
        return _Library(self, symbols).write(soname, index)


def _targets_by_place(containers: Sequence[Placed]) -> dict[str | None, list[str]]:
    targets: dict[str | None, set[str]] = {}
    for separated, places in containers:
        for slice_, place in zip(separated.container.slices, places, strict=True):
            targets.setdefault(place, set()).add(slice_.label)
    return {place: sorted(labels) for place, labels in targets.items()}


def _stub(machine: int, number: int, distance: int) -> bytes:
    """Code that calls start_of(number), which lies `distance` bytes after the code's start."""
    if machine == elf.EM_X86_64:  # endbr64; mov $number, %edi; jmp
        return struct.pack("<5sIBi2x", b"\xf3\x0f\x1e\xfa\xbf", number, 0xE9, distance - 14)
    low, high = number & 0xFFFF, number >> 16  # bti c; mov w0, low; movk w0, high; b
    words = 0x52800000 | low << 5, 0x72A00000 | high << 5, 0x14000000 | (distance - 12) // 4
    return struct.pack("<4I", 0xD503245F, *words)


class _Texts:
    """The strings and lists at the end of a table. Each method returns the new item's distance."""

    def __init__(self, start: int) -> None:
        self.data = bytearray()
        self._start = start

    def add(self, text: str) -> int:
        return self._start + add_string(self.data, text.encode())

    def add_list(self, texts: Iterable[str]) -> int:
        distances = [self.add(text) for text in texts]
        self.data += bytes(-len(self.data) % 8)
        start = self._start + len(self.data)
        self.data += struct.pack(f"<{len(distances)}q8x", *distances)
        return start


class _Library:
    """Wraps the committed build of the joiner's code, its table and its room in a library."""

    def __init__(self, joiner: Joiner, symbols: Mapping[str, int]) -> None:
        self._host, self._release = joiner.host, joiner.release
        self._arrangement, self._packs, self._symbols = joiner.arrangement, joiner.packs, symbols
        self._machine = self._host.tables.header.machine
        self._builder = LibraryBuilder(self._host.tables, _SEGMENTS)
        self._undefined = dict.fromkeys(table.LIBC_FUNCTIONS, _GLOBAL_FUNCTION)
        self._undefined |= dict.fromkeys(table.OPTIONAL_FUNCTIONS, _WEAK_FUNCTION)
        # The slots in the table that the loader fills, by their distances from its start.
        self._imports = {HEAD.size + 8 * n: name for n, name in enumerate(self._undefined)}
        self._first_pack = HEAD.size + 8 * len(self._imports)
        for number, pack in enumerate(self._packs.values(), 1):
            self._imports[self._first_pack + number * PACK.size] = symbol_of(pack.mark)
            self._undefined[symbol_of(pack.mark)] = _WEAK_OBJECT

    def write(self, soname: str, index: bytes) -> list[Piece]:
        builder, arrangement, page = self._builder, self._arrangement, self._host.page_size
        entries = self._name_entries(soname)
        entries += builder.add_symbol_tables(list(self._symbols), self._undefined)
        blank = [bytes(tags.RELA.size * (len(self._imports) + 2))]
        shape = {"link": builder.symbols_index, "entry_size": tags.RELA.size}
        rela = builder.add(".rela.dyn", elf.SHT_RELA, blank, **shape)
        builder.add(table.INDEX_SECTION, elf.SHT_PROGBITS, [index])
        data = builder.add(table.DATA_SECTION, elf.SHT_PROGBITS, arrangement.stores[None].pieces)

        builder.shift = page
        stubs, code = self._code()
        executable = {"flags": elf.SHF_ALLOC | elf.SHF_EXECINSTR, "alignment": _STUB_SIZE}
        text = builder.add(".text", elf.SHT_PROGBITS, [stubs, code], **executable)

        builder.shift += _TABLE_GAP
        writable = elf.SHF_ALLOC | elf.SHF_WRITE
        rows = builder.add(table.TABLE_SECTION, elf.SHT_PROGBITS, self._table(0), flags=writable)
        init = builder.add(".init_array", _SHT_INIT_ARRAY, [bytes(8)], flags=writable, entry_size=8)
        entries += [(tags.DT_RELA, rela.address), (_DT_RELASZ, rela.size)]
        entries += [(_DT_RELAENT, tags.RELA.size), (_DT_INIT_ARRAY, init.address)]
        dynamic = builder.add_dynamic([*entries, (_DT_INIT_ARRAYSZ, init.size)])
        end = dynamic.address + dynamic.size
        room = align_up(end, page)
        size = room - end + align_up(arrangement.room_size, page)
        bss = builder.add(".bss", elf.SHT_NOBITS, [], flags=writable, size=size)

        builder.fill(rows, self._table(room - rows.address))
        join = text.address + len(stubs) + _JOIN_OFFSET
        relative = {rows.address + self._first_pack: data.address, init.address: join}
        builder.fill(rela, self._relocations(rows.address, relative))
        self._define_containers(text, bss, room)
        sizes = {"file_size": end - rows.address, "memory_size": end + size - rows.address}
        segments = [
            Segment(elf.PT_LOAD, elf.PF_R, 0, 0, 0, data.end, data.end, page),
            segment_of(elf.PT_LOAD, elf.PF_R | elf.PF_X, text, page),
            segment_of(elf.PT_LOAD, WRITABLE, rows, page)._replace(**sizes),
            *builder.usual_segments(dynamic),
        ]
        builder.add_names()
        return builder.finish(segments, abi=_ABI_GNU)

    def _name_entries(self, soname: str) -> list[tuple[int, int]]:
        """The joiner needs libc by the host's name for it, so that libc is set up first."""
        needed = [pack.name for pack in self._packs.values()]
        needed += filter(_ANY_LIBC.fullmatch, self._host.needed)
        path = f"$ORIGIN/{table.PACK_FOLDER}:$ORIGIN/{table.STAND_IN_FOLDER}"
        texts = [(tags.DT_NEEDED, name) for name in needed]
        texts += [(tags.DT_RUNPATH, path), (tags.DT_SONAME, soname)]
        return [(tag, self._builder.string(text)) for tag, text in texts]

    def _code(self) -> tuple[bytes, bytes]:
        count = len(self._arrangement.containers)
        stubs = (_stub(self._machine, n, (count - n) * _STUB_SIZE) for n in range(count))
        build = files("wheelslim.formats.joiner") / _BUILDS[self._machine]
        return b"".join(stubs), build.read_bytes()

    def _table(self, room: int) -> list[Piece]:
        arrangement, release = self._arrangement, self._release
        runs = self._first_pack + PACK.size * len(arrangement.stores)
        containers = runs + RUN.size * len(arrangement.runs)
        texts = _Texts(containers + CONTAINER.size * len(arrangement.containers))
        packs = [table.PackRow(arrangement.stores[None].size)]
        packs += [self._pack_row(place, texts) for place in self._packs]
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

    def _pack_row(self, place: str, texts: _Texts) -> table.PackRow:
        pack, group = self._packs[place], table.group_of(place)
        return table.PackRow(
            size=self._arrangement.stores[place].size,
            name=texts.add(pack.name),
            group=texts.add(group),
            cure=texts.add(self._release.cures[group]),
            is_default=group in self._release.default,
            mark=pack.mark.encode(),
        )

    def _relocations(self, start: int, relative: Mapping[int, int]) -> list[Piece]:
        rows = [(slot, _RELATIVE_RELOCATIONS[self._machine], to) for slot, to in relative.items()]
        for distance, name in self._imports.items():
            info = self._builder.symbol_numbers[name] << 32 | ABSOLUTE_RELOCATIONS[self._machine]
            rows.append((start + distance, info, 0))
        return [tags.RELA.pack(*row) for row in rows]

    def _define_containers(self, text: Section, bss: Section, room: int) -> None:
        for symbol, number in self._symbols.items():
            row = self._arrangement.containers[number]
            if row.spare:
                stub = text.address + number * _STUB_SIZE
                self._builder.define(symbol, _GLOBAL_INDIRECT, text, stub, _STUB_SIZE)
            else:
                self._builder.define(symbol, elf.GLOBAL_OBJECT, bss, room + row.start, 0)
