"""wheelslim understands what the CUDA toolkit on PyPI builds, and agrees with its cuobjdump.

The versions are those in .ci/toolkit.txt, or the newest with WHEELSLIM_TOOLKIT=newest.
"""

import io
import os
import re
import struct
import sys
from collections import Counter
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from support.programs import run, tool
from support.wheels import make_wheel, members

import wheelslim
from wheelslim.formats import scan
from wheelslim.formats.cuda.slices import LINKED_LATER
from wheelslim.formats.elf.pointers import WRAPPER_SECTIONS
from wheelslim.gpus.table import DRIVER_BY_PTX_VERSION, DRIVER_BY_RELEASE
from wheelslim.support.spans import Span
from wheelslim.verify.read import elf as verifier_elf
from wheelslim.verify.read.containers import search_fatbins

pytestmark = pytest.mark.tools

ROOT = Path(__file__).resolve().parents[2]
KNOWN_OPTIONS = Path(__file__).with_name("nvcc_options.txt")
WRAPPER_MAGIC = struct.pack("<I", 0x466243B1)
SOURCE = """
__global__ void scale(unsigned *values) { values[threadIdx.x] *= 3; }
#ifdef WITH_TILE
#include <cuda_tile.h>
namespace tiles = cuda::tiles;
__tile_global__ void scale_tile(unsigned *values) {
    auto places = values + tiles::iota<tiles::tile<int, tiles::shape<64>>>();
    tiles::store(places, tiles::load(places) * 3u);
}
#endif
"""
TILE = "--enable-tile -std=c++20 -DWITH_TILE"
# By name, the targets and the options. Each has code for an H100 and for some other GPU.
BUILDS = {
    "every target": ("", "-arch=all"),
    "suffixes": ("sm_90a sm_100f compute_120a", "--compress-mode=speed -Xfatbin=-compress-all"),
    "debug": ("sm_80 compute_90", "-G --no-compress"),
    "concat": ("sm_80 sm_90 sm_100 sm_120a compute_90 compute_120", "--concat -lineinfo"),
    "rdc and LTO": ("sm_80 sm_90 lto_90", "-rdc=true --concat --compress-mode=speed"),
    "relocatable PTX": ("sm_80 sm_90 compute_90", "-rdc=true --relocatable-ptx"),
    "tile": ("sm_90 sm_100f compute_120", f"{TILE} --tile-preview=simt -lineinfo"),
    "tile and concat": ("sm_80 sm_90 compute_90", f"{TILE} --concat --compress-mode=size"),
}


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    """The folder of the installed toolkit."""
    lines = (ROOT / ".ci/toolkit.txt").read_text().splitlines()
    packages = [line for line in lines if not line.startswith("#")]
    if os.environ.get("WHEELSLIM_TOOLKIT") == "newest":
        packages = [package.partition("==")[0] for package in packages]
    folder = tmp_path_factory.mktemp("toolkit")
    run(tool("uv"), "pip", "install", "--python", sys.executable, "--target", folder, *packages)
    (nvcc,) = folder.glob("nvidia/*/bin/nvcc")
    return nvcc.parents[1]


def build(toolkit, targets, options):
    """Return the path of a library with the kernels of `SOURCE`."""

    def nvcc(*arguments):
        path = f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}"
        command = [toolkit / "bin/nvcc", "-Xcompiler=-fPIC", *options.split(), *arguments]
        run(*command, PATH=path)

    def gencode(names):
        return [f"-gencode=arch=compute_{name.partition('_')[2]},code={name}" for name in names]

    Path("kernels.cu").write_text(SOURCE)
    nvcc(*gencode(targets.split()), "-c", "kernels.cu", "-o", "kernels.o")
    objects = ["kernels.o"]
    if "-rdc" in options:
        linked = [target for target in targets.split() if not target.startswith("lto_")]
        nvcc(*gencode(linked), "-cudadevrt=none", "-dlink", *objects, "-o", "link.o")
        objects.append("link.o")
    run(tool("gcc"), "-shared", *objects, "-o", "library.so")
    return Path("library.so")


