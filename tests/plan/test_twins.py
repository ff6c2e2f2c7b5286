"""A default repair leaves each GPU a slice of the capability that it loaded before."""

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
from wheelslim.cli import main
from wheelslim.inventory import twin_index

pytestmark = pytest.mark.usefixtures("shared_lief")

LIBRARY = "demo/a.so"
BLACKWELL, AMPERE = "sm_120 sm_120a", "sm_86 sm_89"


def fatbin(names, odd="", codecs=None):
    """The cubins of a major hold the same code, but for the `odd` ones."""

    def cubin(name):
        number, suffix = int(name[3:].rstrip("a")), "a" * name.endswith("a")
        text = code(name if name in odd.split() else "same", 8000)
        return cubin_for(number, suffix, sections={".text.kernel": text})

    return make_fatbin(make_slice(n, cubin(n), (codecs or {}).get(n, "raw")) for n in names.split())


def wheel_of(*fatbins, folder="dist"):
    return make_wheel(Path(folder), {LIBRARY: make_library(list(fatbins))})


def left(wheel, **options):
    return kept(wheelslim.repair(wheel, **options).output, LIBRARY)


def test_a_twin_goes_and_its_gpu_stays_native():
    report = wheelslim.repair(wheel_of(fatbin(BLACKWELL)))
    rtx_50 = {change.gpu: change.after for change in report.gpus}["12.0"]
    assert (rtx_50.status, rtx_50.targets, rtx_50.lost_kernels) == ("native", ("sm_120",), ())
    assert report.savings["twins"] > 0 == report.savings["architectures"]
    assert report.warnings == ()
    assert not wheelslim.repair(report.output, wheel_dir="again").changed


@pytest.mark.parametrize(
    ("names", "odd", "expected"),
    [
        ("sm_80 sm_86 sm_89", "", "sm_80 sm_86 sm_89"),
        ("sm_90a sm_90", "", "sm_90"),
        ("sm_120 sm_120a", "sm_120a", "sm_120 sm_120a"),
        ("sm_120 sm_120a sm_121", "", "sm_120 sm_121"),
        ("sm_120 sm_121a", "", "sm_120 sm_121a"),
    ],
)
def test_a_cubin_goes_only_for_one_of_the_same_capability(names, odd, expected):
    assert left(wheel_of(fatbin(names, odd))) == expected


@pytest.mark.parametrize("options", [{"arch": "86,89"}, {"require": "L4"}, {"min_driver": "550"}])
def test_no_option_moves_a_kept_gpu_to_another_capability(options):
    assert left(wheel_of(fatbin(AMPERE)), **options) == AMPERE


@pytest.mark.parametrize("difference", DIFFERENCES.values(), ids=DIFFERENCES)
def test_any_other_difference_keeps_a_cubin(difference):
    cubins = {"sm_90": cubin_for(90), "sm_90a": cubin_for(90, "a", **difference)}
    assert left(wheel_of(make_fatbin(make_slice(*c) for c in cubins.items()))) == "sm_90 sm_90a"


@pytest.mark.parametrize("abi", [7, 8])
def test_a_cubin_made_from_older_ptx_is_no_twin(abi):
    """The driver reports that PTX's capability as the kernel's ptxVersion."""
    cubins = {"sm_90": cubin_for(90, abi=abi, made_from=80), "sm_90a": cubin_for(90, "a", abi=abi)}
    assert left(wheel_of(make_fatbin(make_slice(*c) for c in cubins.items()))) == "sm_90 sm_90a"


def test_the_verifier_catches_a_planner_that_changes_the_capability(monkeypatch):
    monkeypatch.setattr(twin_index.TwinIndex, "spare", lambda _, s: {s[1]: s[0]})
    with pytest.raises(wheelslim.VerificationError, match=r"L4 .* would not load the sm_89"):
        wheelslim.repair(wheel_of(fatbin(AMPERE)))


def test_a_twin_stays_if_its_fallback_needs_a_newer_driver():
    wheel = wheel_of(fatbin("sm_90 sm_90a", codecs={"sm_90": "zstd"}))
    assert left(wheel) == "sm_90 sm_90a"
    assert left(wheel, min_driver="550") == "sm_90"


def test_a_stray_fatbin_keeps_its_twins_unless_arch_is_given():
    wheel = make_wheel(Path("dist"), {LIBRARY: fatbin(BLACKWELL)})
    assert left(wheel) == BLACKWELL
    assert left(wheel, arch="12.0") == "sm_120"


def test_code_that_awaits_its_link_keeps_its_twins():
    unit = make_object([fatbin(BLACKWELL)], section="__nv_relfatbin")
    assert targets(slim_file("a.o", unit)[0]) == [BLACKWELL.split()]


def test_show_names_the_twins_and_predicts_their_removal():
    wheel = wheel_of(fatbin(BLACKWELL))
    report = wheelslim.show(wheel)
    (twins,) = (part for part in report.parts if part.kind == "twins")
    assert 8000 < twins.installed < 16_000
    assert report.suggestions[0].size == pytest.approx(wheelslim.repair(wheel).size_after, rel=0.15)


@pytest.mark.parametrize(("odd", "share"), [("", 100), ("sm_89", 50)])
def test_show_offers_to_drop_a_target_that_repeats_another(capsys, odd, share):
    wheel = wheel_of(fatbin(AMPERE), fatbin(AMPERE, odd))
    assert main(["show", str(wheel)]) == 0
    text = capsys.readouterr().out
    assert "--drop-arch sm_89" in text
    assert f"{share}% of the sm_89 code is identical to sm_86" in text
    assert left(wheel, drop_arch="sm_89", require="L4") == "sm_86 | sm_86"


def test_show_does_not_press_for_dropping_distinct_code(capsys):
    assert main(["show", str(wheel_of(fatbin(AMPERE, odd="sm_89")))]) == 0
    assert "--drop-arch" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("before", "odd", "after", "is_same"),
    [
        (BLACKWELL, "", "sm_120", True),
        ("sm_90 sm_90a", "sm_90a", "sm_90", False),
        (AMPERE, "", "sm_86", False),
    ],
)
def test_check_and_diff_accept_a_twin_and_nothing_else(before, odd, after, is_same):
    old, new = wheel_of(fatbin(before, odd), folder="old"), wheel_of(fatbin(after))
    assert wheelslim.check(new, against=old).ok == is_same
    assert (wheelslim.diff(old, new).gpus == ()) == is_same
