"""Which wheel of an add-on goes with which host, by the ranking that installers use."""

from pathlib import Path

import pytest

from wheelslim.packages.wheel.releases import ListedWheel
from wheelslim.support.wheel_tags import best_wheel, machines_taking

PLATFORMS = {
    "A": "manylinux2014_x86_64",
    "B": "manylinux_2_28_x86_64",
    "M": "musllinux_1_2_x86_64",
    "L": "linux_x86_64",
    "R": "manylinux_2_17_aarch64",
}


def wheels(text):
    """Return a wheel for each abbreviated tag in `text`, mapped to that abbreviation."""
    table = str.maketrans(PLATFORMS)
    return {ListedWheel(Path(f"a-1-{word.translate(table)}.whl")): word for word in text.split()}


@pytest.mark.parametrize(
    ("hosts", "addons", "expected"),
    [
        ("cp311-cp311-A", "py3-none-A py3-none-any", {"py3-none-A"}),
        ("cp311-cp311-A", "py3-none-A cp39-abi3-A", {"cp39-abi3-A"}),
        ("cp311-cp311-A", "py3-none-B py3-none-any", {"py3-none-B", "py3-none-any"}),
        ("cp311-cp311-A cp311-cp311-B", "py3-none-A py3-none-B", {"py3-none-A"}),
        ("cp311-cp311-B", "py3-none-A py3-none-any", {"py3-none-A"}),
        ("cp39-abi3-A cp311-cp311-A", "cp39-abi3-A cp311-cp311-A", {"cp39-abi3-A"}),
        ("cp39-abi3-A cp39-cp39-A cp311-abi3-A", "cp39-cp39-A cp311-abi3-A", {None}),
        ("py3-none-A", "cp311-cp311-A py3-none-any", {"cp311-cp311-A", "py3-none-any"}),
        ("pp310-pypy310_pp73-A", "cp39-abi3-A py3-none-A", {"py3-none-A"}),
        ("py3-none-M", "py3-none-A py3-none-R", {None}),
        ("py3-none-L", "py3-none-L", {"py3-none-L"}),
        ("py3-none-any", "py3-none-A", {"py3-none-A", None}),
        ("py3-none-A", "1-py3-none-A 2-py3-none-A", {"2-py3-none-A"}),
    ],
)
def test_the_wheels_that_come_with_the_first_host(hosts, addons, expected):
    hosts, addons = list(wheels(hosts)), wheels(addons)
    machines = machines_taking(hosts[0], hosts, addons)
    found = {addons.get(best_wheel(machine, addons)) for machine in machines}
    assert found == expected
