"""PyPA's `wheel unpack`, which checks every hash in RECORD, reads each kind of wheel we write."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.wheels import fixture, make_wheel, members

import wheelslim

pytestmark = pytest.mark.tools

# For each kind of output: the function that writes it, its options, and one of the files.
KINDS = {
    "repaired": (wheelslim.repair, {}, "demo-1.0-*"),
    "host": (wheelslim.split, {}, "demo-1.0-*"),
    "add-on in parts": (wheelslim.split, {"device_max_size": "12KiB"}, "demo_device_*part2-*"),
    "local": (wheelslim.split, {"naming": "local"}, "demo-1.0+sm90-*"),
    "name": (wheelslim.split, {"naming": "name"}, "demo_sm90-*"),
    "variant": (wheelslim.split, {"naming": "variant"}, "demo-1.0-*-sm90.whl"),
}


def unpack(wheel):
    command = [
        sys.executable,
        "-m",
        "wheel",
        "unpack",
        "--dest",
        Path("unpacked", wheel.name),
        wheel,
    ]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("write", "options", "expected"), KINDS.values(), ids=KINDS)
def test_every_output_unpacks(write, options, expected):
    libraries = {f"demo/{name}": fixture(name) for name in ("plain.so", "rdc.so", "debug.so")}
    write(make_wheel(Path("dist"), libraries), wheel_dir="out", **options)
    assert list(Path("out").glob(expected))
    for wheel in Path("out").glob("*.whl"):
        done = unpack(wheel)
        assert done.returncode == 0, done.stderr
        (folder,) = Path("unpacked", wheel.name).iterdir()
        for name, content in members(wheel).items():
            assert (folder / name).read_bytes() == content


def test_a_wrong_hash_would_be_noticed():
    wheel = make_wheel(Path("dist"), {"demo/data.txt": b"right"})
    files = members(wheel) | {"demo/data.txt": b"wrong"}
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    assert "Hash mismatch" in unpack(wheel).stderr
