"""`LibraryVerifier` is given libraries that the tests edit by hand."""

import hashlib
import struct
import zlib

import pytest
from support.edits import edited, refused, sm, verify, without
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, slices
from support.synthetic import bundle_of, code, fatbin_of, flipped, make_cubin, patched
from support.wheels import fixture

from wheelslim.support.spans import Span
from wheelslim.verify.read import containers
from wheelslim.verify.request import Architecture

TEXT = code("text", 300) * 20


@pytest.mark.parametrize(
    ("held", "gone", "asked", "message"),
    [
        ("sm_75 compute_75 compute_80", "compute_75", {}, ""),
        (
            "sm_75 compute_75 compute_80",
            "compute_75",
            {"keep_unreachable": True},
            "no option allows",
        ),
        ("sm_75 compute_75 compute_90", "compute_75", {}, "A100"),
        ("sm_90 sm_90a", "sm_90", {}, "future GPU"),
        ("sm_90 sm_90a", "sm_90", {"arch": sm(90)}, ""),
        ("sm_90 sm_90a", "sm_90a", {"arch": sm(90)}, "H100"),
        ("sm_100 sm_100a", "sm_100", {"arch": sm(100)}, "B200"),
        ("sm_100f sm_103", "sm_103", {"arch": sm(100)}, ""),
        ("sm_100f sm_103", "sm_103", {"arch": sm(100, suffix="f")}, "B300"),
        ("compute_100f compute_90", "compute_90", {"arch": sm(103)}, ""),
        ("compute_100f compute_90", "compute_90", {"arch": sm(120)}, "RTX 50"),
        ("sm_80 sm_110", "sm_110", {}, ""),
        ("sm_86 compute_80", "compute_80", {"arch": sm(87)}, "Orin"),
        ("sm_86 compute_80", "sm_86", {"arch": sm(87)}, "Orin"),
        ("sm_80 compute_80", "compute_80", {"arch": sm(80, ptx=True)}, "PTX that --arch asks"),
        ("sm_80 sm_86", "sm_86", {"drop_arch": sm(86)}, ""),
        ("sm_80 sm_86", "sm_86", {"drop_arch": sm(86), "require": sm(89)}, ""),
        ("sm_80 sm_90", "sm_90", {"arch": sm(80), "require": sm(90)}, "H100 .* any code"),
        ("sm_80 sm_86", "sm_80", {"drop_arch": sm(80)}, "A100 .* any code"),
        ("sm_80 sm_86", "sm_80", {"drop_arch": sm(80), "allow_gpu_loss": True}, ""),
        (
            "sm_80 sm_86",
            "sm_80",
            {"drop_arch": sm(80), "allow_gpu_loss": True, "require": sm(80)},
            "A100 .* any code",
        ),
        ("sm_90 sm_90a", "sm_90a", {"drop_arch": sm(90, exact=True)}, "H100"),
        # The PTX was dead, until its GPU's cubin was dropped.
        (
            "sm_75 compute_75 compute_80",
            "sm_75 compute_75",
            {"drop_arch": sm(75), "allow_gpu_loss": True},
            "T4",
        ),
        (
            "sm_80 sm_130",
            "sm_130",
            {"arch": sm(80)},
            "removed, although its format is not understood",
        ),
    ],
)
def test_which_slices_may_go(held, gone, asked, message):
    library = make_library([fatbin_of(*held.split())])
    with refused(message):
        verify(library, without(library, *gone.split()), **asked)


def test_jetsons_count_on_arm_hosts():
    fatbin = fatbin_of("sm_80", "sm_110")
    library = patched(make_library([fatbin]), 18, bytes([183]))
    with refused("Thor"):
        verify(library, without(library, "sm_110"))
    for platform, message in (("linux_x86_64", ""), ("linux_aarch64", "Thor"), ("any", "Thor")):
        with refused(message):
            verify(fatbin, without(fatbin, "sm_110"), platform, drop_arch=sm(110))


@pytest.mark.parametrize(
    ("linked", "gone", "message"),
    [
        ("sm_80", "sm_80", ""),
        ("sm_80", "sm_75", "T4"),
        ("sm_80", "compute_80", "H100"),
        ("compute_80", "sm_80", "A100"),
    ],
)
def test_objects_are_read_only_where_no_linked_cubin_fits(linked, gone, message):
    objects = [fatbin_of("sm_75", "sm_80", "compute_80", seed=seed) for seed in "ab"]
    library = make_library([], objects, [fatbin_of(linked)])
    with refused(message):
        verify(library, without(library, gone, fatbins=[2]))


