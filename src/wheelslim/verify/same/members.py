"""Check an output wheel's zip structure, its list of members and its RECORD."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import stat
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support import pypi_zip
from wheelslim.support.spans import Span
from wheelslim.support.zip_records import UTF8_FLAG
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.same.naming import OutputNames

# These files sign the input's RECORD, so the output may drop them.
SIGNATURES = ("RECORD.jws", "RECORD.p7s")
_STRONG_HASHES = {"sha256", "sha384", "sha512", "blake2b", "blake2s"}
_STRONG_HASHES |= {"sha3_256", "sha3_384", "sha3_512"}
_BATCH_BYTES = 4 * 2**20
_UNIX = 3  # installers apply a member's mode only if the zip says that it was made on Unix
_NEW_MODES = (stat.S_IFREG | 0o644, stat.S_IFREG | 0o755)
_ENCRYPTED_OR_PATCHED = 0x61  # bits of a zip entry's flags


class RecordHash(NamedTuple):
    """The hash that RECORD lists for a member."""

    algorithm: str
    value: str


def check_zip(wheel: Zip, original: Zip | None = None) -> None:
    """Check that PyPI and installers would accept the zip structure of `wheel`.

    PyPI's limit on the compression ratio is waived if `original` already exceeded it.
    """
    for member, rule in pypi_zip.zip_violations(wheel.data):
        raise VerificationError(f"PyPI would refuse the output wheel: {rule}", member=member)
    for name, row in wheel.members.items():
        lacks_utf8_flag = not name.isascii() and not row.flag_bits & UTF8_FLAG
        if row.flag_bits & _ENCRYPTED_OR_PATCHED or lacks_utf8_flag:
            message = "this member has wrong zip flags, so installers would misread it"
            raise VerificationError(message, member=name)
    if _is_bomb(wheel) and not (original and _is_bomb(original)):
        raise VerificationError(
            "the output wheel is so highly compressed that PyPI would refuse it as a zip bomb"
        )


def _is_bomb(wheel: Zip) -> bool:
    unpacked_size = sum(row.file_size for row in wheel.rows)
    return bool(pypi_zip.bomb_shortfall(len(wheel.data), unpacked_size))


def check_listing(
    old: Zip, new: Zip, naming: OutputNames, added: Collection[str]
) -> dict[str, str]:
    """Check the output's member names and modes. Return a map from input name to output name.

    The output may gain only RECORD and the members in `added`. If the output lacks a file of the
    input, that file is left out of the map. The caller must check that its removal was allowed.
    """
    expected = dict.fromkeys([*old.members, *added, f"{naming.old_dist_info}/RECORD"])
    names = {}
    for name in expected:
        path = naming.path(name)
        if path not in new.members:
            if name in old.members and not name.endswith("/"):
                continue
            message = "the output wheel should contain this file or folder, but does not"
            raise VerificationError(message, member=path)
        if name not in old.members:
            check_new_member(new, path)
        elif _mode(old.members[name]) != _mode(new.members[path]):
            raise VerificationError("this member's file mode changed", member=path)
        names[name] = path
    if unexpected := new.members.keys() - names.values():
        message = "this member is in the output, but was not in the input"
        raise VerificationError(message, member=min(unexpected))
    return names


def check_new_member(wheel: Zip, name: str) -> None:
    """Check that an added member is a regular file with mode 644 or 755 and a safe path."""
    system, attributes = _mode(wheel.members[name])
    if system != _UNIX or attributes >> 16 not in _NEW_MODES:
        message = "this new member is not a regular file with mode 644 or 755"
        raise VerificationError(message, member=name)
    if "\\" in name or any(part in ("", ".", "..") for part in name.split("/")):
        message = "this new member's path has a backslash, or an empty, '.' or '..' component"
        raise VerificationError(message, member=name)


def check_streams(wheel: Zip, exempt: Collection[str] = ()) -> None:
    """Check that each member's deflate stream ends exactly where its compressed data ends.

    uv refuses a wheel otherwise. Only the members that were already read from `wheel` are checked.
    """
    if broken := wheel.unended.difference(exempt):
        message = "this member's deflate stream does not end where its compressed data ends"
        raise VerificationError(message, member=min(broken))


def _mode(row: zipfile.ZipInfo) -> tuple[int, int]:
    return row.create_system, row.external_attr


def read_record(wheel: Zip, dist_info: str) -> dict[str, RecordHash]:
    """Return the hashes in RECORD, after checking that it lists each file once, with its size."""
    record = f"{dist_info}/RECORD"
    unlisted = {name for name in wheel.members if not name.endswith("/")}
    unlisted -= {f"{dist_info}/{name}" for name in SIGNATURES}
    hashes = {}
    for name, hash_, size in csv.reader(io.StringIO(wheel.read(record).decode(), newline="")):
        if name not in wheel.members:
            name = name.replace("\\", "/")  # as PyPI reads it
        if name not in unlisted:
            message = "RECORD lists this path twice, or the wheel has no file with this path"
            raise VerificationError(message, member=name)
        unlisted.remove(name)
        expected_size = "" if name == record else str(wheel.members[name].file_size)
        if size != expected_size:
            raise VerificationError("RECORD lists the wrong size for this member", member=name)
        if name == record:
            continue
        algorithm, _, value = hash_.partition("=")
        if algorithm not in _STRONG_HASHES:
            message = "RECORD lists no SHA-256 or stronger hash for this member"
            raise VerificationError(message, member=name)
        hashes[name] = RecordHash(algorithm, value)
    if unlisted:
        raise VerificationError("RECORD does not list this member", member=min(unlisted))
    return hashes


def read_member(
    wheel: Zip,
    name: str,
    record_hash: RecordHash | None,
    copy_to: Path | None = None,
    expected: Span | None = None,
) -> bytes:
    """Decompress a member, check it against its hash in RECORD, and return its SHA-256 digest.

    With `copy_to`, also write the content to that file. With `expected`, also check that the
    content is exactly those bytes.
    """
    chunks = wheel.chunks(name)
    if expected is not None:
        chunks = _compared(chunks, expected)
    algorithms = {"sha256"}
    if record_hash:
        algorithms.add(record_hash.algorithm)
    digests = {algorithm: hashlib.new(algorithm) for algorithm in algorithms}
    with copy_to.open("wb") if copy_to else nullcontext() as copy:
        for chunk in chunks:
            for digest in digests.values():
                digest.update(chunk)
            if copy:
                copy.write(chunk)
    if record_hash:
        actual = base64.urlsafe_b64encode(digests[record_hash.algorithm].digest()).rstrip(b"=")
        if actual.decode() != record_hash.value:
            raise VerificationError("RECORD lists the wrong hash for this member", member=name)
    return digests["sha256"].digest()


def _compared(chunks: Iterable[bytes], expected: Span) -> Iterator[bytes]:
    """Yield each chunk, and raise at the end if the chunks together differ from `expected`."""
    position = 0
    is_equal = True
    for chunk in chunks:
        if is_equal and chunk != expected.peek(position, len(chunk)):
            is_equal = False
        position += len(chunk)
        yield chunk
    if not is_equal or position != len(expected):
        raise VerificationError("the library in the zip differs from the one that wheelslim wrote")


def has_same_compressed_bytes(old: Zip, old_name: str, new: Zip, new_name: str) -> bool:
    """Return whether a member's compressed bytes were copied unchanged from `old` to `new`."""
    before = old.members[old_name]
    after = new.members[new_name]
    return (
        before.compress_type == after.compress_type
        and before.compress_size == after.compress_size
        and before.file_size == after.file_size
        and old.zipped(before).equals(new.zipped(after))
    )


def in_batches(names: Iterable[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Yield the names in batches of 4 MiB or more, so that small members share a worker task."""
    batch = []
    total = 0
    for name in sorted(names, key=lambda name: sizes[name]):
        batch.append(name)
        total += sizes[name]
        if total >= _BATCH_BYTES:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch
