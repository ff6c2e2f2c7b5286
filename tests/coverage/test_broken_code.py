"""Code that is there and cannot work: traps, a missing device link, too old a driver."""

from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.releases import release_wheel
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim.gpus import drivers

pytestmark = pytest.mark.usefixtures("shared_lief")
WORK, TRAP, NOTHING = " st.global.u32 [a], v;", " trap;", " ret;"


def fatbin_of(**targets):
    """Each target has the bodies of its kernels, by name."""

    def ptx(bodies):
        text = "".join(f".entry {name}()\n{{\n{body}\n}}\n" for name, body in bodies.items())
        return text.encode() + b"\0"

    return make_fatbin(make_slice(target, ptx(bodies)) for target, bodies in targets.items())


def wheel_of(folder="dist", **targets):
    return make_wheel(Path(folder), {"demo/k.fatbin": fatbin_of(**targets)})


def library_wheel(name, old=b"", new=b"", **others):
    """A fixture, with one of its names replaced by another of the same length."""
    library = fixture(name)
    assert old in library
    return make_wheel(Path("dist"), {"demo/a.so": library.replace(old, new), **others})


@pytest.mark.parametrize("stub", [TRAP, NOTHING])
def test_a_gpu_whose_kernels_are_all_stubs_cannot_run_it(stub):
    wheel = wheel_of(compute_80={"gemm": stub}, compute_90={"gemm": WORK})
    report = wheelslim.check(wheel, require="A100,H100", allow_partial=True)
    (finding,) = report.findings
    assert "such as gemm, only trap or return" in finding.message
    assert report.passed == ("9.0",)
    shown = {row.gpu: row.standing.status for row in wheelslim.show(wheel).gpus}
    repaired = {row.gpu: row.after.status for row in wheelslim.repair(wheel).gpus}
    assert shown["8.0"] == repaired["8.0"] == "cannot-run"


@pytest.mark.parametrize("on_hopper", [TRAP, WORK])
def test_stubs_count_alike_in_every_command_however_large_their_slice(on_hopper):
    names = [f"gemm_{'x' * 200}_{number}" for number in range(500)]
    wheel = wheel_of(
        compute_80=dict.fromkeys(names, TRAP),
        compute_90={**dict.fromkeys(names, TRAP), names[-1]: on_hopper},
    )
    shown = {row.gpu: row.standing.status for row in wheelslim.show(wheel).gpus}
    assert (shown["8.0"], shown["9.0"] == "jit") == ("cannot-run", on_hopper == WORK)
    changes = wheelslim.repair(wheel).gpus
    assert {row.gpu: row.before.status for row in changes} == shown
    assert {row.gpu: row.after.status for row in changes} == shown
    assert not wheelslim.check(wheel, require="A100", allow_partial=True).ok


@pytest.mark.parametrize(("body", "runs"), [(TRAP, False), (NOTHING, True)])
def test_a_kernel_may_be_empty_everywhere_but_not_trap_everywhere(body, runs):
    assert wheelslim.check(wheel_of(compute_80={"k": body}), require="A100").ok == runs


@pytest.mark.parametrize(("working", "status"), [(3, "partial"), (30, "jit")])
def test_a_few_fatbins_of_stubs_among_many_are_a_specialty(working, status):
    def fatbin(on_hopper):
        return fatbin_of(compute_80={"gemm": WORK}, compute_90={"gemm": on_hopper})

    library = make_library([fatbin(TRAP), *[fatbin(WORK)] * working])
    report = wheelslim.check(make_wheel(Path("dist"), {"demo/a.so": library}), require="H100")
    assert report.packages[0].gpus[0].status == status


def test_stubs_are_still_found_after_a_split():
    fatbin = fatbin_of(compute_80={"gemm": TRAP}, compute_90={"gemm": WORK})
    wheel = release_wheel({"demo/a.so": make_library([fatbin] * 100)})
    report = wheelslim.split([wheel], variants={"every": "80,90"})
    host = report.variants[0].report.output
    expected = {row.gpu: row.standing.status for row in wheelslim.show(wheel).gpus}
    assert (expected["8.0"], expected["9.0"]) == ("cannot-run", "jit")
    assert {row.gpu: row.standing.status for row in wheelslim.show(host).gpus} == expected
    assert not wheelslim.check(host, require="A100", allow_partial=True).ok


def test_stubs_beside_working_kernels_are_named():
    wheel = make_wheel(Path("dist"), {"demo/k.fatbin": fixture("guarded.fatbin")})
    report = wheelslim.check(wheel, require="8.6")
    assert report.ok
    assert report.packages[0].gpus[0].stubs == ("emptied", "trapping")


def test_comparisons_notice_a_kernel_that_became_a_trap():
    old = wheel_of("old", compute_90={"gemm": WORK, "copy": WORK})
    new = wheel_of("new", compute_90={"gemm": TRAP, "copy": WORK})
    for option in ("against", "baseline"):
        findings = wheelslim.check(new, **{option: old}).findings
        assert any("the kernel gemm used to work" in finding.message for finding in findings)
    assert {change.new_stubs for change in wheelslim.diff(old, new).gpus} == {("gemm",)}
    assert wheelslim.check(old, baseline=new).ok
    assert wheelslim.check(new, baseline=new).ok


def test_relocatable_code_needs_a_device_link():
    wheel = library_wheel("plain.so", b"__cudaRegisterFatBinaryEnd", b"__cudaRegisterLinkedBinary")
    (finding,) = wheelslim.check(wheel, require="H100", allow_partial=True).findings
    assert "never had a device link" in finding.message
    assert wheelslim.check(library_wheel("rdc.so"), require="H100").ok


def test_a_repair_that_removes_the_device_link_says_so():
    link = b"__cudaRegisterLinkedBinary"
    defining = fixture("libcudart_stub.so").replace(b"__cudaPopCallConfiguration", link)
    wheel = library_wheel("plain.so", b"__cudaRegisterFatBinaryEnd", link, **{"link.so": defining})
    rows = {row.gpu: row for row in wheelslim.repair(wheel, remove="link.so").gpus}
    assert (rows["9.0"].before.status, rows["9.0"].after.status) == ("native", "cannot-run")


def test_the_driver_includes_imported_functions():
    old = b"__cudaRegisterFatBinaryEnd"
    wheel = library_wheel("cuda12.so", old, b"cuMemGetMemPool".ljust(len(old), b"\0"))
    (verdict,) = wheelslim.check(wheel, require="A100").packages[0].gpus
    assert (verdict.driver, verdict.driver_reason) == (580, "demo/a.so imports cuMemGetMemPool")
    assert wheelslim.repair(wheel).driver_after == 580


@pytest.mark.parametrize(
    ("symbol", "driver"),
    [("cuInit", 0), ("cuMemAlloc_v2", 0), ("cuCtxCreate_v4", 555), ("cuMemAllocAsync_ptsz", 460)],
)
def test_the_driver_of_a_function(symbol, driver):
    assert drivers.for_function(symbol) == driver
