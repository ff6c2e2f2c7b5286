import logging
import platform
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from support.elf import make_library
from support.samples import fatbin, has_debug_info, kept
from support.wheels import assert_record_valid, fixture, make_wheel, members

import wheelslim

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)


def needing_an_absent_library():
    library = fixture("patched.so").replace(b"libm.so.6\0", b"libQ.so.6\0")
    return make_wheel(Path("dist"), {"demo/lib.so": library})


def test_one_wheel_is_left_with_nothing_on_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    wheel = make_wheel(Path("dist"), {"demo/lib.so": fixture("debug.so")})
    report = wheelslim.repair(wheel, auditwheel=True, arch="A100", in_place=True)
    (output,) = Path("dist").iterdir()
    assert output == Path(report.output)
    assert "manylinux" in output.name
    assert_record_valid(output)
    assert kept(output, "demo/lib.so") == "sm_80 | sm_80"
    assert not has_debug_info(members(output)["demo/lib.so"])


def test_its_failure_is_ours_with_its_message():
    with pytest.raises(wheelslim.InputError, match=r"(?s)auditwheel failed.*libQ\.so\.6") as caught:
        wheelslim.repair(needing_an_absent_library(), auditwheel=True)
    assert "Traceback" not in str(caught.value)
    assert not Path("wheelhouse").exists()


def test_its_options_and_variables_apply(monkeypatch):
    monkeypatch.setenv("AUDITWHEEL_PLAT", "manylinux_2_39_x86_64")
    report = wheelslim.repair(
        needing_an_absent_library(),
        auditwheel=True,
        auditwheel_args="--exclude libQ.so.6 --only-plat",
    )
    assert Path(report.output).name == "demo-1.0-py3-none-manylinux_2_39_x86_64.whl"


@pytest.mark.parametrize(("arguments", "status"), [("--exclude libQ.so.6", 0), ("--no-such", 2)])
def test_the_command_and_its_exit_status_are_logged(caplog, arguments, status):
    logger = "wheelslim.packages.wheel.auditwheel"
    caplog.set_level(logging.DEBUG, logger)
    wheel = needing_an_absent_library()
    with pytest.raises(wheelslim.InputError) if status else nullcontext():
        wheelslim.repair(wheel, auditwheel=True, auditwheel_args=arguments)

    started, ended = (record for record in caplog.records if record.name == logger)
    assert started.levelno == ended.levelno == logging.DEBUG
    assert started.getMessage().startswith(f"running {shlex.quote(sys.executable)} ")
    assert f" repair {arguments} -w " in started.getMessage()
    assert started.getMessage().endswith(shlex.quote(str(wheel.resolve())))
    assert ended.getMessage() == f"auditwheel exited with status {status}"


def test_other_systems_are_pointed_to_delvewheel(monkeypatch):
    wheel = make_wheel(Path("dist"), {"demo/lib.so": make_library([fatbin()])})
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(wheelslim.InputError, match="needs Linux") as caught:
        wheelslim.repair(wheel, auditwheel=True)
    assert "delvewheel" in caught.value.hint


def test_modules_in_the_current_folder_are_not_imported():
    for name in ("packaging/__init__.py", "auditwheel/__init__.py", "runpy.py", "json.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("raise SystemExit('imported from the current folder')")
    wheel = make_wheel(Path("dist"), {"demo/lib.so": fixture("debug.so")})
    assert "manylinux" in wheelslim.repair(wheel, auditwheel=True).output


def test_relative_paths_start_from_the_current_folder(monkeypatch):
    Path("stand_in/auditwheel").mkdir(parents=True)
    Path("stand_in/auditwheel/__init__.py").touch()
    Path("stand_in/auditwheel/__main__.py").write_text(
        "import sys; sys.exit(open(sys.argv[2]).read())"
    )
    Path("note.txt").write_text("found by its relative path")
    monkeypatch.setenv("PYTHONPATH", str(Path("stand_in").resolve()))
    with pytest.raises(wheelslim.InputError, match="found by its relative path"):
        wheelslim.repair(needing_an_absent_library(), auditwheel=True, auditwheel_args="note.txt")
