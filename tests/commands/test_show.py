import io
import random
import shlex
import struct
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, slices
from support.images import sections
from support.samples import fatbin, sample_wheel
from support.wheels import FIXTURES, fixture, make_wheel, members

import wheelslim
from wheelslim.cli import main

LIBRARIES = ["debug.so", "lz4.so", "zstd.so", "rdc.so", "hip.so", "windows.dll"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    files = {f"demo/{name}": fixture(name) for name in LIBRARIES}
    files |= {"demo/copy.so": fixture("debug.so"), "demo/": b"", "demo/a.py": b"pass\n" * 99}
    return make_wheel(tmp_path_factory.mktemp("show"), files)


@pytest.fixture(scope="module")
def report(wheel):
    return wheelslim.show(wheel)


def statuses(report):
    return {row.gpu: row.standing.status for row in report.gpus}


def test_totals_add_up_to_the_file(wheel, report):
    installed = sum(map(len, members(wheel).values()))
    assert sum(part.zipped for part in report.parts) == report.size == wheel.stat().st_size
    assert sum(part.installed for part in report.parts) == report.installed == installed
    assert all(part.zipped >= 0 and part.installed >= 0 for part in report.parts)
    (headers,) = (part.zipped for part in report.parts if part.kind == "zip_headers")
    assert sum(member.zipped for member in report.members) + headers == report.size
    assert sum(member.installed for member in report.members) == installed


def test_no_part_is_a_remainder_that_hides_an_error(wheel, report):
    with zipfile.ZipFile(wheel) as archive:
        rows = archive.infolist()
    others = [row for row in rows if not row.filename.endswith((".so", ".dll"))]
    parts = {part.kind: (part.zipped, part.installed) for part in report.parts}
    assert parts["other_files"] == (
        sum(row.compress_size for row in others),
        sum(row.file_size for row in others),
    )
    local, central, end = 30, 46, 22
    assert parts["zip_headers"][0] == sum(local + central + 2 * len(r.filename) for r in rows) + end


@pytest.mark.parametrize("name", ["debug.so", "rdc.so", "lz4.so"])
def test_host_code_is_what_an_independent_reading_leaves(name):
    data = fixture(name)
    named = sections(data)
    debug = sum(len(content) for key, content in named.items() if key.startswith(".debug_"))
    symbols = len(named[".symtab"]) + len(named[".strtab"])
    device = sum(len(slice_.stored) for fatbin in slices(data) for slice_ in fatbin)
    parts = {part.kind: part.installed for part in wheelslim.show(FIXTURES / name).parts}
    assert (parts.get("host_debug", 0), parts["symbols"]) == (debug, symbols)
    assert parts["host_code"] == len(data) - debug - symbols - device


def test_every_kind_of_byte_is_told_apart(report):
    estimated = {part.kind for part in report.parts if part.estimated}
    assert estimated >= {"host_code", "host_debug", "symbols", "cubin", "ptx", "device_debug"}
    assert "unreachable" in estimated
    assert {p.kind for p in report.parts if not p.estimated} == {"other_files", "zip_headers"}


def test_identical_libraries_are_listed_once(report):
    copies = [{each.member, *each.duplicates} for each in report.libraries if each.duplicates]
    assert copies == [{"demo/debug.so", "demo/copy.so"}]


def test_compression_and_targets_match_an_independent_reading():
    data = make_library(
        [fatbin("sm_80 sm_90"), fatbin("sm_80", 400, "lz4"), fatbin("sm_80 sm_86", 800, "zstd")]
    )
    Path("lib.so").write_bytes(data)
    report = wheelslim.show("lib.so")
    found = [each for group in slices(data) for each in group]
    assert len(report.compression) == 3
    for use in report.compression:
        own = [each for each in found if each.codec == use.codec]
        assert use.slices == len(own)
        assert use.stored == sum(len(each.stored) for each in own)
        assert use.content == sum(len(each.content) for each in own)
    assert {t.target: t.slices for t in report.targets} == {"sm_80": 3, "sm_86": 1, "sm_90": 1}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("sm_80 compute_90", {"7.5": "cannot-run", "8.9": "native", "9.0": "jit", "12.0": "jit"}),
        ("sm_90a", {"9.0": "native", "12.0": "cannot-run", "future": "cannot-run"}),
        ("sm_86", {"8.0": "cannot-run", "8.9": "native"}),
    ],
)
def test_who_can_run_it(names, expected):
    assert statuses(wheelslim.show(sample_wheel(names=names))).items() >= expected.items()


