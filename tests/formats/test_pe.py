"""Editing Windows libraries."""

import struct
from pathlib import Path

import pefile
import pytest
from support.fatbins import SIGNATURE, targets
from support.signatures import signed
from support.synthetic import patched
from support.wheels import fixture, make_wheel

from wheelslim import VerificationError
from wheelslim.formats.pe import tables as pe_tables
from wheelslim.formats.pe import writer as pe_writer
from wheelslim.formats.pe.writer import checksum
from wheelslim.support.spans import Span

DLL = fixture("windows.dll")
HEADER = pefile.PE(data=DLL).OPTIONAL_HEADER


def host_sections(data):
    return {
        s.Name: (s.VirtualAddress, s.Misc_VirtualSize, s.get_data())
        for s in pefile.PE(data=data).sections
        if not s.Name.startswith((b".nv", b".buildid"))
    }


def wrapped_targets(data):
    binary = pefile.PE(data=data)
    (table,) = (s for s in binary.sections if s.Name == b".nvFatBi")
    pointers = struct.unpack_from("<8xQ8x8xQ8x", table.get_data())
    return [targets(binary.get_data(p - HEADER.ImageBase))[0] for p in pointers]


@pytest.mark.parametrize("tail", [b"", b"\x01", b"\xff" * 7])
def test_checksum_agrees_with_pefile(tail):
    data = patched(DLL, HEADER.get_field_absolute_offset("CheckSum"), bytes(4)) + tail
    assert checksum(Span.of_bytes(data)) == pefile.PE(data=data).generate_checksum()


def test_a_dll_shrinks_and_stays_whole(slim):
    after = slim({"a.dll": DLL}, arch="H100").after["a.dll"]
    assert len(after) < len(DLL)
    assert wrapped_targets(after) == [["sm_90"]] * 2
    assert host_sections(after) == host_sections(DLL)
    binary = pefile.PE(data=after)
    assert binary.verify_checksum()
    (debug,) = binary.DIRECTORY_ENTRY_DEBUG
    assert after.startswith(b"RSDS", debug.struct.PointerToRawData)


def test_a_signed_dll_is_left_alone(slim):
    result = slim({"a.dll": signed(DLL)})
    assert result.after["a.dll"] == signed(DLL)
    assert any("--remove-signature" in text for text in result.report.warnings)


def test_a_signature_is_removed_on_request(slim):
    result = slim({"a.dll": signed(DLL)}, arch="H100", remove_signature=True)
    assert result.after["a.dll"] == slim({"a.dll": DLL}, arch="H100").after["a.dll"]
    assert any("signature was removed" in note for note in result.library("a.dll").notes)


def test_a_dll_with_an_overlay_is_left_alone(slim):
    result = slim({"a.dll": DLL + b"an installer's payload"})
    assert result.after == result.before
    assert "appended" in result.report.left_alone["a.dll"]


DEBUG_DLL = fixture("windows_debug.dll")
ROWS = pefile.PE(data=DEBUG_DLL).sections
FIRST_DWARF = next(index for index, row in enumerate(ROWS) if row.Name.startswith(b"/"))


def renamed(data, index, name):
    return patched(data, ROWS[index].get_file_offset(), name.ljust(8, b"\0"))


PLAIN_DLL = renamed(renamed(DEBUG_DLL, 2, b".table"), 3, b".index").replace(SIGNATURE, bytes(8))


def for_windows(slim, files, **options):
    return slim(make_wheel(Path("dist"), files, tag="py3-none-win_amd64"), **options)


@pytest.mark.parametrize("library", [DEBUG_DLL, PLAIN_DLL], ids=["device code", "none"])
def test_dwarf_goes_with_its_rows(slim, library):
    after = for_windows(slim, {"a.dll": library}).after["a.dll"]
    binary, last = pefile.PE(data=after), ROWS[FIRST_DWARF - 1]
    assert len(binary.sections) == FIRST_DWARF
    assert host_sections(after).items() <= host_sections(library).items()
    assert binary.OPTIONAL_HEADER.SizeOfImage == last.VirtualAddress + 4096
    assert binary.verify_checksum()
    assert (b"GNU C1" in library, b"GNU C1" in after) == (True, False)
    assert b"fixture_static_helper" in after[binary.FILE_HEADER.PointerToSymbolTable :]
    assert for_windows(slim, {"a.dll": after}).after["a.dll"] == after


