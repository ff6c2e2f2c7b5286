"""What `show` advises: commands, changes to the build, and members to leave out."""

import json
import shlex
from pathlib import Path

import pytest
from support.fatbins import make_fatbin, make_slice
from support.samples import MEMBER, fatbin, fixture_wheel, has_debug_info, sample_wheel
from support.synthetic import code
from support.twins import cubin_for
from support.wheels import FIXTURES, fixture, make_wheel

import wheelslim
from wheelslim.cli import main
from wheelslim.commands.show.build_targets import for_cmake, for_nvcc, for_pytorch
from wheelslim.commands.show.spare_members import nvidia_package_of
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Target

pytestmark = pytest.mark.usefixtures("shared_lief")


def changes(path, topic):
    return [change for change in wheelslim.show(path).build_changes if change.topic == topic]


def wheel_of(*fatbins):
    return make_wheel(Path("dist"), {MEMBER: b"".join(fatbins)})


def test_the_list_of_targets_loses_what_is_shadowed():
    report = wheelslim.show(sample_wheel(names="sm_75 sm_80 compute_75 compute_80"))
    (change,) = (change for change in report.build_changes if change.helps)
    assert change.change == "build without compute_75"
    assert change.saving == pytest.approx(2000, rel=0.1)
    assert change.cmake == '-DCMAKE_CUDA_ARCHITECTURES="75-real;80"'
    assert change.pytorch == 'TORCH_CUDA_ARCH_LIST="7.5;8.0+PTX"'
    assert change.nvcc.split() == [
        "-gencode=arch=compute_75,code=sm_75",
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_80,code=compute_80",
    ]
    (why,) = report.unreachable
    assert (why.target, why.cause, why.shadowed_by) == (
        "compute_75",
        "shadowed",
        ("sm_75", "sm_80", "compute_80"),
    )


def test_the_list_of_targets_loses_twins():
    wheel = wheel_of(make_fatbin(make_slice(f"sm_{n}", cubin_for(n)) for n in (86, 89)))
    (change,) = changes(wheel, "targets")
    assert (change.change, change.pytorch) == ("build without sm_89", 'TORCH_CUDA_ARCH_LIST="8.6"')


def test_no_one_list_is_given_for_files_that_have_their_own():
    (change,) = changes(
        wheel_of(fatbin("sm_80 compute_80 compute_75 sm_75"), fatbin("sm_90a")), "targets"
    )
    assert (change.helps, change.cmake, change.nvcc) == (True, None, None)


def test_suffixes_and_ptx_without_its_cubin():
    targets = [Target(NVIDIA, 90, False, "a"), Target(NVIDIA, 100, False, "f")]
    assert for_pytorch(targets).endswith('"9.0a;10.0f"')
    assert "arch=compute_90a,code=sm_90a" in for_nvcc(targets)
    targets.append(Target(NVIDIA, 120, True))
    assert for_cmake(targets).endswith('"90a-real;100f-real;120-virtual"')
    assert for_pytorch(targets) is None


def test_relocatable_cubins_are_explained_but_stay_in_the_list():
    report = wheelslim.show(FIXTURES / "rdc.so")
    assert {(row.target, row.cause) for row in report.unreachable} == {
        ("sm_80", "linked"),
        ("sm_90", "linked"),
    }
    assert [c.helps for c in report.build_changes if c.topic == "targets"] == [False]


def test_code_for_a_jetson_is_unreachable_on_x86():
    (why,) = wheelslim.show(sample_wheel(names="sm_80 sm_110")).unreachable
    assert (why.target, why.cause) == ("sm_110", "no_gpu")


@pytest.mark.parametrize(
    ("name", "advised"),
    [
        ("plain.so", []),
        ("lineinfo.so", ["drop -lineinfo"]),
        ("device_debug.so", ["drop -G"]),
        ("debug.so", ["drop -g"]),
    ],
)
def test_debug_flags(name, advised):
    found = [c for c in wheelslim.show(FIXTURES / name).build_changes if "debug" in c.topic]
    assert len(found) == 2
    assert [change.change for change in found if change.helps] == advised


def test_compression_is_advised_for_the_toolkit():
    (new,) = changes(FIXTURES / "raw.so", "compression")
    assert (new.nvcc, "no newer driver" in new.note) == ("--compress-mode=size", True)
    mode, everything = changes(FIXTURES / "cuda12.so", "compression")
    assert mode.helps and "CUDA 12.8" in mode.note and "driver 550" in mode.note
    assert not everything.helps and "the wheel would grow" in everything.note
    futile = {c.change: c.note for c in changes(FIXTURES / "zstd.so", "compression") if not c.helps}
    assert futile["-Xfatbin=-compress-all"] == "every slice is compressed already"


def test_lz4_is_advised_where_it_reaches_further_than_the_zip():
    wheel = wheel_of(make_fatbin([make_slice("sm_80", code("far", 40_000) * 4)]))
    assert "-Xfatbin=-compress-all" in [change.nvcc for change in changes(wheel, "compression")]


