"""Editing object files and static archives."""

from pathlib import Path

import pytest
from support.edits import refused, verify
from support.fatbins import bundle_targets, slices, targets
from support.images import read_elf
from support.objects import make_archive, make_object, slim_file, wrapped_targets
from support.synthetic import bundle_of, fatbin_of, patched
from support.wheels import fixture, make_wheel

import wheelslim

pytestmark = pytest.mark.usefixtures("shared_lief")

FATBINS = [fatbin_of("sm_80", "sm_90", seed=n, size=3000) for n in range(3)]
OBJECT = make_object(FATBINS)
FORMS = ["gnu", "gnu64", "bsd", "bsd64"]


def for_hopper(data, name="a.o"):
    return slim_file(name, data, arch="H100")[0]


def test_symbols_and_relocations_follow_the_fatbins():
    after = for_hopper(OBJECT)
    assert wrapped_targets(after) == [["sm_90"]] * 3
    assert len(after) <= len(OBJECT) - 9000
    assert for_hopper(after) == after


def test_hip_bundles_stay_aligned():
    bundle = bundle_of("gfx90a", "gfx942")
    before = make_object([bundle + bytes(-len(bundle) % 4096)] * 2, section=".hip_fatbin")
    after = read_elf(slim_file("a.o", before, arch="gfx942")[0])
    rows = after.get_section_by_name(".rela.nvFatBinSegment").iter_relocations()
    data, starts = after.get_section_by_name(".hip_fatbin").data(), [r["r_addend"] for r in rows]
    assert [(bundle_targets(data[at:]), at % 4096) for at in starts] == [(["gfx942"], 0)] * 2
    assert starts[1] < len(bundle)


def test_extended_section_numbers():
    small, large = for_hopper(OBJECT), make_object(FATBINS, fillers=66_000)
    after = for_hopper(large)
    assert len(large) - len(after) == len(OBJECT) - len(small)
    relocations = read_elf(small).get_section_by_name(".rela.nvFatBinSegment").data()
    assert (relocations in large, relocations in after) == (False, True)


@pytest.mark.parametrize("form", FORMS)
def test_an_archive_becomes_that_of_its_slimmed_members(form):
    def archive(change):
        other = make_object(FATBINS[:1], "other")
        members = [("a_rather_long_name_for_one.o", change(OBJECT)), ("odd.txt", b"odd")]
        members += [
            ("same.o", change(other)),
            ("same.o", change(OBJECT)),
            ("host.o", make_object([b""], wrapped=False)),
        ]
        return make_archive([*members, ("raw.fatbin", FATBINS[0]), ("empty", b"")], form)

    after, report = slim_file("a.a", archive(lambda data: data), arch="H100")
    assert after == archive(for_hopper)
    assert any("all of it is kept: 2 code objects" in text for text in report.warnings)


def test_a_section_that_code_points_into_keeps_its_layout():
    before = make_object(FATBINS, used_by_code=True)
    after = for_hopper(before)
    assert targets(after) == [["sm_90"]] * 3
    assert after[64 + sum(map(len, FATBINS)) :] == before[64 + sum(map(len, FATBINS)) :]


def test_a_fatbin_among_host_data_is_edited_where_it_lies():
    after = for_hopper(make_object(FATBINS[:1], stray=FATBINS[1]))
    data = read_elf(after).get_section_by_name(".rodata").data()
    assert (targets(data), data[len(FATBINS[1]) :]) == ([["sm_90"]], b"host data")


@pytest.mark.parametrize("strip", ["debug", "all"])
def test_host_sections_stay_whatever_is_stripped(strip):
    def host_sections(data):
        rows = read_elf(data).iter_sections()
        changing = (".nv_fatbin", ".symtab", ".rela.nvFatBinSegment")
        return [(row.name, row.name in changing or row.data()) for row in rows]

    after = slim_file("a.o", fixture("joined.o"), strip=strip)[0]
    assert len(after) < len(fixture("joined.o"))
    assert host_sections(after) == host_sections(fixture("joined.o"))
    assert ".debug_info" in dict(host_sections(after))
    assert targets(after) == targets(fixture("joined.o"))


