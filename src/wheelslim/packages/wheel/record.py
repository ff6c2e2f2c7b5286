"""Check a wheel's RECORD against its members, and write a new RECORD.

Reading tolerates harmless quirks, such as blank lines. Writing produces only the strict form.
"""

from __future__ import annotations

import base64
import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from wheelslim.packages.wheel.archive import Archive

_STRONG_ALGORITHMS = (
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
_SPARE_ROWS = 10_000  # reading stops after two rows for each member, plus this many
_LONGEST_SHOWN_NAME = 300  # a listed name that matches no member is cut to this many characters


class Audit(NamedTuple):
    """The result of checking RECORD against the members of its wheel."""

    problems: dict[str, str]  # by member name, a phrase such as "has a wrong hash"
    untidy: bool  # True if RECORD has a quirk, such as a blank line, that strict readers refuse


def signatures(dist_info: str) -> tuple[str, str]:
    """Return the names that the signature files of RECORD would have in this .dist-info folder."""
    return f"{dist_info}/RECORD.jws", f"{dist_info}/RECORD.p7s"


def _encode(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def hash_field(sha256: bytes) -> str:
    """Return a SHA-256 digest in the form that RECORD uses: "sha256=" and unpadded base64."""
    return f"sha256={_encode(sha256)}"


def write_record(record_name: str, files: Iterable[tuple[str, bytes, int]]) -> bytes:
    """Return a RECORD that lists `files`, each as (name, SHA-256 digest, size), and then itself."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows((name, hash_field(digest), size) for name, digest, size in files)
    writer.writerow((record_name, "", ""))
    return text.getvalue().encode()


class _UnreadableError(Exception):
    """Raised when RECORD cannot be read at all.

    The message continues a sentence that starts with the file's name, such as "RECORD has ...".
    """


def audit(archive: Archive, digests: Mapping[str, bytes]) -> Audit:
    """Check a wheel's RECORD against its members, given the SHA-256 digest of each member."""
    if archive.record_name not in archive.members:
        return Audit({archive.record_name: "is missing"}, False)
    try:
        return _Auditor(archive, digests).run()
    except (UnicodeDecodeError, csv.Error):
        return Audit({archive.record_name: "is not UTF-8 CSV"}, False)
    except _UnreadableError as error:
        return Audit({archive.record_name: str(error)}, False)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the non-blank lines of a file that arrives in chunks.

    All the blank lines of a chunk are reported as a single empty line. The caller thus learns that
    there are some, without spending time on each.
    """
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        # A final CR waits for the next chunk, which may start with its LF.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        complete = text[:end]
        rest = text[end:]
        lines = [b""] if complete.isspace() else complete.splitlines()
        filled = list(filter(bytes.strip, lines))
        if max(map(len, (rest, *filled))) > _LONGEST_LINE:
            raise _UnreadableError("has a line that is longer than any name in a zip file can be")
        yield from filled
        if len(filled) < len(lines):
            yield b""
    if rest:
        yield rest


class _Auditor:
    """A checker that reads the rows of a RECORD once, and collects their faults."""

    def __init__(self, archive: Archive, digests: Mapping[str, bytes]) -> None:
        self._archive = archive
        self._digests = digests
        self._unhashed = {archive.record_name, *signatures(archive.dist_info)}
        self._listed: set[str] = set()
        self._untidy = False

    def run(self) -> Audit:
        """Check each row, and then that every member has a row."""
        problems = {}
        for row in self._rows():
            name = self._member_name(row[0])
            if problem := self._check_row(name, row):
                problems[name] = problem
            self._listed.add(name)
        for name in self._digests:
            if name not in self._listed and name not in self._unhashed:
                problems[name] = "is not listed"
        lists_itself = self._archive.record_name in self._listed
        return Audit(problems, self._untidy or not lists_itself)

    def _rows(self) -> Iterator[list[str]]:
        """Yield the fields of each row that is not blank."""
        most_rows = 2 * len(self._digests) + _SPARE_ROWS
        for number, line in enumerate(_lines(self._archive.chunks(self._archive.record_name))):
            if number > most_rows:
                raise _UnreadableError("has far more rows than the wheel has members")
            if number == 0 and line.startswith(codecs.BOM_UTF8):
                line = line.removeprefix(codecs.BOM_UTF8)
                self._untidy = True
            # No member's name holds a line break, so each line is a row by itself.
            (row,) = csv.reader([line.decode()])
            if "".join(row).strip():
                yield row
            else:
                self._untidy = True

    def _member_name(self, listed_name: str) -> str:
        """Return the member that RECORD lists as `listed_name`, reading backslashes as slashes.

        If the wheel has no such member, return the listed name, shortened for use in a message.
        """
        if listed_name in self._digests:
            return listed_name
        self._untidy = True
        # Some Windows tools write backslashes, which PyPI and installers read as slashes.
        name = listed_name.replace("\\", "/")
        return name if name in self._digests else name[:_LONGEST_SHOWN_NAME]

    def _check_row(self, name: str, row: list[str]) -> str:
        """Return what is wrong with the row for the member `name`, or "" if the row is right."""
        if len(row) != 3:
            return "has a malformed row"
        if name in self._listed:
            return "is listed twice"
        if name not in self._digests:
            return "is a listed folder" if name.endswith("/") else "is listed but absent"
        _, listed_hash, listed_size = row
        if name in self._unhashed:
            # In the strict form, RECORD lists itself with empty fields, and omits its signatures.
            if name != self._archive.record_name or listed_hash or listed_size:
                self._untidy = True
            return ""
        hash_ = listed_hash.strip().rstrip("=")
        size = listed_size.strip()
        if hash_ != listed_hash or size != listed_size:
            self._untidy = True
        return self._compare(name, hash_, size)

    def _compare(self, name: str, hash_: str, size: str) -> str:
        """Return how a listed hash or size differs from the member's, or "" if both match."""
        algorithm, _, value = hash_.partition("=")
        if algorithm not in _STRONG_ALGORITHMS:
            return "has no strong hash"
        if algorithm == "sha256":
            digest = self._digests[name]
        else:
            digest = self._archive.digest(name, algorithm)
        if value != _encode(digest):
            return "has a wrong hash"
        if size != str(self._archive.members[name].size):
            return "has a wrong size"
        return ""
