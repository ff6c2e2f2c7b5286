"""Edit the METADATA of a host wheel, and write the METADATA of its add-ons.

The texts in this module are written into wheels, so rewording one changes the output.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from email.parser import HeaderParser

from packaging.version import Version

_FIRST_WITH_EXTRAS = Version("2.1")  # the Metadata-Version that introduced Provides-Extra
# The fields that an add-on copies from its host, since it holds that project's code.
_INHERITED = (
    "author", "author-email", "home-page", "project-url", "license", "license-expression",
    "license-file",
)  # fmt: skip
_DESCRIPTION_FIELD = re.compile(rb"(?im)^Description:.*(?:\n[ \t].*)*")


def install_command(project: str, extra: str | None) -> str:
    """Return the pip command that installs a project, with an extra if one is given."""
    return f'pip install "{project}[{extra}]"' if extra else f"pip install {project}"


def device_metadata(
    host: bytes, name: str, version: str, requirements: Iterable[str], release: str, command: str
) -> bytes:
    """Return the METADATA of an add-on. Its author and licence fields are copied from `host`.

    `host` is the host wheel's METADATA, and `release` is that wheel's name and version. `command`
    is the pip command that installs the host with this add-on. The add-on's METADATA quotes
    `release` and `command`.
    """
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
    """Return whether an add-on copies this field from the METADATA of its host wheel."""
    if key.lower() == "classifier":
        # A Private classifier makes PyPI refuse the host. The add-ons are uploaded first, so they
        # need the classifier too, or their code would become public.
        return value.lower().startswith("private")
    return key.lower() in _INHERITED


def with_headers(metadata: bytes, lines: Iterable[str]) -> bytes:
    """Return METADATA with `lines` added after its last header.

    Metadata-Version is raised to 2.1 if it is lower. Every other byte stays as it is.
    """
    headers, body, newline = _parts(metadata)
    version = str(_metadata_version(metadata)).encode()
    headers = re.sub(rb"(?im)^(Metadata-Version:[ \t]*)\S+", rb"\g<1>" + version, headers, count=1)
    return headers + b"".join(line.encode() + newline for line in lines) + body


def is_markdown(metadata: bytes) -> bool:
    """Return whether METADATA declares that its description is Markdown."""
    headers, _, _ = _parts(metadata)
    return bool(re.search(rb"(?im)^Description-Content-Type:\s*text/markdown", headers))


def with_paragraphs(metadata: bytes, lines: Sequence[str]) -> bytes:
    """Return METADATA with a blank line and `lines` added at the end of its description.

    The description is usually the body, but old metadata has it in a Description header.
    """
    headers, body, newline = _parts(metadata)
    added = [line.encode() + newline for line in ("", *lines)]
    field = _DESCRIPTION_FIELD.search(headers)
    if field and not body.strip():
        end = field.end() + 1
        continuation = b"".join(b" " * 8 + line for line in added)
        return headers[:end] + continuation + headers[end:] + body
    if not body.endswith(b"\n"):
        body += newline
    return headers + body + b"".join(added)


def _parts(metadata: bytes) -> tuple[bytes, bytes, bytes]:
    """Split METADATA, and return its headers, its body and the line ending that it uses.

    The headers always end in a line break. The blank line after the headers is part of the body.
    """
    first_line, _, _ = metadata.partition(b"\n")
    newline = b"\r\n" if first_line.endswith(b"\r") else b"\n"
    blank_line = re.search(rb"\n(?=\r?\n)", metadata)
    end = blank_line.end() if blank_line else len(metadata)
    headers = metadata[:end]
    if not headers.endswith(b"\n"):
        headers += newline
    return headers, metadata[end:], newline


def _metadata_version(metadata: bytes) -> Version:
    """Return the Metadata-Version of `metadata`, raised to 2.1 if it is lower or missing."""
    match = re.search(rb"(?im)^Metadata-Version:[ \t]*(\d+\.\d+)", metadata)
    return max(Version(match[1].decode() if match else "0"), _FIRST_WITH_EXTRAS)
