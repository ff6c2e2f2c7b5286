"""Check that a wheel's METADATA has no new faults, using the same `packaging` code as PyPI."""

from __future__ import annotations

import posixpath
from collections.abc import Collection

from packaging.metadata import ExceptionGroup, Metadata, parse_email

from wheelslim.errors import VerificationError
from wheelslim.verify.read.zips import Zip

_FIRST_WITH_LICENCE_FOLDER = (2, 4)


def check_metadata(old: Zip, old_dist_info: str, new: Zip, new_dist_info: str) -> None:
    """Raise if the new wheel's METADATA has a fault that the old wheel's did not have.

    Also raise if Metadata-Version was lowered.
    """
    before = old.read(f"{old_dist_info}/METADATA")
    after = new.read(f"{new_dist_info}/METADATA")
    known = complaints(before, files_in(old, old_dist_info))
    for subject, complaint in complaints(after, files_in(new, new_dist_info)).items():
        if subject not in known:
            raise VerificationError(f"PyPI would refuse its METADATA: {complaint}")
    if _version(after) < _version(before):
        raise VerificationError("its Metadata-Version is lower than the input's")


def files_in(wheel: Zip, folder: str) -> set[str]:
    """Return the paths of all files in a top-level folder of the wheel, relative to that folder."""
    inside = (name for name in wheel.members if name.startswith(f"{folder}/"))
    return {name.partition("/")[2] for name in inside if not name.endswith("/")}


def complaints(metadata: bytes, files: Collection[str]) -> dict[str, str]:
    """Return a message for each invalid field and missing licence file, keyed by field or file.

    `files` are the paths of the files in the wheel's .dist-info folder.
    """
    found = {}
    try:
        Metadata.from_email(metadata)
    except ExceptionGroup as errors:
        found = {getattr(error, "field", ""): str(error) for error in errors.exceptions}
    requires_licence_folder = _version(metadata) >= _FIRST_WITH_LICENCE_FOLDER
    fields, _ = parse_email(metadata)
    for name in fields.get("license_files", []):
        paths = [f"licenses/{name}"]
        if not requires_licence_folder:
            paths += [name, posixpath.basename(name)]
        if not any(path in files for path in paths):
            found[f"licence {name}"] = (
                f"it lists the licence file {name}, which is absent from .dist-info"
            )
    return found


def _version(metadata: bytes) -> tuple[int, ...]:
    """Return the Metadata-Version as numbers, such as (2, 4)."""
    fields, _ = parse_email(metadata)
    stated = fields.get("metadata_version", "")
    return tuple(int(part) for part in stated.strip().split(".") if part.isdecimal())
