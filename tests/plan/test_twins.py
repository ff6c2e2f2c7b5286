from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, targets
from support.objects import make_object, slim_file
from support.samples import kept
from support.synthetic import code
from support.twins import DIFFERENCES, cubin_for
from support.wheels import make_wheel

import wheelslim

pytestmark = pytest.mark.usefixtures("shared_lief")

LIBRARY = "demo/a.so"
CUB = b"_ZN3cub11EmptyKernelIvEEvv"


def fatbin(names="sm_80 sm_86 sm_89", odd="sm_80", kernel=b"scale", codecs=None):
    """The cubins of a major are twins, but for the `odd` ones."""

    def cubin(name):
        number, suffix = int(name[3:].rstrip("a")), "a" * name.endswith("a")
        text = code(name if name in odd.split() else "same", 8000)
        return cubin_for(number, suffix, kernel=kernel, sections={".text.kernel": text})

    return make_fatbin(make_slice(n, cubin(n), (codecs or {}).get(n, "raw")) for n in names.split())


def wheel_of(*fatbins, folder="dist", other=None, **more):
    files = {LIBRARY: make_library(list(fatbins or [fatbin()]))}
    return make_wheel(Path(folder), files | ({"demo/b.so": other} if other else {}), **more)


def left(wheel, **options):
    return kept(wheelslim.repair(wheel, **options).output, LIBRARY)


def test_a_twin_goes_and_its_gpu_stays_native():
    report = wheelslim.repair(wheel_of())
    assert kept(report.output, LIBRARY) == "sm_80 sm_86"
    ada = {change.gpu: change.after for change in report.gpus}["8.9"]
    assert (ada.status, ada.targets, ada.lost_kernels) == ("native", ("sm_86",), ())
    assert report.savings["twins"] > 0 == report.savings["architectures"]
    assert report.warnings == ()
    assert not wheelslim.repair(report.output, wheel_dir="again").changed


@pytest.mark.parametrize(
    ("names", "odd", "expected"),
    [
        ("sm_80 sm_86 sm_89", "", "sm_80"),
        ("sm_80 sm_86 sm_89", "sm_86", "sm_80 sm_86 sm_89"),
        ("sm_89 sm_86", "", "sm_86"),
        ("sm_90a sm_90", "", "sm_90"),
        ("sm_120 sm_120a", "", "sm_120"),
        ("sm_120 sm_120a sm_121", "sm_120a", "sm_120 sm_120a"),
        ("sm_89 sm_90", "", "sm_89 sm_90"),
    ],
)
def test_only_a_twin_of_the_very_fallback_goes(names, odd, expected):
    assert left(wheel_of(fatbin(names, odd))) == expected


@pytest.mark.parametrize("difference", DIFFERENCES.values(), ids=DIFFERENCES)
def test_any_other_difference_keeps_a_cubin(difference):
    cubins = {"sm_86": cubin_for(86), "sm_89": cubin_for(89, **difference)}
    assert left(wheel_of(make_fatbin(make_slice(*c) for c in cubins.items()))) == "sm_86 sm_89"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep_twins": True}, "sm_80 sm_86 sm_89"),
        ({"arch": "89"}, "sm_89"),
        ({"arch": "86,89"}, "sm_86"),
        ({"arch": "80,89"}, "sm_80 sm_89"),
        ({"require": "L4"}, "sm_80 sm_86"),
        ({"drop_arch": "sm_86"}, "sm_80 sm_89"),
        ({"drop_arch": "sm_89", "require": "L4"}, "sm_80 sm_86"),
    ],
)
def test_options_take_a_twin_for_the_same_code(options, expected):
    assert left(wheel_of(), **options) == expected


def test_a_newer_driver_that_was_allowed_is_no_warning_for_a_twin():
    assert wheelslim.repair(wheel_of(), min_driver="550").warnings == ()


def test_dropping_a_twin_by_name_is_no_regression():
    assert wheelslim.repair(wheel_of(), drop_arch="sm_89").warnings == ()
    other = wheel_of(fatbin(odd="sm_89"), folder="other")
    assert "loads older code" in wheelslim.repair(other, drop_arch="sm_89").warnings[0]
    with pytest.raises(wheelslim.RequirementError, match="is required"):
        wheelslim.repair(other, drop_arch="sm_89", require="L4")


def test_a_size_limit_counts_on_twins():
    wheel = wheel_of(fatbin("sm_80 sm_86 sm_89 sm_90"))
    limit = wheelslim.repair(wheel, arch="86,90").size_after + 100
    assert left(wheel, max_size=limit, require="L4,A10,H100") == "sm_86 sm_90"


