"""Prove a host wheel's metadata, and link its libraries to what is installed with it."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from email.parser import HeaderParser
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelslim.errors import VerificationError, in_member
from wheelslim.options.model import SplitOptions
from wheelslim.support.spans import Span
from wheelslim.verify.judges.linker import link
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.image import Image
from wheelslim.verify.same.naming import FileName

_FATBIN_ALIGNMENT, _BUNDLE_ALIGNMENT = 8, 4096


class Additions(NamedTuple):
    """What a host wheel's METADATA gained."""

    requirements: list[str]
    extras: list[str]


def device_folder(wheel: FileName) -> str:
    """The one top-level folder in which a host may look for its device code."""
    project = canonicalize_name(wheel.project).replace("-", "_")
    return f"{project}.device"


def metadata_additions(old: bytes, new: bytes, wheel: FileName, split: SplitOptions) -> Additions:
    """Raise unless METADATA gained only extras, requirements on add-ons, and text."""
    before, after = (HeaderParser().parsestr(data.decode("latin-1")) for data in (old, new))
    kept, fields = (
        [(key, value) for key, value in message.items() if key.lower() != "metadata-version"]
        for message in (before, after)
    )
    texts = [(str(before.get_payload()), str(after.get_payload()))]
    texts += zip(before.get_all("Description", []), after.get_all("Description", []), strict=False)
    same = [(k, "" if k.lower() == "description" else v) for k, v in (*kept, *fields[: len(kept)])]
    if same[: len(kept)] != same[len(kept) :] or not all(b.startswith(a) for a, b in texts):
        raise VerificationError("it lost or changed something that the input had")
    added = fields[len(kept) :]
    found = Additions(
        *([v for k, v in added if k == key] for key in ("Requires-Dist", "Provides-Extra"))
    )
    extras = [str(canonicalize_name(extra)) for extra in after.get_all("Provides-Extra", [])]
    if sum(map(len, found)) < len(added) or any(extras.count(x) != 1 for x in found.extras):
        raise VerificationError("it gains more than new extras and their requirements")
    stem = canonicalize_name(split.device_name or f"{wheel.project}-device")
    projects = [canonicalize_name(Requirement(line).name) for line in found.requirements]
    if not projects or not all(project.startswith(f"{stem}-") for project in projects):
        raise VerificationError(f"its new requirements are not those on {stem}")
    return found


class Host(NamedTuple):
    """A library whose wrappers have come to be filled by symbols."""

    member: str
    path: str  # where it is installed
    old: Image
    new: Image

    @property
    def device_library(self) -> str | None:
        """The last of the libraries that it needs, which is to define those symbols."""
        return next(reversed(DynamicTables(self.new).texts(Tag.NEEDED)), None)

    def way_to(self, folder: str) -> str:
        """The path from its own folder to a top-level one."""
        return posixpath.relpath(
            f"/{self.path.partition('/')[0]}/{folder}", posixpath.dirname(f"/{self.path}")
        )

    def containers(self, installed: Mapping[str, Span]) -> dict[int, Span]:
        """For each container that left it, by its old offset, where the loader finds it."""
        with in_member(self.member):
            return _imported_containers(self.old, self.new, self.path, installed)


def _imported_containers(
    old: Image, new: Image, path: str, installed: Mapping[str, Span]
) -> dict[int, Span]:
    found: dict[int, Span] = {}
    for slot, (after, address) in link(new, path, installed).items():
        if slot not in old.pointers:
            raise VerificationError("a wrapper that pointed at no fatbin changed")
        before = old.bytes_from(old.pointers[slot])
        is_fatbin = before.peek(0, 4) == b"\x50\xed\x55\xba"
        aligned = not address % (_FATBIN_ALIGNMENT if is_fatbin else _BUNDLE_ALIGNMENT)
        if found.setdefault(before.offset, after) != after or not aligned:
            raise VerificationError("a wrapper points at the wrong place", offset=before.offset)
    # A container may leave only if every wrapper follows it.
    if any(old.bytes_from(old.pointers[slot]).offset in found for slot in new.pointers):
        raise VerificationError("a wrapper still points where a fatbin lay")
    return found
