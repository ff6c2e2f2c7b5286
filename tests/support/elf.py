"""Write a small x86-64 shared object around any fatbins, with no compiler."""

import random
import struct
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 1, 2, 3, 4, 5, 6, 7, 11
_R, _RW, _RX = 2, 3, 6  # section flags
_SEGMENT_FLAGS = {_R: 4, _RW: 6, _RX: 5}
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_GNU_STACK = 1, 2, 4, 0x6474E551
X86_64, AARCH64 = 62, 183
_RELATIVE = {AARCH64: 1027}  # elsewhere it is 8
_OWN_CODE, _MORE_CODE = 40, 400
_WRAPPER_MAGIC, _HIP_MAGIC = 0x466243B1, 0x48495046
_HIP_NAMES = {".nv_fatbin": ".hip_fatbin", ".nvFatBinSegment": ".hipFatBinSegment"}
_NAMES = b"\0fixture_answer\0fixture_wrapper\0fixture_static_helper\0"


@dataclass
class _Section:
    name: str
    type: int
    flags: int
    data: bytes
    link: str = ""
    info: int = 0
    entry_size: int = 0
    offset: int = 0  # of a loaded section, its address too


def make_library(
    fatbins: Sequence[bytes],
    objects: Sequence[bytes] = (),
    linked: Sequence[bytes] = (),
    *,
    align: int = 4096,
    debug_size: int = 0,
    unwrapped: Collection[int] = (),
    note: bool = True,
    hip: bool = False,
    machine: int = X86_64,
    code: Callable[[int, list[int]], bytes] | None = None,
    pointers: Callable[[list[int]], Sequence[int]] = lambda starts: (),
) -> bytes:
    """A library that glibc loads, exporting `fixture_answer` and `fixture_wrapper`.

    .nv_fatbin holds `fatbins`, then `linked` (behind version 2 wrappers), and __nv_relfatbin holds
    `objects`. The wrappers come in that order too. `unwrapped` lists the indices into `fatbins`
    that get none. `debug_size` is the size of an incompressible .debug_info. With `hip`,
    `fatbins` are HIP bundles, and the sections and wrappers are HIP's.

    `code` is given an address and those of the fatbins, and returns instructions to put there.
    `pointers` is given the latter, and returns the addresses that relocated pointers hold.
    """
    ordinary, ordinary_starts = _join([*fatbins, *linked], 4096 if hip else 8)
    relocatable, relocatable_starts = _join(objects)
    wrappers = [
        (".nv_fatbin", start, 1 if index < len(fatbins) else 2)
        for index, start in enumerate(ordinary_starts)
        if index not in unwrapped
    ] + [("__nv_relfatbin", start, 1) for start in relocatable_starts]

    extra = len(pointers(ordinary_starts))
    build_id = struct.pack("<III4s", 4, 20, 3, b"GNU") + bytes(range(20))
    listed = [
        _Section(".note.gnu.build-id", _NOTE, _R, build_id if note else b""),
        # One bucket, whose chain holds both exported symbols.
        _Section(".hash", _HASH, _R, struct.pack("<6I", 1, 3, 1, 0, 2, 0), ".dynsym", 0, 4),
        _Section(".dynsym", _DYNSYM, _R, bytes(3 * 24), ".dynstr", 1, 24),
        _Section(".dynstr", _STRTAB, _R, _NAMES[: _NAMES.index(b"fixture_static_helper")]),
        _Section(
            ".rela.dyn",
            _RELA,
            _R,
            bytes(24 * (len(wrappers) + len(linked) + extra)),
            ".dynsym",
            0,
            24,
        ),
        _Section(".text", _PROGBITS, _RX, bytes(_OWN_CODE + _MORE_CODE * bool(code))),
        _Section(".rodata", _PROGBITS, _R, b"before the fatbins\0"),
        _Section(".nv_fatbin", _PROGBITS, _R, ordinary),
        _Section("__nv_relfatbin", _PROGBITS, _R, relocatable),
        # fixture_answer reads this, so it fails if what follows the fatbins is mapped wrongly.
        _Section(".rodata1", _PROGBITS, _R, struct.pack("<I", 42) + b"after the fatbins\0"),
        _Section(".dynamic", _DYNAMIC, _RW, bytes(9 * 16), ".dynstr", 0, 16),
        _Section(".data", _PROGBITS, _RW, bytes(8 * (len(objects) + 1 + extra))),
        _Section(".nvFatBinSegment", _PROGBITS, _RW, bytes(24 * len(wrappers))),
        _Section(".debug_info", _PROGBITS, 0, random.Random(0).randbytes(debug_size)),
        _Section(".symtab", _SYMTAB, 0, bytes(4 * 24), ".strtab", 2, 24),
        _Section(".strtab", _STRTAB, 0, _NAMES),
        _Section(".shstrtab", _STRTAB, 0, b"\0"),
    ]
    sections = {section.name: section for section in listed if section.data}
    for section in sections.values():
        section.name = _HIP_NAMES.get(section.name, section.name) if hip else section.name
        sections[".shstrtab"].data += section.name.encode() + b"\0"
    segments = _lay_out(sections, align)
    relative = _RELATIVE.get(machine, 8)
    _fill_wrappers(sections, wrappers, _HIP_MAGIC if hip else _WRAPPER_MAGIC, relative)
    _fill_code(sections, len(wrappers))
    starts = [sections[".nv_fatbin"].offset + start for start in ordinary_starts]
    for number, pointer in enumerate(pointers(starts), len(objects) + 1):
        slot = sections[".data"].offset + 8 * number
        sections[".rela.dyn"].data += struct.pack("<3Q", slot, relative, pointer)
    if code:
        text = sections[".text"]
        text.data += code(text.offset + _OWN_CODE, starts).ljust(_MORE_CODE, b"\xcc")
    _fill_dynamic(sections)
    return _serialise(sections, segments, machine)


