"""Prove that auditwheel's SBOM follows a wheel's new name, and says nothing else that is new."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from wheelslim.errors import VerificationError
from wheelslim.verify.same.naming import FileName

SBOM_FILE = "sboms/auditwheel.cdx.json"
_SCHEME = "pkg:pypi/"


def check_renamed_sbom(old: bytes, new: bytes, old_project: str, file_name: str) -> None:
    """Raise unless only the wheel's component and the references to it changed, and rightly."""
    name = FileName.parse(file_name)

    def is_wheel(node: Any) -> bool:
        if not isinstance(node, str) or not node.startswith(_SCHEME) or "@" not in node:
            return False
        project = unquote(node.removeprefix(_SCHEME).partition("@")[0])
        return canonicalize_name(project) == canonicalize_name(old_project)

    def follows(before: Any, after: Any) -> bool:
        if type(before) is not type(after):
            return False
        if isinstance(before, list):
            return len(before) == len(after) and all(map(follows, before, after))
        if isinstance(before, dict):
            if is_wheel(before.get("purl")):
                before = before | {"name": name.project, "version": name.version}
            return before.keys() == after.keys() and all(
                follows(before[k], after[k]) for k in after
            )
        if is_wheel(before):
            return unquote(after) == f"{_SCHEME}{name.project}@{name.version}?file_name={file_name}"
        return bool(before == after)

    if not follows(json.loads(old), json.loads(new)):
        raise VerificationError("it does not follow the wheel's new name, or more changed")
