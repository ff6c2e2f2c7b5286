"""Every report gives the same verdicts, even after the input's files have been replaced."""

from pathlib import Path

import pytest
from support.elf import make_library
from support.environments import install
from support.fatbins import make_fatbin, make_slice, slices
from support.synthetic import fatbin_of
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim.coverage import device_code, verdicts
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.publish import Staging

pytestmark = pytest.mark.usefixtures("shared_lief")


def wheel_for(targets, python="py3"):
    files = {"demo/k.fatbin": fatbin_of(*targets.split())}
    return make_wheel(Path("dist"), files, tag=f"{python}-none-linux_x86_64")


def test_a_folder_of_wheels_has_the_verdicts_of_all():
    wheels = [wheel_for("sm_80 sm_90", "cp311"), wheel_for("sm_80", "cp312")]
    report = wheelslim.check("dist", require="A100,H100", against="dist")
    assert (report.ok, report.passed, report.against) == (False, ("8.0",), "dist")
    assert {package.name: [v.status for v in package.gpus] for package in report.packages} == {
        wheels[0].name: ["native", "native"],
        wheels[1].name: ["native", "cannot-run"],
    }


def test_an_install_that_lacks_a_gpus_add_on_is_not_reported_as_working():
    fatbins = [fatbin_of("compute_75", size=9000), fatbin_of("sm_80", "sm_90", size=900)]
    wheel = make_wheel(Path("dist"), {"demo/a.so": make_library(fatbins)})
    report = wheelslim.split(
        wheel, variants={"sm80": "80", "sm90": "H100"}, default_gpus="none", dry_run=True
    )
    (hopper,) = (each for each in report.release.installs if each.extra == "sm90")
    statuses = {row.gpu: (row.before.status, row.after.status) for row in hopper.gpus}
    assert (statuses["8.0"], statuses["9.0"]) == (("jit", "partial"), ("jit", "jit"))


def test_a_repair_in_place_judges_its_input_once_and_reads_no_slice_afterwards(monkeypatch):
    for name in ("one", "two"):
        library = fixture("guarded.fatbin") + (fatbin_of("sm_80") if name == "two" else b"")
        install(Path("site"), {f"{name}/k.fatbin": library}, name)
    events = []

    def record(owner, name):
        original = getattr(owner, name)

        def recorded(*arguments, **keywords):
            events.append(name)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, recorded)

    record(KernelIndex, "_read")
    record(Staging, "publish")
    record(verdicts, "find_packages")
    report = wheelslim.repair("site", in_place=True, arch="A100")
    (ada,) = (row for row in report.gpus if row.gpu == "8.9")
    assert (ada.before.status, ada.after.status) == ("native", "partial")
    assert ada.after.lost_kernels == ("absent", "emptied", "trapping")
    assert "_read" in events
    assert (events.count("find_packages"), events[-1]) == (1, "publish")


def test_fatbins_that_are_built_alike_are_judged_once(monkeypatch):
    def choices(count):
        calls = []
        with monkeypatch.context() as patch:
            for name in ("choose", "surely_fits"):
                rule = getattr(device_code, name)
                patch.setattr(device_code, name, lambda *a, rule=rule: calls.append(a) or rule(*a))
            fatbins = [fatbin_of("sm_80", "sm_90", seed=n, size=64) for n in range(count)]
            wheel = make_wheel(Path(f"dist{count}"), {"demo/a.so": make_library(fatbins)})
            report = wheelslim.repair(wheel, arch="H100", dry_run=True)
        assert {row.after.native for row in report.gpus if row.gpu == "9.0"} == {count}
        return len(calls)

    assert choices(40) == choices(4) > 0


def test_old_machine_code_that_is_no_larger_than_a_stub_counts_as_a_stub(monkeypatch):
    """Instructions before sm_70 are not read, so only the stubs beside them tell."""
    (cubin,) = (s.content for s in slices(fixture("cuda12.so"))[0] if s.target == "sm_52")
    fatbin = make_fatbin([make_slice("sm_52", cubin), make_slice("sm_70", bytes(len(cubin)))])
    wheel = make_wheel(Path("dist"), {"demo/k.fatbin": fatbin})
    assert wheelslim.check(wheel, require="M60").ok
    monkeypatch.setattr(KernelIndex, "is_idle", lambda _, slice_: slice_.label == "sm_70")
    assert "only trap or return" in wheelslim.check(wheel, require="M60").findings[0].message
