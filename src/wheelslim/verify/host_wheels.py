"""Prove a host wheel's metadata, and join its libraries to what an extra installs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from email.parser import HeaderParser

from packaging.utils import canonicalize_name

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.judges.linker import link
from wheelslim.verify.read.image import Image
from wheelslim.verify.request import HostRequest

_FATBIN_ALIGNMENT, _BUNDLE_ALIGNMENT = 8, 4096


def added_requirements(old: bytes, new: bytes, request: HostRequest) -> list[str]:
    """Raise unless METADATA gained just the extras and requirements on the device project."""
    from packaging.requirements import InvalidRequirement, Requirement

    before, after = (HeaderParser().parsestr(data.decode("latin-1")) for data in (old, new))
    kept, fields = (
        [(key, value) for key, value in message.items() if key.lower() != "metadata-version"]
        for message in (before, after)
    )
    if fields[: len(kept)] != kept or before.get_payload() != after.get_payload():
        raise VerificationError("it lost or changed something that the input had")
    added = fields[len(kept) :]
    requirements = [value for key, value in added if key == "Requires-Dist"]
    others = Counter(field for field in added if field[0] != "Requires-Dist")
    if others != Counter(("Provides-Extra", extra) for extra in request.extras):
        raise VerificationError("it does not gain exactly the new extras")
    try:
        projects = {canonicalize_name(Requirement(text).name) for text in requirements}
    except InvalidRequirement as error:
        raise VerificationError(f"a requirement cannot be read: {error}") from error
    if projects != {canonicalize_name(request.device_project)}:
        raise VerificationError(f"its new requirements are not those on {request.device_project}")
    return requirements


def imported_containers(
    old: Image, new: Image, path: str, installed: Mapping[str, Span]
) -> dict[int, Span]:
    """For each container that left the library installed at `path`, where the loader finds it.

    The keys are the containers' offsets in `old`.
    """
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
