"""What nvcc --enable-tile writes: cubins that hide their suffix, Tile IR, and other wrappers."""

import pytest
from support.elf import make_library
from support.fatbins import TILE_IR, make_fatbin, make_slice, slices, targets
from support.images import needs_loader
from support.loader import registered_targets
from support.synthetic import code, make_cubin
from support.wheels import FIXTURES, fixture, make_wheel, members

import wheelslim
from wheelslim import RequirementError
from wheelslim.formats.cuda import fatbin
from wheelslim.support.spans import Span
from wheelslim.verify.read.containers import read_fatbin

both_readers = pytest.mark.parametrize("read", [fatbin.parse, read_fatbin])
both_libraries = pytest.mark.parametrize("name", ["tile.so", "tile_concat.so"])
FOR_A, FOR_ANY = b"\x02\x09\x01\x00", b"\x02\x09\x00\x00"
TILE_IR_120 = f"kind{TILE_IR}_120"  # as `targets` lists it


def cubin(target, records, codec="raw"):
    content = make_cubin([(".text.kernel", code(target) + FOR_A), (".nv.compat", records)])
    return make_slice(target, content, codec, version=(1, 8))


def tile_ir(target, content=b"\x7fTileIR\0"):
    return make_slice(target, content, kind=TILE_IR, version=(13 << 8 | 3, 0))


def labels(read, *held):
    return [slice_.label for slice_ in read(Span.of_bytes(make_fatbin(held))).slices]


@both_readers
@pytest.mark.parametrize("codec", ["raw", "zstd"])
@pytest.mark.parametrize(
    ("target", "records", "own"),
    [
        ("sm_90", FOR_A, "sm_90a"),
        ("sm_120", b"\x02\x0c\x00\x00" + FOR_A, "sm_120a"),
        ("sm_100f", FOR_A, "sm_100a"),
        ("sm_120", FOR_ANY, "sm_120"),
        ("sm_120a", FOR_ANY, "sm_120a"),
        ("sm_120", b"\x04\x0b\x04\x00" + FOR_A, "sm_120"),  # there it is another record's payload
    ],
)
def test_a_cubins_own_target_counts_where_it_is_narrower(read, codec, target, records, own):
    assert labels(read, cubin(target, records, codec)) == [own]


@both_readers
@both_libraries
def test_only_the_tile_cubins_that_nvcc_wrote_get_a_suffix(read, name):
    *_, ordinary, tile = ([s.stored for s in held] for held in slices(fixture(name)))
    assert set(labels(read, *ordinary)) == {"sm_80", "sm_90", "sm_100", "sm_120", "compute_120"}
    assert set(labels(read, *tile)) == {"sm_80", "sm_90a", "sm_100a", "sm_120a", "compute_120"}


@both_libraries
@pytest.mark.parametrize(("gpu", "runs"), [("A10,H100,B200,12.0,GB10", True), ("B300", False)])
def test_a_gpu_runs_it_only_with_a_tile_cubin_of_its_own_or_tile_ir(name, gpu, runs):
    assert wheelslim.check(FIXTURES / name, require=gpu).ok == runs


def test_the_placeholder_for_a_file_without_tile_kernels_is_no_code():
    fatbins = [make_fatbin(s.stored for s in held) for held in slices(fixture("tile.so"))]
    inert = [fatbin.parse(Span.of_bytes(data)).inert for data in fatbins]
    assert inert == [False, True, False, True, True, False]
    report = wheelslim.show(FIXTURES / "tile.so", kernels=True)
    assert not [kernel for kernel in report.kernels.kernels if "dummy" in kernel.mangled]


def test_tile_ir_needs_the_driver_of_its_release():
    parsed = fatbin.parse(Span.of_bytes(make_fatbin([tile_ir("compute_90")])))
    assert parsed.oldest_driver(parsed.slices[0], "raw") == 610


def test_tile_ir_is_never_stripped_like_ptx(slim):
    content = b'\x7fTileIR\0\n.loc 1 2 3\n.file 1 "a.cu"\n' + b"body " * 4000
    result = slim({"a.so": make_library([make_fatbin([tile_ir("compute_90", content)])])})
    ((after,),) = slices(result.after["a.so"])
    assert after.content.rstrip(b"\0") == content


def test_tile_ir_beside_ptx_stays_since_their_order_is_unknown(slim):
    held = [tile_ir("compute_80"), make_slice("compute_90", b".entry k\0"), cubin("sm_90", FOR_ANY)]
    result = slim({"a.so": make_library([make_fatbin(held)], debug_size=9000)}, arch="H100")
    assert targets(result.after["a.so"]) == [[f"kind{TILE_IR}_80", "sm_90"]]


def test_the_only_code_of_a_gpu_is_not_dropped_for_a_cubin_that_it_rejects(slim):
    library = make_library([make_fatbin([cubin("sm_120", FOR_A), cubin("sm_121", FOR_A)])])
    with pytest.raises(RequirementError, match="GB10"):
        slim({"a.so": library}, drop_arch="12.1")


@needs_loader
@both_libraries
@pytest.mark.parametrize(
    ("options", "tile_code"),
    [({"arch": "H100"}, ["sm_90"]), ({"arch": "GB10"}, [TILE_IR_120])],
)
def test_tile_fatbins_are_pruned_and_moved_with_their_wrappers(slim, name, options, tile_code):
    result = slim({name: fixture(name)}, **options)
    registered = registered_targets(result.extract(name))
    assert registered == targets(result.after[name])
    assert registered[-1] == tile_code
    assert len(result.after[name]) < len(fixture(name)) * 0.7


def test_tile_ir_stands_in_for_a_dropped_tile_cubin(slim):
    result = slim({"a.so": fixture("tile.so")}, drop_arch="sm_120a")
    assert sorted(targets(result.after["a.so"])[-1]) == [TILE_IR_120, "sm_100", "sm_80", "sm_90"]


@both_libraries
def test_a_split_leaves_no_fatbin_in_the_host(tmp_path, shared_lief, name):
    wheel = make_wheel(tmp_path, {f"demo/{name}": fixture(name)})
    wheelslim.split(wheel, wheel_dir=tmp_path / "out")
    (host,) = (tmp_path / "out").rglob(wheel.name)
    assert targets(members(host)[f"demo/{name}"]) == []
