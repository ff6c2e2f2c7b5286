"""Warn of what would break in a wheel whose project is renamed, as --naming name does."""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.metadata import metadata_field, read_metadata

# The start of a call to importlib.metadata or pkg_resources that takes a project's name.
_LOOKUP = rb"\b(?:version|metadata|distribution|get_distribution|require|metadata\.files)\(\s*"
_LARGEST_SOURCE = 2**24  # larger Python files are not searched


def renaming_warnings(archive: Archive) -> list[str]:
    """Return a warning for each Python file or requirement that uses the project's old name."""
    name = metadata_field(archive, "Name")
    return [*_lookups_by_name(archive, name), *_requirements_on_itself(archive, name)]


def _lookups_by_name(archive: Archive, name: str) -> Iterator[str]:
    """Yield a warning for each Python file with a call such as importlib.metadata.version(name)."""
    words = re.split(r"[-_.]+", name)
    any_spelling = b"[-_.]+".join(re.escape(word.encode()) for word in words)
    argument = rb"(?:\w+=)?(?:['\"]%b['\"]|__name__|__package__)" % any_spelling
    lookup = re.compile(_LOOKUP + argument, re.IGNORECASE)
    for member in archive.members.values():
        if member.name.endswith(".py") and member.size < _LARGEST_SOURCE:
            source = archive.read(member.name)
            if re.search(rb"importlib|pkg_resources", source) and lookup.search(source):
                yield (
                    f"{member.name} looks up {name} by name, "
                    "which fails once the project is renamed"
                )


def _requirements_on_itself(archive: Archive, name: str) -> Iterator[str]:
    """Yield a warning for each requirement on the project itself, such as demo[test]."""
    for line in read_metadata(archive).get("requires_dist", []):
        required = re.split(r"[^\w.-]", line.strip(), maxsplit=1)[0]
        if canonicalize_name(required) == canonicalize_name(name):
            yield (
                f"Requires-Dist: {line} still names {name}. Users would get both {name} and the "
                "renamed project, and the two would overwrite each other's files"
            )
