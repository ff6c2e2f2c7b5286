"""A library is left unedited if the input holds a checksum or signature of it."""

import base64
import gzip
import hashlib
import zlib
from pathlib import Path

import pytest
from support.synthetic import code, patched
from support.wheels import fixture, make_wheel

import wheelslim

LIBRARY, NAME = fixture("host.so"), "demo/libcore.so"


def digest(algorithm="sha256"):
    return hashlib.new(algorithm, LIBRARY).digest()


HOLDERS = {
    "demo/a.txt": digest().hex().encode() + b"  libcore.so\n",
    "demo/b.json": b'{"x": "%s"}' % digest("md5").hex().upper().encode(),
    "demo/c.py": b"EXPECTED = '%s'" % digest("sha1").hex().encode(),
    "demo/d.toml": b"h = '%s'" % base64.b64encode(digest("sha512")),
    "demo/e.bin": code("noise", 1001) + digest() + code("more"),
    "demo/f.html": b"sha384-" + base64.b64encode(digest("sha384")),
    "demo/g.py": b"blake2b = '%s'" % digest("blake2b").hex().encode(),
    "demo/manifest.json.gz": gzip.compress(b'{"sha384": "%s"}' % digest("sha384").hex().encode()),
    "demo/damaged.gz": b"\x1f\x8b\x08" + bytes(7) + b"\xff" + digest(),
    "demo/across.bin": bytes(2**20 - 30) + digest().hex().encode(),
    "demo/v-1.dist-info/RECORD": b"l.so,sha256=" + base64.urlsafe_b64encode(digest())[:-1],
    **dict.fromkeys(
        (
            "demo/.libcore.so.hmac",
            "demo/fipscheck/libcore.so.hmac",
            "demo/libcore.chk",
            "demo/libcore.so.SHA256SUM",
            "demo/libcore.so.md5",
            "demo/libcore.so.sig",
            "demo/libcore.so.asc",
        ),
        b"keyed, so that nobody can tell",
    ),
    "etc/core.cnf": b"[module]\nmac = " + b":".join([b"AB"] * 32),
    "etc/trust.json": b'{"file": "libcore.so", "signature": "%s"}' % base64.b64encode(bytes(64)),
    "demo/SHA256SUMS": b"0000 *./libcore.so\r\n",
    "checksums.txt": b"CRC32 (demo/libcore.so) = 1234\n",
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_library_is_left_alone_and_the_file_with_its_checksum_is_named(slim, holder):
    other = fixture("host_zdebug.so")
    result = slim({NAME: LIBRARY, "demo/other.so": other, holder: HOLDERS[holder]})
    assert result.after[NAME] == LIBRARY
    assert result.after["demo/other.so"] != other
    # A compressed file has a warning of its own, since GPU code is not sought in it.
    (warning,) = (text for text in result.report.warnings if "compressed file" not in text)
    assert all(word in warning for word in (NAME, holder, "--ignore-checksums"))


def test_a_digest_compiled_into_another_library(slim):
    checker = fixture("plain.so")
    checker = patched(checker, checker.index(b"__cudaRegisterFatBinaryEnd") + 3, digest())
    result = slim({NAME: LIBRARY, "demo/checker.so": checker})
    assert result.after[NAME] == LIBRARY
    assert "demo/checker.so holds its digest" in result.report.left_alone[NAME]


def test_ignore_checksums_edits_the_library_and_warns(slim):
    result = slim({NAME: LIBRARY, "demo/a.txt": HOLDERS["demo/a.txt"]}, ignore_checksums=True)
    assert result.after[NAME] != LIBRARY
    assert result.report.warnings == (f"{NAME} was edited, although demo/a.txt holds its digest",)


@pytest.mark.parametrize("sbom", ["demo-1.0.dist-info/sboms/x.json", "demo/third.spdx.json"])
def test_a_digest_in_an_sbom_stays_true(slim, sbom):
    result = slim({NAME: LIBRARY, sbom: HOLDERS["demo/a.txt"]})
    assert result.after[NAME] == LIBRARY
    (warning,) = result.report.warnings
    assert sbom in warning


@pytest.mark.parametrize("neighbour", [".libcore.so.hmac", "libcore.so.sig", "SHA256SUMS"])
def test_one_library_heeds_a_checksum_beside_it(shared_lief, neighbour):
    library = Path("libcore.so")
    library.write_bytes(LIBRARY)
    Path(neighbour).write_bytes(HOLDERS["demo/a.txt"])
    (warning,) = wheelslim.repair(library, in_place=True).warnings
    assert neighbour in warning
    assert library.read_bytes() == LIBRARY
    assert wheelslim.repair(library, in_place=True, ignore_checksums=True).changed


@pytest.mark.parametrize("name", ["demo/hashes.py", "demo/libother.so.sha256", "demo/README"])
def test_a_mere_mention_of_a_library_is_not_a_checksum(slim, name):
    result = slim({NAME: LIBRARY, name: b"libcore.so " + digest().hex()[:-1].encode() + b"!"})
    assert result.after[NAME] != LIBRARY
    assert result.report.warnings == ()


@pytest.mark.parametrize(("octets", "left"), [(32, True), (6, False)])
def test_a_keyed_mac_is_told_from_a_network_address(slim, octets, left):
    result = slim({NAME: LIBRARY, "demo/any.ini": b"mac = " + b":".join([b"AB"] * octets)})
    assert (result.after[NAME] == LIBRARY) == left


def test_the_target_of_a_debug_link(slim):
    link = b"libcore.so.debug\0\0\0\0" + zlib.crc32(LIBRARY).to_bytes(4, "little")
    linker = fixture("plain.so").replace(b".note.gnu.build-id\0", b".gnu_debuglink\0\0\0\0\0")
    linker = patched(linker, linker.index(b"\4\0\0\0\x14\0\0\0\3\0\0\0GNU"), link)
    result = slim({NAME: linker, "demo/.debug/libcore.so.debug": LIBRARY}, exclude="libcore.so")
    assert result.after["demo/.debug/libcore.so.debug"] == LIBRARY
    assert f"the separate debug file of {NAME}" in result.report.warnings[0]


@pytest.mark.parametrize(
    ("strings", "left"),
    [
        (b"OSSL_provider_init\0module-mac\0", True),
        (b"BORINGSSL_integrity_test\0", True),
        (b"OSSL_provider_init\0", False),  # libcrypto looks providers up by this name
    ],
)
def test_a_library_that_tests_itself(slim, strings, left):
    library = patched(LIBRARY, LIBRARY.index(b"_ITM_deregisterTMCloneTable"), strings)
    result = slim({NAME: library})
    assert (result.after[NAME] == library) == left
    assert any("tests its own bytes" in text for text in result.report.warnings) == left


@pytest.mark.parametrize(
    ("name", "platform", "edited"),
    [
        ("aarch64.so", "manylinux_2_28_x86_64", False),
        ("host32.so", "linux_x86_64", False),
        ("host.so", "manylinux2014_aarch64.musllinux_1_2_aarch64", False),
        ("host.so", "macosx_11_0_x86_64", False),
        ("host32.so", "any", False),
        ("host32.so", "manylinux2014_i686", True),
        ("host.so", "any", True),
    ],
)
def test_a_file_for_another_machine_is_data(slim, tmp_path, name, platform, edited):
    result = slim(make_wheel(tmp_path, {name: fixture(name)}, tag=f"py3-none-{platform}"))
    assert (result.after[name] != fixture(name)) == edited
    assert ("another machine" in result.report.left_alone.get(name, "")) != edited
