"""Bugs are planted in the helpers of the ELF and PE writers, and the verifier has to catch them."""

import struct

import pefile
import pytest
from support import instructions
from support.elf import AARCH64, X86_64, make_library
from support.fatbins import SIGNATURE
from support.images import read_elf
from support.synthetic import fatbin_of, patched
from support.wheels import fixture, make_wheel

from wheelslim import VerificationError
from wheelslim.formats.elf import layout as elf_layout
from wheelslim.formats.elf import library as elf
from wheelslim.formats.elf import sections as elf_sections
from wheelslim.formats.elf.dynamic import Dynamic
from wheelslim.formats.elf.pointers import Pointers
from wheelslim.formats.pe import library as pe
from wheelslim.formats.references import pins

FATBINS = [fatbin_of("sm_80", "sm_90", seed=n, size=9000) for n in range(3)]
LIBRARY = make_library(FATBINS, debug_size=5000)


def using(form, machine=X86_64, index=1):
    return make_library(FATBINS, machine=machine, code=lambda at, s: form(at, s[index] + 8))


def with_export():
    binary = read_elf(LIBRARY)
    start = binary.get_section_by_name(".nv_fatbin")["sh_addr"] + len(FATBINS[0])
    fields = struct.pack("<HQQ", binary.get_section_index(".nv_fatbin"), start, 16)
    return patched(LIBRARY, binary.get_section_by_name(".dynsym")["sh_offset"] + 30, fields)


def with_packed_pointer():
    """The first entry of .init_array is in the RELR table, so what it holds is relocated."""
    library = fixture("relr.so")
    slot = read_elf(library).get_section_by_name(".init_array")["sh_offset"]
    return patched(library, slot, struct.pack("<Q", library.rindex(SIGNATURE)))


def dll_with_lea():
    dll = fixture("windows.dll")
    binary = pefile.PE(data=dll)
    second, text = binary.get_rva_from_offset(dll.rindex(SIGNATURE)), binary.sections[0]
    return patched(dll, text.PointerToRawData, instructions.X86["lea"](text.VirtualAddress, second))


POINTED_AT = {
    **{name: (using(form), "the library's code") for name, form in instructions.X86.items()},
    **{
        n: (using(form, AARCH64), "the library's code")
        for n, form in instructions.AARCH64_PLAIN.items()
    },
    "immediate": (
        patched(using(lambda at, to: b"\xb8" + struct.pack("<I", to)), 16, b"\2"),
        "the library's code",
    ),
    "rela": (make_library(FATBINS, pointers=lambda s: [s[1] + 3000]), "a relocation"),
    "relr": (with_packed_pointer(), "a relocation"),
    "export": (with_export(), "a dynamic symbol"),
    "dll": (dll_with_lea(), "the library's code"),
}


@pytest.mark.parametrize("kind", POINTED_AT)
def test_nothing_is_pinned(slim, monkeypatch, tmp_path, kind):
    library, source = POINTED_AT[kind]
    platform = "linux_aarch64" if kind in instructions.AARCH64_PLAIN else "linux_x86_64"
    tag = "py3-none-win_amd64" if kind == "dll" else f"py3-none-{platform}"
    wheel = make_wheel(tmp_path, {"a.so": library}, tag=tag)
    assert slim(wheel, arch="8.0").report.changed
    monkeypatch.setattr(pins, "pinned_addresses", lambda *given: set())
    monkeypatch.setattr(Pointers, "_pin_symbol", lambda *given: None)
    with pytest.raises(VerificationError, match=f"{source} points at .* moved"):
        slim(wheel, arch="8.0")


def changing_segments(change):
    def plant(monkeypatch):
        def split_around(*given, real=elf_layout.split_around):
            segments, cuts = real(*given)
            return [new for segment in segments if (new := change(segment))], cuts

        monkeypatch.setattr(elf_layout, "split_around", split_around)

    return plant


def replacing(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def pack_without_following(self, entries, rows, real=Dynamic.pack):
    return real(self, entries, {})


BUGS = {
    "a note is given up": (
        LIBRARY,
        changing_segments(lambda s: None if s.type == 4 else s),
        "library's notes changed",
    ),
    "a note's header stays behind": (
        LIBRARY,
        replacing(elf_layout.Planner, "_follow_sections", lambda self, segment, *rest: segment),
        "library's notes changed",
    ),
    "dynamic tags stay behind": (
        LIBRARY,
        replacing(Dynamic, "pack", pack_without_following),
        "dynamic section has a wrong table address",
    ),
    "the headers grow over a table": (
        LIBRARY,
        replacing(elf_layout.Planner, "_groups_to_move", lambda *given: []),
        "overlap",
    ),
    "code loses its permission": (
        LIBRARY,
        changing_segments(lambda s: s._replace(flags=s.flags & ~1)),
        "permissions",
    ),
    "a note that is pointed at moves": (
        make_library(FATBINS, pointers=lambda starts: [64 + 7 * 56]),
        replacing(Pointers, "points_at_any", lambda *given: False),
        "a relocation points at .* .note.gnu.build-id moved",
    ),
    "the end of a pinned fatbin is cut": (
        using(instructions.X86["lea"], index=2),
        replacing(pins, "addressed_size", lambda *given: 0),
        "code points at .* is no longer loaded",
    ),
    "a payload is not seen": (
        patched(LIBRARY, LIBRARY.index(b"after the fatbins") + 100, b"found by its file offset"),
        replacing(elf, "unowned_ranges", lambda tables: []),
        "outside every section, moved",
    ),
    "too much counts as debug info": (
        fixture("debug.so"),
        replacing(elf_sections, "_DEBUG_PREFIXES", (b".debug_", b".comment")),
        ".comment is gone",
    ),
    "a dll's overlay is not seen": (
        fixture("windows.dll") + b"found by its file offset",
        replacing(pe.Pe, "_why_not_editable", lambda self: ""),
        "outside every section, moved",
    ),
}


@pytest.mark.parametrize("kind", BUGS)
def test_a_bug_in_the_writer(slim, monkeypatch, kind):
    library, plant, message = BUGS[kind]
    plant(monkeypatch)
    with pytest.raises(VerificationError, match=message):
        slim({"a.so": library}, arch="8.0")
