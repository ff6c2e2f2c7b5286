"""The slices that nvcc --concat writes are read, left by default, and taken apart on request."""

import struct

import pytest
from support.elf import make_library
from support.fatbins import (
    CONCATENATED,
    make_concatenated,
    make_fatbin,
    make_slice,
    slices,
    targets,
)
from support.images import needs_loader
from support.loader import registered_targets
from support.objects import make_object, slim_file, wrapped_targets
from support.synthetic import code, flipped, patched
from support.wheels import FIXTURES, fixture, make_wheel, members

import wheelslim
from wheelslim.errors import MalformedError
from wheelslim.formats.cuda import fatbin
from wheelslim.support.spans import Span
from wheelslim.verify.read.containers import read_fatbin

WHOLE = f"kind{CONCATENATED}_0"  # as `targets` lists a concatenated slice
SHARED = code("shared", 8000)


def alike(target):
    """Code that is nearly the same for each target, so that it is far smaller concatenated."""
    return SHARED + code(target, 64)


def distinct(target):
    return code(target, 8000)


def concatenated(*names, content=distinct, codec="zstd"):
    return make_concatenated([make_slice(name, content(name)) for name in names], codec)


def fatbin_with(*names, **options):
    return make_fatbin([concatenated(*names, **options)])


def as_written(data):
    parsed = fatbin.parse(Span.of_bytes(data))
    return [
        (slice_.label, content)
        for slice_, content in zip(parsed.slices, parsed.contents(parsed.slices), strict=True)
        if not slice_.opaque
    ]


def as_verified(data):
    found = read_fatbin(Span.of_bytes(data)).slices
    return [(slice_.label, slice_.content()) for slice_ in found if slice_.understood]


both_readers = pytest.mark.parametrize("read", [as_written, as_verified])


@both_readers
@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_each_member_is_read_as_a_slice(read, codec):
    names = ["sm_80", "sm_90a", "compute_100f"]
    assert read(fatbin_with(*names, codec=codec)) == [(name, distinct(name)) for name in names]


def test_both_readers_agree_on_what_nvcc_wrote():
    expected = "compute_90 compute_120 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"
    for held in slices(fixture("concat.so")):
        data = make_fatbin(slice_.stored for slice_ in held)
        assert as_written(data) == as_verified(data)
        assert [label for label, _ in as_written(data)] == expected.split()


ODDITIES = {
    "a wrong count": (16 + 64, struct.pack("<I", 3)),
    "a wrong size of the tail": (16 + 68, struct.pack("<I", 8)),
    "a gap between members": (16 + 72 + 64 + 4, struct.pack("<I", 8008)),
    "bytes after the last member": (16 + 56, struct.pack("<Q", 16008)),
    "a member of an unknown kind": (16 + 72, struct.pack("<H", 0x4000)),
    "a member for an unknown GPU": (16 + 72 + 28, struct.pack("<I", 990)),
    "a compressed member": (16 + 72 + 40, struct.pack("<Q", 0x8011)),
    "an unknown flag": (16 + 40, struct.pack("<Q", 0x40008011)),
}


@both_readers
@pytest.mark.parametrize("oddity", ODDITIES)
def test_one_that_is_odd_in_any_way_is_not_understood(read, oddity):
    assert read(patched(fatbin_with("sm_80", "sm_90"), *ODDITIES[oddity])) == []


@both_readers
@pytest.mark.parametrize(("count", "understood"), [(128, 128), (129, 0)])
def test_one_with_absurdly_many_members_is_not_understood(read, count, understood):
    assert len(read(fatbin_with(*["sm_80"] * count, content=lambda name: bytes(8)))) == understood


@both_readers
def test_no_damage_to_its_header_crashes_a_reader(read):
    data = make_fatbin(slice_.stored for slice_ in slices(fixture("concat.so"))[0][-1:])
    header_size = int.from_bytes(data[20:24], "little")
    outcomes = set()
    for offset in range(16, 16 + header_size):
        try:
            outcomes.add(len(read(flipped(data, offset))))
        except MalformedError:
            outcomes.add("malformed")
    assert outcomes == {0, 2, "malformed"}


@both_readers
def test_a_damaged_payload_is_malformed(read):
    data = fatbin_with("sm_80", "sm_90")
    with pytest.raises(MalformedError, match="decompress"):
        read(flipped(data, data.index(b"\x28\xb5\x2f\xfd")))


def test_the_members_share_its_size_and_need_its_driver():
    data = fatbin_with("sm_80", "sm_90")
    parsed = fatbin.parse(Span.of_bytes(data))
    assert sum(slice_.size for slice_ in parsed.slices) == len(data) - 16
    assert {parsed.oldest_driver(slice_, slice_.codec) for slice_ in parsed.slices} == {595}


def test_show_sees_the_targets_and_kernels_inside():
    report = wheelslim.show(FIXTURES / "concat.so", kernels=True)
    assert {each.target: each.slices for each in report.targets}["sm_89"] == 2
    assert any("finish" in kernel.mangled for kernel in report.kernels.kernels)
    assert wheelslim.check(FIXTURES / "concat.so", require="A100,L4,H100,B200,GB10").ok
    assert not wheelslim.check(FIXTURES / "concat.so", require="T4").ok


