"""HIP bundles, plain and compressed."""

import pytest
from support.elf import make_library
from support.fatbins import bundle_targets, targets
from support.images import needs_loader, sections
from support.loader import registered_targets
from support.synthetic import HOST_ENTRY, bundle_entries, bundle_of, fatbin_of, flipped, patched
from support.wheels import fixture

import wheelslim
from wheelslim import RequirementError

HELD = ["gfx90a:xnack-", "gfx90a:xnack+", "gfx942", "gfx1100", "gfx11-generic"]


def library(*bundles):
    return make_library(bundles, hip=True)


def first_bundle(data):
    return sections(data)[".hip_fatbin"]


@pytest.mark.parametrize("version", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, HELD),
        ({"arch": "MI300X"}, ["gfx942"]),
        ({"arch": "gfx90a"}, HELD[:2]),
        ({"arch": "gfx90a:xnack+"}, ["gfx90a:xnack+"]),
        ({"arch": "gfx1100"}, ["gfx1100"]),
        ({"arch": "gfx1101"}, ["gfx11-generic"]),
        ({"drop_arch": "gfx1100"}, [*HELD[:3], "gfx11-generic"]),
    ],
)
def test_selection_keeps_the_form_the_host_entry_and_the_code(slim, version, options, kept):
    bundle = bundle_of(*HELD, version=version)
    after = first_bundle(slim({"a.so": library(bundle, bundle)}, **options).after["a.so"])
    assert after[:8] == bundle[:8]
    assert bundle_targets(after) == kept
    assert next(iter(bundle_entries(after))) == HOST_ENTRY
    assert bundle_entries(after).items() <= bundle_entries(bundle).items()


@needs_loader
@pytest.mark.parametrize("name", ["hip.so", "hip_compressed.so"])
def test_clang_built_libraries_shrink_and_load(slim, name):
    result = slim({name: fixture(name)}, arch="gfx942")
    assert registered_targets(result.extract(name)) == [["gfx942"]] * 2
    assert result.report.size_after < result.report.size_before


def test_dropping_a_processors_only_code_is_refused(slim):
    with pytest.raises(RequirementError, match="MI300X"):
        slim({"a.so": library(bundle_of(*HELD))}, drop_arch="gfx942")


@pytest.mark.parametrize(
    ("arch", "cuda", "hip"),
    [
        ("A100", ["sm_80"], HELD),
        ("gfx942", ["sm_80", "sm_90"], ["gfx942"]),
        ("A100 gfx942", ["sm_80"], ["gfx942"]),
    ],
)
def test_a_list_concerns_only_the_vendors_that_it_names(slim, arch, cuda, hip):
    both = {
        "cuda.so": make_library([fatbin_of("sm_80", "sm_90")]),
        "hip.so": library(bundle_of(*HELD)),
    }
    after = slim(both, arch=arch).after
    assert targets(after["cuda.so"]) == [cuda]
    assert bundle_targets(first_bundle(after["hip.so"])) == hip


@pytest.mark.parametrize(
    "bundle",
    [
        patched(bundle_of("gfx942"), 24, b"\xff" * 8),
        patched(bundle_of("gfx942"), 40, b"\xff" * 8),
        patched(bundle_of("gfx942", version=2), 4, b"\x09"),
        patched(bundle_of("gfx942", version=2), 8, bytes(4)),
        patched(bundle_of("gfx942", version=3), 16, b"\xff" * 8),
        flipped(bundle_of("gfx942", version=2), 16),
        flipped(bundle_of("gfx942", version=1), 20),
        patched(bundle_of("gfx942", version=2), 6, b"\x02"),
        flipped(bundle_of("gfx942", version=1, method=0), 20),
        flipped(bundle_of("gfx942", version=2, method=0), 3000),
        patched(bundle_of("gfx942", version=1, method=0), 8, b"\x01\0\0\0"),
    ],
    ids=[
        "count",
        "entry size",
        "version",
        "total size",
        "plain size",
        "hash",
        "frame",
        "method",
        "zlib header",
        "zlib data",
        "zlib size",
    ],
)
def test_a_malformed_bundle_is_kept_with_a_warning(slim, bundle):
    result = slim({"a.so": make_library([bundle], hip=True, debug_size=5000)})
    assert result.after == result.before
    assert any("a.so was kept byte for byte" in text for text in result.report.warnings)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_zlib_bundle_is_edited_and_stays_zlib(slim, version):
    bundle = bundle_of(*HELD, version=version, method=0)
    result = slim({"a.so": library(bundle, bundle)}, arch="gfx942")
    after = first_bundle(result.after["a.so"])
    assert after[:8] == bundle[:8]
    entries = bundle_entries(bundle).items()
    assert bundle_entries(after) == {k: v for k, v in entries if k.endswith(("gnu-", "gfx942"))}
    assert wheelslim.check(result.source, require="gfx1100").ok


def test_a_processor_keeps_the_generic_code_that_one_of_its_modes_loads(slim):
    held = ["gfx942:xnack+", "gfx9-4-generic"]
    result = slim({"a.so": library(bundle_of(*held, "gfx90a"))}, arch="gfx942")
    assert bundle_targets(first_bundle(result.after["a.so"])) == held
