"""Bugs are planted in the writer's own readers and rules, which the verifier must not share."""

import re

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.synthetic import bundle_of, code, fatbin_of, make_cubin, patched
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim import VerificationError
from wheelslim.coverage import device_code
from wheelslim.formats import codecs
from wheelslim.formats.cuda import cubin, fatbin, recode
from wheelslim.gpus import selection
from wheelslim.packages.wheel import identity

TEXT = code("text", 300) * 40  # which compresses, and better with zstd than with LZ4


@pytest.fixture
def fails(slim, monkeypatch):
    """Show that a repair passes, and that with the bug planted it fails with this message."""

    def forget_choices():
        selection.choose.cache_clear()
        selection.surely_fits.cache_clear()

    def run(library, bug, message, **given):
        slim({"a.so": library}, **given)
        monkeypatch.setattr(*bug)
        forget_choices()
        with pytest.raises(VerificationError, match=message):
            slim({"a.so": library}, **given)

    yield run
    forget_choices()


def test_every_slice_is_labelled_sm_75(fails):
    def header(*given, real=fatbin._header):
        return patched(real(*given), 28, bytes([75]))

    library = make_library([make_fatbin([make_slice("sm_80", TEXT, "lz4")])])
    fails(library, (fatbin, "_header", header), "sm_75 slice has a header", min_driver=550)


@pytest.mark.parametrize("name", [".nv.info", ".debug_frame", ".nv_debug.shared"])
def test_a_needed_section_counts_as_debug_info(fails, name):
    content = make_cubin([(own, code(own)) for own in (".text.kernel", ".debug_line", name)])
    pattern = re.compile(cubin._DEBUG.pattern + b"|" + re.escape(name.encode()))
    library = make_library([make_fatbin([make_slice("sm_80", content)])])
    fails(library, (cubin, "_DEBUG", pattern), "content of a sm_80 slice changed")


def test_a_blackwell_cubin_is_stripped(fails):
    content = make_cubin([(name, code(name)) for name in (".text.kernel", ".debug_line")])
    library = make_library([make_fatbin([make_slice("sm_100", content)])])
    fails(library, (cubin, "FIRST_UNTESTED", 200), "content of a sm_100 slice changed")


def test_a_cubin_is_stripped_against_the_option(fails):
    def strip(slice_, content, encoding):
        return recode.Stripped(cubin.strip_debug(content, cubin.read_tables(content)), 1, True)

    content = make_cubin([(name, code(name)) for name in (".text.kernel", ".debug_line")])
    library = make_library([make_fatbin([make_slice("sm_80", content)])])
    fails(library, (recode, "strip", strip), "content of a sm_80 slice changed", strip="none")


def test_every_slice_may_become_zstd(fails):
    content = b"".join(b"%d " % (number * number % 977) for number in range(9000))
    library = make_library([make_fatbin([make_slice("sm_80", content, "lz4")])])
    fails(
        library,
        ("wheelslim.plan.model.allowed_codec", lambda *_: "zstd"),
        "sm_80 slice needs a newer driver",
    )


def test_the_zstd_window_is_too_large(fails):
    content = code("far", 100_000) * 90
    library = make_library([make_fatbin([make_slice("sm_100", content, "lz4")])])
    fails(library, (codecs, "DRIVER_WINDOW_LOG", 27), "window", min_driver=550)