def test_a_default_repair_leaves_it_and_the_slices_beside_it(slim):
    shadowed = make_slice("compute_90a", b".entry unreachable\0")
    held = make_fatbin([shadowed, concatenated("sm_80", "sm_90", "sm_90a")])
    (after,) = slices(slim({"a.so": make_library([held], debug_size=9000)}).after["a.so"])
    assert [slice_.target for slice_ in after] == ["compute_90a", WHOLE]
    assert after[1].stored in held


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"arch": "H100"}, ["sm_90"]),
        ({"arch": "A100,B200"}, ["sm_80", "sm_100"]),
        ({"drop_arch": "sm_86"}, ["sm_80", "sm_90", "sm_100", "sm_120"]),
    ],
)
def test_choosing_architectures_gives_ordinary_slices(slim, options, kept):
    held = [concatenated("sm_80", "sm_86", "sm_90"), concatenated("sm_100", "sm_120", codec="lz4")]
    result = slim({"a.so": make_library([make_fatbin(held)])}, **options)
    (after,) = slices(result.after["a.so"])
    assert [(s.target, s.content) for s in after] == [(name, distinct(name)) for name in kept]
    assert (result.report.driver_before, result.report.driver_after) == (595, 580)


def test_a_file_of_fatbins_is_taken_apart_too(slim):
    result = slim({"a.fatbin": fatbin_with("sm_80", "sm_90")}, arch="H100")
    assert targets(result.after["a.fatbin"]) == [["sm_90"]]


@needs_loader
def test_what_nvcc_wrote_is_pruned_and_loads(slim):
    result = slim({"a.so": fixture("concat.so")}, arch="H100")
    assert registered_targets(result.extract("a.so")) == [["sm_90"], ["sm_90"]]


def test_members_that_would_not_fit_stay_concatenated(slim):
    held = [
        concatenated("sm_80", "sm_86", "sm_90", content=alike),
        concatenated("sm_100", "sm_120"),
    ]
    cramped = make_library([make_fatbin(held[:1])], debug_size=9000)
    roomy = make_library([make_fatbin(held)])
    result = slim({"cramped.so": cramped, "roomy.so": roomy}, arch="A100,H100")
    assert targets(result.after["cramped.so"]) == [[WHOLE]]
    assert targets(result.after["roomy.so"]) == [["sm_80", "sm_90"]]
    (warning,) = result.report.warnings
    assert warning.startswith("cramped.so keeps code for sm_86: nvcc --concat")


@needs_loader
def test_a_fatbin_grows_into_the_room_that_the_next_gives_up(slim):
    growing = fatbin_with("sm_80", "sm_90", content=alike)
    shrinking = fatbin_with("sm_80", "sm_90", "sm_100", "sm_120")
    result = slim({"a.so": make_library([growing, shrinking])}, arch="A100,H100")
    assert registered_targets(result.extract("a.so")) == [["sm_80", "sm_90"]] * 2


def test_a_fatbin_grows_in_a_dll_too(slim):
    dll = fixture("windows.dll")
    first, second = (make_fatbin(s.stored for s in held) for held in slices(dll))
    growing = fatbin_with("sm_80", "sm_90", content=lambda name: code("all", len(second) // 2))
    names = ("sm_80", "sm_90", "sm_100", "sm_120")
    sizes = dict(zip(names, (8, 8, 8, len(second) - 800), strict=True))
    shrinking = fatbin_with(*names, content=lambda name: code(name, sizes[name]))
    for old, new in ((first, growing), (second, shrinking)):
        assert len(new) <= len(old)
        dll = dll.replace(old, new.ljust(len(old), b"\0"))
    after = slim({"a.dll": dll}, arch="A100,H100").after["a.dll"]
    assert targets(after) == [["sm_80", "sm_90"]] * 2


def test_an_objects_fatbins_share_no_room():
    growing = fatbin_with("sm_80", "sm_90", content=alike)
    shrinking = fatbin_with("sm_80", "sm_90", "sm_100", "sm_120")
    after, _ = slim_file("a.o", make_object([growing, shrinking]), arch="A100,H100")
    assert wrapped_targets(after) == [[WHOLE], ["sm_80", "sm_90"]]


def test_a_fatbin_that_cannot_move_shares_no_room(slim):
    growing = fatbin_with("sm_80", "sm_90", content=alike)
    shrinking = fatbin_with("sm_80", "sm_90", "sm_100", "sm_120")
    library = make_library([growing, shrinking], unwrapped=[1])
    result = slim({"a.so": library}, arch="A100,H100")
    assert targets(result.after["a.so"]) == [[WHOLE], ["sm_80", "sm_90"]]


def test_a_target_that_has_to_stay_in_one_fatbin_is_dropped_from_none(slim):
    cramped = fatbin_with("sm_80", "sm_86", "sm_90", content=alike)
    ordinary = make_fatbin(make_slice(name, distinct(name)) for name in ("sm_80", "sm_86"))
    result = slim({"a.so": make_library([cramped, ordinary])}, drop_arch="sm_86")
    assert targets(result.after["a.so"]) == [[WHOLE], ["sm_80", "sm_86"]]


def test_add_ons_get_ordinary_slices_however_much_they_grow(tmp_path, shared_lief):
    library = make_library([fatbin_with("sm_80", "sm_90", "sm_100", content=alike)])
    wheelslim.split(make_wheel(tmp_path, {"demo/a.so": library}), wheel_dir=tmp_path / "out")
    for name in ("sm_80", "sm_90", "sm_100"):
        holders = [
            path.name.partition("-")[0]
            for path in (tmp_path / "out").rglob("*.whl")
            if any(alike(name) in data for data in members(path).values())
        ]
        assert holders == [f"demo_device_{name.replace('_', '')}"]


def test_show_promises_no_saving_where_members_would_not_fit(tmp_path):
    library = make_library([fatbin_with("sm_80", "sm_86", "sm_89", "compute_90", content=alike)])
    report = wheelslim.show(make_wheel(tmp_path, {"a.so": library}))
    assert not [each for each in report.suggestions if "--drop-arch" in str(each)]
