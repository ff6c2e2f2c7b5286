from pathlib import Path

from support.samples import MEMBER, sample_wheel
from support.wheels import FIXTURES, make_wheel

import wheelslim


def test_a_wheel_does_not_differ_from_itself():
    report = wheelslim.diff(sample_wheel("a"), sample_wheel("b"))
    assert (report.members, report.targets, report.templates, report.gpus) == ((), (), (), ())


def test_members_targets_and_gpus_that_changed():
    old = sample_wheel("a", "sm_75 sm_80 sm_90 compute_80")
    new = sample_wheel("b", "sm_80 sm_86 compute_80")
    report = wheelslim.diff(old, new)
    assert (report.size_before, report.size_after) == (old.stat().st_size, new.stat().st_size)
    assert report.members[0].name == MEMBER
    assert report.members[0].size_before - report.members[0].size_after == 2064
    counts = {each.name: (each.count_before, each.count_after) for each in report.targets}
    assert counts == {"sm_75": (1, 0), "sm_90": (1, 0), "sm_86": (0, 1)}
    assert {each.gpu: (each.after.status, *each.after.targets) for each in report.gpus} == {
        "7.5": ("cannot-run",),
        "8.6": ("native", "sm_86"),
        "8.9": ("native", "sm_86"),
        "9.0": ("jit", "compute_80"),
    }


def test_members_meet_across_versions():
    old = make_wheel(Path(), {"demo-1.0.data/scripts/run": b"a", "gone.py": b"a"})
    new = make_wheel(Path(), {"demo-2.0.data/scripts/run": b"abc", "new.py": b"a"}, version="2.0")
    changes = {c.name: (c.size_before, c.size_after) for c in wheelslim.diff(old, new).members}
    assert changes["*.data/scripts/run"] == (1, 3)
    assert (changes["gone.py"], changes["new.py"]) == ((1, 0), (0, 1))


def test_bare_libraries_by_kernel_template():
    report = wheelslim.diff(FIXTURES / "sm80.so", FIXTURES / "plain.so")
    assert len(report.members) == 1
    assert [each.name for each in report.templates] == ["scramble", "finish"]
    assert all(each.size_after > 2 * each.size_before > 0 for each in report.templates)
