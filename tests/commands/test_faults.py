"""Whatever befalls a run, the input survives and no partial file has a wheel's name."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support.fatbins import make_fatbin, make_slice
from support.synthetic import code
from support.wheels import DEMO_WHEEL, assert_record_valid, make_wheel, members

import wheelslim
from wheelslim.cli.main import main
from wheelslim.packages.wheel import deflater
from wheelslim.support import processes
from wheelslim.support.scratch import Scratch

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

STAGES = ["read", "scan", "encode", "rewrite", "pack", "verify", "publish"]
# The real command, which waits for a line on stdin when it first reaches a stage.
DRIVER = """
import resource, select, sys
from wheelslim import cli
from wheelslim.support import workers

stage, file_limit = sys.argv.pop(1), int(sys.argv.pop(1))
if file_limit:
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))

def hold(reached, done, total):
    global stage
    if reached == stage:
        stage = None
        print("held", flush=True)
        # A signal that lands just before an endless read would never be handled.
        while not select.select([sys.stdin], [], [], 0.05)[0]:
            pass

start = workers.Workers.__init__
workers.Workers.__init__ = lambda self, pool, progress: start(self, pool, hold)
cli.run()
"""
# A bare fatbin passes through every stage without the wait for LIEF.
QUICK = {"demo/k.fatbin": make_fatbin(make_slice(t, code(t, 50_000)) for t in ("sm_80", "sm_90"))}
destinations = pytest.mark.parametrize(
    "flags", [[], ["--in-place"]], ids=["wheelhouse", "in place"]
)


class Scene:
    """An input, a temporary folder of its own, and the processes that were started."""

    def __init__(self, folder):
        self.folder, self.scratch, self.children = folder, folder / "scratch", []
        self.scratch.mkdir()
        self.use(make_wheel(folder / "in", QUICK))

    def use(self, wheel):
        if wheel.parent != self.folder / "in":
            wheel = shutil.copyfile(wheel, self.folder / "in" / wheel.name)
        self.wheel, self.original = wheel, wheel.read_bytes()
        self.arguments = ["repair", "-q", "--arch", "A100", str(wheel)]

    def start(self, stage, *flags, file_limit=0):
        child = subprocess.Popen(
            [sys.executable, "-B", "-c", DRIVER, stage, str(file_limit), *self.arguments, *flags],
            env={**os.environ, "TMPDIR": str(self.scratch)},
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.children.append(child)
        assert not stage or child.stdout.readline() == "held\n", child.stderr.read()
        return child

    def assert_input_survived(self):
        assert self.wheel.read_bytes() == self.original
        assert list(self.folder.glob("*/*.whl")) == [self.wheel]

    def assert_nothing_left(self):
        assert self.wheel.read_bytes() == self.original
        assert [path for path in self.folder.rglob("*") if not path.is_dir()] == [self.wheel]
        assert list(self.scratch.iterdir()) == []


@pytest.fixture
def scene(tmp_path, monkeypatch):
    made = Scene(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(made.scratch))
    yield made
    for child in made.children:
        with child:
            child.kill()


@pytest.fixture
def hang_ups():
    """Sets how SIGHUP is treated, which children inherit."""
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def finish(child):
    errors = child.communicate("\n", timeout=60)[1]
    assert "Traceback" not in errors
    return child.returncode, errors


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_at_each_stage(scene, hang_ups, stage, name):
    hang_ups(signal.SIG_DFL)
    # Until the output is written, its destination makes no difference.
    for flags in [["--in-place"], []][: 1 + (stage in ("verify", "publish"))]:
        child, number = scene.start(stage, *flags), getattr(signal, name)
        child.send_signal(number)
        child.wait(60)
        if name == "SIGKILL":
            scene.assert_input_survived()
        else:
            assert finish(child) == (128 + number, "wheelslim: stopped\n")
            scene.assert_nothing_left()


def test_under_nohup_a_hang_up_stops_nothing(scene, hang_ups):
    hang_ups(signal.SIG_IGN)
    child = scene.start("pack")
    child.send_signal(signal.SIGHUP)
    assert finish(child) == (0, "")
    assert_record_valid(scene.folder / "wheelhouse" / scene.wheel.name)


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams(scene, closing):
    command = [
        "sh",
        "-c",
        f'exec "$@" {closing}',
        "sh",
        sys.executable,
        "-m",
        "wheelslim",
        "repair",
    ]
    for wheel, status in ((scene.wheel, 0), ("absent.whl", 2)):
        result = subprocess.run([*command, wheel], capture_output=True, text=True)
        assert result.returncode == status
        assert "Traceback" not in result.stderr
        assert "wheelslim:" not in result.stdout
    assert_record_valid(scene.folder / "wheelhouse" / scene.wheel.name)


def test_a_run_after_a_killed_one_succeeds(scene):
    child = scene.start("publish")
    child.kill()
    child.wait(60)
    assert main(scene.arguments) == 0
    assert_record_valid(scene.folder / "wheelhouse" / scene.wheel.name)


def test_ctrl_c_takes_the_lief_worker_along(scene):
    scene.use(DEMO_WHEEL)
    child = scene.start("")
    while not (workers := psutil.Process(child.pid).children()):
        assert child.poll() is None
    worker = workers[0]
    child.send_signal(signal.SIGINT)
    child.wait(60)
    assert finish(child)[0] == 130
    assert not psutil.wait_procs([worker], timeout=30)[1]
    scene.assert_nothing_left()


@pytest.mark.parametrize(("limit", "place"), [(1000, "scratch"), (120_000, "wheelhouse")])
def test_files_that_cannot_grow(scene, limit, place):
    # The unchanged member makes the output larger than any temporary file.
    scene.use(make_wheel(scene.folder / "in", {**QUICK, "data": code("data", 200_000)}))
    status, errors = finish(scene.start("", file_limit=limit))
    assert status == 3
    assert os.strerror(errno.EFBIG) in errors
    assert place in errors
    scene.assert_nothing_left()


def failing(number):
    def fail(*given, **named):
        raise OSError(number, os.strerror(number))

    return fail


@destinations
@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (tempfile, "mkdtemp", errno.ENOSPC),
        (Scratch, "spool", errno.ENOSPC),
        (os, "fsync", errno.ENOSPC),
        (os, "fsync", errno.EIO),
        (Path, "replace", errno.EACCES),
    ],
)
def test_a_failing_disk(scene, monkeypatch, capsys, flags, owner, name, number):
    monkeypatch.setattr(owner, name, failing(number))
    assert main([*scene.arguments, *flags]) == 3
    assert os.strerror(number) in capsys.readouterr().err
    scene.assert_nothing_left()


@destinations
def test_a_read_only_folder(scene, monkeypatch, capsys, flags):
    folder = scene.wheel.parent if flags else scene.folder / "wheelhouse"
    folder.mkdir(exist_ok=True)
    folder.chmod(0o555)
    if os.access(folder, os.W_OK):  # root ignores the mode

        def guarded(path, how, *rest, real=os.open, **named):
            refused = Path(path).absolute().parent == folder and how & os.O_CREAT
            return (failing(errno.EACCES) if refused else real)(path, how, *rest, **named)

        monkeypatch.setattr(os, "open", guarded)
    try:
        assert main([*scene.arguments, *flags]) == 3
    finally:
        folder.chmod(0o755)
    errors = capsys.readouterr().err
    assert os.strerror(errno.EACCES) in errors
    assert folder.name in errors
    scene.assert_nothing_left()


def test_a_failure_keeps_an_earlier_output(scene, monkeypatch):
    output = Path(wheelslim.repair(scene.wheel).output)
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert main(scene.arguments) == 3
    assert output.read_bytes() == scene.original


def test_several_files_are_published_together_or_not_at_all():
    old, *_, blocked = sorted(map(Path, wheelslim.split(DEMO_WHEEL).release.upload_order))
    for path in old.parent.iterdir():
        path.unlink()
    old.write_bytes(b"old")
    blocked.mkdir()
    with pytest.raises(wheelslim.MachineError, match="directory"):
        wheelslim.split(DEMO_WHEEL)
    assert sorted(old.parent.iterdir()) == [old, blocked]
    assert old.read_bytes() == b"old"


def test_running_out_of_memory(scene, monkeypatch):
    def exhausted(*given):
        raise MemoryError

    monkeypatch.setattr(deflater, "deflated", exhausted)
    with pytest.raises(wheelslim.MachineError, match="out of memory"):
        wheelslim.repair(scene.wheel, arch="A100", in_place=True)
    scene.assert_nothing_left()


def repair_with_worker_hit(scene, monkeypatch, name, ready):
    """The signal reaches LIEF's process while it loads, or before it gets the first library."""
    hit = []

    def ask(self, request, timeout, real=processes._Process.ask):
        if not hit:
            if ready:
                real(self, request, timeout)
            hit.append(self)
            psutil.Process(self.pid).rlimit(psutil.RLIMIT_CORE, (0, 0))
            self.send_signal(getattr(signal, name))
            self.wait()
        return real(self, request, timeout)

    scene.use(DEMO_WHEEL)
    monkeypatch.setattr(processes._Process, "ask", ask)
    return wheelslim.repair(scene.wheel, in_place=True, jobs=1)


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="limits another process")


