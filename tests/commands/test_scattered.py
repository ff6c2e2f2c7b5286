"""`show` sums what is scattered over many members, and names what is there twice."""

from pathlib import Path

import pytest
from support.elf import make_library
from support.samples import fatbin, sample_wheel
from support.synthetic import code, fatbin_of
from support.wheels import fixture, make_wheel

import wheelslim

pytestmark = pytest.mark.usefixtures("shared_lief")


def test_sums_by_folder_extension_and_target():
    files = {f"demo/manual/fig{n}.png": code(n) for n in range(20)}
    files |= {f"demo/amd-gfx90a/{n}.aks2": code(-n) for n in range(1, 3)}
    files |= {"demo/Logic_gfx90a.dat": code("logic"), "demo/k.fatbin": fatbin()}
    sums = wheelslim.show(make_wheel(Path("dist"), files)).sums
    counts = {(row.kind, row.name): row.members for row in sums}
    assert counts["folder", "demo/manual/"] == counts["extension", "*.png"] == 20
    assert counts["target", "*gfx90a*"] == 3
    assert ("folder", "demo/") not in counts


def test_fatbins_that_libraries_repeat():
    shared = fatbin_of("sm_80", size=20_000)
    files = {f"demo/{n}.so": make_library([shared, fatbin_of("sm_80", seed=n)]) for n in "abc"}
    (spare,) = wheelslim.show(make_wheel(Path("dist"), files)).spare_members
    assert (spare.kind, spare.members) == ("repeated_fatbins", tuple(files))
    assert spare.saving == pytest.approx(40_000, rel=0.1)


@pytest.mark.parametrize(
    ("name", "is_driver"),
    [
        ("demo.libs/libcuda-1a2b3c4d.so.580.65.06", True),
        ("demo/libnvidia-ml.so.1", True),
        ("demo/stubs/libcuda.so", False),
        ("demo/libcudart.so.13", False),
    ],
)
def test_a_bundled_driver_is_named(name, is_driver):
    report = wheelslim.check(make_wheel(Path("dist"), {name: fixture("host.so")}))
    assert any("copy of the driver" in warning for warning in report.warnings) == is_driver


def test_no_advice_drops_the_only_target():
    steps = wheelslim.show(sample_wheel(names="sm_90")).suggestions
    assert [step for step in steps if step.harm == "gpu"] == []
