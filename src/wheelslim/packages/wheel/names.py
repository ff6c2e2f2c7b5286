"""Wheel file names, and the tags in them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from pathlib import PurePath
from typing import NamedTuple

from packaging.tags import parse_tag
from packaging.utils import canonicalize_name

_LINUX = re.compile(r"(?:many|musl)?linux(?:\d+|_\d+_\d+)?_(.+)")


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


def linux_machine(platform: str) -> str:
    """The machine of these platform tags, or nothing unless they are for Linux on just one."""
    matches = map(_LINUX.fullmatch, platform.split("."))
    machine, *others = {match[1] if match else "" for match in matches}
    return "" if others else machine


class Tags(NamedTuple):
    """What follows the version in a wheel's file name."""

    build: str
    python: str
    abi: str
    platform: str

    @classmethod
    def of(cls, file_name: str) -> Tags:
        """The tags of a wheel without a variant label."""
        *build, python, abi, platform = file_name.removesuffix(".whl").split("-")[2:]
        return cls("".join(build), python, abi, platform)

    def __str__(self) -> str:
        return "-".join(filter(None, self))

    def expanded(self) -> list[str]:
        """Each single tag, as a WHEEL file lists them."""
        return sorted(map(str, parse_tag(f"{self.python}-{self.abi}-{self.platform}")))

    @property
    def linux_machine(self) -> str:
        """Its machine, such as x86_64, or nothing unless it is for Linux on just one."""
        return linux_machine(self.platform)


def is_universal(wheel: PurePath) -> bool:
    """Whether a wheel is for any platform. Such a wheel of an add-on is empty."""
    return platform_tags(wheel.name) == "any"


def universal_tags(hosts: Iterable[Tags]) -> Tags:
    """The tags of an add-on's empty wheel, which every machine takes as its last choice."""
    return Tags("", _any_python(hosts), "none", "any")


def device_tags(hosts: Mapping[Tags, Hashable]) -> dict[Tags, Tags]:
    """Return the tags of one add-on's wheel for each host, given the code that it holds for each.

    An installer chooses the two wheels apart, each by its tags. Equal tags always pair them. A
    shared py3-none wheel is used only where no installer could prefer it to the right one, and
    the empty wheel only where no wheel with code could be installed instead.
    """
    any_libc = any(tags.platform.startswith("linux") for tags in hosts)
    rivals = defaultdict(list)
    for tags in hosts:
        is_musl = "musl" in tags.platform and not any_libc
        rivals[tags.linux_machine or tags.platform, is_musl].append(tags)
    result = {tags: tags for tags in hosts}
    for family in rivals.values():
        if not any(hosts[tags] for tags in family):
            result |= dict.fromkeys(family, universal_tags(hosts))
            continue
        by_code = defaultdict(list)
        for tags in family:
            by_code[hosts[tags]].append(tags)
        sharing = max(by_code.values(), key=len)
        others = [tags for tags in family if tags not in sharing]
        one_platform = len({tags.platform for tags in family}) == 1
        # A wheel for one Python outranks py3-none there, and fits no other Python.
        outranked = one_platform and all(tags.abi not in ("none", "abi3") for tags in family)
        if not others or (outranked and sharing[1:]):
            platforms = sorted({name for tags in sharing for name in tags.platform.split(".")})
            build = max(tags.build for tags in sharing)
            shared = Tags(build, _any_python(sharing), "none", ".".join(platforms))
            result |= dict.fromkeys(sharing, shared)
    return result


def _any_python(hosts: Iterable[Tags]) -> str:
    """The Python tag that fits wherever one of these hosts does."""
    return "py2.py3" if any(re.search("[a-z]2", tags.python) for tags in hosts) else "py3"
