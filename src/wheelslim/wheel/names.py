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
    """A project's name as a file name spells it."""
    return canonicalize_name(project).replace("-", "_")


def platform_tags(file_name: str) -> str:
    """The last part of a wheel's name, such as "manylinux_2_17_x86_64.manylinux2014_x86_64"."""
    return without_variant_label(file_name).removesuffix(".whl").rpartition("-")[2]


def platform_is_arm(platform: str | None) -> bool | None:
    """Whether these platform tags are for Arm. None if they name no machine."""
    return bool(re.search("aarch64|arm", platform)) if platform and platform != "any" else None
