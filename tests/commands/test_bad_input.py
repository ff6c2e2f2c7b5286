"""A bad wheel is refused with its cause. A bad library in a sound wheel is kept as it is."""

import random
import struct
import zipfile

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.images import read_elf
from support.synthetic import code, fatbin_of, flipped, patched
from support.wheels import assert_record_valid, fixture, make_wheel, members

import wheelslim
from wheelslim import InputError
from wheelslim.cli.main import main
from wheelslim.support import limits

pytestmark = [
    pytest.mark.usefixtures("shared_lief"),
    pytest.mark.filterwarnings("ignore:Duplicate name"),
]

NAME = "demo/a.py"
FILES = {NAME: b"a = 1\n" * 100, "demo/b.py": b"b = 2\n"}
HUGE = struct.pack("<Q", 2**62)


@pytest.fixture
def wheel(tmp_path):
    return make_wheel(tmp_path, FILES)


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(path):
        assert main(["repair", "-q", str(path)]) == 2
        assert not list(tmp_path.glob("wheelhouse/*"))
        return " ".join(capsys.readouterr().err.split())

    return run


def in_directory(offset, new):
    return lambda data: patched(data, data.index(b"PK\1\2") + offset, new)


BAD_ZIPS = {
    "empty": (lambda data: b"", "not a whole zip"),
    "text": (lambda data: b"<html>404</html>", "not a whole zip"),
    "half": (lambda data: data[: len(data) // 2], "not a whole zip"),
    "last byte gone": (lambda data: data[:-1], "not a whole zip"),
    "start gone": (lambda data: data[10:], NAME),
    "directory": (in_directory(0, b"XX"), "not a whole zip"),
    "crc": (in_directory(16, bytes(4)), f"{NAME}: the member is corrupt: its CRC check fails"),
    "stream": (lambda data: patched(data, 39, b"\xff"), f"{NAME}: the member does not decompress"),
    "size too small": (in_directory(24, b"\1\0"), f"{NAME}: the member does not hold the 1 bytes"),
    "size too large": (in_directory(27, b"\x7f"), f"{NAME}: the member does not hold"),
    "zipped size too small": (in_directory(20, b"\5"), f"{NAME}: the member does not decompress"),
    "zipped size too large": (in_directory(23, b"\x7f"), f"{NAME}: at byte"),
    "overlap": (in_directory(20, b"\x40"), "demo/b.py: the member overlaps"),
    "offset": (in_directory(42, b"\5"), f"{NAME}: the member's local header in the zip is corrupt"),
    "local name": (
        lambda data: flipped(data, 31),
        f"{NAME}: the member's local header in the zip is corrupt",
    ),
    "encrypted": (in_directory(8, b"\1"), f"{NAME}: the member is encrypted"),
    "unknown method": (in_directory(10, b"\x63"), f"{NAME}: the member does not decompress"),
    "wrong method": (in_directory(10, b"\x0c"), f"{NAME}: the member does not decompress"),
}


@pytest.mark.parametrize("kind", BAD_ZIPS)
def test_a_corrupt_zip(wheel, refusal, kind):
    damage, message = BAD_ZIPS[kind]
    wheel.write_bytes(damage(wheel.read_bytes()))
    assert message in refusal(wheel)


@pytest.mark.parametrize(
    "name", [NAME, "../x", "demo/../../x", "..\\x", "/etc/x", "C:/x", "\\\\host\\x", "a\nb"]
)
def test_a_duplicate_or_escaping_name(wheel, refusal, name):
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr(name, b"x")
    cause = "the name occurs twice" if name == NAME else "escapes the wheel"
    message = refusal(wheel)
    assert cause in message
    assert name.split()[0] in message


@pytest.mark.parametrize("gone", ["WHEEL", "METADATA", "dist-info"])
def test_a_zip_that_is_no_wheel(wheel, refusal, gone):
    files = members(wheel)
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in (name for name in files if gone not in name):
            archive.writestr(name, files[name])
    message = refusal(wheel)
    assert "not a wheel" in message
    assert gone in message


@pytest.mark.parametrize("name", ["demo.zip", "demo.whl", "other-1.0-py3-none-any.whl"])
def test_a_file_name_that_does_not_fit(wheel, refusal, name):
    assert "not a wheel" in refusal(wheel.rename(wheel.with_name(name)))


def test_a_missing_file_and_a_folder(tmp_path, refusal):
    assert "no such file" in refusal(tmp_path / "demo-1.0-py3-none-any.whl")
    assert "the input is a folder" in refusal(tmp_path)


def test_one_bad_wheel_does_not_stop_the_others(wheel, tmp_path):
    bad = tmp_path / "bad-1.0-py3-none-any.whl"
    bad.write_bytes(b"PK")
    assert main(["repair", str(bad), str(wheel)]) == 2
    assert [path.name for path in (tmp_path / "wheelhouse").iterdir()] == [wheel.name]


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MAX_UNPACKED_BYTES", "MAX_METADATA_BYTES"])
def test_past_a_limit(wheel, refusal, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 4)
    assert "limit of 4" in refusal(wheel)


def test_claims_past_the_real_limits_are_refused_unread(wheel, refusal):
    data = wheel.read_bytes()
    end = data.rindex(b"PK\5\6")
    count = limits.MAX_MEMBERS + 1
    wide = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, 46 * count, 0)
    wheel.write_bytes(data[:end] + wide + struct.pack("<4sIQI", b"PK\6\7", 0, end, 1) + data[end:])
    assert f"{limits.MAX_MEMBERS:,} members" in refusal(wheel)

    wheel.write_bytes(data)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("large", b"x")
        archive.getinfo("large").file_size = limits.MAX_UNPACKED_BYTES
    assert f"limit of {limits.MAX_UNPACKED_BYTES:,}" in refusal(wheel)


def test_any_changed_byte_of_a_zip_is_refused_or_harmless(wheel, tmp_path):
    data, files, refused = wheel.read_bytes(), members(wheel), 0
    for offset in range(0, len(data), 3):
        wheel.write_bytes(flipped(data, offset))
        try:
            wheelslim.repair(wheel, jobs=1)
        except InputError:
            refused += 1
        else:
            assert members(tmp_path / "wheelhouse" / wheel.name) == files, offset
    assert refused > len(data) // 6


SLICES = [make_slice("sm_80", code("cubin")), make_slice("compute_80", b"ptx " * 500, "lz4")]
LIBRARY = make_library([make_fatbin(SLICES)], debug_size=4000)
ELF = read_elf(LIBRARY)
DLL = fixture("windows.dll")


def in_section(name, offset, new):
    return patched(LIBRARY, ELF.get_section_by_name(name)["sh_offset"] + offset, new)


def in_ptx(offset, new):
    return patched(LIBRARY, LIBRARY.index(SLICES[1]) + offset, new)


BAD_LIBRARIES = {
    "magic alone": b"\x7fELF",
    "truncated": LIBRARY[: len(LIBRARY) // 2],
    "class": patched(LIBRARY, 4, b"\x09"),
    "program header offset": patched(LIBRARY, 32, HUGE),
    "section header offset": patched(LIBRARY, 40, HUGE),
    "section count": patched(LIBRARY, 60, b"\xff\xfe"),
    "section names index": patched(LIBRARY, 62, b"\x99"),
    "section size": patched(LIBRARY, ELF["e_shoff"] + 64 * 6 + 32, HUGE),
    "symbol table size": patched(
        LIBRARY, ELF["e_shoff"] + 64 * ELF.get_section_index(".symtab") + 32, b"\x1f"
    ),
    "segment size": patched(LIBRARY, 64 + 32, HUGE),
    "overlapping segments": patched(LIBRARY, 64 + 40, struct.pack("<Q", 2**20)),
    "overlapping dll sections": patched(DLL, DLL.index(b".text\0") + 8, struct.pack("<I", 2**20)),
    "fatbin version": in_section(".nv_fatbin", 4, b"\x07"),
    "fatbin size": in_section(".nv_fatbin", 8, HUGE),
    "slice header size": in_ptx(4, bytes(4)),
    "slice size": in_ptx(8, HUGE),
    "compressed size": in_ptx(16, b"\xff\xff"),
    "claimed size": in_ptx(56, struct.pack("<Q", limits.MAX_SLICE_BYTES + 1)),
    "payload": in_ptx(64, b"\xff" * 16),
    "wrapper magic": in_section(".nvFatBinSegment", 0, b"XXXX"),
    "wrapper pointer": in_section(".rela.dyn", 16, HUGE),
    "wrapper into host code": in_section(".rela.dyn", 16, struct.pack("<Q", 64)),
    "truncated dll": DLL[: len(DLL) // 2],
    "truncated bare fatbin": fatbin_of("sm_80")[:-8],
}


@pytest.mark.parametrize("kind", BAD_LIBRARIES)
def test_a_malformed_library_is_kept_unless_it_thwarts_a_request(slim, kind):
    files = {"bad.so": BAD_LIBRARIES[kind], "good.so": LIBRARY}
    result = slim(files)
    assert result.after["bad.so"] == files["bad.so"]
    assert result.after["good.so"] != LIBRARY
    assert any("bad.so was kept byte for byte" in text for text in result.report.warnings)
    with pytest.raises(InputError, match=r"bad\.so.*malformed"):
        slim(files, arch="8.0+PTX")
    assert slim(files, arch="8.0+PTX", exclude="bad.so").after["bad.so"] == files["bad.so"]


@pytest.mark.parametrize("seed", range(150))
def test_a_changed_header_byte_never_crashes_a_run(tmp_path, seed):
    pick = random.Random(seed)
    offset = pick.choice([pick.randrange(4, 456), pick.randrange(ELF["e_shoff"], len(LIBRARY))])
    wheel = make_wheel(tmp_path, {"a.so": patched(LIBRARY, offset, pick.randbytes(1))})
    assert_record_valid(wheelslim.repair(wheel, jobs=1).output)