def _join(fatbins: Sequence[bytes], alignment: int = 8) -> tuple[bytes, list[int]]:
    padded = [fatbin + bytes(-len(fatbin) % alignment) for fatbin in fatbins]
    return b"".join(padded), list(accumulate(map(len, padded), initial=0))[:-1]


def _lay_out(sections: dict[str, _Section], align: int) -> list[bytes]:
    """Give each section its offset, and return the program headers."""

    def header(type_: int, flags: int, start: int, size: int, alignment: int) -> bytes:
        return struct.pack("<II6Q", type_, flags, start, start, start, size, size, alignment)

    note = sections.get(".note.gnu.build-id")
    position = 64 + 56 * (7 if note else 6)
    segments: list[bytes] = []
    for flags, group in groupby(sections.values(), lambda section: section.flags):
        if flags and segments:
            position += -position % align
        start = position if segments else 0
        for section in group:
            section.offset = position + -position % (4096 if section.name == ".hip_fatbin" else 8)
            position = section.offset + len(section.data)
        if flags:
            segments.append(header(_PT_LOAD, _SEGMENT_FLAGS[flags], start, position - start, align))
    dynamic = sections[".dynamic"]
    segments.append(header(_PT_DYNAMIC, 6, dynamic.offset, len(dynamic.data), 8))
    if note:
        segments.append(header(_PT_NOTE, 4, note.offset, len(note.data), 4))
    return [*segments, header(_PT_GNU_STACK, 6, 0, 0, 16)]


def _fill_wrappers(
    sections: dict[str, _Section], wrappers: list[tuple[str, int, int]], magic: int, relative: int
) -> None:
    if not wrappers:
        return
    table, relocations = bytearray(), bytearray()
    for home, start, version in wrappers:
        address = sections[".nvFatBinSegment"].offset + len(table)
        # A link's second pointer leads to its list of objects, which is empty until start-up.
        pointers = (sections[home].offset + start, sections[".data"].offset if version == 2 else 0)
        table += struct.pack("<IIQQ", magic, version, *pointers)
        for place, pointer in zip((address + 8, address + 16), pointers, strict=True):
            if pointer:
                relocations += struct.pack("<3Q", place, relative, pointer)
    sections[".nvFatBinSegment"].data = bytes(table)
    sections[".rela.dyn"].data = bytes(relocations)


