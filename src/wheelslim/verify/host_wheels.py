"""Check a host wheel's METADATA, and find the fatbins that its libraries get from add-ons.

A host wheel is what remains of a wheel after `split` has moved its GPU code to add-on wheels. Its
libraries import their fatbins from a joiner, a small library that loads the add-ons.
"""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from email.message import Message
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

_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_FATBIN_ALIGNMENT = 8
_BUNDLE_ALIGNMENT = 4096


class Additions(NamedTuple):
    """The Requires-Dist and Provides-Extra values that `split` added to a host wheel's METADATA."""

    requirements: list[str]
    extras: list[str]


def device_folder(wheel: FileName) -> str:
    """Return the name of the top-level folder, PROJECT.device, into which add-ons are installed."""
    project = canonicalize_name(wheel.project).replace("-", "_")
    return f"{project}.device"


def metadata_additions(old: bytes, new: bytes, wheel: FileName, split: SplitOptions) -> Additions:
    """Return the extras and the add-on requirements that `split` added to a host's METADATA.

    `split` may also change Metadata-Version and append to the description. Raise for any other
    change.
    """
    before = HeaderParser().parsestr(old.decode("latin-1"))
    after = HeaderParser().parsestr(new.decode("latin-1"))
    old_fields = _comparable_fields(before)
    new_fields = _comparable_fields(after)
    if new_fields[: len(old_fields)] != old_fields or not _keeps_description(before, after):
        raise VerificationError("METADATA lost or changed a field or text that the input had")
    added = new_fields[len(old_fields) :]
    requirements = [value for key, value in added if key == "Requires-Dist"]
    extras = [value for key, value in added if key == "Provides-Extra"]
    if len(requirements) + len(extras) < len(added):
        raise VerificationError(
            "METADATA gained a field other than Requires-Dist or Provides-Extra"
        )
    all_extras = [str(canonicalize_name(extra)) for extra in after.get_all("Provides-Extra", [])]
    for extra in extras:
        if all_extras.count(extra) != 1:
            raise VerificationError(f"the added extra {extra} is a duplicate, or is not normalized")
    prefix = canonicalize_name(split.device_name or f"{wheel.project}-device")
    projects = [canonicalize_name(Requirement(line).name) for line in requirements]
    if not projects or not all(project.startswith(f"{prefix}-") for project in projects):
        raise VerificationError(
            f"METADATA should gain requirements on the add-ons ({prefix}-*), and on nothing else"
        )
    return Additions(requirements, extras)


def _comparable_fields(metadata: Message) -> list[tuple[str, str]]:
    """Return the fields of METADATA without Metadata-Version, and with Description emptied."""
    return [
        (key, "" if key.lower() == "description" else value)
        for key, value in metadata.items()
        if key.lower() != "metadata-version"
    ]


def _keeps_description(before: Message, after: Message) -> bool:
    """Return whether the new description starts with the old one, in the body and as a field."""
    texts = [(str(before.get_payload()), str(after.get_payload()))]
    texts += zip(before.get_all("Description", []), after.get_all("Description", []), strict=False)
    return all(new.startswith(old) for old, new in texts)


class HostLibrary(NamedTuple):
    """A library of a host wheel, whose fatbins have moved to add-ons."""

    member: str
    path: str  # where it is installed, such as "platlib/demo/a.so"
    old: Image
    new: Image

    @property
    def joiner(self) -> str | None:
        """The soname of the library that supplies the fatbins: the last entry of DT_NEEDED."""
        needed = DynamicTables(self.new).texts(Tag.NEEDED)
        return needed[-1] if needed else None

    def relative_path(self, folder: str) -> str:
        """Return the relative path from this library's folder to a top-level installed folder."""
        scheme, _, _ = self.path.partition("/")
        return posixpath.relpath(f"/{scheme}/{folder}", posixpath.dirname(f"/{self.path}"))

    def containers(self, installed: Mapping[str, Span]) -> dict[int, Span]:
        """Return the fatbins that this library imports when these files are installed.

        Each key is a fatbin's offset in the original library. Each value is a span of bytes that
        starts with that fatbin, and may go on past its end.
        """
        with in_member(self.member):
            return _imported_containers(self.old, self.new, self.path, installed)


def _imported_containers(
    old: Image, new: Image, path: str, installed: Mapping[str, Span]
) -> dict[int, Span]:
    """Return the fatbins that `new` imports from the installed files, by their offsets in `old`."""
    found: dict[int, Span] = {}
    for slot, (imported, address) in link(new, path, installed).items():
        if slot not in old.pointers:
            raise VerificationError(
                "a pointer was redirected to a fatbin in the add-ons, "
                "although that pointer does not belong to a fatbin wrapper"
            )
        original = old.bytes_from(old.pointers[slot])
        is_fatbin = original.peek(0, len(_FATBIN_MAGIC)) == _FATBIN_MAGIC
        alignment = _FATBIN_ALIGNMENT if is_fatbin else _BUNDLE_ALIGNMENT
        if found.setdefault(original.offset, imported) != imported:
            message = "two pointers to the same fatbin now point at different places"
            raise VerificationError(message, offset=original.offset)
        if address % alignment:
            message = f"a fatbin that is loaded from the add-ons is not {alignment}-byte aligned"
            raise VerificationError(message, offset=original.offset)
    if any(old.bytes_from(old.pointers[slot]).offset in found for slot in new.pointers):
        raise VerificationError(
            "a fatbin moved to the add-ons, "
            "but the library still points at the fatbin's old address"
        )
    return found
