"""The example, built and repaired as cibuildwheel would, but without its container."""

import itertools
import re
import shlex
import shutil
import sys
from pathlib import Path
from tempfile import mkdtemp

import pytest
from packaging.metadata import Metadata
from support.elf import make_library
from support.fatbins import targets
from support.programs import run, tool
from support.samples import fatbin, fixture_wheel, has_debug_info, kept, unpack
from support.wheels import assert_record_valid, fixture, make_wheel, members

import wheelslim
from wheelslim.support.sizes import PYPI_LIMIT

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
    places = {"wheel": wheel.resolve(), "dest_dir": repaired, "package": project}
    command = prepare_command(options.repair_command, **places)
    run(tool("sh"), "-c", command, cwd=project.parent, PATH=str(scripts))
    (output,) = repaired.iterdir()
    assert "manylinux" in output.name
    assert_record_valid(output)
    return output


def test_the_repair_command_on_a_built_fixture(project):
    output = repair_as_cibuildwheel_does(project, fixture_wheel("dist", "debug.so"))
    assert not has_debug_info(members(output)["demo/debug.so"])


def test_the_repair_command_reads_the_options_of_a_package_in_a_subfolder(project):
    settings = project / "pyproject.toml"
    settings.write_text(settings.read_text().replace("max-growth", 'strip = "none"\nmax-growth'))
    output = repair_as_cibuildwheel_does(project, fixture_wheel("dist", "debug.so"))
    assert has_debug_info(members(output)["demo/debug.so"])


def test_actionlint_accepts_the_workflows():
    workflows = list(EXAMPLE.parent.glob("*/.github/workflows/*.yml"))
    assert workflows
    assert run(tool("actionlint"), *workflows) == ""


def workflow_jobs():
    import yaml  # it is among the tools, which the default tests do without

    return yaml.safe_load((EXAMPLE / ".github/workflows/wheels.yml").read_text())["jobs"]


def run_job(name):
    """Run those steps of a job that need neither the network nor a container."""
    ran = 0
    for step in workflow_jobs()[name]["steps"]:
        if step.get("uses", "").startswith("OWNER/wheelslim@"):
            run(tool("wheelslim"), *shlex.split(step["with"]["args"]))
            ran += 1
        elif step.get("run", "").startswith("mkdir "):
            run(tool("sh"), "-ec", step["run"])
    assert ran


def test_the_workflow_uses_this_version_of_the_action():
    steps = [step for job in workflow_jobs().values() for step in job["steps"]]
    used = {step["uses"] for step in steps if "wheelslim" in step.get("uses", "")}
    assert used == {f"OWNER/wheelslim@v{wheelslim.__version__}"}


def test_the_workflow_compares_a_pull_request(project, monkeypatch):
    monkeypatch.chdir(project)
    for folder in ("baseline", "wheelhouse"):
        make_wheel(project / folder, {EXTENSION: fixture("plain.so")}, name="saxpy")
    run_job("compare")


def test_the_workflow_takes_a_wheel_over_the_limit_to_pypi_with_every_gpu(project, monkeypatch):
    held = "sm_80 sm_90 sm_120"  # the configuration requires only the first two
    library = make_library([fatbin(held, size=34 * 2**20)])
    built = make_wheel(Path("built"), {EXTENSION: library}, name="saxpy")
    repaired = repair_as_cibuildwheel_does(project, built)
    assert repaired.stat().st_size > PYPI_LIMIT

    monkeypatch.chdir(project)
    Path("wheelhouse").mkdir()
    shutil.move(repaired, "wheelhouse")
    run_job("wheels")
    run_job("split")
    uploads = [list(Path(folder).iterdir()) for folder in ("addons", "empty-addons", "hosts")]
    assert [len(files) for files in uploads] == [3, 3, 1]
    for wheel in itertools.chain(*uploads):
        assert wheel.stat().st_size <= PYPI_LIMIT
        unpack(wheel, Path("site"))
    (host,) = uploads[2]
    requirements = Metadata.from_email(members(host)["saxpy-1.0.dist-info/METADATA"]).requires_dist
    by_default = {requirement.name for requirement in requirements if not requirement.marker}
    assert by_default == {f"saxpy-device-sm{number}" for number in (80, 90, 120)}
    assert wheelslim.check("site", require="A100,H100,RTX 5090").ok


def test_each_upload_has_a_job_that_waits_for_the_one_before():
    uploads = [
        (name, job["needs"], step["with"])
        for name, job in workflow_jobs().items()
        for step in job["steps"]
        if "pypi-publish" in step.get("uses", "")
    ]
    assert uploads == [
        ("publish-addons", "split", {"packages-dir": "addons/"}),
        ("publish-empty-addons", "publish-addons", {"packages-dir": "empty-addons/"}),
        ("publish-hosts", "publish-empty-addons", {"packages-dir": "hosts/"}),
    ]


def test_a_rebuild_with_the_advice_is_as_small_as_foretold(project):
    tool("nvcc")
    script = (project / "setup.py").read_text()

    def build(flags):
        given = re.sub("GENCODE = .*", f"GENCODE = {flags!r}", script.replace('"-g", ', ""))
        (project / "setup.py").write_text(given)
        shutil.rmtree(project / "build", ignore_errors=True)
        run(
            sys.executable,
            "-m",
            "build",
            "--wheel",
            "--outdir",
            folder := Path(mkdtemp(dir=".")).resolve(),
            cwd=project,
        )
        return next(folder.iterdir())

    # One small kernel would vanish beside the CUDA runtime.
    with (project / "src/native.cu").open("a") as source:
        source.write(
            "template <int N> __global__ void wave(float *x) { *x = N * powf(*x, sinf(x[N])); }\n"
        )
        source.writelines(f"template __global__ void wave<{n}>(float *);\n" for n in range(12))
    targets = [f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in (80, 90)]
    wasteful = build([*targets, "-g", "-lineinfo", "--cudart=shared"])
    advice = {c.change: c for c in wheelslim.show(wasteful).build_changes if c.helps}
    assert advice.keys() == {
        "build without compute_80",
        "drop -g",
        "drop -lineinfo",
        "add --compress-mode=size",
    }

    shorter = advice["build without compute_80"]
    first = build([*shorter.nvcc.split(), "--cudart=shared"])
    saved = wasteful.stat().st_size - first.stat().st_size
    foretold = sum(advice[key].saving for key in (shorter.change, "drop -g", "drop -lineinfo"))
    assert saved == pytest.approx(foretold, rel=0.3)
    second = build(
        [*shorter.nvcc.split(), advice["add --compress-mode=size"].nvcc, "--cudart=shared"]
    )
    assert second.stat().st_size < first.stat().st_size
    assert wheelslim.check(second, baseline=wasteful, max_growth="0%").ok
    assert [change for change in wheelslim.show(second).build_changes if change.helps] == []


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

    run(
        tool("wheelslim"),
        "split",
        output,
        "--naming=local",
        "-w",
        tmp_path / "variants",
        cwd=project,
    )
    assert len(list(Path("variants").iterdir())) == 2
    for number in (80, 90):
        (variant,) = Path("variants").glob(f"saxpy-1.0+sm{number}-*")
        assert set(kept(variant, EXTENSION).split(" | ")) == {f"sm_{number}"}
        unpack(variant, site := tmp_path / f"site{number}")
        assert (
            run(sys.executable, "-c", "import saxpy; print(saxpy.run.__name__)", cwd=site)
            == "run\n"
        )