def test_a_link_that_was_dropped_needs_every_object():
    objects = [fatbin_of("sm_80"), fatbin_of("sm_80", "sm_86")]
    library = make_library([], objects, [fatbin_of("sm_86")])
    verify(library, without(library, "sm_86"), drop_arch=sm(86))
    library = make_library([], [fatbin_of("sm_80"), fatbin_of("sm_86")], [fatbin_of("sm_86")])
    with refused("A10 .* any code"):
        verify(library, without(library, "sm_86"), drop_arch=sm(86))


@pytest.mark.parametrize(
    ("fallback", "allowed", "message"),
    [
        (b".visible .entry one() {}\n.entry two() {}", False, ""),
        (b".visible .entry one() {}\n.extern .entry two();", False, "lose the kernel two"),
        (b".visible .entry one() {}", True, ""),
    ],
)
def test_a_gpu_that_moves_keeps_its_kernels(fallback, allowed, message):
    newer = make_slice("compute_90", b".entry one() {}\n.entry two() {}")
    library = make_library([make_fatbin([make_slice("compute_80", fallback), newer])])
    dropped = sm(90, real=False, ptx=True)
    with refused(message):
        verify(library, without(library, "compute_90"), drop_arch=dropped, allow_gpu_loss=allowed)


def test_kernels_are_read_from_real_cubins():
    real = next(s for s in slices(fixture("cuda12.so"))[0] if s.target == "sm_80")
    for fallback, message in ((real.content, ""), (make_cubin([]), "A10 .* lose the kernel")):
        both = [make_slice("sm_80", fallback), make_slice("sm_86", real.content)]
        library = make_library([make_fatbin(both)])
        with refused(message):
            verify(library, without(library, "sm_86"), drop_arch=sm(86))


def test_a_fatbin_without_code_is_no_loss():
    library = make_library([make_fatbin([make_slice("sm_75", make_cubin([(".nv.info", b"x")]))])])
    assert verify(library, without(library, "sm_75"), drop_arch=sm(75)).slices == 0


def as_zstd(library, target, version=None, fatbin=0):
    def change(index, slice_):
        chosen = slice_.target == target and index == fatbin
        return (
            make_slice(target, slice_.content, "zstd", version=version) if chosen else slice_.stored
        )

    return edited(library, change)


NOTE_13 = make_cubin([(".note.nv.tkinfo", b"Cuda compilation tools, release 13.0, V13.0.88")])


