"""Which of a project's wheels an installer takes, by the ranking of `packaging.tags`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Protocol, TypeVar

from packaging.tags import Tag, compatible_tags, cpython_tags, generic_tags
from packaging.utils import BuildTag

_INTERPRETER = re.compile(r"([a-z]+)(\d)(\d*)")
_LINUX = re.compile(r"(manylinux|musllinux)_(\d+)_(\d+)_(.+)")
_OLD_NAMES = {"manylinux1": "2_5", "manylinux2010": "2_12", "manylinux2014": "2_17"}

# A Python on a platform: each tag that it takes, with its rank. The highest rank is the best.
Machine = Mapping[Tag, int]


class Tagged(Protocol):
    """A wheel, as far as its file name tells."""

    @property
    def tags(self) -> frozenset[Tag]: ...

    @property
    def build(self) -> BuildTag: ...


Wheel = TypeVar("Wheel", bound=Tagged)


def best_wheel(machine: Machine, wheels: Iterable[Wheel]) -> Wheel | None:
    """Return the wheel that the machine prefers among those of one version, if any fits."""

    def rank(wheel: Wheel) -> int:
        return max(machine.get(tag, 0) for tag in wheel.tags)

    return max(filter(rank, wheels), key=lambda wheel: (rank(wheel), wheel.build), default=None)


def machines_taking(
    host: Wheel, hosts: Collection[Wheel], others: Iterable[Wheel]
) -> list[Machine]:
    """Return each kind of machine that prefers `host` to the rest of `hosts`.

    There is one for every way in which machines can rank these wheels and `others`. A host that
    no machine prefers can still be installed from its file, wherever it fits.
    """
    tags = frozenset(tag for wheel in (host, *hosts, *others) for tag in wheel.tags)
    fitting = [machine for machine in _machines(tags) if best_wheel(machine, [host])]
    return [m for m in fitting if best_wheel(m, [host, *hosts]) is host] or fitting


@lru_cache(maxsize=16)
def _machines(tags: frozenset[Tag]) -> list[Machine]:
    """Combine every Python that the tags tell apart with every platform that they name."""
    platforms = sorted({tag.platform for tag in tags})
    pythons = sorted({python for tag in tags for python in _pythons_near(tag)})
    machines: dict[tuple[Tag, ...], None] = {}
    for platform in platforms:
        supported = _supported_platforms(platform, platforms)
        for interpreter, abi in pythons:
            ranking = _ranking(interpreter, abi, supported)
            machines[tuple(tag for tag in ranking if tag in tags)] = None
    return [{tag: len(ranking) - at for at, tag in enumerate(ranking)} for ranking in machines]


def _pythons_near(tag: Tag) -> list[tuple[str, str]]:
    """The tag's own Python and ABI, and the Pythons that only its abi3 or py3 wheels would fit."""
    major, minor = _version(tag.interpreter)
    same, later = f"{major}{minor}", f"{major}{minor + 1}"
    others = [(f"cp{same}", "none"), (f"cp{later}", "none"), (f"pp{same}", "none")]
    return [(tag.interpreter, tag.abi), *others]


def _version(interpreter: str) -> tuple[int, int]:
    match = _INTERPRETER.fullmatch(interpreter)
    return (int(match[2]), int(match[3] or 0)) if match else (3, 0)


def _ranking(interpreter: str, abi: str, platforms: list[str]) -> list[Tag]:
    """The tags that this Python takes on these platforms, the best first."""
    version = _version(interpreter)
    if interpreter.startswith("cp"):
        own = list(cpython_tags(version, [abi], platforms))
    else:
        own = list(generic_tags(interpreter, [abi], platforms))
    return list(dict.fromkeys([*own, *compatible_tags(version, interpreter, platforms)]))


def _supported_platforms(platform: str, named: Iterable[str]) -> list[str]:
    """Those of the `named` platforms that the oldest machine for `platform` takes, best first."""
    if not (own := _linux(platform)):
        return ["unnamed" if platform == "any" else platform]
    _, machine, _ = own
    by_age = {name: other for name in named if (other := _linux(name)) and other[:2] == own[:2]}
    old_enough = [name for name, other in by_age.items() if other <= own]
    return [*sorted(old_enough, key=lambda n: (by_age[n], n), reverse=True), f"linux_{machine}"]


def _linux(platform: str) -> tuple[str, str, tuple[int, int]] | None:
    """The C library, the machine and the C library's version that a Linux platform tag names."""
    kind, _, rest = platform.partition("_")
    if kind in _OLD_NAMES:
        platform = f"manylinux_{_OLD_NAMES[kind]}_{rest}"
    match = _LINUX.fullmatch(platform)
    return (match[1], match[4], (int(match[2]), int(match[3]))) if match else None
