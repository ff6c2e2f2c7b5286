"""Build ELF objects and static archives, and read them back with pyelftools."""

import io
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from elftools.elf.elffile import ELFFile

import wheelslim
from support.fatbins import targets

_ALLOC, _GROUP = 0x2, 0x200
_ABSOLUTE, _RELATIVE = 1, 2


def make_object(
    fatbins: Sequence[bytes],
    name: str = "unit",
    section: str = ".nv_fatbin",
    wrapped: bool = True,
    used_by_code: bool = False,
    stray: bytes = b"",
    fillers: int = 0,
) -> bytes:
    """An x86-64 object in which each fatbin has a wrapper, a sized symbol and a debug reference.

    Its one export is `name`, a global symbol on the wrappers. `fillers` are empty sections that
    come first, to raise the numbers of the others.
    """
    starts = [sum(map(len, fatbins[:number])) for number in range(len(fatbins) + 1)]
    titles = [section, ".nvFatBinSegment", ".text", ".debug_info", ".rodata", ".group"]
    titles += [".rela.nvFatBinSegment", ".rela.text", ".rela.debug_info"]
    titles += [".symtab", ".strtab", ".symtab_shndx", ".filler"]
    number = {title: 1 + fillers + position for position, title in enumerate(titles)}
    symbols = [("", 0, 0, 0, 0), ("", 3, number[section], 0, 0)]
    symbols += [
        (f"fatbin{n}", 1, number[section], starts[n], len(data)) for n, data in enumerate(fatbins)
    ]
    symbols += [
        ("end", 0, number[section], starts[-1], 0),
        ("signature", 0, number[".rodata"], 0, 0),
    ]
    symbols += [(name, 0x11, number[".nvFatBinSegment"], 0, 24 * len(fatbins) * wrapped)]
    strings = b"\0".join(word.encode() for word in ["", *titles, *(s[0] for s in symbols), ""])

    def string(word):
        return strings.index(b"\0%s\0" % word.encode()) + 1 if word else 0

    def relocations(rows, user):
        table = b"".join(struct.pack("<QIIq", at, kind, 1, addend) for at, kind, addend in rows)
        return table, 4, 0x40, number[".symtab"], number[user], 24

    table = b"".join(
        struct.pack(
            "<IBBHQQ", string(title), info, 0, index if index < 0xFF00 else 0xFFFF, at, size
        )
        for title, info, index, at, size in symbols
    )
    extended = b"".join(struct.pack("<I", s[2] * (s[2] >= 0xFF00)) for s in symbols)
    places = list(enumerate(starts[:-1]))
    count, last = len(fatbins) * wrapped, len(symbols) - 1
    contents = [
        (b"".join(fatbins), 1, _ALLOC, 0, 0, 0),
        (struct.pack("<II16x", 0x466243B1, 1) * count, 1, _ALLOC | 1, 0, 0, 0),
        (b"\x48\x8d\x05\0\0\0\0\xc3", 1, _ALLOC | 4, 0, 0, 0),
        (bytes(8 * len(fatbins)), 1, 0, 0, 0, 0),
        (stray + b"host data", 1, _ALLOC | _GROUP, 0, 0, 0),
        (struct.pack("<II", 1, number[".rodata"]), 17, 0, number[".symtab"], last - 1, 4),
        relocations([(24 * n + 8, _ABSOLUTE, at) for n, at in places[:count]], ".nvFatBinSegment"),
        relocations([(3, _RELATIVE, starts[-2] - 4)] * used_by_code, ".text"),
        relocations([(8 * n, _ABSOLUTE, at) for n, at in places], ".debug_info"),
        (table, 2, 0, number[".strtab"], last, 24),
        (strings, 3, 0, 0, 0, 0),
        (extended, 18, 0, number[".symtab"], 0, 4),
    ]
    total, names = 1 + fillers + len(contents), number[".strtab"]
    row, is_large = struct.Struct("<IIQQQQIIQQ"), total >= 0xFF00
    rows = row.pack(0, 0, 0, 0, 0, total * is_large, names * is_large, 0, 0, 0)
    rows += row.pack(string(".filler"), 1, 0, 0, 64, 0, 0, 0, 1, 0) * fillers
    body = b""
    for title, (data, kind, flags, link, info, entry) in zip(titles, contents, strict=False):
        alignment = 4 if entry == 4 else 8
        fields = 64 + len(body), len(data), link, info, alignment, entry
        rows += row.pack(string(title), kind, flags, 0, *fields)
        body += data + bytes(-len(data) % 8)
    counts = (0, 0xFFFF) if is_large else (total, names)
    header = b"\x7fELF\2\1\1", 1, 62, 1, 0, 0, 64 + len(body), 0, 64, 0, 0, 64, *counts
    return struct.pack("<16sHHIQQQI6H", *header) + body + rows


def make_archive(members: Sequence[tuple[str, bytes]], form: str = "gnu") -> bytes:
    """`form` is gnu, gnu64, bsd or bsd64. The index has the symbol `symbolN` for member N."""
    is_bsd, letter = form.startswith("bsd"), "Q" if form.endswith("64") else "I"

    def entry(name, data):
        if is_bsd:
            name, data = f"#1/{len(name)}", name.encode() + data
        header = f"{name:16}{1234:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n"
        return header.encode() + data + b"\n" * (len(data) % 2)

    listed = "".join(f"{name}/\n" for name, _ in members)
    body = [entry(n if is_bsd else f"/{listed.index(n + '/')}", data) for n, data in members]
    names = b"".join(b"symbol%d\0" % number for number in range(len(members)))

    def head(start):
        offsets = [start + sum(map(len, body[:number])) for number in range(len(body))]
        if is_bsd:
            words = [word for number, at in enumerate(offsets) for word in (8 * number, at)]
            words = [len(words) * struct.calcsize(letter), *words, len(names)]
            index = struct.pack(f"<{len(words)}{letter}", *words) + names
            return b"!<arch>\n" + entry(
                "__.SYMDEF_64" if letter == "Q" else "__.SYMDEF SORTED", index
            )
        index = struct.pack(f">{len(offsets) + 1}{letter}", len(offsets), *offsets) + names
        tables = entry("/SYM64/" if letter == "Q" else "/", index) + entry("//", listed.encode())
        return b"!<arch>\n" + tables

    return head(len(head(0))) + b"".join(body)


def wrapped_targets(data: bytes) -> list[list[str]]:
    """What each wrapper of an object leads to, once its symbols and debug info agree with it."""
    binary = ELFFile(io.BytesIO(data))
    symbols = list(binary.get_section_by_name(".symtab").iter_symbols())
    section = binary.get_section(symbols[1]["st_shndx"]).data()
    wrappers, debug = (
        [row["r_addend"] for row in binary.get_section_by_name(name).iter_relocations()]
        for name in (".rela.nvFatBinSegment", ".rela.debug_info")
    )
    sizes = [16 + struct.unpack_from("<Q", section, start + 8)[0] for start in wrappers]
    marks = [(s["st_value"], s["st_size"]) for s in symbols[2:-2]]
    assert debug == wrappers
    assert marks == [*zip(wrappers, sizes, strict=True), (len(section), 0)]
    return [targets(section[start:])[0] for start in wrappers]


def slim_file(name: str, data: bytes, **options) -> tuple[bytes, wheelslim.RepairReport]:
    """Repair a file by itself, in the current folder."""
    path = Path(tempfile.mkdtemp(dir="."), name)
    path.write_bytes(data)
    report = wheelslim.repair(path, wheel_dir=path.parent / "out", **options)
    return Path(report.output).read_bytes(), report
