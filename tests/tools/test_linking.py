"""Slimmed objects and archives go on working with the linkers that meet them later."""

from pathlib import Path

import pytest
from support.fatbins import slices, targets
from support.hosts import lint
from support.loader import registered_targets
from support.objects import make_object, slim_file
from support.programs import run, tool
from support.synthetic import fatbin_of
from support.wheels import FIXTURES, fixture

pytestmark = [pytest.mark.tools, pytest.mark.usefixtures("shared_lief")]


def slimmed(path, **options):
    output = Path(f"slim-{Path(path).name}")
    output.write_bytes(slim_file(output.name, Path(path).read_bytes(), **options)[0])
    return output


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
def test_the_index_leads_a_linker_to_slimmed_objects(linker):
    Path("first.o").write_bytes(make_object([fatbin_of("sm_80", "sm_90")]))
    run(tool("ar"), "rcs", "lib.a", "first.o", FIXTURES / "joined.o")
    tool(f"ld.{linker}")
    link = [tool("gcc"), f"-fuse-ld={linker}", "-shared", "-Wl,-u,fixture_run", "-o", "lib.so"]
    run(*link, slimmed("lib.a", arch="H100"))
    assert registered_targets(Path("lib.so").resolve()) == [["sm_90"]] * 2
    assert targets(Path("lib.so").read_bytes()) == [["sm_90"]] * 2


def test_elflint_has_no_new_complaint():
    assert lint(slimmed(FIXTURES / "joined.o", arch="H100")) == lint(FIXTURES / "joined.o")


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_100"])
def test_nvlink_makes_the_same_of_a_slimmed_archive(target):
    def linked(archive):
        run(tool("nvcc"), "-dlink", f"-arch={target}", archive, "-o", "link.o")
        (fatbin,) = slices(Path("link.o").read_bytes())
        return [(slice_.target, slice_.content) for slice_ in fatbin]

    after = slimmed(FIXTURES / "rdc.a", arch=target, strip="none")
    assert after.stat().st_size < len(fixture("rdc.a"))
    assert linked(after) == linked(FIXTURES / "rdc.a")
