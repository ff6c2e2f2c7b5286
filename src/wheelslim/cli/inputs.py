"""From the paths on a command line to the inputs that a command runs on."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.packages.wheel.pairing import partner_of, wheels_in


def expand(patterns: Sequence[str]) -> list[Path]:
    """Expand folders of wheels, and the patterns that the shell did not.

    A pattern without a match stays, and is reported as a missing file.
    """
    paths: dict[Path, Path] = {}
    for pattern in patterns:
        found = [] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        for match in map(Path, found or [pattern]):
            for path in wheels_in(match) or [match]:
                paths.setdefault(path.absolute(), path)
    return list(paths.values())


def pair(old: str, new: str) -> tuple[dict[Path, Path], list[Path]]:
    """The old input for each new one of `diff`, and the wheels that have no partner."""
    olds, news = expand([old]), expand([new])
    if len(olds) == len(news) == 1 and not (wheels_in(Path(old)) or wheels_in(Path(new))):
        return {news[0]: olds[0]}, []
    for path in (*olds, *news):
        if not path.exists():
            raise InputError("no such file or folder", wheel=str(path))
    pairs = {wheel: partner for wheel in news if (partner := partner_of(wheel, news, olds))}
    if not pairs:
        raise InputError(
            f"{old} and {new} hold no wheels of the same project and tags",
            hint="To compare two wheels whatever their names, give the two files.",
        )
    return pairs, unclaimed(olds, news) + _hosts([wheel for wheel in news if wheel not in pairs])


def unclaimed(olds: Sequence[Path], news: Sequence[Path]) -> list[Path]:
    """The old wheels that are the partner of no new one."""
    partners = {partner_of(wheel, news, olds) for wheel in news}
    return _hosts([wheel for wheel in olds if wheel not in partners])


def _hosts(wheels: Sequence[Path]) -> list[Path]:
    """Device wheels are left out. Their code is compared as that of the host beside them."""
    from wheelslim.packages.wheel.releases import device_wheels_in

    required = {path for folder in {w.parent for w in wheels} for path in device_wheels_in(folder)}
    return [wheel for wheel in wheels if wheel not in required]
