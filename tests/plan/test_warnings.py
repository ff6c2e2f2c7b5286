"""Runs that succeed, but must not do so silently or at a GPU's expense."""

import zipfile
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, targets
from support.samples import fatbin, kept, sample_wheel
from support.synthetic import fatbin_of, make_cubin
from support.wheels import fixture, make_wheel

import wheelslim

LIBRARY = "demo/lib.so"


def library(*fatbins):
    return {LIBRARY: make_library(list(fatbins))}


def test_a_gpu_that_now_needs_a_newer_driver_is_named(slim):
    report = slim({LIBRARY: fixture("cuda12.so")}, drop_arch="sm_90").report
    assert "H100, H200, GH200 (9.0) now needs driver 555, where 525 was enough" in report.warnings


def test_a_gpu_that_was_not_asked_for_gets_no_driver_warning(slim):
    report = slim({LIBRARY: fixture("cuda12.so")}, arch="B200").report
    (hopper,) = (change for change in report.gpus if change.gpu == "9.0")
    assert hopper.after.driver > hopper.before.driver
    assert report.warnings == ()


def test_a_virtual_entry_that_costs_its_gpu_a_fatbin_warns(slim):
    members = library(fatbin_of("sm_80", "sm_90", "compute_90"), fatbin_of("sm_80", "sm_90"))
    warning = slim(members, arch="80-real;90-virtual").report.warnings[0]
    assert warning.endswith("(9.0) loses 1 fatbin")


def test_dropping_a_slice_that_is_not_understood_warns(slim):
    result = slim(library(fatbin_of("sm_90", "sm_130")), drop_arch="130")
    assert targets(result.after[LIBRARY]) == [["sm_90", "sm_130"]]
    assert result.report.warnings == ("--drop-arch 130: some sm_130 had to be kept",)


def test_a_min_driver_without_effect_warns(slim):
    (warning,) = slim(library(fatbin_of("sm_80")), min_driver=470).report.warnings
    assert "changes nothing" in warning


def test_kernels_that_only_the_ptx_holds_are_guarded(slim):
    empty = make_slice("sm_80", make_cubin([(".nv.info", bytes(8))]))
    members = library(make_fatbin([empty, make_slice("compute_90", b".entry kernel() {\n}\0")]))
    with pytest.raises(wheelslim.RequirementError, match="H100"):
        slim(members, drop_arch="compute_90")


def test_sm_88_is_kept_since_its_hosts_are_unknown(slim):
    assert not slim(library(fatbin_of("sm_88", "sm_89"))).report.changed


def test_a_malformed_file_without_device_code_does_not_block_arch(slim):
    members = {**library(fatbin_of("sm_80", "sm_90")), "demo/data.elf": fixture("host.so")[:2000]}
    result = slim(members, arch="H100")
    assert targets(result.after[LIBRARY]) == [["sm_90"]]
    assert "demo/data.elf was kept byte for byte" in result.report.warnings[0]


def test_symbols_alone_do_not_replace_saved_debug_info(slim, tmp_path):
    first = slim({LIBRARY: fixture("debug.so")}, debug_dir=tmp_path)
    (saved,) = tmp_path.rglob("*.debug")
    content = saved.read_bytes()
    assert slim(first.output, debug_dir=tmp_path, strip="all").report.changed
    assert saved.read_bytes() == content


def test_a_utf8_name_without_its_flag_is_mended(slim, tmp_path):
    wheel = make_wheel(tmp_path, {"demo/é.py": b""})
    data = bytearray(wheel.read_bytes())
    data[7] = data[data.find(b"PK\1\2") + 9] = 0
    wheel.write_bytes(data)
    with zipfile.ZipFile(wheelslim.repair(wheel).output) as archive:
        assert archive.getinfo("demo/é.py").flag_bits & 0x800


def test_an_arch_override_cannot_take_a_variants_gpu_away():
    overrides = [{"members": "*.fatbin", "arch": "A100"}]
    report = wheelslim.split(
        sample_wheel(), naming="local", variants={"sm90": "H100"}, overrides=overrides
    )
    assert kept(report.variants[0].report.output) == "sm_90"


def test_split_under_arch_keeps_no_more_and_names_who_is_left_out():
    report = wheelslim.split(sample_wheel(), naming="local", arch="80-real,90-virtual")
    assert [kept(each.report.output) for each in report.variants] == ["sm_80 compute_90"]
    assert report.left_out == ("7.5",)


def test_split_fails_when_no_variant_lists_a_required_gpu():
    wheel = make_wheel(Path("dist"), {"demo/kernels.fatbin": fatbin()})
    with pytest.raises(wheelslim.RequirementError, match="no variant lists it"):
        wheelslim.split(wheel, naming="local", variants={"a": "A100"}, require="H100")


def test_a_min_driver_below_what_the_code_needs_warns(slim):
    (warning,) = slim({LIBRARY: fixture("plain.so")}, min_driver=550).report.warnings
    assert "built for driver 580" in warning


def test_an_override_that_matches_nothing_warns(slim):
    overrides = [{"members": "*.typo", "strip": "none"}]
    (warning,) = slim(library(fatbin_of("sm_90")), overrides=overrides).report.warnings
    assert warning == "the override for *.typo matches no member"


def test_two_destinations_are_refused():
    wheel = sample_wheel()
    original = wheel.read_bytes()
    with pytest.raises(wheelslim.InputError, match="cannot be used together"):
        wheelslim.repair(wheel, arch="A100", in_place=True, wheel_dir="elsewhere")
    assert wheel.read_bytes() == original