def test_a_bare_library_and_its_gaps():
    report = wheelslim.show(FIXTURES / "partial.so")
    assert sum(part.installed for part in report.parts) == len(fixture("partial.so"))
    assert report.suggestions[0].command.startswith("wheelslim repair -w slim ")
    assert statuses(report)["9.0"] == "partial"
    (gap,) = report.gaps
    assert (gap.targets, gap.runs_on, gap.missing_on) == (
        ("sm_80",),
        ("8.0", "8.6", "8.9"),
        ("9.0",),
    )
    (missing,) = gap.fatbins
    assert missing.kernels == tuple(f"void scramble<{n}u>(unsigned int*)" for n in (1, 4, 5))


def test_kernels_templates_and_duplicates():
    table = wheelslim.show(FIXTURES / "sm80.so", kernels=True).kernels
    cubin = ELFFile(io.BytesIO(slices(fixture("sm80.so"))[0][0].content))
    shared = cubin.get_section_by_name(".text._Z8scrambleILj1EEvPj").data_size
    assert [(t.name, t.instantiations) for t in table.templates] == [("scramble", 5), ("finish", 1)]
    assert sum(t.size for t in table.templates) == sum(k.size for k in table.kernels)
    name = "void scramble<1u>(unsigned int*)"
    assert (table.kernels[0].name, table.kernels[0].size) == (name, 2 * shared)
    assert [(d.name, d.copies, d.wasted) for d in table.duplicates] == [(name, 2, shared)]


def test_each_suggestion_runs_and_leaves_about_what_it_says():
    wheel = sample_wheel("my wheels", "sm_75 sm_80 sm_86 sm_90 compute_90", 40_000)
    suggestions = wheelslim.show(wheel).suggestions
    assert len(suggestions) == 5
    for each in suggestions:
        assert each.costs
        assert main(shlex.split(each.command)[1:]) == 0
        size = Path("wheelhouse", wheel.name).stat().st_size
        assert each.saving == pytest.approx(wheel.stat().st_size - size, rel=0.1)
        assert each.size == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(("share", "warns"), [(0.74, False), (0.76, True)])
def test_a_library_near_2_gib_gets_a_warning(share, warns):
    library = bytearray(make_library([fatbin()]))
    segments = enumerate(ELFFile(io.BytesIO(library)).iter_segments())
    last = max(index for index, segment in segments if segment["p_type"] == "PT_LOAD")
    struct.pack_into("<Q", library, 64 + 56 * last + 40, int(share * 2**31))  # p_memsz
    Path("lib.so").write_bytes(library)
    warnings = wheelslim.show("lib.so").warnings
    assert len(warnings) == warns
    assert all("76% of the 2 GiB" in text and "-compress-all" in text for text in warnings)


def test_a_wheel_without_libraries():
    report = wheelslim.show(make_wheel(Path("dist"), {"demo.py": b""}))
    assert (report.gpus, report.targets, report.suggestions) == ((), (), ())


def test_savings_are_predicted_from_a_sample_of_many_slices(tmp_path):
    def text(seed, size):
        numbers = random.Random(seed).choices(range(40), k=size)
        return b"".join(b"add.s32 %%r%d, %%r%d;\n" % pair for pair in pairwise(numbers))

    targets = ("sm_80", "sm_90")
    fatbins = [
        make_fatbin([make_slice(t, text(t + str(n), 500 + 20 * n), "lz4") for t in targets])
        for n in range(120)
    ]
    wheel = make_wheel(tmp_path, {"demo/lib.so": make_library(fatbins)})
    plain = wheelslim.repair(wheel, dry_run=True).size_after
    real = plain - wheelslim.repair(wheel, dry_run=True, arch="sm_80").size_after
    (cost,) = (each for each in wheelslim.show(wheel).targets if each.target == "sm_90")
    assert cost.saving == pytest.approx(real, rel=0.1)
    assert cost.zipped != pytest.approx(real, rel=0.1)  # so re-encoding had to be foreseen
