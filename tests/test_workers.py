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
