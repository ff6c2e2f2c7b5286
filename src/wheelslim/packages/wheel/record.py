"""RECORD: read it forgivingly, compare it with the members, and write it strictly."""

from __future__ import annotations

import base64
import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from wheelslim.packages.wheel.archive import Archive

_ALGORITHMS = (
    "sha256",
    "sha384",
    "sha512",
    "sha3_256",
    "sha3_384",
    "sha3_512",
    "blake2b",
    "blake2s",
)
_LONGEST_LINE = 2**18  # a zip name has at most 65,535 bytes, or twice that once quoted
_SPARE_ROWS = 10_000  # rows that are read beyond two for each member
_SHOWN_NAME = 300  # characters kept of a name that is no member's


class Audit(NamedTuple):
    problems: dict[str, str]  # by member
    untidy: bool  # right, but in a form that strict readers refuse


def signatures(dist_info: str) -> tuple[str, str]:
    return f"{dist_info}/RECORD.jws", f"{dist_info}/RECORD.p7s"


def _encode(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def hash_field(sha256: bytes) -> str:
    """A digest as a row of RECORD spells it."""
    return f"sha256={_encode(sha256)}"


def write_record(record_name: str, files: Iterable[tuple[str, bytes, int]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows((name, hash_field(digest), size) for name, digest, size in files)
    writer.writerow((record_name, "", ""))
    return text.getvalue().encode()


class _UnreadableError(Exception):
    """Says what is wrong with RECORD as a whole."""


def audit(archive: Archive, digests: Mapping[str, bytes]) -> Audit:
    """Compare RECORD with the members, whose SHA-256 `digests` are known."""
    if archive.record_name not in archive.members:
        return Audit({archive.record_name: "is missing"}, False)
    try:
        return _audit_rows(archive, digests)
    except (UnicodeDecodeError, csv.Error):
        return Audit({archive.record_name: "is not UTF-8 CSV"}, False)
    except _UnreadableError as error:
        return Audit({archive.record_name: str(error)}, False)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The lines that hold text, and one empty line for each chunk that has blank ones."""
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        # A final CR waits for the next chunk, which may start with its LF.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        whole, rest = text[:end], text[end:]
        lines = [b""] if whole.isspace() else whole.splitlines()
        filled = list(filter(bytes.strip, lines))
        if max(map(len, (rest, *filled))) > _LONGEST_LINE:
            raise _UnreadableError("has a line that is longer than any name")
        yield from filled
        if len(filled) < len(lines):
            yield b""
    if rest:
        yield rest


def _audit_rows(archive: Archive, digests: Mapping[str, bytes]) -> Audit:
    record_name = archive.record_name
    exempt = {record_name, *signatures(archive.dist_info)}
    problems, listed, untidy = {}, set(), False
    for number, line in enumerate(_lines(archive.chunks(record_name))):
        if number > 2 * len(digests) + _SPARE_ROWS:
            raise _UnreadableError("has far more rows than the wheel has members")
        if not number and line.startswith(codecs.BOM_UTF8):
            line, untidy = line.removeprefix(codecs.BOM_UTF8), True
        # No member's name holds a line break, so each line is a row by itself.
        (row,) = csv.reader([line.decode()])
        if not "".join(row).strip():
            untidy = True
            continue
        name = row[0]
        if name not in digests:
            # Some Windows tools write backslashes, which PyPI and installers read as slashes.
            name, untidy = name.replace("\\", "/"), True
            name = name if name in digests else name[:_SHOWN_NAME]
        if len(row) != 3:
            problems[name] = "has a malformed row"
        elif name in listed:
            problems[name] = "is listed twice"
        elif name not in digests:
            problems[name] = "is listed but absent" if name[-1:] != "/" else "is a listed folder"
        elif name in exempt:
            untidy |= name != record_name or row[1:] != ["", ""]
        else:
            hash_, size = row[1].strip().rstrip("="), row[2].strip()
            untidy |= [hash_, size] != row[1:]
            if problem := _compare(archive, name, digests[name], hash_, size):
                problems[name] = problem
        listed.add(name)
    accounted = listed | exempt
    problems |= {name: "is not listed" for name in digests if name not in accounted}
    return Audit(problems, untidy or record_name not in listed)


def _compare(archive: Archive, name: str, sha256: bytes, hash_: str, size: str) -> str:
    algorithm, _, value = hash_.partition("=")
    if algorithm not in _ALGORITHMS:
        return "has no strong hash"
    if value != _encode(sha256 if algorithm == "sha256" else archive.digest(name, algorithm)):
        return "has a wrong hash"
    return "" if size == str(archive.members[name].size) else "has a wrong size"
