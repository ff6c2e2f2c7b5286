"""Parse and build wheel file names, and choose the tags of add-ons.

An add-on is a project that holds GPU code for a host wheel. Every add-on also has an empty wheel
with the platform tag "any". That wheel satisfies the host's requirement on machines that need no
code from the add-on.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from pathlib import PurePath
from typing import NamedTuple

from packaging.tags import parse_tag
from packaging.utils import canonicalize_name

_LINUX = re.compile(r"(?:many|musl)?linux(?:\d+|_\d+_\d+)?_(.+)")


def without_variant_label(file_name: str) -> str:
    """Return a wheel's file name without its variant label (PEP 825), if it has one.

    The label comes last, where `packaging` would mistake it for the platform tag.
    """
    parts = file_name.removesuffix(".whl").split("-")
    # A name has five parts, plus an optional build tag, which comes third and starts with a digit.
    has_label = len(parts) == 7 or (len(parts) == 6 and not parts[2][:1].isdigit())
    return "-".join(parts[:-1]) + ".whl" if has_label else file_name


def escaped(project: str) -> str:
    """Return a project name as a wheel's file name spells it: My.Project gives my_project."""
    return canonicalize_name(project).replace("-", "_")


def platform_tags(file_name: str) -> str:
    """Return the platform part of a wheel's file name, such as "manylinux_2_28_x86_64".

    Several tags are joined by dots, as they are in the name.
    """
    return without_variant_label(file_name).removesuffix(".whl").rpartition("-")[2]


def platform_is_arm(platform: str | None) -> bool | None:
    """Return whether these platform tags are for Arm, or None if they are absent or "any"."""
    if not platform or platform == "any":
        return None
    return bool(re.search("aarch64|arm", platform))


def linux_machine(platform: str) -> str:
    """Return the CPU architecture, such as x86_64, that these Linux platform tags are for.

    Return "" if any tag is not for Linux, or if the tags name several architectures.
    """
    machines = set()
    for tag in platform.split("."):
        match = _LINUX.fullmatch(tag)
        if not match:
            return ""
        machines.add(match[1])
    return machines.pop() if len(machines) == 1 else ""


class Tags(NamedTuple):
    """The build, Python, ABI and platform tags in a wheel's file name."""

    build: str  # "" if the name has no build tag
    python: str
    abi: str
    platform: str

    @classmethod
    def of(cls, file_name: str) -> Tags:
        """Return the tags in a wheel's file name, which must not have a variant label."""
        *build, python, abi, platform = file_name.removesuffix(".whl").split("-")[2:]
        return cls("".join(build), python, abi, platform)

    def __str__(self) -> str:
        return "-".join(filter(None, self))

    def expanded(self) -> list[str]:
        """Return every python-abi-platform combination, as a WHEEL file lists them."""
        return sorted(map(str, parse_tag(f"{self.python}-{self.abi}-{self.platform}")))

    @property
    def linux_machine(self) -> str:
        """The CPU architecture of a Linux wheel, such as x86_64.

        It is "" if the tags are for another system, or for several architectures.
        """
        return linux_machine(self.platform)


def is_universal(wheel: PurePath) -> bool:
    """Return whether a wheel's platform tag is "any". An add-on's wheel with that tag is empty."""
    return platform_tags(wheel.name) == "any"


def universal_tags(hosts: Iterable[Tags]) -> Tags:
    """Return the tags of an add-on's empty wheel, normally py3-none-any.

    An installer picks this wheel only if no other wheel of the add-on is compatible.
    """
    return Tags("", _any_python(hosts), "none", "any")


def addon_tags(hosts: Mapping[Tags, Hashable]) -> dict[Tags, Tags]:
    """Map the tags of each host wheel to the tags of the add-on wheel that goes with it.

    A host wheel is what `split` leaves of a wheel. Each value of `hosts` identifies that host's GPU
    code in the add-on. Equal values mean equal code, and an empty value means no code.

    An installer picks the host and the add-on independently, each by its tags. So by default an
    add-on wheel gets its host's tags, which always pairs the two correctly. There are two
    exceptions:

    - Hosts with equal code share one py3-none wheel, unless another host could get it by mistake.
    - If no host for a platform has code, those hosts get the add-on's empty py3-none-any wheel.
    """
    result = {tags: tags for tags in hosts}
    for family in _by_kind_of_machine(hosts):
        if not any(hosts[tags] for tags in family):
            result |= dict.fromkeys(family, universal_tags(hosts))
            continue
        by_code = defaultdict(list)
        for tags in family:
            by_code[hosts[tags]].append(tags)
        sharing = max(by_code.values(), key=len)
        if _can_share_a_wheel(sharing, family):
            result |= dict.fromkeys(sharing, _shared_tags(sharing))
    return result


def _by_kind_of_machine(hosts: Collection[Tags]) -> list[list[Tags]]:
    """Group the host wheels by platform. On Linux, that means by CPU architecture and libc.

    An installer on one machine thus chooses among the wheels of one group.
    """
    # A bare linux_* tag fits both glibc and musl, so it joins their wheels into one group.
    fits_any_libc = any(tags.platform.startswith("linux") for tags in hosts)
    families = defaultdict(list)
    for tags in hosts:
        is_musl = "musl" in tags.platform and not fits_any_libc
        families[tags.linux_machine or tags.platform, is_musl].append(tags)
    return list(families.values())


def _can_share_a_wheel(sharing: Collection[Tags], family: Collection[Tags]) -> bool:
    """Return whether the host wheels in `sharing` can all use one py3-none add-on wheel.

    `family` is all the host wheels for the same platform. A host outside `sharing` needs different
    GPU code. So sharing is safe only if no installer would pair such a host with the shared wheel.
    """
    if len(sharing) == len(family):
        return True
    # The other hosts get add-ons with their own tags. If such a wheel is for one Python version,
    # it outranks py3-none on that version, and cannot be installed on any other.
    has_one_platform = len({tags.platform for tags in family}) == 1
    each_is_for_one_python = all(tags.abi not in ("none", "abi3") for tags in family)
    return len(sharing) > 1 and has_one_platform and each_is_for_one_python


def _shared_tags(hosts: Collection[Tags]) -> Tags:
    """Return the tags of a wheel that can be installed wherever any of these hosts can."""
    platforms = sorted({platform for tags in hosts for platform in tags.platform.split(".")})
    build = max(tags.build for tags in hosts)
    return Tags(build, _any_python(hosts), "none", ".".join(platforms))


def _any_python(hosts: Iterable[Tags]) -> str:
    """Return the Python tag "py3", or "py2.py3" if one of the hosts is for Python 2."""
    return "py2.py3" if any(re.search("[a-z]2", tags.python) for tags in hosts) else "py3"
