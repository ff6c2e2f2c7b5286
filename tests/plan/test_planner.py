"""Which slices stay."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.elf import make_library
from support.fatbins import OBFUSCATED, make_fatbin, make_slice, slices, targets
from support.oracle import FUTURE, PRESENT, loaded
from support.synthetic import code, fatbin_of, make_cubin
from support.wheels import fixture

from wheelslim import RequirementError

TARGETS = [
    f"{kind}_{number}"
    for kind in ("sm", "compute")
    for number in (52, 70, 75, 80, 86, 89, 90, "90a", 100, "100a", "100f", 103, 120, "120f")
]


def kept(slim, library, **options):
    after = slim({"a.so": library}, **options).after["a.so"]
    return [" ".join(fatbin) for fatbin in targets(after)]


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(
    st.lists(st.lists(st.sampled_from(TARGETS), min_size=1, max_size=7), min_size=1, max_size=3),
    st.lists(st.sampled_from(PRESENT), max_size=3),
)
def test_each_kept_gpu_loads_the_same_slice_and_nothing_else_stays(slim, shapes, gpus):
    library = make_library(
        [
            make_fatbin(make_slice(t, code((n, k), 512)) for k, t in enumerate(shape))
            for n, shape in enumerate(shapes)
        ]
    )
    arch = [f"{gpu // 10}.{gpu % 10}" for gpu in gpus]
    if not all(any(loaded(shape, gpu) for shape in shapes) for gpu in gpus):
        with pytest.raises(RequirementError, match="cannot run"):
            slim({"a.so": library}, arch=arch)
        return
    output = slim({"a.so": library}, arch=arch).after["a.so"]
    for shape, before, after in zip(shapes, slices(library), slices(output), strict=True):
        needed = set()
        for gpu in gpus or PRESENT + FUTURE:
            now = loaded([s.target for s in after], gpu)
            assert [after[p] for p in now] == [before[p] for p in loaded(shape, gpu)]
            needed.update(now)
        assert len(needed) == len(after)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("mixed.so", {"arch": "8.6"}, ["sm_80", "sm_86"]),
        ("partial.so", {"arch": "9.0"}, ["sm_90", ""]),
        ("jit.so", {"arch": "H100"}, ["compute_90"] * 2),
        ("plain.so", {"arch": "90"}, ["sm_90 compute_90"] * 2),
        ("plain.so", {"arch": "80-real;120-virtual"}, ["sm_80 compute_90"] * 2),
        ("suffixed.so", {"arch": "H100"}, ["sm_90a"] * 2),
        # sm_90 is a twin of sm_90a, which a later 9.x GPU could not load.
        ("suffixed.so", {}, ["sm_90 sm_100f sm_120 compute_120"] * 2),
        ("shadowed.so", {}, ["sm_75 sm_80 compute_80"] * 2),
        ("shadowed.so", {"keep_unreachable": True}, ["sm_75 compute_75 sm_80 compute_80"] * 2),
    ],
)
def test_built_libraries(slim, name, options, expected):
    found = kept(slim, fixture(name), **options)
    assert [set(each.split()) for each in found] == [set(each.split()) for each in expected]


def test_old_ptx_stays_for_a_new_gpu(slim):
    assert kept(slim, make_library([fatbin_of("sm_52", "compute_52")]), arch="9.0") == [
        "compute_52"
    ]


@pytest.mark.parametrize(
    ("name", "options", "linked", "objects"),
    [
        ("rdc.so", {}, {"sm_80", "sm_90"}, [["compute_80"]] * 2),
        ("rdc.so", {"arch": "9.0"}, {"sm_90"}, [[], []]),
        ("rdc.so", {"arch": "12.0"}, set(), [["compute_80"]] * 2),
        ("rdc_relink.so", {"arch": "9.0"}, set(), [["sm_90"], ["compute_80"]]),
        ("rdc_relink.so", {"arch": "8.6"}, {"sm_80"}, [[], []]),
        ("rdc_ptx.so", {}, set(), [["compute_80"]] * 2),
        ("lto.so", {}, {"sm_90"}, [["lto_90"]] * 2),
    ],
)
def test_relocatable_code_is_a_fallback(slim, name, options, linked, objects):
    after = slim({name: fixture(name)}, **options).after[name]
    assert {target for each in targets(after, ".nv_fatbin") for target in each} == linked
    assert targets(after, "__nv_relfatbin") == objects


def test_objects_stay_unless_every_link_fits(slim):
    links = [fatbin_of("sm_80", "sm_90"), fatbin_of("sm_80")]
    library = make_library([], [fatbin_of("sm_80", "sm_90")], links)
    assert kept(slim, library, arch="9.0") == ["sm_90", "", "sm_90"]


OPAQUE = {
    "LTO-IR": make_slice("lto_90", b"ir" * 999, "zstd", flags=OBFUSCATED),
    "unknown kind 0x100": make_slice("sm_0", bytes(2000), kind=0x100),
    "unknown flags": make_slice("sm_80", bytes(2000), flags=0x40000000),
    "unknown architecture": make_slice("sm_990", bytes(2000)),
    "obfuscated": make_slice("compute_75", bytes(2000), flags=OBFUSCATED),
}


@pytest.mark.parametrize("reason", OPAQUE)
@pytest.mark.parametrize("options", [{"min_driver": 550}, {"arch": "8.0"}])
def test_what_is_not_understood_is_kept_and_shadows_nothing(slim, reason, options):
    known = make_slice("compute_80", code("ptx"))
    fatbin = make_fatbin([make_slice("sm_90", code("")), OPAQUE[reason], known])
    result = slim({"a.so": make_library([fatbin])}, **options)
    assert [s.stored for s in slices(result.after["a.so"])[0][-2:]] == [OPAQUE[reason], known]
    assert any(reason in note for note in result.library("a.so").notes)


def test_stray_fatbins_are_edited_only_on_request_and_where_they_lie(slim):
    files = {"a.so": fixture("padded.so"), "k.fatbin": fixture("kernels.fatbin")}
    default, chosen = slim(files).after, slim(files, arch="8.0").after
    assert default["k.fatbin"] == files["k.fatbin"]
    assert slices(default["a.so"], ".rodata") == slices(files["a.so"], ".rodata")
    assert targets(chosen["k.fatbin"]) == targets(chosen["a.so"], ".rodata") == [["sm_80"]]
    assert targets(chosen["a.so"]) == [["sm_80"]] * 4


def cubin_codecs(library):
    return {s.codec for fatbin in slices(library) for s in fatbin if s.target.startswith("sm_")}


@pytest.mark.parametrize("effort", ["fast", "default", "max"])
def test_cuda_12_cubins_get_no_zstd_unasked(slim, effort):
    result = slim({"a.so": fixture("cuda12.so")}, effort=effort)
    assert "zstd" not in cubin_codecs(result.after["a.so"])
    assert result.report.driver_after == result.report.driver_before == 525


@pytest.mark.parametrize(("driver", "allowed"), [(550, True), (535, False), ("550.40.07", False)])
def test_min_driver_allows_zstd(slim, driver, allowed):
    # Repeats that lie further apart than LZ4 and deflate look.
    cubin = make_cubin([(".text.kernel", code("far", 70_000) * 3)])
    result = slim(
        {"a.so": make_library([make_fatbin([make_slice("sm_80", cubin)])])}, min_driver=driver
    )
    assert ("zstd" in cubin_codecs(result.after["a.so"])) == allowed
    assert result.report.driver_after == (550 if allowed else 525)
