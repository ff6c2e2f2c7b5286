"""A GPU's status takes its kernels, its driver and the code outside fatbins into account."""

import random
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, slices
from support.synthetic import bundle_of, code, fatbin_of, patched
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim import RequirementError, SizeError

pytestmark = pytest.mark.usefixtures("shared_lief")

GUARDED = {"demo/k.fatbin": fixture("guarded.fatbin")}
LOST = ("absent", "emptied", "trapping")


@pytest.mark.parametrize(("target", "gpu"), [("sm_89", "8.9"), ("sm_90", "9.0")])
def test_a_move_to_code_that_lacks_kernels_is_a_loss(slim, target, gpu):
    with pytest.raises(RequirementError, match=r"kernels absent, emptied, trapping$"):
        slim(GUARDED, drop_arch=target)
    result = slim(GUARDED, drop_arch=target, allow_gpu_loss=True)
    assert (result.gpu(gpu).after.status, result.gpu(gpu).after.lost_kernels) == ("partial", LOST)
    assert "loses the kernels absent" in result.report.warnings[0]


def test_a_move_that_keeps_every_kernel_is_no_loss(slim):
    result = slim(GUARDED, drop_arch="sm_86,sm_80")
    assert [result.gpu(gpu).after.status for gpu in ("8.0", "8.6")] == ["jit", "jit"]


def test_a_gpu_that_arch_leaves_out_is_not_called_native(slim):
    result = slim(GUARDED, arch="A100")
    assert [result.gpu(gpu).after.status for gpu in ("8.6", "8.9")] == ["native", "partial"]


def test_advice_counts_lost_kernels():
    wheel = make_wheel(Path("dist"), GUARDED)
    advice = {s.command.split()[3]: s for s in wheelslim.show(wheel).suggestions}
    assert "--allow-gpu-loss" in advice["sm_89"].command
    assert "absent" in advice["sm_89"].costs[0]
    assert "--allow-gpu-loss" not in advice["sm_86"].command


def test_the_size_search_gives_up_lost_kernels_last(slim):
    wheel = make_wheel(Path("dist"), GUARDED)
    without_86 = wheelslim.repair(wheel, drop_arch="sm_86", dry_run=True).size_after
    # Dropping either sm_86 or sm_89 moves one GPU, and sm_89 is the larger.
    with pytest.raises(SizeError) as caught:
        wheelslim.repair(wheel, max_size=without_86)
    assert caught.value.remedies[0].flags == ("--drop-arch", "sm_86")


def text_slice(target, codec="lz4", **more):
    lines = [code(number, 40).hex().encode() for number in range(2000)]
    return make_slice(target, b"\n".join(random.Random(0).choices(lines, k=6000)), codec, **more)


def test_a_zstd_neighbour_costs_no_older_gpu_its_driver(slim):
    fatbin = [text_slice("sm_80"), text_slice("compute_80", version=(8, 3))]
    fatbin += [text_slice("sm_100", "zstd"), text_slice("sm_120"), text_slice("compute_90")]
    result = slim({"a.so": make_library([make_fatbin(fatbin)])}, keep_unreachable=True)
    assert [s.codec for s in slices(result.after["a.so"])[0]] == ["lz4"] * 2 + ["zstd"] * 3
    drivers = {gpu: result.gpu(gpu).after.driver for gpu in ("8.0", "9.0", "10.0")}
    assert drivers == {"8.0": 525, "9.0": 555, "10.0": 570}
    assert all(change.before == change.after for change in result.report.gpus)


def test_no_gpu_is_said_to_need_less_than_its_first_driver(slim):
    result = slim({"a.fatbin": make_fatbin([text_slice("compute_75", version=(7, 0))])})
    assert [result.gpu(gpu).after.driver for gpu in ("7.5", "9.0", "10.0")] == [450, 520, 570]


def test_check_finds_a_driver_that_only_one_fatbin_of_one_gpu_raises():
    def wheel(codec):
        first = make_fatbin([text_slice("sm_80", codec), text_slice("sm_100", "zstd")])
        files = {"a.fatbin": first, "b.fatbin": make_fatbin([text_slice("sm_80", "zstd")])}
        return make_wheel(Path(codec), files)

    (finding,) = wheelslim.check(wheel("zstd"), against=wheel("lz4")).findings[:1]
    assert (finding.check, finding.member) == ("driver", "a.fatbin")
    assert "A100" in finding.message


@pytest.mark.parametrize(
    ("held", "status"),
    [("sm_80 sm_90", "unknown"), ("sm_80 compute_80", "jit"), ("sm_80 sm_87", "native")],
)
def test_a_jetson_is_judged_with_caution(held, status):
    files = {"k.fatbin": fatbin_of(*held.split())}
    wheel = make_wheel(Path("dist"), files, tag="py3-none-linux_aarch64")
    assert [row.standing.status for row in wheelslim.show(wheel).gpus if row.gpu == "8.7"] == [
        status
    ]
    findings = wheelslim.check(wheel, require="Orin").findings
    assert ["Jetson" in finding.message for finding in findings] == [True] * (status == "unknown")


def code_for(target, name="suffixed.so"):
    return next(s.content for s in slices(fixture(name))[0] if s.target == target)


def with_data(data):
    """A library with an sm_100 fatbin, and `data` in a section of host data."""
    library = make_library([fatbin_of("sm_100")], debug_size=len(data) + 9)
    library = library.replace(b".debug_info", b".host__data")
    return patched(library, library.index(b"\xcd\x07\x2c\xd8") + 3, data)


