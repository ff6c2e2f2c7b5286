"""What nvcc 13.5 builds with --concat and --enable-tile runs after wheelslim has edited it."""

import ctypes
import zipfile

import pytest
from support.fatbins import make_fatbin, slices
from support.wheels import FIXTURES, fixture, make_wheel, members

import wheelslim

pytestmark = pytest.mark.gpu

NO_KERNEL_IMAGE = 209
CUDA_13_2 = 13020  # as cuDriverGetVersion gives it


@pytest.fixture(scope="module")
def expected(launch):
    """The result of the same kernels, built without either option."""
    result = launch(FIXTURES / "plain.so")
    assert result["error"] == 0
    return result


def installed(folder, wheels):
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "site")
    return folder / "site/demo/lib.so"


def repaired(folder, name, **options):
    wheel = make_wheel(folder, {"demo/lib.so": fixture(name)})
    return installed(folder, [wheelslim.repair(wheel, wheel_dir=folder / "out", **options).output])


def split(folder, name, add_on):
    """The library of a host wheel, installed with one of its add-ons."""
    wheel = make_wheel(folder, {"demo/lib.so": fixture(name)})
    wheelslim.split(wheel, wheel_dir=folder / "out")
    patterns = (wheel.name, f"demo_device_{add_on}-*linux*.whl")
    return installed(folder, [next((folder / "out").rglob(pattern)) for pattern in patterns])


def driver_release():
    version = ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0
    return version.value


def test_concatenated_slices_load_only_with_the_driver_that_is_reported(launch, expected):
    result = launch(FIXTURES / "concat.so")
    print(f"driver for CUDA {driver_release()}: {result}")
    assert (result == expected) == (driver_release() >= CUDA_13_2)


@pytest.mark.parametrize("arch", ["H100", "A100,H100"])
def test_members_run_once_they_are_taken_apart(tmp_path, launch, expected, arch):
    assert launch(repaired(tmp_path, "concat.so", arch=arch)) == expected


def test_members_run_from_an_add_on(tmp_path, launch, expected):
    assert launch(split(tmp_path, "concat.so", "sm90")) == expected


def test_an_ordinary_slice_loads_beside_a_concatenated_one(tmp_path, launch, expected):
    """So the driver that a concatenated slice needs counts only for the GPUs of its members."""
    library = fixture("concat.so")
    wheel = make_wheel(tmp_path, {"lib.so": library})
    pruned = members(wheelslim.repair(wheel, arch="H100").output)["lib.so"]
    for held, (ordinary,) in zip(slices(library), slices(pruned), strict=True):
        blackwell = held[-1]
        old = make_fatbin(slice_.stored for slice_ in held)
        new = make_fatbin([blackwell.stored, ordinary.stored])
        library = library.replace(old, new.ljust(len(old), b"\0"))
    assert [len(held) for held in slices(library)] == [2, 2]
    (tmp_path / "mixed.so").write_bytes(library)
    assert launch(tmp_path / "mixed.so") == expected


def test_control_members_for_another_gpu_fail(tmp_path, launch):
    pruned = repaired(tmp_path / "pruned", "concat.so", arch="A100")
    assert launch(pruned)["error"] == NO_KERNEL_IMAGE
    assert launch(split(tmp_path / "split", "concat.so", "sm80"))["error"] == NO_KERNEL_IMAGE


@pytest.fixture(scope="module")
def tile_runs(launch, expected):
    result = launch(FIXTURES / "tile.so")
    if result.get("error"):
        pytest.skip(f"this driver does not run the Tile kernel as nvcc built it: {result}")
    assert result == expected


@pytest.mark.usefixtures("tile_runs")
@pytest.mark.parametrize(
    ("name", "options"),
    [("tile.so", {}), ("tile.so", {"arch": "H100"}), ("tile_concat.so", {"arch": "H100"})],
)
def test_a_tile_kernel_runs_after_a_repair(tmp_path, launch, expected, name, options):
    assert launch(repaired(tmp_path, name, **options)) == expected


@pytest.mark.usefixtures("tile_runs")
@pytest.mark.parametrize("name", ["tile.so", "tile_concat.so"])
def test_a_tile_kernel_runs_after_a_split(tmp_path, launch, expected, name):
    assert launch(split(tmp_path, name, "sm90")) == expected


@pytest.mark.usefixtures("tile_runs")
def test_control_without_its_cubin_only_the_tile_kernel_fails(tmp_path, launch):
    library = repaired(tmp_path, "tile.so", drop_arch="sm_90a", allow_gpu_loss=True)
    assert launch(library)["error"] != 0
