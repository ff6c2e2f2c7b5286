"""The debug log says what was found in each library, and what was done to it."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
from support.elf import make_library
from support.environments import install
from support.fatbins import make_fatbin, make_slice
from support.samples import MEMBER, fixture_wheel, sample_wheel
from support.synthetic import code, fatbin_of
from support.wheels import make_wheel, members

import wheelslim
from wheelslim.inventory import findings
from wheelslim.packing import decisions

pytestmark = pytest.mark.usefixtures("shared_lief")


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "wheelslim")
    return caplog


def lines_about(log, member):
    prefix = f"{member}: "
    return [line.removeprefix(prefix) for line in log.messages if line.startswith(prefix)]


def test_each_stage_and_each_published_file_is_logged(log):
    wheel = sample_wheel()
    report = wheelslim.repair(wheel)
    stages = [r.getMessage() for r in log.records if r.name == "wheelslim.pipeline"]
    assert [line.split()[0] for line in stages] == [
        "reading",
        "planning",
        "building",
        "verifying",
        "publishing",
    ]
    assert all(line.endswith(str(wheel)) for line in stages)
    assert f"published {report.output}" in log.messages
    assert {record.levelno for record in log.records} == {logging.DEBUG}


def test_a_dry_run_logs_no_published_file(log):
    wheelslim.repair(sample_wheel(), dry_run=True)
    assert "nothing is published, because this is a dry run" in log.messages
    assert not any(line.startswith("published") for line in log.messages)


def test_a_library_gets_the_same_few_lines_however_many_slices_it_has(log):
    library = make_library([fatbin_of("sm_80", "sm_90", seed=n) for n in range(50)])
    report = wheelslim.repair(make_wheel("dist", {"a.so": library}), arch="H100")
    size_after = len(members(Path(report.output))["a.so"])
    *lines, sizes = lines_about(log, "a.so")
    assert lines == [
        "found 50 fatbins or bundles (50 movable) with 100 slices (50 sm_80, 50 sm_90); "
        "2 debug or symbol sections",
        "keeps 50 slices (50 sm_90)",
        "drops 50 slices (50 sm_80) because of --arch or --drop-arch",
        "codecs of its 50 remaining slices: 50 raw -> 50 raw",
    ]
    assert sizes.startswith(f"size {len(library):,} -> {size_after:,} bytes, zipped ")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shadowed.so", "drops 2 slices (2 compute_75) that no GPU would load"),
        ("suffixed.so", "drops 2 slices (2 sm_90a) with the same code as a cubin that stays"),
        ("suffixed.so", "codecs of its 8 remaining slices: 6 raw, 2 zstd -> 8 zstd"),
        ("debug.so", "in the sections .debug_aranges, .debug_info"),
        ("lineinfo.so", "of debug info in its GPU code"),
        ("hip.so", "unchanged at "),
        ("rdc.a", "left alone: it is a static archive"),
    ],
)
def test_each_kind_of_decision_is_logged_once(log, name, expected):
    wheelslim.repair(fixture_wheel("dist", name))
    assert len([line for line in lines_about(log, f"demo/{name}") if expected in line]) == 1


def test_an_edit_that_was_undone_is_logged_in_place_of_its_slices(log):
    # Each copy is within deflate's reach of the last one, until sm_90 is dropped.
    content = code("repeat", 20_000)
    fatbins = [make_fatbin([make_slice("sm_80", content), make_slice("sm_90", content)])] * 12
    library = make_library(fatbins, unwrapped=range(1, len(fatbins)))
    wheelslim.repair(make_wheel("dist", {"a.so": library}), arch="A100")
    assert lines_about(log, "a.so")[1:] == [
        "edit undone: editing it would make the zipped wheel larger"
    ]


def test_recompression_that_was_undone_is_logged(log):
    # Deflate finds the repeats between these slices only while they are not compressed.
    text = code("shared", 3000).hex().encode()
    contents = [(text[n * 37 :] + text[: n * 37]) * 4 for n in range(100)]
    fatbins = [make_fatbin([make_slice("sm_100", content)]) for content in contents]
    library = make_library(fatbins, debug_size=9000)  # stripping this is still a gain
    wheelslim.repair(make_wheel("dist", {"a.so": library}))
    assert "recompression undone: it made the library larger" in lines_about(log, "a.so")


def test_each_library_of_a_folder_is_logged_once(log):
    names = ("one", "two", "excluded", "removed")
    files = {f"demo/{name}.fatbin": fatbin_of("sm_80", "sm_90", seed=name) for name in names}
    install(Path("site"), files)
    wheelslim.repair(
        "site", in_place=True, arch="H100", jobs=1, exclude="excluded.*", remove="removed.*"
    )
    for name in ("one", "two"):
        assert lines_about(log, f"demo/{name}.fatbin").count("keeps 1 slice (1 sm_90)") == 1
    assert lines_about(log, "demo/excluded.fatbin")[1:] == ["left alone: it is excluded"]
    assert log.messages.count("removed because of --remove: demo/removed.fatbin") == 1
    (deleted,) = (line for line in log.messages if line.startswith("deleted "))
    assert deleted.endswith("removed.fatbin")


def test_a_split_logs_its_libraries_once_and_every_wheel(log):
    wheelslim.split(fixture_wheel("dist", "debug.so"), wheel_dir="out")
    lines = lines_about(log, "demo/debug.so")
    assert len([line for line in lines if line.startswith("moves 8 slices")]) == 1
    assert ", zipped " in lines[-1]
    published = {line for line in log.messages if line.startswith("published ")}
    assert published == {f"published {path}" for path in Path("out").iterdir()}


def test_trial_plans_are_not_logged(log):
    wheel = sample_wheel(size=20_000)
    wheelslim.show(wheel)
    with pytest.raises(wheelslim.SizeError) as caught:
        wheelslim.repair(wheel, max_size=50_000)
    assert caught.value.remedies
    assert [line.split()[0] for line in lines_about(log, MEMBER)] == ["found", "found"]


def test_no_library_is_described_while_logging_is_off(monkeypatch):
    described = []
    for module in (findings, decisions):
        monkeypatch.setattr(module, "_log_library", lambda *given: described.append(given))
    wheelslim.repair(sample_wheel())
    assert described == []


def test_the_api_prints_nothing_and_adds_no_handler():
    # In a process of its own, since pytest's handlers would hide any output here.
    script = (
        "import logging, sys, wheelslim\n"
        "logging.getLogger('wheelslim').setLevel(logging.DEBUG)\n"
        "wheelslim.repair(sys.argv[1])\n"
        "assert not logging.getLogger().handlers + logging.getLogger('wheelslim').handlers"
    )
    run = subprocess.run([sys.executable, "-c", script, sample_wheel()], capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")
