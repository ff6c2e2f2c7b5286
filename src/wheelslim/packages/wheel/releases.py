"""Treat a folder of wheels as an index, and find the add-ons that a host wheel would install.

A *host wheel* is what `split` leaves of a wheel, and its *add-ons* are the wheels that hold its GPU
code. Each add-on has a *label*, such as sm90.

This module also reads releases made with the former --naming extras. Such a release keeps all GPU
code in one project, which has a different .post version for each extra.
"""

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

# With the former --naming extras, the version that held the code for every GPU ended like this.
_EVERY_GPU_VERSION = re.compile(r"\.post\d*9999$")
# A host wheel has a placeholder library for each file that it loads from an add-on. The group in
# this pattern is the label of that add-on.
_STAND_IN = re.compile(r"\.device/stand-ins/libpack-[0-9a-f]+-([^./]+)\.")


class ListedWheel:
    """A wheel in a folder, known by its file name. Its METADATA is read when first needed."""

    def __init__(self, path: Path, metadata: RawMetadata | None = None) -> None:
        """Parse the file name, and raise `InvalidWheelFilename` if it is not a wheel's.

        Pass `metadata` if there is no wheel file to read it from.
        """
        self.path = path
        self._metadata = metadata
        self._is_on_disk = metadata is None
        self.project, self.version, self.build, self.tags = parse_wheel_filename(path.name)

    @property
    def metadata(self) -> RawMetadata:
        """The fields of the wheel's METADATA."""
        if self._metadata is None:
            with in_wheel(self.path), open_archive(self.path) as archive:
                self._metadata = read_metadata(archive)
        return self._metadata

    @cached_property
    def labels(self) -> set[str]:
        """The labels, such as sm90, of the add-ons from which this host wheel loads GPU code."""
        if not self._is_on_disk:
            return set()
        with in_wheel(self.path), open_archive(self.path) as archive:
            matches = [_STAND_IN.search(name) for name in archive.members]
        return {match[1] for match in matches if match}

    @cached_property
    def requirements(self) -> list[Requirement]:
        """The wheel's Requires-Dist entries, leaving out any that cannot be parsed."""
        found = []
        for line in self.metadata.get("requires_dist", []):
            with suppress(InvalidRequirement):
                found.append(Requirement(line))
        return found

    @cached_property
    def every_gpu_extra(self) -> str | None:
        """The extra that installs all of this wheel's add-ons, or None if the wheel has none."""
        # The project may have such an extra of its own, but `split` adds its extras last.
        candidates = [extra for extra in self._extras if extra.endswith(EVERY_GPU_EXTRA)]
        if not candidates:
            return None
        every = candidates[-1]
        projects = self._pinned_projects(every)
        if not projects:
            return None
        if "description" in self.metadata:
            is_from_split = ADDONS_NOTICE in self.metadata["description"]
        else:
            # Without a description, look for an extra such as sm90 that requires the same projects.
            is_from_split = any(
                self._pinned_projects(extra) & projects for extra in self._gpu_extras(every)
            )
        return every if is_from_split else None

    @property
    def _extras(self) -> list[str]:
        return self.metadata.get("provides_extra", [])

    def _gpu_extras(self, every_gpu_extra: str) -> list[str]:
        """Return the extras for single GPU architectures, such as sm90.

        They must have the same prefix as `every_gpu_extra`: cuda-all-gpus goes with cuda-sm90.
        """
        prefix = every_gpu_extra.removesuffix(EVERY_GPU_EXTRA)
        pattern = re.compile(rf"{re.escape(prefix)}(sm|gfx)\d\w*")
        return [extra for extra in self._extras if pattern.fullmatch(extra)]

    def _pinned_projects(self, extra: str) -> set[str]:
        """Return the projects that `extra` requires, if they look like this release's add-ons.

        Each of the extra's requirements must be NAME==VERSION, with the version that `split` gives
        to this release's add-ons. If any requirement differs, return an empty set.
        """
        required = [each for each in self.requirements if _is_for_extra(each, extra)]
        # The METADATA of an installed wheel may lack the local version that its pins have. So
        # compare only public versions, and also accept the one that a local build's add-ons get.
        pins = {SpecifierSet(str(each.specifier).partition("+")[0]) for each in required}
        of_local_build = addon_version(Version(f"{self.version.public}+local"))
        for version in (self.version, of_local_build):
            if pins == {SpecifierSet(f"=={version.public}")}:
                return {each.name for each in required}
        return set()

    @cached_property
    def device_requirements(self) -> list[Requirement]:
        """This wheel's requirements on its add-ons. Only a host wheel from `split` has any."""
        projects = {
            each.name
            for each in self.requirements
            if _is_for_extra(each, self.every_gpu_extra) or _is_from_naming_extras(each)
        }
        return [each for each in self.requirements if each.name in projects]

    @property
    def device_extras(self) -> list[str]:
        """The extras that `split` added to this wheel, such as sm90 and all-gpus."""
        markers = " ".join(str(each.marker) for each in self.device_requirements)
        # If a GPU's code stayed in the host, its extra requires nothing, so no marker names it.
        gpu_extras = self._gpu_extras(self.every_gpu_extra) if self.every_gpu_extra else []
        return [
            extra
            for extra in self._extras
            if extra in gpu_extras or f'extra == "{extra}"' in markers
        ]


