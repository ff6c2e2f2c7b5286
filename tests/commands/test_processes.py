"""Inputs that are large enough for worker processes, and several wheels at once."""

import hashlib
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import venv
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from support.fatbins import make_fatbin, make_slice
from support.synthetic import code
from support.wheels import DEMO_WHEEL, FIXTURES, make_wheel

import wheelslim
from wheelslim.cli import commands
from wheelslim.cli.main import main
from wheelslim.commands import outputs as output_steps
from wheelslim.publish import Staging
from wheelslim.support import processes, workers

QUICK = {"demo/k.fatbin": make_fatbin(make_slice(t, code(t, 50_000)) for t in ("sm_80", "sm_90"))}


@pytest.fixture
def started(monkeypatch):
    """The worker processes, as they start."""
    found, start = [], processes._Process.__init__

    def counting(self, *arguments):
        start(self, *arguments)
        found.append(self)

    monkeypatch.setattr(processes._Process, "__init__", counting)
    return found


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def outputs(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_threads_and_processes_write_the_same(monkeypatch, started):
    libraries = {f"demo/{path.name}": path.read_bytes() for path in FIXTURES.glob("*.so")}
    wheel = make_wheel(Path("in"), libraries)
    expected = wheelslim.repair(wheel, jobs=4, wheel_dir="out").to_dict(), outputs("out")
    assert len(started) == 1  # for LIEF
    monkeypatch.setattr(workers, "SMALLEST_FOR_PROCESSES", 0)
    for jobs in (1, 3):
        started.clear()
        report = wheelslim.repair(wheel, jobs=jobs, wheel_dir="out")
        assert (report.to_dict(), outputs("out")) == expected
        assert len(started) == jobs + 1
        assert all(process.poll() is not None for process in started)


@pytest.mark.parametrize("algorithm", ["md5", "sha3_256"])
def test_processes_find_a_digest_in_a_wheel_and_in_a_folder(monkeypatch, algorithm):
    monkeypatch.setattr(workers, "SMALLEST_FOR_PROCESSES", 0)
    digest = hashlib.new(algorithm, QUICK["demo/k.fatbin"]).digest()
    wheel = make_wheel(Path("in"), {**QUICK, "demo/data": algorithm.encode() + b"\0" + digest})
    shutil.unpack_archive(wheel, "site", "zip")
    for report in (wheelslim.repair(wheel), wheelslim.repair("site", in_place=True)):
        assert "demo/data holds its digest" in report.left_alone["demo/k.fatbin"]


def test_an_input_without_libraries_of_that_size_starts_no_process(monkeypatch, started):
    monkeypatch.setattr(workers, "SMALLEST_FOR_PROCESSES", 2**20)
    wheel = make_wheel(Path("in"), {**QUICK, "demo/weights": bytes(2**21)})
    assert wheelslim.repair(wheel, arch="A100").changed
    assert not started


@pytest.mark.parametrize("stage", ["encode", "pack", "verify"])
def test_a_killed_worker_is_an_error_that_leaves_nothing(monkeypatch, started, scratch, stage):
    def progress(self, reached, done, total):
        for process in started if reached == stage else ():
            process.kill()

    monkeypatch.setattr(workers, "SMALLEST_FOR_PROCESSES", 0)
    monkeypatch.setattr(workers.Workers, "progress", progress)
    wheel = make_wheel(Path("in"), QUICK)
    with pytest.raises(wheelslim.MachineError, match="a worker process died") as raised:
        wheelslim.repair(wheel, arch="A100", jobs=1)
    assert raised.value.wheel == str(wheel)
    assert not [*scratch.iterdir(), *Path().glob("wheelhouse/*")]


SCRIPT = """
import sys, wheelslim
from wheelslim.support import workers
workers.SMALLEST_FOR_PROCESSES = 0
with open("runs", "a") as file:
    file.write("x")
print(wheelslim.repair(sys.argv[1], jobs=2).changed)
"""


@pytest.mark.parametrize("source", ["script.py", "-"], ids=["a script", "no file, as a notebook"])
def test_a_caller_needs_no_main_guard(source):
    Path("script.py").write_text(SCRIPT)
    command = [sys.executable, source, DEMO_WHEEL]
    done = subprocess.run(command, input=SCRIPT, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr, Path("runs").read_text()) == ("True\n", "", "x")


def test_workers_find_a_copy_that_only_the_current_folder_held(monkeypatch):
    home = str(Path(wheelslim.__file__).parents[1])
    monkeypatch.setattr(sys, "path", ["", *(entry for entry in sys.path if entry != home)])
    with closing(processes.Processes()) as pool:
        assert pool.call(partial(eval, "__import__('sys').path[0]", {})) == home


def test_a_start_up_hook_may_use_the_standard_streams(monkeypatch, capfd):
    venv.create("env", symlinks=sys.platform != "win32")
    (site,) = Path("env").glob("[Ll]ib/**/site-packages")
    hook = "import os, sys; print('hello!', flush=True); sys.stdin.read(); os.environ['HOOK'] = '1'"
    (site / "hook.pth").write_text(hook)
    python = shutil.which("python", path=os.pathsep.join(["env/bin", "env/Scripts"]))
    monkeypatch.setattr(sys, "executable", str(Path(python).absolute()))
    with closing(processes.Processes()) as pool:
        assert pool.call(partial(os.getenv, "HOOK"), timeout=60) == "1"
        assert pool.call(partial(os.write, 1, b"noise"), timeout=60) == 5
    assert capfd.readouterr() == ("", "")


def test_lief_ends_after_reading_and_workers_import_little(monkeypatch, started):
    def progress(self, stage, done, total):
        if stage == "encode" and not modules:
            alive = [process for process in started if process.poll() is None]
            modules.extend(pickle.loads(each.ask(request, 60))[0] for each in alive)

    modules, request = [], pickle.dumps(partial(eval, "set(__import__('sys').modules)", {}))
    monkeypatch.setattr(workers, "SMALLEST_FOR_PROCESSES", 0)
    monkeypatch.setattr(workers.Workers, "progress", progress)
    assert wheelslim.repair(DEMO_WHEEL, jobs=2).changed
    assert (len(started), len(modules)) == (3, 2)
    assert not set().union(*modules) & {"lief", "elftools", "wheelslim.plan", "wheelslim.pipeline"}


def test_a_worker_that_hangs_is_named_as_such():
    with closing(processes.Processes()) as pool:
        with pytest.raises(wheelslim.MachineError, match="no answer in"):
            pool.call(partial(time.sleep, 60), timeout=0.1)
        assert pool.call(int) == 0


def test_the_start_death_and_end_of_each_worker_are_logged(caplog):
    caplog.set_level(logging.DEBUG, "wheelslim")
    with closing(processes.Processes("a test")) as pool:
        first = pool.call(os.getpid)
        with pytest.raises(processes.CrashError):
            pool.call(partial(os._exit, 7))
        second = pool.call(os.getpid)
    killed = 1 if sys.platform == "win32" else -9
    assert caplog.messages == [
        f"worker process {first} for a test started",
        f"worker process {first} for a test died (status 7)",
        f"worker process {second} for a test started",
        f"worker process {second} for a test was stopped (status {killed})",
    ]
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}


