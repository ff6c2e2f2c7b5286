"""Folders of wheels, and which wheels of two builds belong together."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from wheelslim.packages.wheel.names import without_variant_label

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "*.dist-info")
# auditwheel and delocate change these parts of a platform tag, and so does a newer build image.
_OLDEST_SYSTEM = re.compile(r"many(?=linux)|(?<=linux)\d+|(?:(?<=linux)|(?<=macosx))_\d+_\d+")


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
        tags, others = ({_OLDEST_SYSTEM.sub("", tag) for tag in n.tags} for n in (self, other))
        return self.project == other.project and bool(tags & others)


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
        found = {path: n for path, n in found.items() if n.version.post == name.version.post}

    def closeness(path: Path) -> tuple[bool, bool, Version]:
        other = found[path]
        return other.version == name.version, other.tags == name.tags, other.version

    return max(found, key=closeness, default=None)


def _like(name: WheelName, paths: Sequence[Path]) -> dict[Path, WheelName]:
    return {path: other for path in paths if (other := WheelName.of(path)) and name.is_like(other)}