@pytest.mark.parametrize(
    ("target", "version", "neighbour", "min_driver", "free"),
    [
        ("sm_90", None, make_slice("sm_100", TEXT, "zstd", version=(1, 8)), (), False),
        ("sm_90", None, make_slice("compute_90", TEXT, "lz4", version=(8, 8)), (), False),
        ("sm_90", None, make_slice("compute_90", TEXT, version=(9, 0)), (), True),
        ("sm_90", None, make_slice("sm_80", NOTE_13), (), True),
        ("sm_90", None, make_slice("sm_80", NOTE_13.replace(b"13.0,", b"12.9,")), (), False),
        ("sm_90", (1, 8), b"", (), True),
        ("sm_100", None, b"", (), True),
        ("compute_90", (8, 3), b"", (), False),
        ("compute_90", (8, 4), b"", (), True),
        ("sm_90", None, b"", (550,), True),
        ("sm_90", None, b"", (550, 40), False),
        ("sm_90", None, b"", (560,), True),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_which_slices_may_become_zstd(target, version, neighbour, min_driver, free):
    library = make_library([make_fatbin([make_slice(target, TEXT, version=version), neighbour])])
    with refused("" if free else "newer driver"):
        verify(library, as_zstd(library, target, version), min_driver=min_driver)


@pytest.mark.parametrize(("version", "message"), [((1, 8), ""), ((1, 7), "newer driver")])
def test_a_link_is_no_older_than_its_objects(version, message):
    objects = [make_fatbin([make_slice("sm_80", TEXT, version=version)])]
    library = make_library([], objects, [make_fatbin([make_slice("sm_80", TEXT)])])
    with refused(message):
        verify(library, as_zstd(library, "sm_80"))


def test_slices_keep_their_order_even_with_equal_headers():
    one, two = (make_slice("sm_80", code(seed)) for seed in "ab")
    old, new = (make_library([make_fatbin(order)]) for order in ([one, two], [two, one]))
    with refused("slice changed|order"):
        verify(old, new)
    last = edited(old, lambda _, slice_: slice_.stored if slice_.stored == two else None)
    assert verify(old, last, drop_arch=sm(80), allow_gpu_loss=True).slices == 1


def test_debug_sections_may_be_emptied_but_not_changed():
    def library(debug):
        content = make_cubin([(".text.kernel", code("text")), (".debug_line", debug)])
        return make_fatbin([make_slice("sm_80", content)])

    old = make_library([library(b"x" * 64)])
    verify(old, edited(old, lambda *_: library(b"")[16:]))
    with refused("content of a sm_80"):
        verify(old, edited(old, lambda *_: library(b"x" * 8)[16:]))


@pytest.mark.parametrize("host", [lambda data: data, lambda data: fixture("host.so") + data])
def test_stray_fatbins_only_lose_slices_and_only_on_request(host):
    held = [make_slice(name, TEXT) for name in ("sm_100", "compute_100", "compute_120")]
    old = host(make_fatbin(held))
    new = without(old, "compute_100")
    assert verify(old, new, arch=sm(100)).slices == 2
    with refused("no option allows"):
        verify(old, new)
    with refused("re-encoded"):
        verify(old, as_zstd(old, "sm_100"), arch=sm(100))
    with refused("leftover bytes"):
        verify(old, flipped(new, len(new) - 9), arch=sm(100))


def as_zlib(plain, version):
    stream, digest = zlib.compress(plain), hashlib.md5(plain).digest()[:8]
    total = [] if version == 1 else [len(stream) + (24 if version == 2 else 32)]
    sizes = struct.pack({1: "<I", 2: "<II", 3: "<QQ"}[version], *total, len(plain))
    return b"CCOB" + struct.pack("<HH", version, 0) + sizes + digest + stream


def with_bundle(library, old, new):
    return library.replace(old, new.ljust(len(old), b"\0"))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_zlib_bundles_are_read_and_stay_zlib(version):
    old = as_zlib(bundle_of("gfx90a", "gfx942"), version)
    library, asked = make_library([old], hip=True), {"arch": (Architecture("amd", 0x942),)}
    smaller = as_zlib(bundle_of("gfx942"), version)
    proof = verify(library, with_bundle(library, old, smaller), **asked)
    assert proof == (1, 2, 1)
    for new, message in (
        (bundle_of("gfx942", version=version), "format"),
        (as_zlib(flipped(bundle_of("gfx942"), 5000), version), "content of a gfx942"),
        (flipped(smaller, {1: 12, 2: 16, 3: 24}[version]), "does not decompress"),
    ):
        with refused(message):
            verify(library, with_bundle(library, old, new), **asked)


@pytest.mark.parametrize(
    ("generic", "number", "needed"),
    [
        ("gfx11-generic", 0x1154, True),
        ("gfx11-generic", 0x1170, False),
        ("gfx11-7-generic", 0x1172, True),
        ("gfx12-5-generic", 0x1251, True),
        ("gfx12-generic", 0x1250, False),
        ("gfx13-generic", 0x1310, True),
        ("gfx9-4-generic", 0x942, False),
        ("gfx9-4-generic", 0x950, True),
    ],
)
def test_generic_amd_targets(generic, number, needed):
    old = bundle_of("gfx942", generic)
    library = make_library([old], hip=True)
    new = with_bundle(library, old, bundle_of("gfx942"))
    with refused(f"would not load the {generic}" if needed else ""):
        verify(library, new, arch=(Architecture("amd", number),))


def test_what_cannot_be_read_in_a_device_section_stays():
    library = make_library([fatbin_of("sm_75", "sm_80"), b"no container"], unwrapped=[1])
    new = without(library, "sm_75")
    assert verify(library, new, arch=sm(80)).fatbins == 1
    with refused("changed, although its format is not understood"):
        verify(library, new.replace(b"no container", bytes(12)), arch=sm(80))


def test_a_container_may_lie_in_another_file():
    fatbin = fatbin_of("sm_75", "sm_80")
    library = make_library([fatbin])
    host = library.replace(fatbin, bytes(len(fatbin)))
    for target, message in (("sm_80", ""), ("sm_75", "A100")):
        elsewhere = {library.index(fatbin): Span.of_bytes(fatbin_of(target))}
        with refused(message):
            assert verify(library, host, elsewhere=elsewhere, arch=sm(80)).slices == 1


def test_an_excluded_library_stays():
    library = make_library([fatbin_of("sm_75", "sm_80")])
    assert verify(library, library, excluded=True).fatbins == 0
    with refused("matches --exclude"):
        verify(library, without(library, "sm_75"), excluded=True, arch=sm(80))


def test_equal_stored_slices_are_not_decoded_over_and_over(monkeypatch):
    sizes, real = [], containers.lz4_block.decompress

    def decompress(data, size):
        sizes.append(size)
        return real(data, size)

    library = make_library([make_fatbin([make_slice("sm_80", TEXT, "lz4")])] * 20)
    monkeypatch.setattr(containers.lz4_block, "decompress", decompress)
    assert verify(library, library).compressed_slices == 20
    assert 1 <= len(sizes) <= 2  # each of two threads may meet it first
