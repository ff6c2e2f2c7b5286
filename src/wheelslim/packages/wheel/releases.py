"""A folder of wheels as an index: which device wheels an installer would take for a host."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.metadata import RawMetadata
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from wheelslim.errors import InputError, in_wheel
from wheelslim.packages.wheel.addons import ADDONS_NOTICE, EVERY_GPU_EXTRA
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.packages.wheel.metadata import read_metadata
from wheelslim.packages.wheel.names import linux_machine

# A pure wheel is installed on these too, where the markers of --naming extras hold.
_LINUX_MACHINES = ("x86_64", "aarch64")


class ListedWheel:
    """A wheel by its file name. Its METADATA is read when it is first needed."""

    def __init__(self, path: Path, metadata: RawMetadata | None = None) -> None:
        """Raises `InvalidWheelFilename`."""
        self.path, self._metadata = path, metadata
        self.project, self.version, self.build, self.tags = parse_wheel_filename(path.name)

    @property
    def metadata(self) -> RawMetadata:
        """Its fields."""
        if self._metadata is None:
            with in_wheel(self.path), open_archive(self.path) as archive:
                self._metadata = read_metadata(archive)
        return self._metadata

    @cached_property
    def requirements(self) -> list[Requirement]:
        """Those that can be read."""
        found = []
        for line in self.metadata.get("requires_dist", []):
            with suppress(InvalidRequirement):
                found.append(Requirement(line))
        return found

    @cached_property
    def every_gpu_extra(self) -> str | None:
        """If it is a host of --naming addons, the extra that brings all its add-ons."""
        extras = self.metadata.get("provides_extra", [])
        # A split adds its extras after the project's own, which may have such a name too.
        every = next((x for x in reversed(extras) if x.endswith(EVERY_GPU_EXTRA)), None)
        if not every or not (pins := self._pins_of(every)):
            return None
        if "description" in self.metadata:
            return every if ADDONS_NOTICE in self.metadata["description"] else None
        # With no description to read, the extras for single GPUs tell.
        for_gpu = re.compile(rf"{re.escape(every.removesuffix(EVERY_GPU_EXTRA))}(sm|gfx)\d\w*")
        return (
            every
            if any(self._pins_of(x) & pins for x in filter(for_gpu.fullmatch, extras))
            else None
        )

    def _pins_of(self, extra: str) -> set[str]:
        """The projects that an extra brings, if it pins them all to this wheel's version."""
        brought = [r for r in self.requirements if str(r.marker) == f'extra == "{extra}"']
        # The METADATA of an installed wheel may lack the local version of its pins.
        pins = {SpecifierSet(str(wanted.specifier).partition("+")[0]) for wanted in brought}
        is_pinned = pins == {SpecifierSet(f"=={self.version.public}")}
        return {wanted.name for wanted in brought if is_pinned}

    @cached_property
    def device_requirements(self) -> list[Requirement]:
        """What a split added to its requirements. Empty unless it is a host."""
        projects = {
            wanted.name
            for wanted in self.requirements
            if str(wanted.marker) == f'extra == "{self.every_gpu_extra}"'
            or any(s.operator == "<=" and _serves_every_gpu(s.version) for s in wanted.specifier)
        }
        return [wanted for wanted in self.requirements if wanted.name in projects]

    @property
    def device_extras(self) -> list[str]:
        """The extras that a split added."""
        markers = " ".join(str(wanted.marker) for wanted in self.device_requirements)
        return [x for x in self.metadata.get("provides_extra", []) if f'extra == "{x}"' in markers]


def _serves_every_gpu(version: str) -> bool:
    _, is_post, number = version.partition(".post")
    return bool(is_post) and number.endswith("9999")


class Install(NamedTuple):
    """What comes with a host wheel."""

    wheels: list[ListedWheel]
    missing: list[str]  # requirements that no wheel meets


def listed_wheels(paths: Iterable[Path]) -> list[ListedWheel]:
    """Those of these files that have a wheel's name."""
    found = []
    for path in sorted(paths):
        with suppress(InvalidWheelFilename):
            found.append(ListedWheel(path))
    return found


def wheels_beside(path: Path) -> list[ListedWheel]:
    """The wheels in the folder of `path`."""
    return listed_wheels(path.parent.glob("*.whl"))


def resolve(host: ListedWheel, extra: str | None, index: Sequence[ListedWheel]) -> Install:
    """The device wheels that `host[extra]` gets from `index`, on each of its platforms."""
    wheels: dict[ListedWheel, None] = {}
    missing: dict[str, None] = {}
    for tag in sorted(host.tags, key=str):
        for markers in _environments(tag, extra):
            wanted = [
                r for r in host.device_requirements if not r.marker or r.marker.evaluate(markers)
            ]
            waiting = [
                [r for r in wanted if r.name == name] for name in {r.name: 0 for r in wanted}
            ]
            for ranges in waiting:
                if not (wheel := _best(ranges, tag, index)):
                    missing[f"{ranges[0].name}{ranges[0].specifier}"] = None
                elif wheel not in wheels:
                    wheels[wheel] = None
                    waiting += ([part] for part in wheel.requirements)
    return Install(list(wheels), list(missing))


def every_install(host: ListedWheel, index: Sequence[ListedWheel]) -> Install:
    """All that a host may come to need: with each of its extras, and with none."""
    installs = [resolve(host, extra, index) for extra in (None, *host.device_extras)]
    return Install(
        list(dict.fromkeys(wheel for install in installs for wheel in install.wheels)),
        list(dict.fromkeys(spelt for install in installs for spelt in install.missing)),
    )


def _environments(tag: Tag, extra: str | None) -> Iterator[dict[str, str]]:
    machine = linux_machine(tag.platform)
    for name in _LINUX_MACHINES if tag.platform == "any" else [machine]:
        system = "linux" if name else tag.platform
        yield {"sys_platform": system, "platform_machine": name, "extra": extra or ""}


def _best(
    ranges: Sequence[Requirement], tag: Tag, index: Sequence[ListedWheel]
) -> ListedWheel | None:
    """The highest version, and of that, the wheel whose tag is closest to the host's."""
    ranks = {Tag("py3", "none", "any"): 1, Tag("py3", "none", tag.platform): 2, tag: 3}
    fitting = [
        wheel
        for wheel in index
        if wheel.project == canonicalize_name(ranges[0].name) and wheel.tags & ranks.keys()
        if all(wanted.specifier.contains(wheel.version, prereleases=True) for wanted in ranges)
    ]
    return max(
        fitting,
        key=lambda w: (w.version, max(ranks.get(t, 0) for t in w.tags), w.build),
        default=None,
    )


def device_wheels_in(folder: Path) -> Iterator[Path]:
    """The wheels in a folder that some host in it requires."""
    index = listed_wheels(folder.glob("*.whl"))
    for host in index:
        with suppress(InputError):  # whoever reads that wheel says what is wrong with it
            yield from (wheel.path for wheel in every_install(host, index).wheels)
