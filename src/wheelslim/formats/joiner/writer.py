"""Write a host library's joiner, with a pack and a stand-in for each place."""

from __future__ import annotations

import hashlib
import json
import re
import struct
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

from wheelslim.formats.elf import dynamic as tags
from wheelslim.formats.elf import tables as elf
from wheelslim.formats.elf.builder import WRITABLE, LibraryBuilder, segment_of
from wheelslim.formats.elf.detach import ABSOLUTE_RELOCATIONS, add_string
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.tables import Section, Segment
from wheelslim.formats.host import Host
from wheelslim.formats.joiner import table
from wheelslim.formats.joiner.arrangement import Arrangement, Placed
from wheelslim.formats.joiner.pack import data_library
from wheelslim.formats.joiner.table import CONTAINER, HEAD, LIBC_FUNCTIONS, PACK, RUN
from wheelslim.support.spans import Piece, align_up

GPU_NODES = ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg", "/dev/kfd")

_PLACE = re.compile(r"[\w-]{1,40}", re.ASCII)
_GLIBC, _ANY_LIBC = "libc.so.6", re.compile(r"libc\.(so|musl-).*")
_BUILDS = {elf.EM_X86_64: "x86_64.bin", elf.EM_AARCH64: "aarch64.bin"}
_RELATIVE_RELOCATIONS = {elf.EM_X86_64: 8, elf.EM_AARCH64: 1027}
_JOIN_OFFSET, _TABLE_GAP = 0x100, 0x10000  # as in joiner.ld
_STUB_SIZE, _SEGMENTS = 16, 7
_GLOBAL_FUNCTION, _GLOBAL_INDIRECT, _WEAK_OBJECT, _UNIQUE_OBJECT = 0x12, 0x1A, 0x21, 0xA1
_SHT_INIT_ARRAY, _ABI_GNU = 14, 3
_DT_RELASZ, _DT_RELAENT, _DT_INIT_ARRAY, _DT_INIT_ARRAYSZ = 8, 9, 25, 27


class Pack(NamedTuple):
    """The files of one place, by their paths from the joiner's folder."""

    path: str
    pieces: list[Piece]
    stand_in_path: str
    stand_in: list[Piece]


class JoinerFiles(NamedTuple):
    """A joiner, whose file name is its soname, and its packs by place."""

    joiner: list[Piece]
    packs: dict[str, Pack]


class _PackName(NamedTuple):
    stem: str  # the same in every build
    mark: str

    @property
    def file(self) -> str:
        return f"{self.stem}{self.mark}.so.1"

    @property
    def symbol(self) -> str:
        return f"__wheelslim_pack_{self.mark}"

    @property
    def stand_in_symbol(self) -> str:
        return f"__wheelslim_none_{self.mark}"


def write_joiner(
    host: Host,
    soname: str,
    library: str,
    containers: Sequence[Placed],
    advice: str,
    nodes: Sequence[str] = GPU_NODES,
) -> JoinerFiles:
    """The files for a detachable `host`. No slice is read here.

    `library` identifies the host in every release and for every Python version. `advice` is the
    line to print if no pack is installed and one of the device files `nodes` exists.
    """
    assert isinstance(host, Elf)
    # Only glibc lets a function choose a symbol's address.
    arrangement = Arrangement(containers, host.page_size, may_shift=_GLIBC in host.needed)
    names, packs = {}, {}
    for place, store in arrangement.stores.items():
        if place is None:
            continue
        if not _PLACE.fullmatch(place):
            raise ValueError(f"{place!r} cannot be the name of a place")
        stem = f"libpack-{_short_hash(library)}-{place}."
        name = names[place] = _PackName(stem, store.mark(soname + stem))
        mark = name.mark.encode()
        packs[place] = Pack(
            f"{table.PACK_FOLDER}/{name.file}",
            data_library(host, name.file, name.symbol, table.DATA_SECTION, [*store.pieces, mark]),
            f"{table.STAND_IN_FOLDER}/{name.file}",
            data_library(host, name.file, name.stand_in_symbol, table.STAND_IN_SECTION, [mark]),
        )
    joiner = _Joiner(host, arrangement, names, advice, nodes)
    return JoinerFiles(joiner.write(soname, _index(containers, arrangement, names)), packs)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _index(
    containers: Sequence[Placed], arrangement: Arrangement, names: Mapping[str, _PackName]
) -> bytes:
    """What `show` needs to know and the joiner does not."""
    targets: dict[str | None, set[str]] = {place: set() for place in arrangement.stores}
    for separated, places in containers:
        for slice_, place in zip(separated.container.slices, places, strict=True):
            targets[place].add(slice_.label)
    packs = [[place, name.file, sorted(targets[place])] for place, name in names.items()]
    return json.dumps({"symbols": arrangement.symbols, "packs": packs}).encode()


