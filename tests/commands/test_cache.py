import random
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zstandard
from support.synthetic import fatbin_of
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim.cli import main
from wheelslim.commands.caching import open_cache
from wheelslim.formats import codecs
from wheelslim.formats.cuda import fatbin, recode
from wheelslim.packages.wheel import deflater
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packing.model import Content
from wheelslim.support import cache
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Invocation, open_workspace

pytestmark = pytest.mark.usefixtures("shared_lief")

NAMES = ("lineinfo.so", "cuda12.so", "zstd.so", "hip_compressed.so")


@pytest.fixture
def wheel():
    return make_wheel(Path("dist"), {f"demo/{name}": fixture(name) for name in NAMES})


@pytest.fixture
def work(monkeypatch):
    """The names of the slow steps that ran."""
    done = []

    def count(module, name, counts=lambda *given: True):
        real = getattr(module, name)

        def counted(*given, **named):
            done.extend([name] * counts(*given))
            return real(*given, **named)

        monkeypatch.setattr(module, name, counted)

    count(recode, "choose")
    count(codecs, "encode_zstd")
    count(deflater, "deflated", lambda content, *_: len(content) >= 2**14)
    return done


def repaired(wheel, **options):
    report = wheelslim.repair(wheel, **options)
    return Path(report.output).read_bytes(), report


def entries():
    return sorted(Path("cache").glob("*/*"))


@pytest.mark.parametrize("options", [{}, {"effort": "max"}, {"arch": "H100,gfx90a"}], ids=str)
def test_a_second_run_encodes_nothing_and_gives_the_same(wheel, work, options):
    repaired(wheel, cache_dir="cache", strip="none")  # whose entries must not be taken
    plain = repaired(wheel, **options)
    assert set(work) == {"choose", "encode_zstd", "deflated"}
    assert repaired(wheel, cache_dir="cache", **options) == plain
    work.clear()
    assert repaired(wheel, cache_dir="cache", **options) == plain
    assert work == []


def test_equal_slices_are_encoded_once_in_a_command(work):
    library = fixture("lineinfo.so")
    wheelslim.repair(make_wheel(Path("one"), {"a.so": library}))
    once = work.count("choose")
    wheels = [
        make_wheel(Path("dist"), {"a.so": library, "b.so": library + b"\0"}, tag=f"py3{n}-none-any")
        for n in range(2)
    ]
    # In turn, since wheels that overlap may both begin a slice before either has stored it.
    assert main(["repair", "-j", "1", *map(str, wheels)]) == 0
    assert work.count("choose") == 2 * once > 0


def test_equal_device_code_is_deflated_once_at_any_offset(monkeypatch, work):
    monkeypatch.setattr(deflater, "CHUNK_SIZE", 2**14)
    shared = fatbin.MAGIC + random.Random(0).randbytes(10 * 2**14 - len(fatbin.MAGIC))
    invocation = Invocation()
    with open_workspace(invocation, open_cache(invocation, Path("cache"))) as workspace:
        for before in (b"one build", b"another one's host code"):
            content = Content.of(Span.of_bytes(before + shared))
            stream = Deflater().deflate([content], 7, workspace)[content]
            assert zlib.decompress(stream.read(), -15) == before + shared
    assert work == ["deflated"] * 10


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data, other: other,
    ],
    ids=["emptied", "cut", "flipped", "swapped"],
)
def test_a_damaged_entry_is_a_miss(wheel, damage):
    expected = repaired(wheel, cache_dir="cache")
    contents = [path.read_bytes() for path in entries()]
    for number, path in enumerate(entries()):
        path.write_bytes(damage(contents[number], contents[number - 1]))
    assert repaired(wheel, cache_dir="cache") == expected
    assert [path.read_bytes() for path in entries()] == contents


def test_verification_catches_a_forged_entry(wheel, monkeypatch):
    def forged(slice_, content, encoding, real=recode.strip):
        stripped = real(slice_, content, encoding)
        return stripped._replace(content=stripped.content[::-1], changed=True)

    with monkeypatch.context() as patch:
        patch.setattr(recode, "strip", forged)
        with pytest.raises(wheelslim.VerificationError):
            wheelslim.repair(wheel, cache_dir="cache")
    with pytest.raises(wheelslim.VerificationError, match=r"content of a .* changed"):
        wheelslim.repair(wheel, cache_dir="cache")


def test_another_version_of_an_encoder_takes_no_entry(monkeypatch):
    def opened():
        return open_cache(Invocation(), Path("cache"))

    opened().put(b"key", [b"value"])
    assert opened().get(b"key", Scratch(Path())).read() == b"value"
    monkeypatch.setattr(zstandard, "ZSTD_VERSION", (9, 9, 9))
    assert opened().get(b"key", Scratch(Path())) is None


def test_it_is_trimmed_once_for_all_inputs(monkeypatch):
    trimmed, names = [], [f"{number}.fatbin" for number in range(3)]
    for number, name in enumerate(names):
        Path(name).write_bytes(fatbin_of("sm_80", size=4000 + number))
    monkeypatch.setattr(cache, "_trim", trimmed.append)
    assert main(["repair", "--in-place", "--cache-dir", "cache", *names]) == 0
    assert trimmed == [Path("cache/wheelslim")]


def test_it_stays_within_its_limit_and_deletes_only_its_own(wheel, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 40_000)
    foreign = Path("cache/wheelslim/notes.txt")
    foreign.parent.mkdir(parents=True)
    foreign.write_text("mine")
    assert repaired(wheel, cache_dir="cache") == repaired(wheel)
    assert 1000 < sum(path.stat().st_size for path in entries()) <= 40_004
    assert foreign.exists()


def test_runs_share_a_folder_that_is_deleted_under_them():
    def run(number):
        with cache.trimmed_afterwards(Path("cache"), b"salt") as store:
            found = set()
            for _ in range(100):
                store.put(b"key", [b"value" * 1000])
                found.add(entry.read() if (entry := store.get(b"key", Scratch(Path()))) else None)
            if not number:
                shutil.rmtree("cache/wheelslim", ignore_errors=True)
                store.put(b"key", [b"value" * 1000])
        return found

    with ThreadPoolExecutor(3) as pool:
        assert set().union(*pool.map(run, [2, 1, 0])) - {None} == {b"value" * 1000}


def test_a_folder_that_cannot_be_made_is_named(wheel):
    with pytest.raises(wheelslim.WheelslimError, match=r"--cache-dir .*whl cannot be used"):
        wheelslim.repair(wheel, cache_dir=wheel)
