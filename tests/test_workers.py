"""The pool: its bounds, and what it makes of the machine."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from wheelslim.errors import MachineError, MalformedError
from wheelslim.support import machine, workers
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import Span
from wheelslim.support.workers import Pool, Workers

BUDGET = 1024 * MIB


def most_held(weights, together, jobs=8, inputs=1):
    """Run a task for each weight. The first `together` wait for one another, as they may."""
    running, peaks, lock = [], [], threading.Lock()
    meeting, others_started = threading.Barrier(together, timeout=30), threading.Event()

    def task(weight):
        with lock:
            running.append(weight)
            peaks.append(list(running))
            is_early = len(peaks) <= together
        if is_early:
            meeting.wait()
            others_started.wait(0.2)  # time for a task that should not start to do so
        else:
            others_started.set()
        with lock:
            running.remove(weight)
        return weight

    pool = Pool()
    pool.jobs, pool.budget = jobs, BUDGET
    with ThreadPoolExecutor(inputs) as threads:
        results = threads.map(lambda _: Workers(pool).map("x", task, weights, int), range(inputs))
        assert list(results) == [weights] * inputs
    return peaks


@pytest.mark.parametrize(("fraction", "together"), [(2, 2), (3, 3), (8, 8)])
def test_running_tasks_fill_the_budget_and_no_more(fraction, together):
    peaks = most_held([BUDGET // fraction] * 8, together)
    assert max(map(len, peaks)) == together


def test_a_task_over_the_budget_runs_alone():
    peaks = most_held([1, 2 * BUDGET, 1], 1)
    assert [peak for peak in peaks if 2 * BUDGET in peak] == [[2 * BUDGET]]


def test_the_few_heavy_tasks_of_a_map_call_take_turns():
    heavy, light = 400 * MIB, 20 * MIB
    peaks = most_held([heavy] * 2 + [light] * 60, 8)
    assert max(peak.count(heavy) for peak in peaks) == 1
    assert max(map(len, peaks)) == 8


def test_two_steps_run_together_and_one_reports_progress():
    meeting, stages = threading.Barrier(2, timeout=30), set()
    own = Workers(Pool(2), lambda stage, done, total: stages.add(stage))

    def step(name):
        return own.map(name, lambda item: (meeting.wait(), item)[1], [name], len)

    assert own.together(lambda: step("a"), lambda: step("b")) == (["a"], ["b"])
    assert stages == {"b"}


@pytest.mark.parametrize(("failing", "raised"), [("a", "a"), ("b", "b"), ("ab", "a")])
def test_steps_that_run_together_both_end_before_an_error_is_raised(failing, raised):
    ended, second_ended = [], threading.Event()

    def step(name):
        if name == "a":
            assert second_ended.wait(30)
        ended.append(name)
        second_ended.set()
        if name in failing:
            raise ValueError(name)

    with pytest.raises(ValueError, match=raised):
        Workers(Pool(2)).together(lambda: step("a"), lambda: step("b"))
    assert ended == ["b", "a"]


def test_jobs_bound_all_inputs_together():
    assert max(map(len, most_held([1] * 4, 3, jobs=3, inputs=4))) == 3


@pytest.mark.parametrize(("size", "is_elsewhere"), [(MIB, False), (64 * MIB, True)])
def test_picklable_tasks_leave_the_process_only_for_large_inputs(size, is_elsewhere):
    with closing(Pool(2)) as pool:
        own = Workers(pool)
        assert own.expect(size) == is_elsewhere
        assert (own.call(os.getpid) != os.getpid()) == is_elsewhere
        assert own.map("x", abs, range(0, -500, -1), abs, picklable=True) == list(range(500))
        with pytest.raises(MalformedError, match="past the end") as raised:
            own.call(Span.of_bytes(b"ab").part(1).read, 0, 9)
        assert raised.value.offset == 1
    with pytest.raises(MachineError, match="stopped"):
        own.map("x", abs, [1], abs)


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "GROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return write


V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("4:cpu,cpuacct:/docker/1", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("4:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_cpu_quota_counts(control_groups, own, files, cores):
    control_groups(own, files)
    assert machine.usable_cores() == cores


def test_a_memory_limit_bounds_the_budget_and_the_workers(control_groups):
    control_groups("0::/", {"memory.max": str(700 * MIB)})
    with closing(Pool()) as pool:
        pool.start_processes()
    assert (pool.budget, pool.jobs) == (350 * MIB, 2)


def test_more_memory_lets_more_run_at_once(monkeypatch):
    monkeypatch.setattr(workers, "available_memory", lambda: 2**37)
    assert Pool(16).budget == 8 * Pool(2).budget