@needs_linux
@pytest.mark.parametrize(("name", "ready"), [("SIGKILL", 0), ("SIGKILL", 1), ("SIGSEGV", 0)])
def test_a_dead_worker_is_the_machines_fault(scene, monkeypatch, name, ready):
    with pytest.raises(wheelslim.MachineError, match="a worker process died"):
        repair_with_worker_hit(scene, monkeypatch, name, ready)
    scene.assert_nothing_left()


@needs_linux
def test_a_crash_on_one_library_keeps_it_and_slims_the_other(scene, monkeypatch):
    report = repair_with_worker_hit(scene, monkeypatch, "SIGSEGV", ready=True)
    (crashed,) = report.left_alone
    assert any("LIEF crashed" in text for text in report.warnings)
    assert members(scene.wheel)[crashed] == members(DEMO_WHEEL)[crashed]
    assert sorted(each.changed for each in report.libraries) == [False, True]
    assert_record_valid(scene.wheel)


@destinations
@pytest.mark.parametrize("stage", ["read", "publish"])
def test_two_runs_into_one_folder(scene, flags, stage):
    expected = Path(wheelslim.repair(scene.wheel, arch="A100", wheel_dir="alone").output)
    runs = [scene.start(stage, *flags) for _ in range(2)]
    assert [finish(child) for child in runs] == [(0, "")] * 2
    output = scene.wheel if flags else scene.folder / "wheelhouse" / scene.wheel.name
    assert list(output.parent.iterdir()) == [output]
    assert output.read_bytes() == expected.read_bytes()
