"""Bytes that no structure owns, kpack libraries, and files for which LIEF is not needed."""

import struct

import pefile
import pytest
from support.elf import make_library
from support.fatbins import targets
from support.images import read_elf, sections
from support.synthetic import fatbin_of, patched
from support.wheels import fixture

from wheelslim.formats.detect import open_binary
from wheelslim.formats.lief_model import read_model

PAYLOAD = b"found by its offset in the file"
LIBRARY = make_library([fatbin_of("sm_80", "sm_90", size=20_000)], debug_size=5000)


def end_of(data, name):
    section = read_elf(data).get_section_by_name(name)
    return section["sh_offset"] + section["sh_size"]


def with_section_field(data, name, position, value):
    binary = read_elf(data)
    return patched(data, binary["e_shoff"] + 64 * binary.get_section_index(name) + position, value)


@pytest.mark.parametrize(
    ("library", "offset"),
    [
        (LIBRARY, end_of(LIBRARY, ".rodata1") + 100),
        (fixture("patched.so"), end_of(fixture("patched.so"), ".shstrtab") + 3000),
        (fixture("patched.so"), end_of(fixture("patched.so"), ".dynsym") + 200),
    ],
    ids=["between segments", "before patchelf's segment", "inside patchelf's segment"],
)
def test_a_payload_anywhere_leaves_the_file_alone(slim, library, offset):
    assert slim({"a.so": library}).after["a.so"] != library
    result = slim({"a.so": patched(library, offset, PAYLOAD)})
    assert result.after == result.before
    assert "belong to no ELF structure" in result.report.left_alone["a.so"]


@pytest.mark.parametrize("name", [".rodata", ".rodata1"])
def test_loaded_bytes_without_a_section_keep_their_offset(slim, name):
    library = with_section_field(LIBRARY, name, 32, bytes(8))
    start = end_of(library, name)
    after = slim({"a.so": library}, arch="8.0").after["a.so"]
    assert targets(after) == [["sm_80"]]
    assert len(after) < len(library)
    assert after[start : start + 19] == library[start : start + 19]
    assert b"the fatbins" in after[start : start + 22]


def test_the_header_that_patchelf_copies_along_with_molds_bss_is_no_payload(host_of):
    library = fixture("patched.so")
    offset = end_of(library, ".dynsym") + 200
    section = read_elf(library).get_section_by_name(".dynsym")
    address = offset - section["sh_offset"] + section["sh_addr"]
    library = patched(library, offset, library[:64])
    assert "no ELF structure" in host_of(library).why_left_alone
    moved = with_section_field(library, ".bss", 16, struct.pack("<QQ", address, offset))
    assert host_of(moved).why_left_alone == ""


def test_a_payload_between_a_dlls_sections_leaves_it_alone(slim):
    dll = fixture("windows.dll")
    (section,) = (s for s in pefile.PE(data=dll).sections if s.Name.startswith(b".rdata"))
    size = section.SizeOfRawData - 512
    shorter = patched(
        dll, section.get_field_absolute_offset("SizeOfRawData"), struct.pack("<I", size)
    )
    result = slim({"a.dll": patched(shorter, section.PointerToRawData + size, PAYLOAD)})
    assert result.after == result.before
    assert "belong to no PE structure" in result.report.left_alone["a.dll"]


@pytest.mark.parametrize("kind", ["zeros", "NOBITS"])
def test_a_kpack_library_is_sound_and_is_stripped(slim, kind):
    library = make_library([bytes(8192)], hip=True, debug_size=5000).replace(b"FPIH", b"HIPK")
    if kind == "NOBITS":
        library = with_section_field(library, ".hip_fatbin", 4, struct.pack("<I", 8))
    result = slim({"a.so": library})
    assert not any(
        "malformed" in text or "byte for byte" in text for text in result.report.warnings
    )
    assert ".debug_info" not in sections(result.after["a.so"])
    host = open_binary(result.extract("a.so"), read_model)
    assert list(host.wrappers) == []
    assert host.external_code == (
        "its AMD code is in separate .kpack files, which wheelslim does not edit, so that "
        "code keeps its size; this does not stop the library itself from being slimmed"
    )


@pytest.mark.parametrize("name", ["host.so", "host32.so", "windows_loader.exe"])
def test_lief_is_not_asked_about_a_file_without_device_code(tmp_path, name):
    (tmp_path / name).write_bytes(fixture(name))
    host = open_binary(tmp_path / name, lambda *_: pytest.fail("LIEF was asked"))
    assert (host.why_left_alone, bool(host.strippable("debug"))) == ("", name.endswith(".so"))
