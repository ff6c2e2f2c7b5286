"""CUB and Thrust put the list of targets into the name of every kernel."""

from pathlib import Path

import pytest
from support.programs import run, tool

import wheelslim

pytestmark = pytest.mark.tools

SOURCE = """#include <cub/util_device.cuh>
int version() { int found = 0; cub::PtxVersion(found); return found; }
"""


def test_a_new_target_neither_adds_nor_removes_a_template():
    Path("unit.cu").write_text(SOURCE)
    for name, numbers in {"old": [80], "new": [80, 90]}.items():
        targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers]
        run(tool("nvcc"), "-fatbin", "unit.cu", *targets, "-o", f"{name}.fatbin")
    (change,) = wheelslim.diff("old.fatbin", "new.fatbin").templates
    assert change.name.endswith("EmptyKernel")
    assert (change.count_before, change.count_after) == (1, 1)
