"""List the wheels in a folder, and match the wheels of one build with those of another."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from wheelslim.packages.wheel.names import without_variant_label

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "*.dist-info")
# The part of a platform tag that states the oldest supported system, as in manylinux_2_28. Matching
# ignores it, because auditwheel, delocate or a newer build image may change it.
_OLDEST_SYSTEM = re.compile(r"many(?=linux)|(?<=linux)\d+|(?:(?<=linux)|(?<=macosx))_\d+_\d+")


class WheelName(NamedTuple):
    """The parts of a wheel's file name."""

    project: str
    version: Version
    tags: frozenset[str]
    variant: str  # the variant label (PEP 825), or "" if there is none

    @classmethod
    def of(cls, path: Path) -> WheelName | None:
        """Parse the file name of `path`. Return None if it is not a valid name for a wheel."""
        unlabelled = without_variant_label(path.name)
        try:
            project, version, _, tags = parse_wheel_filename(unlabelled)
        except InvalidWheelFilename:
            return None
        variant = path.stem.rpartition("-")[2] if unlabelled != path.name else ""
        return cls(project, version, frozenset(map(str, tags)), variant)

    @property
    def label(self) -> str:
        """The text that tells apart one release's builds for different GPUs or toolkits.

        It is the variant label, or else the last part of the local version: 1.0+cu128.sm90 gives
        sm90. It is "" if the file name has neither.
        """
        return self.variant or (self.version.local or "").rpartition(".")[2]

    def is_like(self, other: WheelName) -> bool:
        """Return whether two wheels are of one project, and have a compatibility tag in common.

        The version of glibc, musl or macOS in a tag is ignored.
        """
        if self.project != other.project:
            return False
        return not self._loose_tags().isdisjoint(other._loose_tags())

    def _loose_tags(self) -> set[str]:
        """Return the wheel's tags, with the glibc, musl or macOS version removed from each."""
        return {_OLDEST_SYSTEM.sub("", tag) for tag in self.tags}


def wheels_in(path: Path) -> list[Path]:
    """Return the wheels directly inside the folder `path`, sorted by name.

    The list is empty if `path` is a file or an installed environment.
    """
    if not path.is_dir():
        return []
    if any(any(path.glob(mark)) for mark in _ENVIRONMENT_MARKS):
        return []
    return sorted(wheel for wheel in path.glob("*.whl") if not wheel.is_dir())


def partner_of(wheel: Path, build: Sequence[Path], others: Sequence[Path]) -> Path | None:
    """Find the counterpart of `wheel` in another build, or return None if there is none.

    `build` lists the wheels of the same build as `wheel`, and `others` lists those of the other
    build. A counterpart has the same project, Python and platform. Among several, prefer the same
    label (such as cu128), then the same version, then the same tags, then the newest version.
    """
    name = WheelName.of(wheel)
    if not name:
        return next((other for other in others if other.name == wheel.name), None)
    peers = set(_wheels_like(name, [wheel, *build]).values())
    candidates = _wheels_like(name, others)
    matches = {path: other for path, other in candidates.items() if other.label == name.label}
    if not matches and len(peers) == len(candidates) == 1:
        # The label of a development build is often its commit, which differs between builds.
        matches = candidates
    if not matches:
        matches = {path: other for path, other in candidates.items() if not other.label}
    if any(peer.label == name.label and peer.version != name.version for peer in peers):
        # The former --naming extras gave each group of GPUs its own .post version of one project.
        post = name.version.post
        matches = {path: other for path, other in matches.items() if other.version.post == post}

    def closeness(path: Path) -> tuple[bool, bool, Version]:
        other = matches[path]
        return other.version == name.version, other.tags == name.tags, other.version

    return max(matches, key=closeness, default=None)


def _wheels_like(name: WheelName, paths: Sequence[Path]) -> dict[Path, WheelName]:
    """Return the wheels among `paths` that have the same project, Python and platform as `name`."""
    names = {path: WheelName.of(path) for path in paths}
    return {path: other for path, other in names.items() if other and name.is_like(other)}
