"""Each stage of the writer is made to damage its output, and the verifier has to catch it."""

import re
import struct
from dataclasses import replace

import pefile
import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, slices
from support.images import read_elf
from support.synthetic import code, fatbin_of, flipped, make_cubin, patched
from support.wheels import fixture, make_wheel

from wheelslim import VerificationError
from wheelslim.cli.main import main
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.cuda import cubin
from wheelslim.packages.wheel import destination, record
from wheelslim.packing import builder
from wheelslim.packing.model import Content
from wheelslim.plan import planner
from wheelslim.support.spans import Span

LIBRARY = make_library(
    [
        make_fatbin(
            [
                make_slice("sm_75", code("dropped", 20_000)),
                make_slice("sm_80", code(("cubin", n))),
                make_slice("compute_80", code(("ptx", n), 400) * 9, "lz4"),
            ]
        )
        for n in range(2)
    ],
    debug_size=3000,
)
FILES = {"demo/a.so": LIBRARY, "demo/a.py": b"a = 1\n"}
ARCH = "8.0+PTX"


def start_of(data, name):
    return read_elf(data).get_section_by_name(name)["sh_offset"]


def in_section(name, offset=0):
    return lambda data: flipped(data, start_of(data, name) + offset)


def added(data, offset, amount):
    return patched(
        data, offset, struct.pack("<Q", struct.unpack_from("<Q", data, offset)[0] + amount)
    )


def in_section_row(name, offset, amount):
    def damage(data):
        binary = read_elf(data)
        return added(data, binary["e_shoff"] + 64 * binary.get_section_index(name) + offset, amount)

    return damage


def in_segment_row(index, offset, amount):
    return lambda data: added(data, read_elf(data)["e_phoff"] + 56 * index + offset, amount)


def in_slice(index, offset):
    return lambda data: flipped(data, data.index(slices(data)[0][index].stored) + offset)


def swap_wrappers(data):
    start = start_of(data, ".rela.dyn")
    first, second = data[start + 16 : start + 24], data[start + 40 : start + 48]
    return patched(patched(data, start + 16, second), start + 40, first)


def lose_slice(data):
    first = slices(data)[0]
    whole = make_fatbin(s.stored for s in first)
    return data.replace(whole, make_fatbin([first[0].stored]).ljust(len(whole), b"\0"))


def swap_compressed_slices(data):
    one, two = (fatbin[1].stored for fatbin in slices(data))
    assert len(one) == len(two)
    return patched(patched(data, data.index(one), two), data.index(two), one)


def break_compressed_slice(data):
    return patched(data, data.index(slices(data)[0][1].stored) + 64, b"\xff" * 40)


LIBRARY_DAMAGE = {
    "code byte": (in_section(".text"), "loaded bytes changed"),
    "byte after the fatbins": (in_section(".rodata1"), "loaded bytes changed"),
    "relocation type": (in_section(".rela.dyn", 8), "loaded bytes changed"),
    "entry point": (lambda data: flipped(data, 24), "header changed"),
    "segment address": (in_segment_row(1, 16, 4096), "disagree|overlap"),
    "segment permissions": (in_segment_row(1, 4, 2), "permissions"),
    "section address": (in_section_row(".data", 16, 8), r"\.data"),
    "truncation": (lambda data: data[:-100], "cannot be read"),
    "wrapper magic": (in_section(".nvFatBinSegment"), "wrapper"),
    "wrapper version": (in_section(".nvFatBinSegment", 4), "loaded bytes changed"),
    "wrapper pointer": (lambda data: added(data, start_of(data, ".rela.dyn") + 16, 8), "wrapper"),
    "swapped wrappers": (swap_wrappers, "content of a .* slice changed"),
    "fatbin magic": (in_section(".nv_fatbin"), "no well-formed fatbin"),
    "missing slice": (lose_slice, "A100 .* would not load the PTX"),
    "slice architecture": (in_slice(0, 28), "a header that matches no slice of the input"),
    "raw slice": (in_slice(0, 100), "content of a sm_80 slice changed"),
    "literal in a compressed slice": (in_slice(1, 100), "content of a compute_80 slice changed"),
    "corrupt compressed slice": (break_compressed_slice, "does not decompress"),
    "swapped compressed slices": (swap_compressed_slices, "compute_80 slice changed"),
    "lost symbol": (
        lambda data: patched(data, start_of(data, ".symtab") + 24, bytes(24)),
        r"\.symtab changed",
    ),
    "symbol name": (in_section(".strtab", 40), r"\.strtab changed"),
}


@pytest.fixture
def damage_library(monkeypatch):
    """The damage comes before hashing, so RECORD agrees with it."""

    def plant(damage):
        def rewrite(each, encoder, workspace, real=builder.rewrite):
            result = real(each, encoder, workspace)
            data = workspace.scratch.write([damage(result.content.data.read())])
            return replace(result, content=Content.of(data))

        monkeypatch.setattr(builder, "rewrite", rewrite)

    return plant


def test_the_undamaged_wheel_passes_with_counts(slim):
    proof = slim(FILES, arch=ARCH).report.verified
    assert (proof.members, proof.libraries, proof.fatbins) == (5, 1, 2)
    assert (proof.slices, proof.compressed_slices) == (4, 2)


