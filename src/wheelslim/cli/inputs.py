"""Turn the paths and patterns of a command line into the inputs that the command runs on.

`diff` and `check` can compare two folders of wheels. A new wheel's partner is then the old wheel
of the same project and tags.
"""

from __future__ import annotations

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wheelslim.errors import InputError
from wheelslim.packages.wheel.pairing import partner_of, wheels_in


@dataclass(frozen=True)
class Inputs:
    """The wheels, libraries or folders that a command runs on, and what to compare each with."""

    paths: list[Path]
    partners: dict[Path, Path] = field(default_factory=dict)  # for `diff`: new path -> old path
    unpaired: list[Path] = field(default_factory=list)  # wheels with no partner to compare with
    peers: list[Path] = field(default_factory=list)  # for `check`: wheels that may share a split


def find_inputs(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> Inputs:
    """Return the inputs of a command line. `settings` are its `flags` plus the configuration."""
    command = flags["command"]
    if command == "diff":
        return _diff_inputs(flags["old"], flags["new"])
    paths = _expand(flags["wheels"])
    if command == "show" and settings.get("html") and len(paths) > 1:
        raise InputError(f"--html works on one wheel at a time, but {len(paths)} were given")
    if command == "check":
        return _check_inputs(paths, flags, settings)
    return Inputs(paths)


def _expand(patterns: Sequence[str]) -> list[Path]:
    """Return the paths that the arguments stand for, without repeats.

    A glob pattern gives its matches, and a folder of wheels gives those wheels.
    """
    paths: dict[Path, Path] = {}
    for pattern in patterns:
        for match in _matches(pattern):
            for path in wheels_in(match) or [match]:
                paths.setdefault(path.absolute(), path)
    return list(paths.values())


def _matches(pattern: str) -> list[Path]:
    """Return the paths that match a glob.

    If none does, return the pattern itself as a path, so that it is later reported as missing.
    """
    if Path(pattern).exists():
        return [Path(pattern)]
    names = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    return [Path(name) for name in names or [pattern]]


def _check_inputs(
    paths: list[Path], flags: Mapping[str, Any], settings: Mapping[str, Any]
) -> Inputs:
    peers = list(paths)
    if "require" not in flags:
        # `require` in a configuration file is about the whole release, so the other wheels in
        # an input's folder may meet it. The flag is about only the wheels that were given.
        for folder in dict.fromkeys(path.parent for path in paths):
            peers += wheels_in(folder)
    unpaired = []
    for key in ("against", "baseline"):
        if settings.get(key):
            unpaired += _unpaired_old_wheels(wheels_in(Path(settings[key])), paths)
    return Inputs(paths, unpaired=unpaired, peers=list(dict.fromkeys(peers)))


def _diff_inputs(old: str, new: str) -> Inputs:
    """Return the inputs of `diff OLD NEW`, with each new build paired with an old build."""
    olds = _expand([old])
    news = _expand([new])
    has_folder_of_wheels = wheels_in(Path(old)) or wheels_in(Path(new))
    if len(olds) == len(news) == 1 and not has_folder_of_wheels:
        return Inputs(news, partners={news[0]: olds[0]})
    for path in (*olds, *news):
        if not path.exists():
            raise InputError("no such file or folder", wheel=str(path))
    partners = {}
    for wheel in news:
        if partner := partner_of(wheel, news, olds):
            partners[wheel] = partner
    if not partners:
        raise InputError(
            f"no wheel in {new} has the same project and tags as a wheel in {old}",
            hint="To compare two wheels with different names, give the two files.",
        )
    unpaired = _unpaired_old_wheels(olds, news)
    unpaired += _without_addons([wheel for wheel in news if wheel not in partners])
    return Inputs(list(partners), partners, unpaired)


def _unpaired_old_wheels(olds: Sequence[Path], news: Sequence[Path]) -> list[Path]:
    """Return the old wheels that are not paired with any new wheel. Add-ons are left out."""
    partners = {partner_of(wheel, news, olds) for wheel in news}
    return _without_addons([wheel for wheel in olds if wheel not in partners])


def _without_addons(wheels: Sequence[Path]) -> list[Path]:
    """Return the wheels that are not add-ons. An add-on is compared as part of its host wheel."""
    from wheelslim.packages.wheel.releases import addons_in

    addons: set[Path] = set()
    for folder in {wheel.parent for wheel in wheels}:
        addons.update(addons_in(folder))
    return [wheel for wheel in wheels if wheel not in addons]
