"""Which wheels belong together: those of two builds, or those that one split made."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.packages.wheel.names import without_variant_label

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "*.dist-info")
# auditwheel and delocate change these parts of a platform tag, and so does a newer build image.
_OLDEST_SYSTEM = re.compile(r"many(?=linux)|(?<=linux)\d+|(?:(?<=linux)|(?<=macosx))_\d+_\d+")
# Such wheels are builds of their own, and each has to serve every GPU.
_TOOLKIT = re.compile(r"(?:cu|cuda|rocm|torch)\d.*|cpu|xpu")
_LIBRARY = re.compile(r"\.(?:so|dll|pyd|fatbin)\b")


class WheelName(NamedTuple):
    """What the file name of a wheel says."""

    project: str
    version: Version
    tags: frozenset[str]
    variant: str  # the label of PEP 825, if it has one

    @classmethod
    def of(cls, path: Path) -> WheelName | None:
        """None if the name is not a wheel's."""
        plain = without_variant_label(path.name)
        try:
            project, version, _, tags = parse_wheel_filename(plain)
        except InvalidWheelFilename:
            return None
        variant = path.stem.rpartition("-")[2] if plain != path.name else ""
        return cls(project, version, frozenset(map(str, tags)), variant)

    @property
    def label(self) -> str:
        """What tells it from the other wheels of a split, or from those for other toolkits."""
        return self.variant or (self.version.local or "").rpartition(".")[2]

    def is_like(self, other: WheelName) -> bool:
        """Whether both are of one project, for the same Python and the same kind of machine."""
        own, others = ({_OLDEST_SYSTEM.sub("", tag) for tag in n.tags} for n in (self, other))
        return self.project == other.project and bool(own & others)


def wheels_in(path: Path) -> list[Path]:
    """The wheels that a folder stands for. None for a file, or an installed environment."""
    if not path.is_dir() or any(any(path.glob(mark)) for mark in _ENVIRONMENT_MARKS):
        return []
    return sorted(wheel for wheel in path.glob("*.whl") if not wheel.is_dir())


def partner_of(wheel: Path, build: Sequence[Path], others: Sequence[Path]) -> Path | None:
    """The one of `others` that corresponds to `wheel`, which is one of the wheels of `build`."""
    name = WheelName.of(wheel)
    if not name:
        return next((other for other in others if other.name == wheel.name), None)
    alike, rivals = _like(name, others), _like(name, [wheel, *build]).values()
    found = {path: other for path, other in alike.items() if other.label == name.label}
    if not found and len(set(rivals)) == len(alike) == 1:
        found = alike  # the label of a development build is often its commit
    found = found or {path: other for path, other in alike.items() if not other.label}
    if any(rival.label == name.label and rival.version != name.version for rival in rivals):
        # The device wheels of a release are versions of one project, one for each `.post`.
        found = {path: other for path, other in found.items() if _same_post(name, other)}

    def closeness(path: Path) -> tuple[bool, bool, Version]:
        other = found[path]
        return other.version == name.version, other.tags == name.tags, other.version

    return max(found, key=closeness, default=None)


def _like(name: WheelName, paths: Sequence[Path]) -> dict[Path, WheelName]:
    return {path: other for path in paths if (other := WheelName.of(path)) and name.is_like(other)}


def _same_post(name: WheelName, other: WheelName) -> bool:
    return name.version.post == other.version.post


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
    own, others = _words(one), _words(other)
    if own[0] != others[0]:
        return False
    labels = set(own) - set(others), set(others) - set(own)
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
