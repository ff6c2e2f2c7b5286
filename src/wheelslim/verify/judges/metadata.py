"""Hold a wheel's METADATA against its input's, by `packaging`'s validation, which PyPI uses."""

from __future__ import annotations

import posixpath
from collections.abc import Collection

from packaging.metadata import ExceptionGroup, Metadata, parse_email

from wheelslim.errors import VerificationError
from wheelslim.verify.read.zips import Zip

_FIRST_WITH_LICENCE_FOLDER = (2, 4)


def check_metadata(old: Zip, old_dist_info: str, new: Zip, new_dist_info: str) -> None:
    """Raise if an index would refuse something in `new` that it accepts in `old`."""
    before, after = old.read(f"{old_dist_info}/METADATA"), new.read(f"{new_dist_info}/METADATA")
    known = complaints(before, files_in(old, old_dist_info))
    for subject, complaint in complaints(after, files_in(new, new_dist_info)).items():
        if subject not in known:
            raise VerificationError(f"PyPI would refuse its METADATA: {complaint}")
    if _version(after) < _version(before):
        raise VerificationError("its Metadata-Version is lower than the input's")


def files_in(wheel: Zip, folder: str) -> set[str]:
    """The files below a top-level folder, by their paths from there."""
    inside = (name for name in wheel.members if name.startswith(f"{folder}/"))
    return {name.partition("/")[2] for name in inside if not name.endswith("/")}


def complaints(metadata: bytes, files: Collection[str]) -> dict[str, str]:
    """What is wrong, by field or licence file. `files` are those of the .dist-info folder."""
    found = {}
    try:
        Metadata.from_email(metadata)
    except ExceptionGroup as errors:
        found = {getattr(error, "field", ""): str(error) for error in errors.exceptions}
    is_strict = _version(metadata) >= _FIRST_WITH_LICENCE_FOLDER
    for name in parse_email(metadata)[0].get("license_files", []):
        places = [f"licenses/{name}", *(() if is_strict else (name, posixpath.basename(name)))]
        if not any(place in files for place in places):
            found[f"licence {name}"] = f"it lists the licence file {name}, which is absent"
    return found


def _version(metadata: bytes) -> tuple[int, ...]:
    stated = parse_email(metadata)[0].get("metadata_version", "")
    return tuple(int(part) for part in stated.strip().split(".") if part.isdecimal())