def _stub(machine: int, number: int, distance: int) -> bytes:
    """Code that calls start_of(number), which lies `distance` bytes after the code's start."""
    if machine == elf.EM_X86_64:  # endbr64; mov $number, %edi; jmp
        return struct.pack("<5sIBi2x", b"\xf3\x0f\x1e\xfa\xbf", number, 0xE9, distance - 14)
    low, high = number & 0xFFFF, number >> 16  # bti c; mov w0, low; movk w0, high; b
    words = 0x52800000 | low << 5, 0x72A00000 | high << 5, 0x14000000 | (distance - 12) // 4
    return struct.pack("<4I", 0xD503245F, *words)


class _Joiner:
    """Wraps the committed build of joiner.c, its table and its room in a library."""

    def __init__(
        self,
        host: Elf,
        arrangement: Arrangement,
        names: Mapping[str, _PackName],
        advice: str,
        nodes: Sequence[str],
    ) -> None:
        self._host, self._arrangement, self._names = host, arrangement, names
        self._advice, self._nodes = advice, nodes
        self._machine = host.tables.header.machine
        self._builder = LibraryBuilder(host.tables, _SEGMENTS)
        # glibc gives all libraries of a process the same address for a unique symbol.
        self._flag = f"__wheelslim_advised_{_short_hash(advice)}"
        # The slots in the table that the loader fills, by their distances from its start.
        self._imports = {8 * n: name for n, name in enumerate((*LIBC_FUNCTIONS, self._flag))}
        self._undefined = dict.fromkeys(LIBC_FUNCTIONS, _GLOBAL_FUNCTION)
        for number, name in enumerate(names.values(), 1):
            row = HEAD.size + number * PACK.size
            self._imports |= {row: name.symbol, row + 8: name.stand_in_symbol}
            self._undefined |= dict.fromkeys((name.symbol, name.stand_in_symbol), _WEAK_OBJECT)

    def write(self, soname: str, index: bytes) -> list[Piece]:
        builder, arrangement, page = self._builder, self._arrangement, self._host.page_size
        entries = self._name_entries(soname)
        entries += builder.add_symbol_tables([*arrangement.symbols, self._flag], self._undefined)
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
        flag = builder.add(".data", elf.SHT_PROGBITS, [bytes(8)], flags=writable)
        end = flag.address + flag.size
        room = align_up(end, page)
        size = room - end + align_up(arrangement.room_size, page)
        bss = builder.add(".bss", elf.SHT_NOBITS, [], flags=writable, size=size)

        builder.fill(rows, self._table(room - rows.address))
        join = text.address + len(stubs) + _JOIN_OFFSET
        relative = {rows.address + HEAD.size: data.address, init.address: join}
        builder.fill(rela, self._relocations(rows.address, relative))
        builder.define(self._flag, _UNIQUE_OBJECT, flag, flag.address, 1)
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
        """It needs libc by the host's name for it, so that libc is set up first."""
        needed = [name.file for name in self._names.values()]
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
        arrangement = self._arrangement
        runs = HEAD.size + PACK.size * len(arrangement.stores)
        containers = runs + RUN.size * len(arrangement.runs)
        nodes = containers + CONTAINER.size * len(arrangement.containers)
        strings = bytearray()

        def string(text: str) -> int:
            return nodes + 8 * (len(self._nodes) + 1) + add_string(strings, text.encode())

        packs = [table.PackRow(arrangement.stores[None].size, 0, 0, -1, True, b"")]
        for place, name in self._names.items():
            size, mark = arrangement.stores[place].size, name.mark.encode()
            packs.append(table.PackRow(size, string(name.file), len(name.stem), -1, False, mark))
        head = table.Head(
            packs=HEAD.size,
            pack_count=len(packs),
            runs=runs,
            containers=containers,
            container_count=len(arrangement.containers),
            room=room,
            room_size=align_up(arrangement.room_size, self._host.page_size),
            smallest_mapped=arrangement.smallest_mapped,
            advice=string(self._advice),
            nodes=nodes,
        )
        rows = [HEAD.pack(*head), *(PACK.pack(*row) for row in packs)]
        rows += [RUN.pack(*row) for row in arrangement.runs]
        rows += [CONTAINER.pack(room + start, *rest) for start, *rest in arrangement.containers]
        rows.append(struct.pack(f"<{len(self._nodes)}q8x", *map(string, self._nodes)))
        return [b"".join(rows), bytes(strings)]

    def _relocations(self, start: int, relative: Mapping[int, int]) -> list[Piece]:
        rows = [(slot, _RELATIVE_RELOCATIONS[self._machine], to) for slot, to in relative.items()]
        for distance, name in self._imports.items():
            info = self._builder.symbol_numbers[name] << 32 | ABSOLUTE_RELOCATIONS[self._machine]
            rows.append((start + distance, info, 0))
        return [tags.RELA.pack(*row) for row in rows]

    def _define_containers(self, text: Section, bss: Section, room: int) -> None:
        for symbol, number in self._arrangement.symbols.items():
            row = self._arrangement.containers[number]
            if row.may_shift:
                stub = text.address + number * _STUB_SIZE
                self._builder.define(symbol, _GLOBAL_INDIRECT, text, stub, _STUB_SIZE)
            else:
                self._builder.define(symbol, elf.GLOBAL_OBJECT, bss, room + row.start, 0)
