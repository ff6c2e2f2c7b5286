"""wheelslim installs without a compiler on the 64-bit platforms for which LIEF has a wheel."""

from pathlib import Path

import pytest
from support.programs import run, tool

pytestmark = pytest.mark.tools

PROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
SYSTEMS = ("manylinux_2_28", "unknown-linux-musl", "apple-darwin", "pc-windows-msvc")
CASES = [
    (f"{machine}-{system}", f"3.{minor}")
    for machine in ("x86_64", "aarch64")
    for system in SYSTEMS
    for minor in range(10, 16)
    # For Python 3.10, LIEF has no wheel for Windows on Arm, and lz4 none for musl.
    if minor > 10 or not ("musl" in system or (machine, system) == ("aarch64", "pc-windows-msvc"))
]


@pytest.mark.parametrize(("platform", "python"), CASES)
def test_every_dependency_has_a_wheel(platform, python):
    target = ("--python-platform", platform, "--python-version", python, "--no-python-downloads")
    pins = run(tool("uv"), "pip", "compile", PROJECT, "--only-binary", ":all:", *target)
    names = {line.partition("==")[0] for line in pins.splitlines()}
    assert "lief" in names
    assert len(names & {"demangle", "pycxxfilt", "pydemumble"}) == 1