@pytest.mark.parametrize(("level", "expected"), [(logging.DEBUG, ["5%", "6%"]), (logging.INFO, [])])
def test_what_a_task_logs_reaches_the_parent_even_if_it_fails(caplog, level, expected):
    caplog.set_level(level, "wheelslim")
    caplog.handler.setLevel(logging.NOTSET)
    script = (
        "import logging; logging.getLogger('wheelslim.task').debug('%d%%', number); 1 / divisor"
    )
    with closing(processes.Processes()) as pool:
        pool.call(partial(exec, script, {"number": 5, "divisor": 1}))
        with pytest.raises(ZeroDivisionError):
            pool.call(partial(exec, script, {"number": 6, "divisor": 0}))
    assert [r.getMessage() for r in caplog.records if r.name == "wheelslim.task"] == expected


def test_workers_end_when_their_parent_is_killed():
    script = "import os, time; from wheelslim.support.processes import Processes\n"
    script += "pool = Processes(); print(pool.call(os.getpid), flush=True); time.sleep(120)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    gone, alive = psutil.wait_procs([worker], timeout=5)
    assert gone or alive[0].status() == psutil.STATUS_ZOMBIE


def three_wheels():
    return [str(make_wheel(Path("in"), QUICK, name=name)) for name in "abc"]