UNMANAGED = {
    "cubin": ("a.so", with_data(code_for("sm_90a")), "embedded", {"sm_90a"}),
    "old cubin": ("a.so", with_data(code_for("sm_52", "cuda12.so")), "embedded", {"sm_52"}),
    "ptx": ("a.so", with_data(code_for("compute_120")), "embedded", {"compute_120"}),
    "bundle": ("a.so", with_data(bundle_of("gfx942", version=2)), "embedded", {"gfx942"}),
    "archive": ("a.a", b"!<arch>\n" + fatbin_of("sm_80", "sm_86"), "archive", {"sm_80", "sm_86"}),
    "loose cubin": ("a.cubin", code_for("sm_100f"), "file", {"sm_100f"}),
    "loose ptx": ("a.ptx", code_for("compute_120").rstrip(b"\0"), "file", {"compute_120"}),
}


@pytest.mark.parametrize("kind", UNMANAGED)
def test_code_outside_fatbins_is_counted(kind):
    name, content, place, targets = UNMANAGED[kind]
    report = wheelslim.show(make_wheel(Path("dist"), {name: content}))
    assert {(c.member, c.place, c.target, c.count) for c in report.unmanaged} == {
        (name, place, target, 1) for target in targets
    }
    assert min(targets) in report.warnings[0]


def test_verdicts_that_code_outside_fatbins_could_change_are_qualified(slim):
    wheel = make_wheel(Path("dist"), {"a.so": UNMANAGED["cubin"][1]})
    served = wheelslim.check(wheel, require="B300", allow_partial=True)
    assert served.ok
    assert "sm_90a" in served.warnings[0]
    assert served.warnings[0].endswith("This GPU can load none of it")
    assert "may not run it" in wheelslim.check(wheel, require="H100").findings[0].message
    assert "cannot run it" in wheelslim.check(wheel, require="A100").findings[0].message
    assert "sm_90a" in slim(wheel, arch="B200").report.warnings[0]


def test_a_gpu_that_none_of_the_code_files_fits_runs_only_part_of_the_package():
    large = make_library([fatbin_of("sm_80", "sm_90", size=2**20)])
    files = {"demo/a.so": large, "demo/k.cubin": code_for("sm_90a")}
    wheel = make_wheel(Path("dist"), files)
    (finding,) = wheelslim.check(wheel, require="A100,H100").findings
    assert finding.member == "demo/k.cubin"
    assert finding.message.startswith("A100") and "(sm_90a)" in finding.message
    assert wheelslim.check(wheel, require="A100", allow_partial=True).ok
    statuses = {row.gpu: row.standing.status for row in wheelslim.show(wheel).gpus}
    assert (statuses["8.0"], statuses["9.0"]) == ("partial", "native")
    with pytest.raises(wheelslim.RequirementError, match="runs only part"):
        wheelslim.repair(wheel, require="A100")
    files = {"demo/a.so": large, **{f"demo/bin/{n}/k.cubin": code_for("sm_90a") for n in "ab"}}
    (finding,) = wheelslim.check(make_wheel(Path("many"), files), require="A100").findings
    assert finding.member == "demo/bin"


@pytest.mark.parametrize(("fatbin_size", "passes"), [(2**10, False), (2**20, True)])
def test_embedded_code_for_other_gpus_is_a_gap_unless_it_is_a_small_share(fatbin_size, passes):
    other = make_library([fatbin_of("sm_100", size=fatbin_size)])
    wheel = make_wheel(Path("dist"), {"a.so": UNMANAGED["cubin"][1], "b.so": other})
    report = wheelslim.check(wheel, require="B300")
    assert report.ok == passes
    assert "sm_90a" in report.warnings[0]


def test_check_notices_when_code_outside_fatbins_is_gone():
    old = make_wheel(Path("old"), {"a.cubin": code_for("sm_90")})
    (finding,) = wheelslim.check(make_wheel(Path("new"), {}), against=old).findings
    assert (finding.check, "sm_90" in finding.message) == ("survival", True)


@pytest.mark.parametrize("target", ["sm_90", "sm_70"])
def test_an_override_warns_as_the_flag_does(slim, target):
    files = {"a.so": fixture("cuda12.so"), "b.so": fixture("host.so")}
    by_flag = slim(files, drop_arch=target, allow_gpu_loss=True).report.warnings
    overrides = [{"members": "a.so", "drop_arch": target}]
    assert slim(files, overrides=overrides, allow_gpu_loss=True).report.warnings == by_flag != ()


def test_an_override_that_drops_nothing_warns(slim):
    overrides = [{"members": "k.fatbin", "drop_arch": "sm_70"}]
    assert "matches nothing" in slim(GUARDED, overrides=overrides).report.warnings[0]


def test_all_means_the_gpus_that_the_wheel_serves(slim):
    files = {"a.so": fixture("plain.so")}
    result = slim(files, arch="all", require="all")
    assert result.after == slim(files).after
    assert result.report.warnings == ()
    assert wheelslim.check(result.output, require="all").ok


def test_repair_warns_of_a_name_that_pypi_refuses():
    wheel = make_wheel(Path("dist"), {}).rename("demo-2.0-py3-none-linux_x86_64.whl")
    assert "PyPI will refuse" in wheelslim.repair(wheel).warnings[0]