def test_whole_members(capsys):
    copies = {f"demo/libcore.so{end}": fixture("host.so") for end in ("", ".1", ".1.2")}
    others = ["demo/a.pdb", "demo/libb.a", "demo.libs/libcublasLt-1a2b3c4d.so.12", "demo/data.bin"]
    files = copies | {name: code(name, 5000) for name in others} | {"a.py": b"", "b.py": b""}
    wheel = make_wheel(Path("dist"), files | {MEMBER: fatbin()})
    report = wheelslim.show(wheel)
    spare = {row.kind: row for row in report.spare_members}
    assert {kind: row.members for kind, row in spare.items()} == {
        "copies": tuple(copies),
        "debug_files": (others[0],),
        "static_archives": (others[1],),
        "nvidia_library": (others[2],),
    }
    sizes = {member.member: member.zipped for member in report.members}
    assert spare["copies"].saving == 2 * sizes["demo/libcore.so"]
    assert main(["show", "-v", str(wheel)]) == 0
    out = capsys.readouterr().out
    assert "3 identical copies" in out and "nvidia-cublas-cu12" in out and "--remove '*.a'" in out


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("libcudnn_ops.so.9", "cudnn"),
        ("libcusparseLt.so.0", "cusparselt"),
        ("libnppig-0123abcd.so.12.3", "npp"),
        ("cudart64_12.dll", "cuda-runtime"),
        ("nvrtc64_120_0.dll", "cuda-nvrtc"),
        ("cublas.cpython-312-x86_64-linux-gnu.so", None),
        ("libcublas_wrapper.so", None),
    ],
)
def test_nvidia_libraries_are_told_by_name(name, package):
    assert nvidia_package_of(f"demo/{name}") == package


def suggestions(capsys, wheel, settings=""):
    Path("pyproject.toml").write_text(f"[tool.wheelslim]\n{settings}")
    assert main(["show", "--json", str(wheel)]) == 0
    return json.loads(capsys.readouterr().out)["reports"][0]["suggestions"]


def test_suggestions_are_ordered_by_harm_and_spare_required_gpus(capsys):
    wheel = fixture_wheel("dist", "cuda12.so", "host.so")
    limit = wheel.stat().st_size - 1
    found = suggestions(capsys, wheel, f"max-size = {limit}")
    harms = list(dict.fromkeys(row["harm"] for row in found))
    assert harms == ["none", "split", "driver", "debugging", "speed", "gpu"]
    assert "--drop-arch sm_80" in str(found) and "--drop-arch sm_90" in str(found)
    assert found[1]["command"].startswith(f"wheelslim split --max-size {limit} ")
    assert main(shlex.split(found[1]["command"])[1:]) == 0
    capsys.readouterr()

    sparing = str(suggestions(capsys, wheel, 'require = ["A100", "H100"]'))
    assert "V100" in sparing
    assert "A100" not in sparing and "H100" not in sparing and "split" not in sparing
    for output in [Path("wheelhouse", wheel.name), max(Path("wheelhouse").glob("demo_device*"))]:
        assert wheelslim.show(output).suggestions == ()


def test_alternative_libraries_are_judged_apart(capsys):
    files = {
        "demo/libk_cuda126.so": fixture("cuda12.so"),
        "demo/libk_cuda130.so": fixture("suffixed.so"),
    }
    wheel = make_wheel(Path("dist"), files)
    report = wheelslim.show(wheel)
    rows = {row.gpu: (row.standing.status, row.standing.driver) for row in report.gpus}
    assert [rows[gpu] for gpu in ("7.0", "9.0", "10.0")] == [
        ("native", 525),
        ("native", 525),
        ("native", 580),
    ]
    assert report.gaps == ()
    assert [library.alternatives for library in report.libraries] == [(name,) for name in files][
        ::-1
    ]
    main(["show", "-v", str(wheel)])
    assert "libk_cuda130.so: native 9.0-12.1; JIT future; driver 580+" in capsys.readouterr().out
    checked = wheelslim.check(wheel, require="V100")
    assert checked.ok
    assert "cannot run demo/libk_cuda130.so" in checked.warnings[0]
    old = make_wheel(Path("old"), {"demo/libk_cuda126.so": fixture("cuda12.so")})
    assert [f for f in wheelslim.check(wheel, baseline=old).findings if "V100" in f.message] == []


def test_libraries_with_other_kernels_are_no_alternatives(capsys):
    def library(number, kernel):
        return make_fatbin([make_slice(f"sm_{number}", cubin_for(number, kernel=kernel))])

    files = {"fa2.fatbin": library(80, b"two"), "fa3.fatbin": library(90, b"three")}
    report = wheelslim.show(wheel := make_wheel(Path("dist"), files))
    assert {row.gpu: row.standing.status for row in report.gpus}["9.0"] == "partial"
    main(["show", "-v", str(wheel)])
    assert "1 fatbin in fa2.fatbin (sm_80) runs only on 8.x" in capsys.readouterr().out


@pytest.mark.parametrize("given", ["site", "site/debug.so"])
def test_the_first_suggestion_for_a_folder_or_a_library_runs(given):
    Path("site").mkdir()
    Path("site/debug.so").write_bytes(fixture("debug.so"))
    Path("site/a.py").write_text("pass")
    assert wheelslim.check(given).members == (2 if given == "site" else 0)
    assert main(shlex.split(wheelslim.show(given).suggestions[0].command)[1:]) == 0
    assert not has_debug_info(Path("site" if given == "site" else "slim", "debug.so").read_bytes())
