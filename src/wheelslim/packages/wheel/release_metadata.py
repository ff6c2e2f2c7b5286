"""The METADATA of a split release: what a host wheel gains, and what a device wheel says."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from email.parser import HeaderParser

from packaging.version import Version

_FIRST_WITH_EXTRAS = Version("2.1")
# What a device wheel says as its host does: it holds that project's code, under its licence.
_INHERITED = (
    "author", "author-email", "home-page", "project-url", "license", "license-expression",
    "license-file",
)  # fmt: skip
_DESCRIPTION_FIELD = re.compile(rb"(?im)^Description:.*(?:\n[ \t].*)*")


def install_command(project: str, extra: str | None) -> str:
    """What a user types to get this extra."""
    return f'pip install "{project}[{extra}]"' if extra else f"pip install {project}"


def device_metadata(
    host: bytes, name: str, version: str, requirements: Iterable[str], release: str, command: str
) -> bytes:
    """The METADATA of a device wheel of `release`, which `command` installs."""
    fields = HeaderParser().parsestr(host.decode("latin-1"))
    lines = [
        f"Metadata-Version: {_metadata_version(host)}",
        f"Name: {name}",
        f"Version: {version}",
        f"Summary: GPU code of {release}",
        *(f"{key}: {value}" for key, value in fields.items() if _is_inherited(key, value)),
        *(f"Requires-Dist: {requirement}" for requirement in requirements),
        "Description-Content-Type: text/plain",
        "",
        f"This is of no use by itself. It is installed by: {command}",
    ]
    return "".join(f"{line}\n" for line in lines).encode("latin-1")


def _is_inherited(key: str, value: str) -> bool:
    """Whether an add-on repeats this field of its host."""
    if key.lower() == "classifier":
        # PyPI refuses a private host, and has to refuse the add-ons that go up before it.
        return value.lower().startswith("private")
    return key.lower() in _INHERITED


def with_headers(metadata: bytes, lines: Iterable[str]) -> bytes:
    """Add lines after the last header, and leave every other byte as it is."""
    headers, body, newline = _parts(metadata)
    version = str(_metadata_version(metadata)).encode()
    headers = re.sub(rb"(?im)^(Metadata-Version:[ \t]*)\S+", rb"\g<1>" + version, headers, count=1)
    return headers + b"".join(line.encode() + newline for line in lines) + body


def is_markdown(metadata: bytes) -> bool:
    """Whether the description is Markdown. Any other is reStructuredText, or plain text."""
    return bool(re.search(rb"(?im)^Description-Content-Type:\s*text/markdown", _parts(metadata)[0]))


def with_paragraphs(metadata: bytes, lines: Sequence[str]) -> bytes:
    """Add lines at the end of the description, be that the body or, in old metadata, a field."""
    headers, body, newline = _parts(metadata)
    if (field := _DESCRIPTION_FIELD.search(headers)) and not body.strip():
        folded = b"".join(b" " * 8 + line.encode() + newline for line in ("", *lines))
        return headers[: field.end() + 1] + folded + headers[field.end() + 1 :] + body
    body += b"" if body.endswith(b"\n") else newline
    return headers + body + b"".join(line.encode() + newline for line in ("", *lines))


def _parts(metadata: bytes) -> tuple[bytes, bytes, bytes]:
    """The headers with their last line break, the rest, and the kind of line break."""
    newline = b"\r\n" if metadata.partition(b"\n")[0].endswith(b"\r") else b"\n"
    blank_line = re.search(rb"\n(?=\r?\n)", metadata)
    end = blank_line.end() if blank_line else len(metadata)
    return metadata[:end] + newline * (not metadata[:end].endswith(b"\n")), metadata[end:], newline


def _metadata_version(metadata: bytes) -> Version:
    match = re.search(rb"(?im)^Metadata-Version:[ \t]*(\d+\.\d+)", metadata)
    return max(Version(match[1].decode() if match else "0"), _FIRST_WITH_EXTRAS)
