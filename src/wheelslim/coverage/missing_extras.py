"""For an installed package that was split, the command that brings the code of one GPU."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name

from wheelslim.formats.joiner.reader import PackStatus
from wheelslim.gpus.selection import choose
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu, parse_target
from wheelslim.inventory.library import Library
from wheelslim.packages.base import InstalledPackage
from wheelslim.packages.wheel.names import escaped
from wheelslim.packages.wheel.releases import ListedWheel

_NUMBERED = re.compile(r"(?:^|-)sm(\d{2,3})$")
_SAFE_NAME = re.compile(r"[\w.-]+", re.ASCII)


class SplitHost(NamedTuple):
    """An installed host package, with its METADATA as that of a wheel."""

    wheel: ListedWheel
    places: Sequence[tuple[str, PackStatus]]  # of all its joiners
    installed: Collection[InstalledPackage]  # all that the environment holds

    @classmethod
    def of(
        cls,
        package: InstalledPackage,
        libraries: Sequence[Library],
        installed: Collection[InstalledPackage],
    ) -> SplitHost | None:
        """None unless the package was split, and its METADATA can be read."""
        if not package.metadata or not any(library.is_detached for library in libraries):
            return None
        try:
            name = Path(f"{escaped(package.name)}-{package.version}-py3-none-any.whl")
            wheel = ListedWheel(name, parse_email(package.metadata.read_bytes())[0])
        except (OSError, InvalidWheelFilename):
            return None
        places = [pair for library in libraries for pair in library.packs.items()]
        return cls(wheel, places, installed) if wheel.device_requirements else None

    def command_for(self, gpu: Gpu) -> str | None:
        """None if all that the release has for `gpu` is installed."""
        extras = list(filter(_SAFE_NAME.fullmatch, self.wheel.device_extras))
        extra = _extra_named_for(gpu, extras)
        if self.wheel.every_gpu_extra:
            extra = self._addon_extra(gpu, extra, extras)
        elif not extra:
            numbers = _by_number(extras)
            is_too_old = gpu.vendor == NVIDIA and gpu.number < min(numbers, default=0)
            return None if is_too_old else self._every_gpu_command()
        elif not self._lacks(extra):
            return None
        return extra and f'pip install "{self.wheel.project}[{extra}]=={self.wheel.version}"'

    def _addon_extra(self, gpu: Gpu, named: str | None, extras: Sequence[str]) -> str | None:
        """The extra that is named for `gpu`, or else the smallest with the code that suits it."""
        absent = {name for name, place in self.places if place.state != "present"}
        brought = {extra: self._places_of(extra) for extra in extras}
        if named:
            return named if brought[named] & absent else None
        shape = [(name, parse_target(t)) for name, place in self.places for t in place.targets]
        wanted = {shape[at][0] for at in choose(tuple(target for _, target in shape), gpu)}
        return _smallest_with(wanted, brought) if wanted & absent else None

    def _places_of(self, extra: str) -> set[str]:
        projects = [
            wanted.name for wanted in self.wheel.device_requirements if _is_of(wanted, extra)
        ]
        return {name for name, _ in self.places if any(p.endswith(f"-{name}") for p in projects)}

    def _device_versions(self) -> set[str]:
        project = canonicalize_name(self.wheel.device_requirements[0].name)
        return {p.version for p in self.installed if canonicalize_name(p.name) == project}

    def _every_gpu_version(self) -> str:
        """With --naming extras, the highest version of the device project serves every GPU."""
        bounds = (s for wanted in self.wheel.device_requirements for s in wanted.specifier)
        return next((bound.version for bound in bounds if bound.operator == "<="), "")

    def _lacks(self, extra: str) -> bool:
        pins = (r for r in self.wheel.device_requirements if _is_of(r, extra))
        enough = {self._every_gpu_version(), *(s.version for pin in pins for s in pin.specifier)}
        return not enough & self._device_versions()

    def _every_gpu_command(self) -> str | None:
        project, version = self.wheel.device_requirements[0].name, self._every_gpu_version()
        return None if version in self._device_versions() else f'pip install "{project}=={version}"'


def _is_of(requirement: Requirement, extra: str) -> bool:
    return f'extra == "{extra}"' in str(requirement.marker)


def _smallest_with(wanted: set[str], brought: Mapping[str, set[str]]) -> str | None:
    enough = [extra for extra, places in brought.items() if wanted <= places]
    return min(enough, key=lambda extra: len(brought[extra]), default=None)


def _by_number(extras: Sequence[str]) -> dict[int, str]:
    return {int(match[1]): extra for extra in extras if (match := _NUMBERED.search(extra))}


def _extra_named_for(gpu: Gpu, extras: Sequence[str]) -> str | None:
    """As "sm86", or failing that "sm80", is for an A10."""
    if gpu.vendor != NVIDIA:
        return next((extra for extra in extras if extra.endswith(f"gfx{gpu.number:x}")), None)
    numbers = _by_number(extras)
    fitting = [number for number in numbers if gpu.family * 10 <= number <= gpu.number]
    return numbers[max(fitting)] if fitting else None
