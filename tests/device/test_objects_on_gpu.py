"""Slimmed archives are linked and run.

The nvJPEG test needs WHEELSLIM_NVJPEG, a folder with nvjpeg.h, nvprune, libnvjpeg_static.a, and
the libculibos.a and libcudart_static.a of the same CUDA. conda-forge has them all.
"""

import os
import subprocess
from pathlib import Path

import pytest
from support.programs import run, tool
from support.wheels import FIXTURES

import wheelslim

pytestmark = pytest.mark.gpu

MAIN = """
#include <stdio.h>
int fixture_run(unsigned long long *checksum);
int main(void) {
    unsigned long long checksum = 0;
    int error = fixture_run(&checksum);
    printf("error %d, checksum %llx", error, checksum);
}
"""


def slimmed(path, **options):
    return Path(wheelslim.repair(path, wheel_dir=f"slim-{options.get('arch')}", **options).output)


def output_of_program():
    return subprocess.run(["./program"], capture_output=True, text=True).stdout


def test_nvjpeg_is_smaller_than_nvprune_makes_it_and_decodes_the_same():
    if "WHEELSLIM_NVJPEG" not in os.environ:
        pytest.skip("WHEELSLIM_NVJPEG is not set")
    folder = Path(os.environ["WHEELSLIM_NVJPEG"])
    source = Path(__file__).parent / "workloads" / "decode_jpeg.c"
    run(tool("nvcc"), "-c", f"-I{folder}", source, "-o", "main.o")

    def decoded(archive):
        runtime = [folder / "libculibos.a", folder / "libcudart_static.a", "-ldl", "-lrt"]
        run(tool("g++"), "main.o", archive, *runtime, "-pthread", "-o", "program")
        return output_of_program()

    original = folder / "libnvjpeg_static.a"
    slim = slimmed(original, arch="sm_90")
    run(folder / "nvprune", "-arch", "sm_90", original, "-o", "pruned.a")
    assert slim.stat().st_size < Path("pruned.a").stat().st_size
    expected = decoded(original)
    assert expected.startswith("decoded")
    assert decoded(slim) == decoded(slimmed(original)) == expected
    assert not decoded(slimmed(original, arch="sm_80")).startswith("decoded")


# Without a fitting cubin the driver tries to link relocatable code, and reports that failure.
@pytest.mark.parametrize(("name", "refusal"), [("rdc.a", 500), ("joined.o", 209)])
def test_slimmed_objects_link_and_compute_the_same(name, refusal):
    Path("main.c").write_text(MAIN)

    def computed(objects, target="sm_90"):
        run(tool("nvcc"), f"-arch={target}", "main.c", objects, "-o", "program")
        return output_of_program()

    original = FIXTURES / name
    expected = computed(original)
    assert expected.startswith("error 0,")
    assert computed(slimmed(original)) == computed(slimmed(original, arch="H100")) == expected
    assert computed(slimmed(original, arch="A100"), "sm_80").startswith(f"error {refusal},")
