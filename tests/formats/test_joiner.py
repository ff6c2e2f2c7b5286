"""The joiner's files, as both readers and the system's loader see them."""

import pytest
from support.fatbins import make_fatbin, make_slice
from support.images import loads, needs_loader
from support.joined import ADVICE, HOST, JOINER, NO_SYS_PATH, Installation, digests, joiner_files
from support.loader import registered_targets
from support.synthetic import bundle_of, code, fatbin_of, flipped, patched
from support.wheels import FIXTURES, fixture

from wheelslim.errors import MalformedError
from wheelslim.formats import scan
from wheelslim.formats.joiner.pack import DATA_OFFSET
from wheelslim.formats.joiner.parts import separate, why_inseparable
from wheelslim.formats.joiner.reader import PackFiles, kind_of, read_joiner
from wheelslim.formats.joiner.writer import Joiner, ReleaseFacts
from wheelslim.support.spans import Span, stream, total_size
from wheelslim.verify.judges.joiner import run_joiner
from wheelslim.verify.read import joiner as verifier

SHARED = make_slice("sm_80", code("shared", 40_000))
CONTAINERS = {
    "large": fatbin_of("sm_75", "sm_80", "sm_90", "compute_90", size=50_008),
    "interleaved": fatbin_of("sm_80", "sm_90", "sm_80", size=9000),
    "small": fatbin_of("sm_90", size=24),
    "small_again": fatbin_of("sm_90", size=24),
    "empty": make_fatbin([]),
    "unknown": fatbin_of("sm_80", "sm_999", "sm_90", size=20_000),
    "sharing": make_fatbin([SHARED, make_slice("sm_90", code(1))]),
    "sharing_too": make_fatbin([make_slice("sm_75", code(2)), SHARED]),
    "bundle": bundle_of("gfx90a:xnack-", "gfx942", "gfx1100"),
    "compressed": bundle_of("gfx90a", "gfx942", version=3),
}
EVERY = ("compute_90", "gfx1100", "gfx90a", "gfx942", "sm_75", "sm_80", "sm_90")
SUBSETS = [EVERY, (), ("sm_90", "gfx942"), ("sm_75", "compute_90", "gfx90a", "gfx1100")]


@pytest.fixture
def host(host_of):
    return host_of(fixture("plain.so"))


def shown(installation):
    packs = [(path.name, Span.of_file(path)) for path in installation.path("packs").iterdir()]
    return read_joiner(Span.of_file(installation.root / JOINER), PackFiles(packs))


@pytest.mark.parametrize("name", ["plain.so", "musl.so", "aarch64.so"])
@pytest.mark.parametrize("places", SUBSETS)
def test_both_readers_give_what_repair_would_write(host_of, tmp_path, name, places):
    installation = Installation.of(host_of(fixture(name)), tmp_path / "site", CONTAINERS)
    expected = installation.with_places(*places).expected(*places)
    assert places != EVERY or expected == CONTAINERS
    joined = shown(installation)
    assert {symbol: data.read() for symbol, data in joined.containers.items()} == expected
    assert {place: each.state for place, each in joined.packs.items()} == {
        place: "present" if place in places else "absent" for place in EVERY
    }
    assert joined.packs["sm_90"].targets == ("sm_90",)
    verified = verifier.read_joiner(JOINER, installation.installed()).containers
    assert {symbol: each.data.read() for symbol, each in verified.items()} == expected


@needs_loader
@pytest.mark.parametrize("places", SUBSETS)
def test_the_real_joiner_does_too(host, tmp_path, places):
    installation = Installation.of(host, tmp_path / "site", CONTAINERS).with_places(*places)
    ran = run_joiner(JOINER, installation.installed(), tmp_path)
    assert ran == (digests(installation.expected(*places)), "")


