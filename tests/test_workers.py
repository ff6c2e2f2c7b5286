"""The workers' memory budget."""

import threading

import pytest

from wheelslim.support import workers

BUDGET = workers.MEMORY_BUDGET


def most_held(weights, together):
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

    assert workers.Workers(8).map("test", task, weights, lambda weight: weight) == weights
    return peaks


@pytest.mark.parametrize(("share", "together"), [(2, 2), (3, 3), (8, 8)])
def test_running_tasks_fill_the_budget_and_no_more(share, together):
    peaks = most_held([BUDGET // share] * 8, together)
    assert max(map(len, peaks)) == together


def test_a_task_over_the_budget_runs_alone():
    assert [peak for peak in most_held([1, 2 * BUDGET, 1], 1) if 2 * BUDGET in peak] == [
        [2 * BUDGET]
    ]


def test_a_head_start_runs_beside_the_block_and_is_waited_for():
    pool, meeting, done = workers.Workers(2), threading.Barrier(2, timeout=30), []

    def prepare():
        pool.map("early", lambda item: meeting.wait(), [1], lambda item: 0)
        done.append("prepared")

    with pool.head_start(prepare):
        pool.map("main", lambda item: meeting.wait(), [1], lambda item: 0)
    assert done == ["prepared"]


@pytest.mark.parametrize(("jobs", "weight", "most"), [(2, 0, 2), (8, BUDGET // 3, 3)])
def test_a_head_start_shares_the_cores_and_the_budget(jobs, weight, most):
    pool, running, peaks = workers.Workers(jobs), [], []

    def task(item):
        running.append(item)
        peaks.append(len(running))
        threading.Event().wait(0.02)
        running.remove(item)

    def run(items):
        pool.map("test", task, items, lambda item: weight)

    with pool.head_start(lambda: run(range(10))):
        run(range(10, 20))
    assert len(peaks) == 20
    assert max(peaks) <= most


def test_a_head_start_reports_through_the_thread_that_waits_and_never_fails():
    reports = []
    pool = workers.Workers(2, lambda *state: reports.append((threading.current_thread(), *state)))

    def prepare():
        pool.map("early", str, [1, 2], lambda item: 0)
        raise ValueError

    with pool.head_start(prepare):
        pass
    assert {report[:2] for report in reports} == {(threading.current_thread(), "early")}


def test_a_head_start_is_given_up_when_the_block_fails():
    pool, started, ended, done = workers.Workers(2), threading.Event(), threading.Event(), []

    def task(item):
        started.set()
        done.append(threading.Event().wait(0.05))

    def prepare():
        try:
            pool.map("early", task, range(1000), lambda item: 0)
        finally:
            ended.set()

    with pytest.raises(KeyError), pool.head_start(prepare):
        started.wait(30)
        raise KeyError
    assert ended.wait(30)
    assert len(done) < 1000


def test_one_core_takes_no_head_start():
    done = []
    with workers.Workers(1).head_start(lambda: done.append("prepared")):
        done.append("block")
    assert done == ["block"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_reading_ahead_keeps_the_order_and_fails_where_the_source_does(jobs):
    chunks, read = [b"%d" % number for number in range(50)] + [b""], []

    def damaged():
        yield from chunks
        raise ValueError("cut short")

    pool = workers.Workers(jobs)
    assert list(pool.read_ahead(iter(chunks))) == chunks
    with pytest.raises(ValueError, match="cut short"):
        read.extend(pool.read_ahead(damaged()))
    assert read == chunks


def test_reading_ahead_is_bounded():
    numbers = iter(range(1000))
    ahead = workers.Workers(2).read_ahead(b"%d" % number for number in numbers)
    assert next(ahead) == b"0"
    ahead.close()
    assert 1 < next(numbers) < 20
