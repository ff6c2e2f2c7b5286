"""Recognise the wheels that one `split` made with --naming local, name or variant.

Such *siblings* are complete copies of one package, each with the code for a different group of
GPUs.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.packages.wheel.pairing import WheelName

# A label such as cu128 or cpu marks a separate build, which has to serve every GPU by itself.
_TOOLKIT = re.compile(r"(?:cu|cuda|rocm|torch)\d.*|cpu|xpu")
_LIBRARY = re.compile(r"\.(?:so|dll|pyd|fatbin)\b")


def siblings_of(wheel: Path, candidates: Iterable[Path]) -> list[Path]:
    """Return the candidates that hold the same package as `wheel`, but for other GPUs."""
    name = WheelName.of(wheel)
    if not name:
        return []
    similarly_named = []
    for path in candidates:
        other = WheelName.of(path)
        if other and _differ_by_label(name, other):
            similarly_named.append(path)
    if not similarly_named:
        return []
    fingerprint = _fingerprint(wheel)
    if not fingerprint:
        return []
    return [path for path in similarly_named if _fingerprint(path) == fingerprint]


def _differ_by_label(one: WheelName, other: WheelName) -> bool:
    """Return whether two wheel names differ only in their GPU labels, such as sm80 and sm90."""
    if one.tags != other.tags or one.version.public != other.version.public:
        return False
    words = _words(one)
    other_words = _words(other)
    if words[0] != other_words[0]:
        return False
    label = set(words) - set(other_words)
    other_label = set(other_words) - set(words)
    if not label or not other_label:
        return False
    return not any(_TOOLKIT.fullmatch(word) for word in label | other_label)


def _words(name: WheelName) -> list[str]:
    """Return the words of a wheel's project name, local version and variant label."""
    local = (name.version.local or "").split(".")
    return list(filter(None, [*name.project.split("-"), *local, name.variant]))


def _fingerprint(wheel: Path) -> set[tuple[str, int]]:
    """Return a set of (member name, CRC) pairs that is equal for all the wheels of one split.

    It has the Python files and the libraries. A library's CRC is given as 0, because libraries
    differ between those wheels.
    """
    found = set()
    try:
        with open_archive(wheel) as archive:
            for name, member in archive.members.items():
                unversioned = re.sub(r"^[^/]*\.data/", "", name)
                if name.endswith(".py"):
                    found.add((unversioned, member.crc))
                elif _LIBRARY.search(name):
                    found.add((unversioned, 0))
    except InputError:
        return set()  # an unreadable wheel is nobody's sibling; its own check reports the error
    return found