def _is_for_extra(requirement: Requirement, extra: str | None) -> bool:
    """Return whether the only condition on a requirement is that `extra` is requested."""
    return str(requirement.marker) == f'extra == "{extra}"'


def _is_from_naming_extras(requirement: Requirement) -> bool:
    """Return whether an earlier wheelslim wrote this requirement, with `split --naming extras`.

    Such a requirement has an upper bound (<=) whose version matches `_EVERY_GPU_VERSION`.
    """
    return any(
        bound.operator == "<=" and _EVERY_GPU_VERSION.search(bound.version)
        for bound in requirement.specifier
    )


class Resolution(NamedTuple):
    """The add-on wheels that would be installed with a host wheel, and any unmet requirements."""

    wheels: list[ListedWheel]
    missing: list[str]  # requirements that no wheel meets


def listed_wheels(paths: Iterable[Path]) -> list[ListedWheel]:
    """Return a `ListedWheel` for each path that has a valid wheel name, sorted by path."""
    found = []
    for path in sorted(paths):
        with suppress(InvalidWheelFilename):
            found.append(ListedWheel(path))
    return found


def wheels_beside(path: Path) -> list[ListedWheel]:
    """Return all the wheels in the folder that contains `path`."""
    return listed_wheels(path.parent.glob("*.whl"))


def resolve(host: ListedWheel, extra: str | None, index: Sequence[ListedWheel]) -> Resolution:
    """Return the add-ons in `index` that would be installed with `host[extra]`.

    Different machines may get different add-on wheels. The result includes the wheels for every
    machine that would choose `host`.
    """
    # Only releases that were split with the former --naming extras have platform markers.
    architecture = linux_machine(min(tag.platform for tag in host.tags))
    environment = {
        "sys_platform": "linux" if architecture else "",
        "platform_machine": architecture,
        "extra": extra or "",
    }
    requirements = [
        each
        for each in host.device_requirements
        if not each.marker or each.marker.evaluate(environment)
    ]
    if not requirements:
        return Resolution([], [])
    release = (host.project, host.version)
    hosts = [wheel for wheel in index if (wheel.project, wheel.version) == release]
    machines = machines_taking(host, hosts, index)
    return _merged([_install(requirements, host.labels, machine, index) for machine in machines])


def _install(
    requirements: Sequence[Requirement],
    needed_labels: Collection[str],
    machine: Machine,
    index: Sequence[ListedWheel],
) -> Resolution:
    """Return the wheels that `machine` would install for `requirements`, with dependencies.

    `needed_labels`, such as sm90, name the add-ons from which the host wheel loads GPU code. Such
    an add-on is reported as missing if `machine` would get only its empty py3-none-any wheel.
    """
    found = Resolution([], [])
    queue = list(requirements)
    for requirement in queue:  # the queue grows while it is read
        # With --naming extras, a host requires a range of versions and an extra pins one of them.
        specifiers = [other.specifier for other in queue if other.name == requirement.name]
        project = canonicalize_name(requirement.name)
        best = _newest_wheel(project, specifiers, machine, index)
        needs_code = any(project.endswith(f"-{label}") for label in needed_labels)
        if not best or (needs_code and is_universal(best.path)):
            found.missing.append(f"{requirement.name}{specifiers[0]}")
        elif best not in found.wheels:
            found.wheels.append(best)
            queue += best.requirements
    return found


def _newest_wheel(
    project: str, specifiers: Sequence[SpecifierSet], machine: Machine, index: Sequence[ListedWheel]
) -> ListedWheel | None:
    """Return the wheel of `project` that an installer on `machine` would pick, or None."""
    allowed = []
    for wheel in index:
        if wheel.project != project or not best_wheel(machine, [wheel]):
            continue
        if all(specifier.contains(wheel.version, prereleases=True) for specifier in specifiers):
            allowed.append(wheel)
    newest = max((wheel.version for wheel in allowed), default=None)
    return best_wheel(machine, (wheel for wheel in allowed if wheel.version == newest))


def every_install(host: ListedWheel, index: Sequence[ListedWheel]) -> Resolution:
    """Return every add-on in `index` that `host` requires, by default or through any extra."""
    extras = [host.every_gpu_extra] if host.every_gpu_extra else [None, *host.device_extras]
    return _merged([resolve(host, extra, index) for extra in extras])


def _merged(installs: Sequence[Resolution]) -> Resolution:
    """Combine several resolutions into one, without duplicates."""
    wheels = [wheel for install in installs for wheel in install.wheels]
    missing = [requirement for install in installs for requirement in install.missing]
    return Resolution(list(dict.fromkeys(wheels)), list(dict.fromkeys(missing)))


def addons_in(folder: Path) -> Iterator[Path]:
    """Yield the wheels in a folder that are add-ons of a host wheel in the same folder."""
    index = listed_wheels(folder.glob("*.whl"))
    required = set()
    for host in index:
        with suppress(InputError):  # an unreadable wheel is reported when it is opened as an input
            addons = every_install(host, index).wheels
            required |= {(addon.project, addon.version) for addon in addons}
    yield from (wheel.path for wheel in index if (wheel.project, wheel.version) in required)
