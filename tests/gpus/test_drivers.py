"""The first driver of each GPU and PTX version."""

import pytest

from wheelslim.gpus import drivers
from wheelslim.gpus.functions import RELEASE_BY_FUNCTION
from wheelslim.gpus.table import DRIVER_BY_RELEASE


@pytest.mark.parametrize(
    ("numbers", "driver"),
    [
        ((35, 53, 61, 62, 72), 0),
        ((70,), 384),
        ((80,), 450),
        ((89, 90, 99), 520),
        ((100, 120), 570),
        ((103, 121), 575),
        ((107, 109, 129, 130), 615),
    ],
)
def test_the_first_driver_of_a_gpu(numbers, driver):
    assert {drivers.for_gpu(number) for number in numbers} == {driver}


def test_each_ptx_version_of_cuda_13_needs_a_newer_driver():
    needed = [drivers.for_ptx((9, minor)) for minor in range(6)]
    assert needed == sorted(set(needed))
    assert drivers.for_ptx((10, 0)) == needed[-1]


@pytest.mark.parametrize(
    ("symbol", "driver"),
    [
        ("cuMemAlloc_v2", 0),
        ("cuLaunchKernelEx_ptsz", 520),
        ("cuGreenCtxCreate", 550),
        ("cuMulticastBindMem", 530),
        ("cuMulticastBindMem_v2", 590),
        ("cuGraphNodeGetParams", 595),
        ("cuGraphAddNode_v3", 615),
        ("cuGraphAddNode_v9", 535),
    ],
)
def test_the_first_driver_of_a_function(symbol, driver):
    assert drivers.for_function(symbol) == driver


def test_each_release_that_brought_a_function_has_its_driver():
    assert set(RELEASE_BY_FUNCTION.values()) <= DRIVER_BY_RELEASE.keys()