def test_relocatable_code_is_never_unreachable():
    link = make_object([fatbin_of("sm_80", "sm_90", size=3000)], "link")
    link = link.replace(b"\xb1CbF\1", b"\xb1CbF\2")
    unit = make_object(
        [fatbin_of("sm_80", "compute_80", "sm_90", "compute_90")], section="__nv_relfatbin"
    )
    before = make_archive([("link.o", link), ("unit.o", unit)])
    assert targets(slim_file("a.a", before)[0]) == targets(before)
    assert targets(for_hopper(before, "a.a")) == [["sm_90"], ["sm_90"]]


@pytest.mark.parametrize(("gpu", "kept"), [("8.6", "sm_80"), ("B200", "compute_90")])
def test_arch_keeps_what_the_link_would_choose(gpu, kept):
    assert targets(slim_file("a.a", fixture("rdc.a"), arch=gpu)[0]) == [[kept]] * 2


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (make_archive([])[:72] + make_archive([("a.obj", FATBINS[0])])[8:], "Windows"),
        (OBJECT + b"~Module signature appended~\n", "not edited"),
        (make_archive([("a.o", OBJECT)])[:-100], "malformed"),
        (patched(make_archive([("a.o", OBJECT)]), 72, b"\0\0\0\1"), "index points at no member"),
        (
            OBJECT.replace(b"\0\0\0\0\1\0\0\0\1\0\0\0\0", b"\0\0\0\0\1\0\0\0\1\0\0\0\x08"),
            "no fatbin",
        ),
    ],
    ids=["windows", "signed", "cut short", "index", "wrapper"],
)
def test_what_cannot_be_edited_is_left_with_a_reason(data, reason):
    after, report = slim_file("a.a", data)
    assert after == data
    assert reason in report.left_alone["a.a"]


def test_a_thin_archive_is_neither_edited_nor_copied():
    Path("a.a").write_bytes(b"!<thin>\n" + make_archive([("a.o", b"")])[8:])
    assert "thin" in wheelslim.repair("a.a", in_place=True).left_alone["a.a"]
    with pytest.raises(wheelslim.InputError, match="a copy would not find its members"):
        wheelslim.repair("a.a")
    assert not Path("wheelhouse").exists()


def test_a_wheel_is_judged_without_its_archives(slim):
    library = {"a.so": fixture("plain.so")}
    files = {**library, "a.a": make_archive([("a.o", make_object([fatbin_of("sm_80")]))])}
    result = slim(files)
    assert result.after["a.a"] == files["a.a"]
    assert result.report.left_alone == {"a.a": "it is a static archive"}
    assert result.report.gpus == slim(library).report.gpus
    (code,) = wheelslim.show(make_wheel(Path("dist"), files)).unmanaged
    assert (code.member, code.place, code.count) == ("a.a", "archive", 1)
    assert slim(files, arch="H100").report.changed


def test_archives_among_other_files_are_edited_when_architectures_are_chosen(slim):
    files = {"a.so": fixture("plain.so"), "a.a": make_archive([("a.o", OBJECT)]), "b.o": OBJECT}
    files["old.o"] = make_object([fatbin_of("sm_80")])
    result = slim(files, arch="H100", exclude="b.o")
    assert result.after["a.a"] == make_archive([("a.o", for_hopper(OBJECT))])
    assert (result.after["b.o"], targets(result.after["old.o"])) == (OBJECT, [[]])
    assert list(result.report.left_alone) == ["b.o"]
    dropped = slim({"a.o": OBJECT}, drop_arch="sm_80", allow_gpu_loss=True)
    assert wrapped_targets(dropped.after["a.o"]) == [["sm_90"]] * 3

    Path("tree").mkdir()
    Path("tree/a.o").write_bytes(OBJECT)
    assert not wheelslim.repair("tree", in_place=True).changed
    wheelslim.repair("tree", in_place=True, arch="H100")
    assert Path("tree/a.o").read_bytes() == for_hopper(OBJECT)


def test_relocatable_code_is_stripped_and_encoded_anew():
    after = slim_file("a.a", fixture("rdc.a"))[0]
    assert targets(after) == targets(fixture("rdc.a"))
    assert len(after) < len(fixture("rdc.a"))
    assert not any(b".loc\t" in slice_.content for fatbin in slices(after) for slice_ in fatbin)


def test_the_verifier_misses_relocatable_code_that_no_gpu_would_load():
    def unit(*names):
        return make_object([fatbin_of(*names)], section="__nv_relfatbin")

    before = unit("sm_80", "compute_80", "compute_90")
    with refused("compute_80 code was removed"):
        verify(before, slim_file("a.o", before, drop_arch="compute_80")[0])