def test_wheels_overlap_and_are_reported_in_order(monkeypatch, capsys):
    wheels, repair, last_verified = three_wheels(), commands.COMMANDS["repair"], threading.Event()
    Path(wheels[1]).write_bytes(b"no zip")
    publish = Staging.publish

    def first_is_slow(call):
        if str(call.path) == wheels[0]:
            assert last_verified.wait(60)
            assert not list(Path("wheelhouse").glob("*.whl"))
        return repair(call)

    monkeypatch.setattr(Staging, "publish", lambda *given: last_verified.set() or publish(*given))
    monkeypatch.setitem(commands.COMMANDS, "repair", first_is_slow)
    assert main(["repair", "-j2", "--json", "--arch", "A100", *wheels]) == 2
    captured = capsys.readouterr()
    document = json.loads(captured.out)
    assert [report["wheel"] for report in document["reports"]] == wheels[::2]
    assert [error["wheel"] for error in document["errors"]] == [wheels[1]]
    assert captured.err.index(wheels[0]) < captured.err.index(wheels[2])
    assert captured.err.count("verifying") == 2


def test_an_interruption_stops_the_wheels_behind_the_first(monkeypatch, scratch):
    wheels, real, all_started = three_wheels(), workers.Workers.progress, threading.Barrier(3)

    def progress(self, stage, done, total):
        if stage == "verify" and not self.pool.is_closed:
            if all_started.wait(60) == 0:
                interrupted.set()
            while True:
                real(self, stage, done, total)
        real(self, stage, done, total)

    def interrupt(*_):
        assert interrupted.wait(60)
        raise KeyboardInterrupt

    interrupted = threading.Event()
    monkeypatch.setattr(workers.Workers, "progress", progress)
    monkeypatch.setattr("wheelslim.cli.overlap.wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        main(["repair", "-j3", "-q", "--arch", "A100", *wheels])
    assert not [*scratch.iterdir(), *Path("wheelhouse").iterdir()]


@pytest.mark.parametrize(("flags", "is_shown"), [([], False), (["-v"], True), (["--json"], True)])
def test_shares_of_savings_are_worked_out_only_to_be_shown(monkeypatch, capsys, flags, is_shown):
    calls, real = [], output_steps.library_savings
    monkeypatch.setattr(
        output_steps, "library_savings", lambda *given: calls.append(given) or real(*given)
    )
    assert main(["repair", "--arch", "A100", *flags, str(make_wheel(Path("in"), QUICK))]) == 0
    printed = capsys.readouterr().out
    assert bool(calls) == is_shown
    assert ("Saved by" in printed or '"architectures"' in printed) == is_shown


def test_a_worker_opens_libraries_without_importing_packages_or_options():
    script = "import sys, wheelslim.inventory.opening; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"wheelslim.packages", "wheelslim.options", "wheelslim.reports"} & set(loaded)


def test_libraries_of_one_size_are_copies_only_if_their_bytes_are_equal():
    first = QUICK["demo/k.fatbin"]
    other = first[:-1] + bytes([first[-1] ^ 1])
    files = {"demo/a.fatbin": first, "demo/b.fatbin": first, "demo/c.fatbin": other}
    report = wheelslim.repair(make_wheel(Path("in"), files | {"demo/d.fatbin": first + bytes(8)}))
    copies = {library.member: library.duplicates for library in report.libraries}
    assert copies == {"demo/a.fatbin": ("demo/b.fatbin",), "demo/c.fatbin": (), "demo/d.fatbin": ()}