def by_cuobjdump(toolkit, library):
    """Count the targets of the cubins, the PTX and the Tile IR that cuobjdump finds."""
    cuobjdump = toolkit / "bin/cuobjdump"
    # Its list names a cubin by its own target, where its dump goes by the slice's header.
    cubins = re.findall(r"\.(sm_\w+)\.cubin$", run(cuobjdump, "-all", "-lelf", library), re.M)
    dump = run(cuobjdump, "-all", library)
    virtual = re.findall(r"Fatbin (?:ptx|tile ir) code:[\s=]+arch = sm_(\w+)", dump)
    return Counter(cubins + [f"compute_{name}" for name in virtual])


def by_wheelslim(library):
    """Count the targets of all slices, which both of wheelslim's readers have to understand."""
    data = Span.of_bytes(library.read_bytes())
    written = [slice_ for fatbin in scan.search(data) for slice_ in fatbin.slices]
    verified = [slice_ for fatbin in search_fatbins(data) for slice_ in fatbin.slices]
    assert {slice_.opaque for slice_ in written} <= {"", *LINKED_LATER.values()}
    assert [not slice_.opaque for slice_ in written] == [slice_.understood for slice_ in verified]
    assert {slice_.ptx_version for slice_ in written} <= {None, *DRIVER_BY_PTX_VERSION}
    assert {slice_.tile_release for slice_ in written} <= {None, *DRIVER_BY_RELEASE}
    labels = [slice_.label for slice_ in written if slice_.target]
    assert labels == [slice_.label for slice_ in verified if slice_.target]
    return Counter(labels)


def without_family_suffix(targets):
    """cuobjdump lists a cubin for sm_100f as sm_100."""
    return Counter(target.removesuffix("f") for target in targets.elements())


def assert_understood(toolkit, library):
    """Fail unless each wrapper and each slice is known. Return the targets."""
    elf = ELFFile(io.BytesIO(library.read_bytes()))
    holders = {section.name for section in elf.iter_sections() if WRAPPER_MAGIC in section.data()}
    assert {name.encode() for name in holders} <= set(WRAPPER_SECTIONS)
    assert holders <= set(verifier_elf.WRAPPER_SECTIONS)
    targets = by_wheelslim(library)
    assert without_family_suffix(targets) == without_family_suffix(by_cuobjdump(toolkit, library))
    return set(targets)


@pytest.mark.parametrize("name", BUILDS)
def test_a_build_is_understood_pruned_and_split(toolkit, tmp_path, shared_lief, name):
    library = build(toolkit, *BUILDS[name])
    built = assert_understood(toolkit, library)
    wheel = make_wheel(tmp_path, {"demo/library.so": library.read_bytes()})
    assert wheelslim.check(wheel, require="H100").ok

    library.write_bytes(members(wheelslim.repair(wheel, arch="H100").output)["demo/library.so"])
    kept = assert_understood(toolkit, library)
    assert kept < built
    assert kept
    assert kept <= {"sm_90", "sm_90a", "compute_90"}

    wheelslim.split(wheel, wheel_dir="release")
    (host,) = Path("release").rglob(wheel.name)
    assert not list(scan.search(Span.of_bytes(members(host)["demo/library.so"])))


def test_nvcc_has_no_new_option(toolkit):
    """If a new option changes the code that is written, give it a build. Then list it."""
    options = re.findall(r"^--[\w-]+", run(toolkit / "bin/nvcc", "--help"), re.M)
    assert "--concat" in options
    assert set(options) - set(KNOWN_OPTIONS.read_text().split()) == set()


def test_the_table_of_driver_functions_is_that_of_the_header(toolkit):
    script, header = ROOT / "scripts/driver_functions.py", toolkit / "include/cudaTypedefs.h"
    table = ROOT / "src/wheelslim/gpus/functions.py"
    assert run(sys.executable, script, header) == table.read_text()
