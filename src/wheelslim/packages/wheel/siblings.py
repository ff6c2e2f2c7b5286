"""Recognise the wheels that one `split` made, under the namings local, name and variant."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.packages.wheel.pairing import WheelName

# Such wheels are builds of their own, and each has to serve every GPU.
_TOOLKIT = re.compile(r"(?:cu|cuda|rocm|torch)\d.*|cpu|xpu")
_LIBRARY = re.compile(r"\.(?:so|dll|pyd|fatbin)\b")


def siblings_of(wheel: Path, candidates: Iterable[Path]) -> list[Path]:
    """The candidates that are the same package as `wheel`, for other groups of GPUs."""
    name = WheelName.of(wheel)
    named = [
        path
        for path in candidates
        if name and (other := WheelName.of(path)) and _differ_by_label(name, other)
    ]
    contents = _contents(wheel) if named else None
    return [path for path in named if contents and _contents(path) == contents]


def _differ_by_label(one: WheelName, other: WheelName) -> bool:
    if one.tags != other.tags or one.version.public != other.version.public:
        return False
    ours, others = _words(one), _words(other)
    if ours[0] != others[0]:
        return False
    labels = set(ours) - set(others), set(others) - set(ours)
    return all(words and not any(map(_TOOLKIT.fullmatch, words)) for words in labels)


def _words(name: WheelName) -> list[str]:
    local = (name.version.local or "").split(".")
    return list(filter(None, [*name.project.split("-"), *local, name.variant]))


def _contents(wheel: Path) -> set[tuple[str, int]] | None:
    """What a split leaves alike: the Python files, and the names of the libraries."""
    try:
        with open_archive(wheel) as archive:
            return {
                (re.sub(r"^[^/]*\.data/", "", name), member.crc if name.endswith(".py") else 0)
                for name, member in archive.members.items()
                if name.endswith(".py") or _LIBRARY.search(name)
            }
    except InputError:
        return None  # it serves no GPU, and its own check says why