RULES = {
    "PTX comes first": lambda rank, target, gpu: rank and (target.virtual, *rank[1:]),
    "the oldest cubin comes first": lambda rank, target, gpu: rank and (rank[0], -target.number),
    "a runs on later GPUs": lambda rank, target, gpu: (
        (not target.virtual, target.number, bool(target.suffix))
        if target.suffix == "a" and target.number <= gpu.number
        else rank
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_the_selection_rule_is_wrong(fails, rule):
    def rank(target, gpu, jetsons_share, real=selection._rank):
        return RULES[rule](real(target, gpu, jetsons_share), target, gpu)

    library = make_library([fatbin_of("sm_80", "sm_86", "compute_80", "sm_90", "sm_90a")])
    fails(library, (selection, "_rank", rank), "would not load")


def test_jetsons_are_taken_to_share_cubins(slim, monkeypatch):
    files = {"a.fatbin": fatbin_of("sm_80", "compute_80")}
    wheel = make_wheel(".", files, tag="py3-none-linux_aarch64")
    assert not slim(wheel, arch="Orin").report.changed
    monkeypatch.setattr(selection, "INTEGRATED", frozenset())
    monkeypatch.setattr(device_code, "choose", selection.choose.__wrapped__)
    with pytest.raises(VerificationError, match=r"Orin .* would not load the compute_80"):
        slim(wheel, arch="Orin")


def test_relocatable_code_is_never_reachable(fails):
    bug = (device_code.DeviceCode, "_links_are_final", lambda *_: True)
    fails(fixture("rdc_relink.so"), bug, "would not load")


def test_generic_amd_code_is_taken_to_be_shadowed(fails):
    library = make_library([bundle_of("gfx942:xnack+", "gfx9-4-generic", "gfx90a")], hip=True)
    bug = (selection, "_modes", lambda gpu: [gpu._replace(features=("xnack+",))])
    fails(library, bug, "xnack- would not load the gfx9-4-generic", arch="gfx942")


def test_a_slice_with_unknown_flags_is_taken_as_understood(fails):
    odd = make_slice("compute_90", code("odd"), flags=0x40000000)
    library = make_library([make_fatbin([make_slice("sm_80", code("plain")), odd])])
    bug = ("wheelslim.formats.cuda.slices._why_opaque", lambda fields: "")
    fails(library, bug, "removed, although its format is not understood", arch="8.0")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"drop_arch": "75"}, "T4 .* any code"),
        ({"drop_arch": "75", "require": "T4", "allow_gpu_loss": True}, "T4 .* any code"),
    ],
)
def test_nothing_refuses_the_loss_of_a_gpu(slim, monkeypatch, given, message):
    monkeypatch.setattr("wheelslim.plan.planner.refuse_if_harmful", lambda *_: None)
    with pytest.raises(VerificationError, match=message):
        slim({"a.so": make_library([fatbin_of("sm_75", "sm_80")])}, **given)


def test_exclude_is_ignored(slim, monkeypatch):
    monkeypatch.setattr("wheelslim.plan.planner.why_left_alone", lambda *_: None)
    with pytest.raises(VerificationError, match=r"a\.so: .*matches --exclude"):
        slim({"a.so": fixture("debug.so")}, exclude="*.so")


def with_metadata(change):
    def bug(real):
        real.contents.update({name: change(data) for name, data in real.contents.items()})

    return bug


IDENTITY_BUGS = {
    "old version": (with_metadata(lambda data: data.replace(b"+sm80", b"")), r"says demo 1\.0,"),
    "other name": (with_metadata(lambda data: data.replace(b"demo", b"dem")), "says dem "),
    "lost field": (with_metadata(lambda data: re.sub(rb"Summary.*\n", b"", data)), "more than"),
    "lost text": (with_metadata(lambda data: data[:-5]), "more than"),
    "old .dist-info": (lambda real: real.folders.pop("demo-1.0.dist-info"), "not in the input"),
    "old .data": (lambda real: real.folders.pop("demo-1.0.data"), "not in the input"),
    "new WHEEL": (lambda real: real.contents.update({"demo-1.0.dist-info/WHEEL": b""}), "changed"),
}


@pytest.mark.parametrize("kind", IDENTITY_BUGS)
def test_split_renames_the_wheel_wrongly(tmp_path, monkeypatch, kind):
    bug, message = IDENTITY_BUGS[kind]
    files = {"a.fatbin": fatbin_of("sm_80"), "demo-1.0.data/scripts/run": b"#!python\n"}
    wheel = make_wheel(tmp_path, files)
    wheelslim.split(wheel, naming="local", dry_run=True)

    def renamed(*given, real=identity._renamed):
        bug(result := real(*given))
        return result

    monkeypatch.setattr(identity, "_renamed", renamed)
    with pytest.raises(VerificationError, match=message):
        wheelslim.split(wheel, naming="local", dry_run=True)
