"""Small releases to split."""

from pathlib import Path

from support.elf import make_library
from support.samples import unpack
from support.synthetic import fatbin_of
from support.wheels import make_wheel

ALL = ["sm_80", "sm_90", "compute_90"]
LINUX = "manylinux_2_17_x86_64"


def release_library(seed="", targets=ALL, count=2, size=20_000):
    return make_library([fatbin_of(*targets, seed=(seed, n), size=size) for n in range(count)])


def release_wheel(files=None, python="py3-none", platform=LINUX, folder="dist", fields="", **more):
    """A wheel of demo. `fields` are further lines of its METADATA."""
    files = {"demo/a.so": release_library()} if files is None else files
    if fields:
        version = more.get("version", "1.0")
        head = f"Metadata-Version: 2.1\nName: demo\nVersion: {version}\n"
        files = {**files, f"demo-{version}.dist-info/METADATA": (head + fields).encode()}
    return make_wheel(Path(folder), files, tag=f"{python}-{platform}", **more)


def unpack_install(report, extra, site="site", host=0):
    """Unpack what one install command gets. Returns the folder."""
    output = report.variants[host].report.output
    (install,) = (i for i in report.release.installs if (i.host, i.extra) == (output, extra))
    for wheel in (install.host, *install.device_wheels):
        unpack(wheel, Path(site))
    return Path(site)
