"""The example, built and repaired as cibuildwheel would, but without its container."""

import shutil
import sys
from pathlib import Path

import pytest
from support.fatbins import targets
from support.programs import run, tool
from support.samples import fixture_wheel, has_debug_info, kept, unpack
from support.wheels import assert_record_valid, members

pytestmark = pytest.mark.tools

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "cuda-extension"
EXTENSION = "saxpy/_native.abi3.so"


@pytest.fixture
def project(tmp_path):
    leftovers = shutil.ignore_patterns("build", "dist", "wheelhouse", "variants", "*.egg-info")
    return shutil.copytree(EXAMPLE, tmp_path / "project", ignore=leftovers)


def repair_as_cibuildwheel_does(project, wheel):
    tool("cibuildwheel")
    from cibuildwheel.options import CommandLineArguments, Options
    from cibuildwheel.util.helpers import prepare_command

    arguments = CommandLineArguments.defaults()
    arguments.package_dir = project
    options = Options("linux", arguments, env={}).build_options("cp310-manylinux_x86_64")
    scripts, repaired = Path("bin").resolve(), Path("repaired").resolve()
    scripts.mkdir()
    repaired.mkdir()
    # As after pipx or uv tool: our script alone, and no patchelf.
    (scripts / "wheelslim").symlink_to(tool("wheelslim"))
    command = prepare_command(options.repair_command, wheel=wheel.resolve(), dest_dir=repaired)
    run(tool("sh"), "-c", command, cwd=project, PATH=str(scripts))
    (output,) = repaired.iterdir()
    assert "manylinux" in output.name
    assert_record_valid(output)
    return output


def test_the_repair_command_on_a_built_fixture(project):
    output = repair_as_cibuildwheel_does(project, fixture_wheel("dist", "debug.so"))
    assert not has_debug_info(members(output)["demo/debug.so"])


def test_build_graft_slim_and_split(project, tmp_path):
    tool("nvcc")
    run(sys.executable, "-m", "build", "--wheel", cwd=project)
    (built,) = project.glob("dist/*.whl")
    output = repair_as_cibuildwheel_does(project, built)
    shutil.rmtree(project / "build")  # from here on, only the grafted helper can be loaded

    before, after = members(built), members(output)
    (helper,) = (name for name in after if name.startswith("saxpy.libs/libsaxpy_helper-"))
    assert has_debug_info(before[EXTENSION])
    assert not has_debug_info(after[EXTENSION]) and not has_debug_info(after[helper])
    assert targets(after[EXTENSION]) == targets(before[EXTENSION])

    run(tool("wheelslim"), "split", output, "-w", tmp_path / "variants", cwd=project)
    assert len(list(Path("variants").iterdir())) == 2
    for number in (80, 90):
        (variant,) = Path("variants").glob(f"saxpy-1.0+sm{number}-*")
        assert set(kept(variant, EXTENSION).split(" | ")) == {f"sm_{number}"}
        unpack(variant, site := tmp_path / f"site{number}")
        assert (
            run(sys.executable, "-c", "import saxpy; print(saxpy.run.__name__)", cwd=site)
            == "run\n"
        )
