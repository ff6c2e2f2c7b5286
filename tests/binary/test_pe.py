"""Editing Windows libraries."""

import struct

import pefile
import pytest
from support.fatbins import targets
from support.synthetic import code, patched
from support.wheels import fixture

from wheelslim.binary.pe import checksum
from wheelslim.support.spans import Span

DLL = fixture("windows.dll")
HEADER = pefile.PE(data=DLL).OPTIONAL_HEADER


def signed():
    certificate = struct.pack("<IHH", 1024, 0x200, 2) + code("signature", 1016)
    place = HEADER.DATA_DIRECTORY[4].get_file_offset()
    return patched(DLL, place, struct.pack("<II", len(DLL), 1024)) + certificate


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
    result = slim({"a.dll": signed()})
    assert result.after["a.dll"] == signed()
    assert any("--remove-signature" in text for text in result.report.warnings)


def test_a_signature_is_removed_on_request(slim):
    result = slim({"a.dll": signed()}, arch="H100", remove_signature=True)
    assert result.after["a.dll"] == slim({"a.dll": DLL}, arch="H100").after["a.dll"]
    assert any("signature was removed" in note for note in result.library("a.dll").notes)


def test_a_dll_with_an_overlay_is_left_alone(slim):
    result = slim({"a.dll": DLL + b"an installer's payload"})
    assert result.after == result.before
    assert "appended" in result.report.left_alone["a.dll"]
