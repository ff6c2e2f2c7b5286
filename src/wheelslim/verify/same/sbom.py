"""Check auditwheel's software bill of materials (SBOM) in a wheel that was renamed."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from wheelslim.errors import VerificationError
from wheelslim.verify.same.naming import FileName

SBOM_FILE = "sboms/auditwheel.cdx.json"
_PURL_PREFIX = "pkg:pypi/"


def check_renamed_sbom(old: bytes, new: bytes, old_project: str, file_name: str) -> None:
    """Check that the SBOM now gives the wheel's new name and version, and is otherwise the same."""
    name = FileName.parse(file_name)
    new_purl = f"{_PURL_PREFIX}{name.project}@{name.version}?file_name={file_name}"

    def is_renamed_copy(before: Any, after: Any) -> bool:
        if type(before) is not type(after):
            return False
        if isinstance(before, list):
            return len(before) == len(after) and all(map(is_renamed_copy, before, after))
        if isinstance(before, dict):
            if _is_purl_of(before.get("purl"), old_project):
                before = before | {"name": name.project, "version": name.version}
            if before.keys() != after.keys():
                return False
            return all(is_renamed_copy(before[key], after[key]) for key in after)
        if _is_purl_of(before, old_project):
            return unquote(after) == new_purl
        return bool(before == after)

    if not is_renamed_copy(json.loads(old), json.loads(new)):
        raise VerificationError(
            "the SBOM does not give the wheel's new name, or another part of the SBOM changed"
        )


def _is_purl_of(value: Any, project: str) -> bool:
    """Return whether a JSON value is a package URL of `project`, such as pkg:pypi/demo@1.0."""
    if not isinstance(value, str) or not value.startswith(_PURL_PREFIX) or "@" not in value:
        return False
    name = unquote(value.removeprefix(_PURL_PREFIX).partition("@")[0])
    return canonicalize_name(name) == canonicalize_name(project)
