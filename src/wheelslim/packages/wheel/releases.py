"""A folder of wheels as an index: which add-ons an installer would take for a host."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.metadata import RawMetadata
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from wheelslim.errors import InputError, in_wheel
from wheelslim.packages.wheel.addons import ADDONS_NOTICE, EVERY_GPU_EXTRA, addon_version
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.packages.wheel.metadata import read_metadata
from wheelslim.packages.wheel.names import is_universal, linux_machine
from wheelslim.support.wheel_tags import Machine, best_wheel, machines_taking

# The end of the version that served every GPU, in releases that were split with --naming extras.
_EVERY_GPU_VERSION = re.compile(r"\.post\d*9999$")
_STAND_IN = re.compile(r"\.device/stand-ins/libpack-[0-9a-f]+-([^./]+)\.")


class ListedWheel:
    """A wheel by its file name. Its METADATA is read when it is first needed."""

    def __init__(self, path: Path, metadata: RawMetadata | None = None) -> None:
        """Raises `InvalidWheelFilename`."""
        self.path, self._metadata, self._is_on_disk = path, metadata, metadata is None
        self.project, self.version, self.build, self.tags = parse_wheel_filename(path.name)

    @property
    def metadata(self) -> RawMetadata:
        """Its fields."""
        if self._metadata is None:
            with in_wheel(self.path), open_archive(self.path) as archive:
                self._metadata = read_metadata(archive)
        return self._metadata

    @cached_property
    def places(self) -> set[str]:
        """The places, such as sm90, from which this host's libraries load code."""
        if not self._is_on_disk:
            return set()
        with in_wheel(self.path), open_archive(self.path) as archive:
            return {match[1] for name in archive.members if (match := _STAND_IN.search(name))}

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
        """If it is a host with add-ons, the extra that brings all its add-ons."""
        extras = self.metadata.get("provides_extra", [])
        # A split adds its extras after the project's own, which may have such a name too.
        every = next((x for x in reversed(extras) if x.endswith(EVERY_GPU_EXTRA)), None)
        if not every or not (pins := self._pins_of(every)):
            return None
        if "description" in self.metadata:
            return every if ADDONS_NOTICE in self.metadata["description"] else None
        # With no description to read, the extras for single GPUs tell.
        return every if any(self._pins_of(x) & pins for x in self._gpu_extras(every)) else None

    def _gpu_extras(self, every: str) -> list[str]:
        """The extras that are named after a GPU, with the prefix that the extra `every` has."""
        for_gpu = re.compile(rf"{re.escape(every.removesuffix(EVERY_GPU_EXTRA))}(sm|gfx)\d\w*")
        return list(filter(for_gpu.fullmatch, self.metadata.get("provides_extra", [])))

    def _pins_of(self, extra: str) -> set[str]:
        """The projects that an extra brings, if it pins them all to this wheel's version."""
        brought = [r for r in self.requirements if str(r.marker) == f'extra == "{extra}"']
        # The METADATA of an installed wheel may lack the local version of its pins.
        pins = {SpecifierSet(str(wanted.specifier).partition("+")[0]) for wanted in brought}
        as_local = addon_version(Version(f"{self.version.public}+local"))
        is_pinned = any(pins == {SpecifierSet(f"=={v.public}")} for v in (self.version, as_local))
        return {wanted.name for wanted in brought if is_pinned}

    @cached_property
    def device_requirements(self) -> list[Requirement]:
        """What a split added to its requirements. Empty unless it is a host."""
        projects = {
            wanted.name
            for wanted in self.requirements
            if str(wanted.marker) == f'extra == "{self.every_gpu_extra}"'
            or any(
                s.operator == "<=" and _EVERY_GPU_VERSION.search(s.version)
                for s in wanted.specifier
            )
        }
        return [wanted for wanted in self.requirements if wanted.name in projects]

    @property
    def device_extras(self) -> list[str]:
        """The extras that a split added."""
        markers = " ".join(str(wanted.marker) for wanted in self.device_requirements)
        # A GPU whose code stayed in the host has an extra that requires nothing.
        for_gpus = self._gpu_extras(self.every_gpu_extra) if self.every_gpu_extra else []
        extras = self.metadata.get("provides_extra", [])
        return [x for x in extras if x in for_gpus or f'extra == "{x}"' in markers]


class Resolution(NamedTuple):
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


def resolve(host: ListedWheel, extra: str | None, index: Sequence[ListedWheel]) -> Resolution:
    """Return the wheels that `host[extra]` gets from `index`, on every machine that takes it."""
    # Only releases that were split with --naming extras have markers about the platform.
    machine = linux_machine(min(tag.platform for tag in host.tags))
    markers = {"sys_platform": "linux" if machine else "", "platform_machine": machine}
    markers["extra"] = extra or ""
    wanted = [r for r in host.device_requirements if not r.marker or r.marker.evaluate(markers)]
    if not wanted:
        return Resolution([], [])
    hosts = [w for w in index if (w.project, w.version) == (host.project, host.version)]
    machines = machines_taking(host, hosts, index)
    return _merged([_install(wanted, host.places, machine, index) for machine in machines])


def _install(
    wanted: Sequence[Requirement],
    places: Collection[str],
    machine: Machine,
    index: Sequence[ListedWheel],
) -> Resolution:
    """Look up each required project by its name, and then the parts that it requires.

    An add-on's empty wheel does not count for the `places` from which the host needs code.
    """
    found = Resolution([], [])
    waiting = list(wanted)
    for requirement in waiting:
        # With --naming extras, a host requires a range of versions and an extra pins one of them.
        same = [other for other in waiting if other.name == requirement.name]
        project = canonicalize_name(requirement.name)
        allowed = [
            wheel
            for wheel in index
            if wheel.project == project and best_wheel(machine, [wheel])
            if all(other.specifier.contains(wheel.version, prereleases=True) for other in same)
        ]
        newest = max((wheel.version for wheel in allowed), default=None)
        best = best_wheel(machine, (wheel for wheel in allowed if wheel.version == newest))
        needs_code = any(project.endswith(f"-{place}") for place in places)
        if not best or (needs_code and is_universal(best.path)):
            found.missing.append(f"{requirement.name}{same[0].specifier}")
        elif best not in found.wheels:
            found.wheels.append(best)
            waiting += best.requirements
    return found


def every_install(host: ListedWheel, index: Sequence[ListedWheel]) -> Resolution:
    """All that a host may come to need: with each of its extras, and with none."""
    extras = [host.every_gpu_extra] if host.every_gpu_extra else [None, *host.device_extras]
    return _merged([resolve(host, extra, index) for extra in extras])


def _merged(installs: Sequence[Resolution]) -> Resolution:
    return Resolution(
        list(dict.fromkeys(wheel for install in installs for wheel in install.wheels)),
        list(dict.fromkeys(spelt for install in installs for spelt in install.missing)),
    )


def device_wheels_in(folder: Path) -> Iterator[Path]:
    """Yield the wheels of each add-on that some host in the folder requires."""
    index = listed_wheels(folder.glob("*.whl"))
    required = set()
    for host in index:
        with suppress(InputError):  # whoever reads that wheel says what is wrong with it
            required |= {(w.project, w.version) for w in every_install(host, index).wheels}
    yield from (wheel.path for wheel in index if (wheel.project, wheel.version) in required)