@pytest.mark.parametrize("kind", LIBRARY_DAMAGE)
def test_damage_to_a_library(slim, damage_library, kind):
    damage, message = LIBRARY_DAMAGE[kind]
    damage_library(damage)
    with pytest.raises(VerificationError, match=message) as caught:
        slim(FILES, arch=ARCH)
    assert caught.value.member == "demo/a.so"


def with_checksum(data):
    binary = pefile.PE(data=data)
    place = binary.OPTIONAL_HEADER.get_field_absolute_offset("CheckSum")
    return patched(data, place, struct.pack("<I", binary.generate_checksum()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: flipped(data, 0x50), "checksum"),
        (lambda data: with_checksum(flipped(data, 0x610)), "loaded bytes changed"),
    ],
)
def test_damage_to_a_dll(slim, damage_library, damage, message):
    damage_library(damage)
    with pytest.raises(VerificationError, match=message):
        slim({"a.dll": fixture("windows.dll")}, arch="8.0")


@pytest.mark.parametrize("name", [".text.kernel", ".debug_frame", ".nv.info"])
def test_a_stripped_cubin_with_another_section_changed(slim, monkeypatch, name):
    names = [".text.kernel", ".debug_line", ".debug_frame", ".nv.info"]
    content = make_cubin([(each, code(each)) for each in names])
    files = {"a.so": make_library([make_fatbin([make_slice("sm_80", content)])])}
    assert slim(files).report.changed
    real = cubin.strip_debug
    monkeypatch.setattr(
        cubin, "strip_debug", lambda *given: real(*given).replace(code(name), code("other"))
    )
    with pytest.raises(VerificationError, match="content of a sm_80 slice changed"):
        slim(files)


@pytest.mark.parametrize(
    ("options", "lost", "gpu"),
    [
        ({}, "sm_75", "T4"),
        ({}, "sm_86", "8.[69]"),
        ({}, "compute_80", ""),
        ({"arch": "A10 T4"}, "sm_86", "A10"),
        ({"arch": "8.0+PTX"}, "compute_80", ""),
        ({"drop_arch": "86"}, "sm_75", "T4"),
    ],
)
def test_a_plan_that_drops_a_kept_gpus_slice(slim, monkeypatch, options, lost, gpu):
    def select(*given, real=planner.select):
        chosen = real(*given)
        kept = {p: tuple(s for s in own if s.label != lost) for p, own in chosen.kept.items()}
        return DeviceCode(chosen.library, kept)

    monkeypatch.setattr(planner, "select", select)
    library = make_library([fatbin_of("sm_75", "sm_80", "sm_86", "compute_80")])
    with pytest.raises(VerificationError, match=f"{gpu}.* would not load"):
        slim({"a.so": library}, **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (rb"demo/a.py,sha256=AAAA,6\n", "(?i)hash"),
        (rb"demo/a.py,\1,7\n", "RECORD"),
        (rb"demo/a.py,,6\n", "(?i)hash"),
        (rb"", "RECORD"),
        (rb"\g<0>\g<0>", "RECORD"),
        (rb"\g<0>gone.py,\1,6\n", "RECORD"),
    ],
    ids=["hash", "size", "no hash", "no row", "row twice", "absent file"],
)
def test_damage_to_record(slim, monkeypatch, row, message):
    real = record.write_record
    monkeypatch.setattr(
        record, "write_record", lambda *given: re.sub(rb"demo/a\.py,(.*),6\n", row, real(*given))
    )
    with pytest.raises(VerificationError, match=message):
        slim(FILES, arch=ARCH)


def with_script(**changes):
    return lambda rows: [replace(m, **changes) if m.name == "demo/a.py" else m for m in rows]


ZIP_DAMAGE = {
    "dropped member": (lambda rows: [m for m in rows if m.name != "demo/a.py"], "no file"),
    "added member": (lambda rows: [replace(rows[1], name="new.py"), *rows], "not in the input"),
    "member twice": (lambda rows: [rows[1], *rows], "PyPI would refuse"),
    "mode": (with_script(attributes=0o100755 << 16), "mode changed"),
    "method": (with_script(method=12), "PyPI would refuse"),
    "crc": (with_script(crc=1), "CRC"),
    "deflate stream": (with_script(data=Span.of_bytes(b"\xff" * 9)), "output cannot be read back"),
}


@pytest.mark.parametrize("kind", ZIP_DAMAGE)
def test_damage_to_the_zip(slim, monkeypatch, kind):
    (damage, message), real = ZIP_DAMAGE[kind], destination.zip_pieces
    monkeypatch.setattr(
        destination, "zip_pieces", lambda rows, date: real(damage(list(rows)), date)
    )
    with pytest.raises(VerificationError, match=message):
        slim(FILES, arch=ARCH)


@pytest.mark.usefixtures("shared_lief")
@pytest.mark.parametrize("flags", [["-w", "."], ["--in-place"], ["--dry-run"]])
def test_the_command_exits_3_and_leaves_only_the_input(tmp_path, damage_library, capsys, flags):
    wheel = make_wheel(tmp_path / "in", FILES)
    original = wheel.read_bytes()
    damage_library(in_section(".text"))
    assert main(["repair", str(wheel), *flags]) == 3
    assert "verification failed" in capsys.readouterr().err
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [wheel]
    assert wheel.read_bytes() == original
