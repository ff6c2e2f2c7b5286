"""Work out which of a project's wheels an installer would choose, using `packaging.tags`.

A "machine" here is one Python on one platform. It is represented by the wheel tags that it accepts,
each with a rank.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

from packaging.tags import Tag, compatible_tags, cpython_tags, generic_tags
from packaging.utils import BuildTag

_INTERPRETER = re.compile(r"([a-z]+)(\d)(\d*)")
_LINUX = re.compile(r"(manylinux|musllinux)_(\d+)_(\d+)_(.+)")
_OLD_NAMES = {"manylinux1": "2_5", "manylinux2010": "2_12", "manylinux2014": "2_17"}

# Each tag that a machine accepts, with its rank. An installer prefers the highest rank.
Machine = Mapping[Tag, int]


class Tagged(Protocol):
    """Anything that has the compatibility tags and the build tag of a wheel's file name."""

    @property
    def tags(self) -> frozenset[Tag]: ...

    @property
    def build(self) -> BuildTag: ...


Wheel = TypeVar("Wheel", bound=Tagged)


def best_wheel(machine: Machine, wheels: Iterable[Wheel]) -> Wheel | None:
    """Return the wheel that an installer on `machine` would choose, or None if none is compatible.

    All `wheels` must be of one project and version.
    """

    def rank(wheel: Wheel) -> int:
        return max(machine.get(tag, 0) for tag in wheel.tags)

    return max(filter(rank, wheels), key=lambda wheel: (rank(wheel), wheel.build), default=None)


def machines_taking(
    host: Wheel, hosts: Collection[Wheel], others: Iterable[Wheel]
) -> list[Machine]:
    """Return the machines whose installer would choose the wheel `host` from `hosts`.

    A machine is one Python on one platform. If several machines rank the tags of `hosts` and
    `others` alike, only one of them is returned. If no machine would choose `host`, return every
    machine that is compatible with `host`, since a user can still install that file directly.
    """
    tags = frozenset(tag for wheel in (host, *hosts, *others) for tag in wheel.tags)
    fitting = [machine for machine in _machines(tags) if best_wheel(machine, [host])]
    choosing = [machine for machine in fitting if best_wheel(machine, [host, *hosts]) is host]
    return choosing or fitting


@lru_cache(maxsize=16)
def _machines(tags: frozenset[Tag]) -> list[Machine]:
    """Return each distinct order in which an installer might rank `tags`.

    This tries every platform in `tags` with every Python that `_pythons_near` gives for them.
    """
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
    """Return the (interpreter, ABI) pairs to try when looking for machines that accept `tag`.

    The first is the tag's own pair. For a cp312 tag, the others are cp312, cp313 and pp312, each
    with the ABI "none". Those stand for Pythons that accept only abi3 or pure-Python wheels.
    """
    major, minor = _version(tag.interpreter)
    same = f"{major}{minor}"
    later = f"{major}{minor + 1}"
    others = [(f"cp{same}", "none"), (f"cp{later}", "none"), (f"pp{same}", "none")]
    return [(tag.interpreter, tag.abi), *others]


def _version(interpreter: str) -> tuple[int, int]:
    """Return the Python version in an interpreter tag, as (3, 12) for cp312."""
    match = _INTERPRETER.fullmatch(interpreter)
    return (int(match[2]), int(match[3] or 0)) if match else (3, 0)


def _ranking(interpreter: str, abi: str, platforms: list[str]) -> list[Tag]:
    """Return the tags that this Python accepts on these platforms, the best first."""
    version = _version(interpreter)
    if interpreter.startswith("cp"):
        own = list(cpython_tags(version, [abi], platforms))
    else:
        own = list(generic_tags(interpreter, [abi], platforms))
    return list(dict.fromkeys([*own, *compatible_tags(version, interpreter, platforms)]))


def _supported_platforms(platform: str, named: Iterable[str]) -> list[str]:
    """Return the platform tags that a system accepts if it only just meets `platform`, best first.

    For example, manylinux_2_28 means a system with glibc 2.28. That system also accepts older
    manylinux tags, but the result includes only those in `named`. The same goes for musllinux.
    """
    own = _linux(platform)
    if not own:
        return ["unnamed" if platform == "any" else platform]
    accepted = []
    for name in named:
        other = _linux(name)
        if not other or other.kind != own.kind or other.architecture != own.architecture:
            continue
        if other.libc_version <= own.libc_version:
            accepted.append((other.libc_version, name))
    newest_first = [name for _, name in sorted(accepted, reverse=True)]
    return [*newest_first, f"linux_{own.architecture}"]


class _LinuxPlatform(NamedTuple):
    """The parts of a platform tag such as manylinux_2_28_x86_64."""

    kind: str  # "manylinux" or "musllinux"
    architecture: str
    libc_version: tuple[int, int]


def _linux(platform: str) -> _LinuxPlatform | None:
    """Parse a manylinux or musllinux platform tag. Returns None for any other tag."""
    kind, _, rest = platform.partition("_")
    if kind in _OLD_NAMES:
        platform = f"manylinux_{_OLD_NAMES[kind]}_{rest}"
    match = _LINUX.fullmatch(platform)
    if not match:
        return None
    kind, major, minor, architecture = match.groups()
    return _LinuxPlatform(kind, architecture, (int(major), int(minor)))
