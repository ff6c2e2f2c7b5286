"""The wheel level, on outputs that no writer made."""

import itertools
import struct
import threading
import zipfile
from pathlib import Path

import pytest
from support.edits import sm, without
from support.synthetic import code, fatbin_of, flipped, patched
from support.wheels import make_wheel

from wheelslim import VerificationError
from wheelslim.support.spans import Span, write_file
from wheelslim.support.workers import Workers
from wheelslim.verify.libraries import LibraryVerifier
from wheelslim.verify.request import InputWheel, LibraryRequest, WheelRequest
from wheelslim.verify.verifier import Verifier

FATBIN = fatbin_of("sm_75", "sm_80")
FILES = {"demo/a.fatbin": FATBIN, "demo/a.py": b"a = 1\n"}


def verifier_of(wheel, unpacked=None):
    paths = (Path(f"scratch{number}") for number in itertools.count())
    source = InputWheel(wheel.name, Span.of_file(wheel), unpacked or {})
    return Verifier(source, Workers(4), lambda: next(paths))


def verify(files, unpacked=None, **request):
    output = make_wheel("out", files)
    verifier = verifier_of(make_wheel("in", FILES), unpacked)
    return verifier.verify(output, WheelRequest(output.name, **request))


def test_members_come_and_go_only_as_the_request_says():
    files = {"demo/a.fatbin": FATBIN, "new.txt": b"new"}
    asked = {"removed": frozenset({"demo/a.py"}), "written": {"new.txt": b"new"}}
    assert verify(files, **asked).members == 5
    for change, message in (
        ({"removed": frozenset()}, r"a\.py: .*missing"),
        ({"written": {}}, r"new\.txt: .*not in the input"),
        ({"written": {"new.txt": b"old"}}, r"new\.txt: .*content changed"),
    ):
        with pytest.raises(VerificationError, match=message):
            verify(files, **asked | change)
    with pytest.raises(VerificationError, match="was to be removed"):
        verify(FILES, removed=asked["removed"])


def test_only_listed_libraries_change():
    files = FILES | {"demo/a.fatbin": without(FATBIN, "sm_75")}
    proof = verify(files, libraries={"demo/a.fatbin": LibraryRequest(arch=sm(80))})
    assert (proof.libraries, proof.fatbins, proof.slices) == (1, 1, 1)
    with pytest.raises(VerificationError, match="content changed"):
        verify(files)


def verify_with_built(zipped, built):
    name = "demo/a.fatbin"
    return verify(
        FILES | {name: zipped},
        libraries={name: LibraryRequest(arch=sm(80))},
        built={name: write_file(Path("built"), [built])},
    )


def test_what_counts_is_the_library_in_the_zip_and_not_the_one_that_was_built():
    sound = without(FATBIN, "sm_75")
    damaged = flipped(sound, len(sound.rstrip(b"\0")) - 1)
    assert verify_with_built(zipped=sound, built=damaged).slices == 1
    assert verify_with_built(zipped=FATBIN, built=sound).slices == 2
    for built in (sound, damaged):
        with pytest.raises(VerificationError, match="content of a sm_80 slice changed"):
            verify_with_built(zipped=damaged, built=built)


def test_a_library_that_is_zipped_as_it_was_built_is_proved_once(monkeypatch):
    proved, real = [], LibraryVerifier.verify

    def counted(self, edits, neighbours):
        proved.extend(edit.new.source.path.name for edit in edits)
        return real(self, edits, neighbours)

    monkeypatch.setattr(LibraryVerifier, "verify", counted)
    sound = without(FATBIN, "sm_75")
    assert verify_with_built(sound, sound).slices == 1
    assert proved == ["built"]


def test_an_early_proof_counts_only_for_the_same_bytes_and_the_same_request():
    name, sound = "demo/a.fatbin", without(FATBIN, "sm_75")
    verifier, built = verifier_of(make_wheel("in", FILES)), write_file(Path("built"), [sound])

    def request(arch):
        return WheelRequest(output.name, {name: LibraryRequest(arch=arch)}, built={name: built})

    output = make_wheel("out", FILES | {name: sound})
    verifier.prove_built(request(sm(80)))
    assert verifier.verify(output, request(sm(80))).slices == 1
    with pytest.raises(VerificationError, match=r"7\.5"):
        verifier.verify(output, request(sm(75)))
    damaged = make_wheel("damaged", FILES | {name: flipped(sound, len(sound.rstrip(b"\0")) - 1)})
    with pytest.raises(VerificationError, match="content of a sm_80 slice changed"):
        verifier.verify(damaged, request(sm(80)))


def test_an_unpacked_original_is_held_against_the_input():
    other = flipped(FATBIN, len(FATBIN) - 1)
    unpacked = {"demo/a.fatbin": write_file(Path("unpacked"), [other])}
    files = FILES | {"demo/a.fatbin": other}
    with pytest.raises(VerificationError, match="not what the input holds"):
        verify(files, unpacked, libraries={"demo/a.fatbin": LibraryRequest()})


@pytest.mark.parametrize("name", ["demo-1.0-py3-none-any.whl", "demo-1.0.whl"])
def test_the_file_name_keeps_its_tags(name):
    wheel = make_wheel("in", FILES)
    with pytest.raises(VerificationError, match=r"tags|not the name"):
        verifier_of(wheel).verify(wheel, WheelRequest(name))


ZIP_DAMAGE = {
    "bytes before": lambda data: b"junk" + data,
    "bytes after": lambda data: data + b"junk",
    "data descriptor": lambda data: patched(data, 6, b"\x08"),
    "local CRC": lambda data: flipped(data, 14),
    "local size": lambda data: flipped(data, 22),
    "local name": lambda data: flipped(data, 31),
    "count": lambda data: patched(data, len(data) - 12, struct.pack("<H", 9)),
}


@pytest.mark.parametrize("kind", ZIP_DAMAGE)
def test_zips_that_pypi_refuses(kind):
    wheel = make_wheel("in", FILES)
    Path("out").write_bytes(ZIP_DAMAGE[kind](wheel.read_bytes()))
    with pytest.raises(VerificationError, match="PyPI would refuse"):
        verifier_of(wheel).verify(Path("out"), WheelRequest(wheel.name))


def test_no_two_threads_read_through_one_zipfile(monkeypatch):
    wheel = make_wheel("in", {f"demo/{number}": bytes(2**22) + code(number) for number in range(4)})
    together, used, real = threading.Barrier(4, timeout=30), [], zipfile.ZipFile.open

    def open_together(archive, row):
        if row.filename.startswith("demo/"):
            used.append(archive)
            together.wait()
        return real(archive, row)

    monkeypatch.setattr(zipfile.ZipFile, "open", open_together)
    verifier_of(wheel).verify(wheel, WheelRequest(wheel.name))
    assert len(set(map(id, used))) == 4