def _fill_code(sections: dict[str, _Section], wrapper_count: int) -> None:
    text = sections[".text"].offset
    table = sections.get(".nvFatBinSegment", sections[".data"]).offset
    code = [
        # fixture_static_helper, at 0
        b"\x8b\x05" + struct.pack("<i", sections[".rodata1"].offset - (text + 6)),  # mov eax, [42]
        b"\xc3",  # ret
        # fixture_answer, at 7
        b"\xeb\xf7",  # jmp fixture_static_helper
        # fixture_wrapper, at 9
        b"\x31\xc0",  # xor eax, eax
        b"\x81\xff" + struct.pack("<I", wrapper_count),  # cmp edi, count
        b"\x73\x0d",  # jae to the ret
        b"\x6b\xff\x18",  # imul edi, edi, 24
        b"\x48\x8d\x05" + struct.pack("<i", table - (text + 29)),  # lea rax, [table]
        b"\x48\x01\xf8",  # add rax, rdi
        b"\xc3",  # ret
    ]
    sections[".text"].data = b"".join(code).ljust(_OWN_CODE, b"\xcc")

    def function(name: bytes, is_global: bool, start: int, size: int) -> bytes:
        index = list(sections).index(".text") + 1
        info = is_global << 4 | 2
        return struct.pack("<IBBHQQ", _NAMES.index(name), info, 0, index, text + start, size)

    exported = function(b"fixture_answer", True, 7, 2) + function(b"fixture_wrapper", True, 9, 24)
    helper = function(b"fixture_static_helper", False, 0, 7)
    sections[".dynsym"].data = bytes(24) + exported
    sections[".symtab"].data = bytes(24) + helper + exported


def _fill_dynamic(sections: dict[str, _Section]) -> None:
    entries = [
        (4, sections[".hash"].offset),  # DT_HASH
        (5, sections[".dynstr"].offset),  # DT_STRTAB
        (6, sections[".dynsym"].offset),  # DT_SYMTAB
        (10, len(sections[".dynstr"].data)),  # DT_STRSZ
        (11, 24),  # DT_SYMENT
    ]
    if rela := sections.get(".rela.dyn"):
        entries += [(7, rela.offset), (8, len(rela.data)), (9, 24)]  # DT_RELA, RELASZ, RELAENT
    dynamic = sections[".dynamic"]
    packed = b"".join(struct.pack("<QQ", *entry) for entry in entries)
    dynamic.data = packed.ljust(len(dynamic.data), b"\0")


def _serialise(sections: dict[str, _Section], segments: list[bytes], machine: int) -> bytes:
    image = bytearray(64) + b"".join(segments)
    names = ["", *sections]
    table = bytes(64)
    for section in sections.values():
        image += bytes(section.offset - len(image)) + section.data
        table += struct.pack(
            "<IIQQQQIIQQ",
            sections[".shstrtab"].data.index(b"\0%s\0" % section.name.encode()) + 1,
            section.type,
            section.flags,
            section.offset if section.flags else 0,
            section.offset,
            len(section.data),
            names.index(section.link),
            section.info,
            {_NOTE: 4, _STRTAB: 1}.get(section.type, 8),
            section.entry_size,
        )
    image += bytes(-len(image) % 8)
    identity = struct.pack("<16sHHI", b"\x7fELF\x02\x01\x01", 3, machine, 1)  # ET_DYN
    places = struct.pack("<QQQI", 0, 64, len(image), 0)
    counts = struct.pack("<6H", 64, 56, len(segments), 64, len(names), len(names) - 1)
    image[:64] = identity + places + counts
    return bytes(image) + table
