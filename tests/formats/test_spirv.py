"""SPIR-V in HIP bundles is code for the JIT, and each spelling of AMD's triple is read."""

import pytest
from support.elf import make_library
from support.images import sections
from support.synthetic import HOST_ENTRY, bundle_entries, code, plain_bundle
from support.wheels import make_wheel, members

import wheelslim
from wheelslim import RequirementError
from wheelslim.formats import bare_code
from wheelslim.formats.hip import bundle
from wheelslim.gpus import selection
from wheelslim.gpus.targets import Gpu, amd_target
from wheelslim.support.spans import Span
from wheelslim.verify import gpus as verifier_gpus
from wheelslim.verify.read.containers import read_bundle

GFX90A, GFX942 = (f"hipv4-amdgcn-amd-amdhsa--{name}" for name in ("gfx90a", "gfx942"))
SPIRV = "hip-spirv64-amd-amdhsa--amdgcnspirv"


def bundle_with(*entries):
    return plain_bundle({HOST_ENTRY: b""} | {entry: code(entry, 20000) for entry in entries})


LIBRARY = make_library([bundle_with(GFX90A, GFX942, SPIRV)], hip=True)


@pytest.mark.parametrize(
    ("entry", "target"),
    [
        ("hipv4-amdgcn-amd-amdhsa--gfx908", "gfx908"),
        ("hipv4-amdgcn-amd-amdhsa-unknown-gfx908", "gfx908"),
        ("hipv4-amdgpu9.08-amd-amdhsa--gfx908:sramecc+:xnack-", "gfx908:sramecc+:xnack-"),
        ("hipv4-amdgpu9.0a-amd-amdhsa--gfx90a", "gfx90a"),
        ("hip-amdgpu11-amd-amdhsa--gfx11-generic", "gfx11-generic"),
        (SPIRV, "amdgcnspirv"),
        ("hipv4-spirv64-amd-amdhsa-unknown-amdgcnspirv", "amdgcnspirv"),
        ("hip-spirv64-amd-amdhsa--gfx908", "None"),
        ("hip-amdgcn-amd-amdhsa--amdgcnspirv", "None"),
        ("hip-spirv64-unknown-chipstar--generic", "None"),
        ("openmp-amdgpu9.08-amd-amdhsa--gfx908", "None"),
    ],
)
@pytest.mark.parametrize("read", [bundle.parse, read_bundle])
def test_both_readers_find_the_target_of_an_entry(read, entry, target):
    _, found = read(Span.of_bytes(bundle_with(entry))).slices
    assert str(found.target) == target


def test_a_code_objects_note_may_use_the_new_triple():
    assert str(bare_code._amd_target(b"amdgpu9.08-amd-amdhsa--gfx908\0")) == "gfx908"


@pytest.mark.parametrize(
    ("held", "loaded"),
    [
        (["amdgcnspirv", "gfx11-generic", "gfx1100"], {2}),
        (["amdgcnspirv", "gfx11-generic"], {1}),
        (["amdgcnspirv", "gfx942"], {0}),
        (["amdgcnspirv", "gfx1100:xnack+"], {0}),
        (["amdgcnspirv", "gfx1100:novel+"], {0, 1}),
    ],
)
def test_both_rules_load_spirv_last(held, loaded):
    mode = ("sramecc-", "xnack-")
    shape = tuple(map(amd_target, held))
    offer = tuple(map(verifier_gpus.amd_target, held))
    assert set(selection.choose(shape, Gpu("amd", 0x1100, mode))) == loaded
    assert verifier_gpus.picks(offer, verifier_gpus.Gpu("amd", 0x1100, frozenset(mode))) == loaded


def test_spirv_serves_the_gpus_that_have_no_code(tmp_path):
    wheel = make_wheel(tmp_path, {"a.so": LIBRARY})
    assert wheelslim.check(wheel, require="gfx942,gfx1100,gfx1151").ok


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [GFX90A, GFX942, SPIRV]),
        ({"arch": "gfx1100"}, [SPIRV]),
        ({"arch": "MI300X"}, [GFX942]),
        ({"arch": "MI300X,amdgcnspirv"}, [GFX942, SPIRV]),
        ({"drop_arch": "gfx90a"}, [GFX942, SPIRV]),
        ({"drop_arch": "amdgcnspirv", "allow_gpu_loss": True}, [GFX90A, GFX942]),
    ],
)
def test_spirv_stays_for_the_gpus_that_need_it(slim, options, kept):
    after = slim({"a.so": LIBRARY}, **options).after["a.so"]
    assert list(bundle_entries(sections(after)[".hip_fatbin"])) == [HOST_ENTRY, *kept]


def test_dropping_spirv_is_refused_since_gpus_lose_their_code(slim):
    with pytest.raises(RequirementError, match="RX 7900"):
        slim({"a.so": LIBRARY}, drop_arch="amdgcnspirv")


def test_a_split_gives_spirv_an_add_on_of_its_own(tmp_path, shared_lief):
    wheel = make_wheel(tmp_path, {"demo/a.so": LIBRARY})
    wheelslim.split(wheel, naming="addons", wheel_dir=tmp_path / "out")
    (holder,) = (
        path
        for path in (tmp_path / "out").rglob("*.whl")
        if any(code(SPIRV, 20000) in data for data in members(path).values())
    )
    assert "spirv" in holder.name
    assert not any(code(GFX942, 20000) in data for data in members(holder).values())