@needs_loader
@pytest.mark.parametrize("name", ["lld.so", "relr.so", "rdc.so", "hip.so", "hip_compressed.so"])
def test_a_host_registers_what_is_installed(host_of, tmp_path, name):
    installation = Installation.of_host(host_of(fixture(name)), tmp_path / "site")
    whole = registered_targets(FIXTURES / name)
    assert registered_targets(installation.root / HOST) == whole
    installation.with_places("sm_90", "gfx942")
    gone = installation.files.packs.keys() - {"sm_90", "gfx942"}
    assert gone or name == "hip_compressed.so"
    expected = [[t for t in held if t.split(":")[0] not in gone] for held in whole]
    assert registered_targets(installation.root / HOST) == expected


def test_files_are_told_by_their_bytes(host):
    files = joiner_files(host, CONTAINERS)
    pack = files.packs["sm_90"]
    given = files.joiner, pack.pieces, pack.stand_in, [fixture("plain.so")], [b"\x7fELF"]
    kinds = [kind_of(Span.of_bytes(b"".join(stream(pieces)))) for pieces in given]
    assert kinds == ["joiner", "pack", "stand-in", None, None]


def test_a_cut_damaged_or_foreign_pack_is_unusable(host, tmp_path):
    installation = Installation.of(host, tmp_path / "site", CONTAINERS)
    other = joiner_files(host, CONTAINERS, library="other").packs["sm_90"]
    whole = installation.pack("sm_90").read_bytes()
    damaged = [flipped(whole, offset) for offset in (DATA_OFFSET, len(whole) // 2, len(whole) - 1)]
    for data in (b"", whole[:900], whole[:-1], *damaged, b"".join(stream(other.pieces))):
        installation.pack("sm_90").write_bytes(data)
        assert shown(installation).packs["sm_90"].state == "unusable"


def test_a_damaged_joiner_is_malformed(host):
    joiner = b"".join(stream(joiner_files(host, CONTAINERS).joiner))
    for old, new in ((b'"packs"', b'"pecks"'), (b"joiner/2", b"joiner/9")):
        with pytest.raises(MalformedError, match="damaged"):
            read_joiner(Span.of_bytes(joiner.replace(old, new)), PackFiles([]))


def test_names_and_bytes_depend_on_the_code_and_not_on_the_host(host, host_of):
    def flat(files):
        packs = {pack.path: b"".join(stream(pack.pieces)) for pack in files.packs.values()}
        return b"".join(stream(files.joiner)), packs

    ours = joiner_files(host, CONTAINERS)
    assert flat(ours) == flat(joiner_files(host_of(fixture("lld.so")), CONTAINERS))
    other = joiner_files(host, CONTAINERS | {"small": fatbin_of("sm_90", seed=1, size=24)})
    first, second = (files.packs["sm_90"].path.split(".") for files in (ours, other))
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_equal_slices_are_stored_once_and_padding_is_small(host, host_of):
    pack = b"".join(stream(joiner_files(host, CONTAINERS).packs["sm_80"].pieces))
    assert pack.count(SHARED) == 1
    arm = joiner_files(host_of(fixture("aarch64.so")), {"a": fatbin_of("sm_80", size=999 * 8)})
    assert total_size(arm.packs["sm_80"].pieces) < 999 * 8 + 3200
    assert {row.p_align for row in loads(b"".join(stream(arm.joiner)))} == {2**16}


def test_what_cannot_be_taken_apart_says_why_and_takes_no_place(host):
    plain = bundle_of("gfx90a", "gfx942")
    release = ReleaseFacts("demo.device", "demo_device_", {}, (), ADVICE, NO_SYS_PATH)
    for data, reason in (
        (CONTAINERS["compressed"], "compressed"),
        (patched(plain, 999, b"x"), "clang"),
    ):
        assert reason in why_inseparable(scan.parse(Span.of_bytes(data)))
        with pytest.raises(ValueError, match="cannot have the labels"):
            Joiner(host, "a", [(separate("a", [data]), [None, "b", "c"])], release)
    with pytest.raises(ValueError, match="not a valid pack label"):
        Joiner(host, "a", [(separate("a", [plain]), [None, "b", "../c"])], release)