def test_a_jetson_keeps_a_cubin_that_it_may_not_replace():
    assert left(wheel_of(fatbin("sm_86 sm_87", "")), arch="86,87") == "sm_86 sm_87"


def test_a_twin_stays_if_its_fallback_needs_a_newer_driver():
    wheel = wheel_of(fatbin(codecs={"sm_86": "zstd"}))
    assert left(wheel) == "sm_80 sm_86 sm_89"
    assert left(wheel, min_driver="550") == "sm_80 sm_86"


def test_a_stray_fatbin_keeps_its_twins_unless_arch_is_given():
    wheel = make_wheel(Path("dist"), {LIBRARY: fatbin()})
    assert left(wheel) == "sm_80 sm_86 sm_89"
    assert left(wheel, arch="80,86,89") == "sm_80 sm_86"


def test_code_that_awaits_its_link_keeps_its_twins():
    unit = make_object([fatbin()], section="__nv_relfatbin")
    assert targets(slim_file("a.o", unit)[0]) == [["sm_80", "sm_86", "sm_89"]]


def test_cubs_empty_kernel_goes_only_with_its_whole_target():
    pair = "sm_86 sm_89"
    cub, plain, distinct = fatbin(pair, kernel=CUB), fatbin(pair), fatbin(pair, "sm_89")
    assert left(wheel_of(cub, plain)) == "sm_86 | sm_86"
    assert left(wheel_of(cub, plain, distinct)) == f"{pair} | sm_86 | {pair}"
    assert left(wheel_of(cub, other=make_library([distinct]))) == pair
    assert left(wheel_of(cub, other=make_library([plain])), exclude=["b.so"]) == pair
    assert left(wheel_of(cub, other=make_library([plain])[:-100])) == pair


def test_cubs_empty_kernel_stays_in_a_device_wheel_and_in_an_object():
    original = wheel_of(fatbin(kernel=CUB), tag="py3-none-linux_x86_64")
    release = wheelslim.split([original], naming="extras", keep_twins=True).release
    (device,) = release.installs[0].device_wheels
    assert wheelslim.repair(device, wheel_dir="again").savings["twins"] == 0
    slimmed, _ = slim_file("a.o", make_object([fatbin(kernel=CUB)]))
    assert targets(slimmed) == [["sm_80", "sm_86", "sm_89"]]


def test_show_names_the_twins_and_predicts_their_removal():
    wheel = wheel_of()
    report = wheelslim.show(wheel)
    assert [part.installed > 8000 for part in report.parts if part.kind == "twins"] == [True]
    assert report.suggestions[0].size == pytest.approx(wheelslim.repair(wheel).size_after, rel=0.15)


def test_check_accepts_a_twin_and_nothing_else():
    def findings(before, after):
        report = wheelslim.check(wheel_of(*after), against=wheel_of(*before, folder="old"))
        return {finding.check for finding in report.findings}

    less, distinct = fatbin("sm_80 sm_86"), fatbin(odd="sm_80 sm_89")
    assert findings([fatbin()], [less]) == set()
    assert findings([distinct], [less]) == {"gpu", "survival"}
    cub, cub_less = fatbin(kernel=CUB), fatbin("sm_80 sm_86", kernel=CUB)
    assert findings([cub], [cub_less]) == set()
    assert findings([cub, distinct], [cub_less, distinct]) == {"gpu", "survival"}


def test_check_and_diff_see_past_a_cubin_that_no_gpu_loads():
    # sm_87 is for a Jetson, which cannot install this wheel.
    wheel = wheel_of(fatbin("sm_86 sm_87 sm_89", odd="sm_87"), tag="py3-none-linux_x86_64")
    output = wheelslim.repair(wheel).output
    assert kept(output, LIBRARY) == "sm_86"
    assert wheelslim.check(output, against=wheel).findings == ()
    assert wheelslim.diff(wheel, output).gpus == ()


def test_a_move_between_twins_is_no_change():
    assert wheelslim.diff(wheel_of(folder="old"), wheel_of(fatbin("sm_80 sm_86"))).gpus == ()
    distinct = wheel_of(fatbin(odd="sm_80 sm_89"), folder="distinct")
    changes = wheelslim.diff(distinct, wheel_of(fatbin("sm_80 sm_86"))).gpus
    assert [change.gpu for change in changes] == ["8.9"]