def test_dwarf_before_another_section_leaves_its_addresses_reserved(slim):
    library = renamed(PLAIN_DLL, -1, b".last")
    after = for_windows(slim, {"a.dll": library}).after["a.dll"]
    rows = pefile.PE(data=after).sections
    assert [row.VirtualAddress for row in rows] == [row.VirtualAddress for row in ROWS]
    assert {row.SizeOfRawData for row in rows[FIRST_DWARF:-1]} == {0}
    assert rows[-1].get_data() == ROWS[-1].get_data()
    assert len(library) - len(after) == sum(row.SizeOfRawData for row in ROWS[FIRST_DWARF:-1])


def with_relocated_dwarf():
    (table,) = (row for row in ROWS if row.Name.startswith(b".reloc"))
    return patched(PLAIN_DLL, table.PointerToRawData, struct.pack("<I", ROWS[-1].VirtualAddress))


def test_dwarf_stays_where_it_must(slim):
    assert not for_windows(slim, {"a.dll": PLAIN_DLL}, strip="none").report.changed
    assert not for_windows(slim, {"a.dll": with_relocated_dwarf()}).report.changed
    result = for_windows(slim, {"a.dll": signed(PLAIN_DLL)})
    assert "--remove-signature" in result.report.left_alone["a.dll"]
    assert for_windows(slim, {"a.dll": signed(PLAIN_DLL)}, remove_signature=True).report.changed


@pytest.mark.parametrize("platform", ["linux_x86_64", "any"])
def test_a_dll_is_data_in_a_wheel_for_another_system(slim, platform):
    result = slim(make_wheel(Path("dist"), {"a.dll": PLAIN_DLL}, tag=f"py3-none-{platform}"))
    assert not result.report.changed
    assert "for Windows" in result.report.left_alone["a.dll"]


def test_the_file_that_a_debug_link_names_stays(slim):
    linker = PLAIN_DLL.replace(b".debug_aranges\0", b".gnu_debuglink\0")
    linker = patched(linker, ROWS[FIRST_DWARF].PointerToRawData, b"a.debug\0")
    result = for_windows(slim, {"a.dll": linker, "a.debug": PLAIN_DLL})
    assert "separate debug file of a.dll" in result.report.left_alone["a.debug"]
    assert b"a.debug\0" in result.after["a.dll"] != linker


BUGS = {
    "a symbol lies in a section that does not exist": (
        pe_writer,
        "_symbol_patches",
        lambda *given: (),
    ),
    "does not end with its last section": (pe_writer, "_IMAGE_SIZE", 64),
    "COFF symbols changed|is gone": (pe_tables, "_used_addresses", lambda tables: ()),
}


@pytest.mark.parametrize("message", BUGS)
def test_the_verifier_catches_bugs_in_stripping(slim, monkeypatch, message):
    monkeypatch.setattr(*BUGS[message])
    library = with_relocated_dwarf() if "gone" in message else PLAIN_DLL
    with pytest.raises(VerificationError, match=message):
        for_windows(slim, {"a.dll": library})


@pytest.mark.parametrize(
    ("start", "is_mach_o"),
    [("cffaedfe0c000001", True), ("cafebabe00000002", True), ("cafebabe00000041", False)],
    ids=["thin", "universal", "java"],
)
def test_the_report_names_mach_o_files(slim, start, is_mach_o):
    result = slim({"a.dylib": bytes.fromhex(start) + bytes(100)})
    assert not result.report.changed
    assert ("Mach-O" in result.report.left_alone.get("a.dylib", "")) == is_mach_o


def test_the_debug_folder_gets_the_stripped_dwarf(slim):
    for_windows(slim, {"a.dll": PLAIN_DLL}, debug_dir="debug")
    assert [path.read_bytes() for path in Path("debug").iterdir()] == [PLAIN_DLL]
