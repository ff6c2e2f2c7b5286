"""The first driver of each GPU and PTX version."""

import pytest

from wheelslim.gpus import drivers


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
