import subprocess
import zipfile
from pathlib import Path

import pytest
from support.fatbins import slices
from support.wheels import FIXTURES, fixture, make_wheel

import wheelslim

pytestmark = pytest.mark.gpu

RUNNABLE = """plain jit shadowed raw lz4 zstd lineinfo device_debug suffixed only90a rdc rdc_relink
rdc_ptx lto cuda12 debug patched gold lld mold relr""".split()  # noqa: SIM905
NOT_RUNNABLE = ["sm80", "mixed", "partial"]
NO_KERNEL_IMAGE = 209


def slimmed(folder, library, **options):
    content = library.read_bytes() if isinstance(library, Path) else fixture(f"{library}.so")
    wheel = make_wheel(folder, {"demo/lib.so": content})
    report = wheelslim.repair(wheel, wheel_dir=folder / "out", **options)
    with zipfile.ZipFile(report.output) as archive:
        return Path(archive.extract("demo/lib.so", folder / "site"))


@pytest.mark.parametrize(
    "options", [{}, {"arch": "H100"}, {"min_driver": 550, "effort": "max"}], ids=str
)
@pytest.mark.parametrize("name", RUNNABLE)
def test_slimmed_fixture_computes_the_same(tmp_path, launch, name, options):
    original = launch(FIXTURES / f"{name}.so")
    assert original["error"] == 0
    assert launch(slimmed(tmp_path, name, **options)) == original


@pytest.mark.parametrize("name", RUNNABLE + NOT_RUNNABLE)
def test_show_predicts_what_happens(launch, monkeypatch, tmp_path, name):
    library = FIXTURES / f"{name}.so"
    (status,) = (row.standing.status for row in wheelslim.show(library).gpus if row.gpu == "9.0")
    runs = launch(library)["error"] == 0
    monkeypatch.setenv("CUDA_DISABLE_PTX_JIT", "1")
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    runs_without_jit = launch(library)["error"] == 0
    assert (runs, runs_without_jit) == (status in ("native", "jit"), status == "native")


def test_driver_relinks_a_stripped_cubin_with_ptx(tmp_path, launch):
    library = slimmed(tmp_path, "rdc_relink", arch="H100")
    (cubin,), (ptx,), linked = slices(library.read_bytes())
    (unstripped,) = (s for s in slices(fixture("rdc_relink.so"))[0] if s.target == "sm_90")
    assert (cubin.target, ptx.target, linked) == ("sm_90", "compute_80", [])
    assert b".target sm_90" in unstripped.content
    assert b".target sm_90" not in cubin.content
    assert launch(library) == launch(FIXTURES / "rdc_relink.so")


def test_objects_stand_in_for_a_dropped_linked_cubin(tmp_path, launch):
    assert launch(slimmed(tmp_path, "rdc", drop_arch="sm_90")) == launch(FIXTURES / "rdc.so")


def test_relink_fails_when_one_object_has_no_fit(tmp_path, launch):
    library = slimmed(tmp_path, "rdc_relink", drop_arch="compute_80", allow_gpu_loss=True)
    (status,) = (row.standing.status for row in wheelslim.show(library).gpus if row.gpu == "9.0")
    assert status == "cannot-run"
    assert launch(library)["error"] != 0


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("best", "other", "mark"),
    [
        ("compute_80,code=sm_90", "compute_90,code=compute_90", 8000),
        ("compute_90a,code=sm_90a", "compute_90,code=sm_90", 9001),
        ("compute_80,code=compute_80", "compute_75,code=compute_75", 8000),
    ],
)
def test_the_slice_that_is_kept_is_the_one_that_loads(tmp_path, launch, best, other, mark, order):
    library, source = tmp_path / "lib.so", Path(__file__).parent / "workloads/which_slice.cu"
    flags = [f"-gencode=arch={each}" for each in (best, other)[::order]]
    command = ["nvcc", "-shared", "-Xcompiler=-fPIC", "-cudart=none", "-nodlink", *flags]
    subprocess.run([*command, "-o", library, source], check=True)
    kept = slimmed(tmp_path, library, arch="H100")
    assert [len(fatbin) for fatbin in slices(kept.read_bytes())] == [1]
    assert launch(library) == launch(kept) == {"error": 0, "checksum": mark}


def test_control_slimmed_to_sm_80_fails(tmp_path, launch):
    assert launch(slimmed(tmp_path, "plain", arch="sm_80"))["error"] == NO_KERNEL_IMAGE
