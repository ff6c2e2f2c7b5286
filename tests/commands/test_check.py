import struct
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.samples import MEMBER, USUAL, fatbin, sample_wheel
from support.wheels import DEMO_WHEEL, fixture, make_wheel

import wheelslim

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def kinds(wheel, **options):
    report = wheelslim.check(wheel, **options)
    assert report.ok == (not report.findings)
    return {finding.check for finding in report.findings}


def wheel_of(data, folder="dist", **more):
    return make_wheel(Path(folder), {MEMBER: data}, **more)


def undecodable():
    """The damaged slice comes last, where only reading every slice finds it."""
    head, _, tail = fatbin("sm_80 sm_90", codec="zstd").rpartition(ZSTD_MAGIC)
    return head + b"junk" + tail


def test_a_sound_wheel_passes_and_nothing_is_written():
    report = wheelslim.check(DEMO_WHEEL, max_size="100MiB", require="A100,B200")
    assert report.findings == ()
    assert (report.limit, report.libraries, report.compressed_slices) == (100 * 2**20, 2, 8)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace("sha256=", "sha256=A", 1),
        lambda text: text.replace(",0\n", ",1\n", 1),
        lambda text: text.partition("\n")[2],
        lambda text: text + "absent.py,,\n",
    ],
    ids=["hash", "size", "unlisted", "absent"],
)
def test_a_wrong_record(damage):
    assert kinds(sample_wheel(record=damage)) == {"record"}


def test_a_zip_that_pypi_refuses():
    wheel = sample_wheel()
    wheel.write_bytes(wheel.read_bytes() + b"trailing")
    assert kinds(wheel) == {"zip"}


def test_what_pypi_takes_for_a_zip_bomb():
    assert kinds(make_wheel(Path(), {"zeros": bytes(65 * 2**20)})) == {"zip"}


def test_a_library_that_cannot_be_mapped():
    library = bytearray(make_library([fatbin()]))
    place = 64 + 56 + 8  # the second segment's p_offset
    struct.pack_into("<Q", library, place, struct.unpack_from("<Q", library, place)[0] - 8)
    Path("lib.so").write_bytes(library)
    assert kinds("lib.so") == {"layout"}


def test_a_slice_that_does_not_decompress():
    (finding,) = wheelslim.check(wheel_of(undecodable())).findings
    assert (finding.check, finding.member) == ("slice", MEMBER)


def test_a_library_whose_device_code_cannot_be_read_at_all():
    library = make_library([fatbin("sm_80", codec="zstd").replace(ZSTD_MAGIC, b"junk")])
    (finding,) = wheelslim.check(make_wheel(Path(), {"demo/lib.so": library})).findings
    assert "does not decompress" in finding.message


def test_a_wheel_exactly_at_the_limit_passes():
    wheel = sample_wheel()
    size = wheel.stat().st_size
    assert kinds(wheel, max_size=size) == set()
    (finding,) = wheelslim.check(wheel, max_size=size - 1).findings
    assert finding.check == "size"
    assert f"{size - 1:,} bytes" in finding.message


def test_required_gpus():
    wheel = make_wheel(Path(), {"a.fatbin": fatbin(), "b.fatbin": fatbin("compute_80")})
    assert kinds(wheel, require="A100 B200") == set()
    assert kinds(wheel, require="T4") == {"gpu"}
    assert kinds(wheel, require="T4", allow_partial=True) == set()
    assert kinds(wheel, require="V100", allow_partial=True) == {"gpu"}
    assert kinds(wheel, require="MI300X") == {"gpu"}


def test_every_finding_is_reported_at_once():
    wheel = wheel_of(undecodable(), record=lambda text: text + "absent.py,,\n")
    assert kinds(wheel, max_size=1, require="T4") == {"record", "slice", "size", "gpu"}


def test_a_default_repair_passes_against_its_original():
    assert kinds(wheelslim.repair(DEMO_WHEEL).output, against=DEMO_WHEEL) == set()


@pytest.mark.parametrize(
    ("names", "gpu"),
    [
        ("sm_80 sm_86 sm_90 compute_90", "T4"),
        ("sm_75 sm_80 sm_90 compute_90", "A10,"),
        ("sm_75 sm_80 sm_86 compute_90", "H100"),
        ("sm_75 sm_80 sm_86 sm_90", "B200"),
    ],
    ids=["lost", "older cubin", "JIT", "no PTX"],
)
def test_a_gpu_that_is_served_worse(names, gpu):
    old, new = sample_wheel("old", f"sm_86 {USUAL}"), sample_wheel("new", names)
    findings = wheelslim.check(new, against=old).findings
    assert findings[0].message.startswith(gpu)
    assert {finding.check for finding in findings} == {"gpu", "survival"}


def test_more_gpus_are_no_finding():
    assert kinds(sample_wheel("new"), against=sample_wheel("old", "sm_80")) == set()


def test_a_library_that_went_missing():
    old = make_wheel(Path("old"), {MEMBER: fatbin(), "b.fatbin": fatbin(size=800)})
    assert kinds(sample_wheel(), against=old) == {"gpu", "survival"}


def test_a_newer_driver():
    old, new = (wheel_of(fatbin(codec=codec), codec) for codec in ("lz4", "zstd"))
    assert kinds(new, against=old) == {"driver"}
    assert kinds(old, against=new) == set()


def test_a_compressed_slice_whose_content_changed():
    old, new = (
        wheel_of(make_fatbin([make_slice("sm_80", text.encode() * 64, "lz4")]), text)
        for text in ("old", "new")
    )
    assert kinds(new, against=old) == {"survival"}


def test_a_missing_original_is_named():
    with pytest.raises(wheelslim.InputError, match=r"absent\.whl"):
        wheelslim.check(sample_wheel(), against="absent.whl")


def test_a_limit_needs_wheels_or_installed_files(tmp_path):
    (folder := tmp_path / "artifacts").mkdir()
    with pytest.raises(wheelslim.InputError, match="no wheel at the top"):
        wheelslim.check(folder, max_size="pypi")
    make_wheel(folder / "linux", {"demo/a.py": b""})
    with pytest.raises(wheelslim.InputError, match="no wheel at the top") as caught:
        wheelslim.check(folder, max_size="pypi")
    assert "linux" in caught.value.hint and wheelslim.check(folder).ok
    (folder / "libz.so").write_bytes(fixture("zstd.so"))
    assert [finding.check for finding in wheelslim.check(folder, max_size=100).findings] == ["size"]
