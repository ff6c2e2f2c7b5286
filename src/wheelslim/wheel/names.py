"""Wheel file names."""

from __future__ import annotations

import re

from packaging.utils import canonicalize_name


def without_variant_label(file_name: str) -> str:
    """A PEP 825 name ends in a label, which `packaging` would take for the platform."""
    parts = file_name.removesuffix(".whl").split("-")
    labelled = len(parts) == 7 or (len(parts) == 6 and not parts[2][:1].isdigit())
    return "-".join(parts[:-1]) + ".whl" if labelled else file_name


def escaped(project: str) -> str:
    return canonicalize_name(project).replace("-", "_")


def platform_is_arm(file_name: str) -> bool | None:
    """None for a wheel that says it installs anywhere."""
    platform = without_variant_label(file_name).removesuffix(".whl").rpartition("-")[2]
    return None if platform in ("any", "") else bool(re.search("aarch64|arm", platform))
