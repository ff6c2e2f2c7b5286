"""RECORD: read it forgivingly, compare it with the members, and write it strictly."""

from __future__ import annotations

import base64
import csv
import io
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wheelslim.wheel.archive import Archive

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


class Audit(NamedTuple):
    problems: dict[str, str]  # by member
    untidy: bool  # right, but in a form that strict readers refuse


def signatures(dist_info: str) -> tuple[str, str]:
    return f"{dist_info}/RECORD.jws", f"{dist_info}/RECORD.p7s"


def _encode(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def write_record(record_name: str, files: Iterable[tuple[str, bytes, int]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows((name, f"sha256={_encode(digest)}", size) for name, digest, size in files)
    writer.writerow((record_name, "", ""))
    return text.getvalue().encode()


def audit(archive: Archive, digests: Mapping[str, bytes]) -> Audit:
    """Compare RECORD with the members, whose SHA-256 `digests` are known."""
    record_name = archive.record_name
    if record_name not in archive.members:
        return Audit({record_name: "is missing"}, False)
    content = archive.read(record_name)
    try:
        rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    except (UnicodeDecodeError, csv.Error):
        return Audit({record_name: "is not UTF-8 CSV"}, False)
    untidy = content.startswith(b"\xef\xbb\xbf")
    exempt = {record_name, *signatures(archive.dist_info)}
    problems, listed = {}, set()
    for row in rows:
        if not "".join(row).strip():
            untidy = True
            continue
        name = row[0]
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
