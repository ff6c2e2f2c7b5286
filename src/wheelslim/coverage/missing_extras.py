"""Find the pip command that installs a GPU's missing code, for a package that was split.

A split package is a host wheel, with extras that install add-on wheels. An add-on holds packs:
files with the device code for one group of GPUs. A pack's label, such as "sm90", names that group.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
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

_NVIDIA_EXTRA = re.compile(r"(?:^|-)sm(\d{2,3})$")
_SAFE_NAME = re.compile(r"[\w.-]+", re.ASCII)  # an extra that can stand in a shell command


class SplitHost(NamedTuple):
    """The installed main wheel of a split package, and which of its add-ons are installed."""

    wheel: ListedWheel  # made from the installed METADATA; there is no such file
    packs: Sequence[tuple[str, PackStatus]]  # each pack that its libraries look for, with its label
    installed: Collection[InstalledPackage]  # all the packages of the environment

    @classmethod
    def of(
        cls,
        package: InstalledPackage,
        libraries: Sequence[Library],
        installed: Collection[InstalledPackage],
    ) -> SplitHost | None:
        """Return `package` as a `SplitHost`, or None if it was not split or lacks METADATA."""
        if not package.metadata or not any(library.is_detached for library in libraries):
            return None
        try:
            name = Path(f"{escaped(package.name)}-{package.version}-py3-none-any.whl")
            metadata, _ = parse_email(package.metadata.read_bytes())
            wheel = ListedWheel(name, metadata)
        except (OSError, InvalidWheelFilename):
            return None
        packs = [pair for library in libraries for pair in library.packs.items()]
        return cls(wheel, packs, installed) if wheel.device_requirements else None

    def command_for(self, gpu: Gpu) -> str | None:
        """Return the pip command that installs the missing code for `gpu`.

        Return None if the release has no code for `gpu` beyond what is installed.
        """
        extras = [extra for extra in self.wheel.device_extras if _SAFE_NAME.fullmatch(extra)]
        if not self.wheel.every_gpu_extra:
            return self._device_wheel_command(gpu, extras)
        extra = self._missing_addon_extra(gpu, extras)
        return self._install_command(extra) if extra else None

    def _install_command(self, extra: str) -> str:
        return f'pip install "{self.wheel.project}[{extra}]=={self.wheel.version}"'

    def _missing_addon_extra(self, gpu: Gpu, extras: Sequence[str]) -> str | None:
        """Return the extra that installs the missing add-ons for `gpu`, or None if none is missing.

        An extra that is named after the GPU is preferred. Failing that, the choice is among the
        extras that install all the GPU's code, and the one with the fewest add-ons wins.
        """
        absent = {label for label, pack in self.packs if pack.state != "present"}
        labels_by_extra = {extra: self._labels_of(extra) for extra in extras}
        if named := _extra_named_for(gpu, extras):
            return named if labels_by_extra[named] & absent else None
        wanted = self._labels_loaded_by(gpu)
        if not wanted & absent:
            return None
        sufficient = [extra for extra, labels in labels_by_extra.items() if wanted <= labels]
        return min(sufficient, key=lambda extra: len(labels_by_extra[extra]), default=None)

    def _labels_loaded_by(self, gpu: Gpu) -> set[str]:
        """Return the labels, such as "sm90", of the add-ons whose code `gpu` would load."""
        labels = []
        targets = []
        for label, pack in self.packs:
            for target in pack.targets:
                labels.append(label)
                targets.append(parse_target(target))
        return {labels[position] for position in choose(tuple(targets), gpu)}

    def _labels_of(self, extra: str) -> set[str]:
        """Return the labels, such as "sm90", of the add-ons that `extra` installs."""
        addons = [requirement.name for requirement in self._requirements_of(extra)]
        labels = {label for label, _ in self.packs}
        return {label for label in labels if any(name.endswith(f"-{label}") for name in addons)}

    def _requirements_of(self, extra: str) -> list[Requirement]:
        marker = f'extra == "{extra}"'
        return [each for each in self.wheel.device_requirements if marker in str(each.marker)]

    def _device_wheel_command(self, gpu: Gpu, extras: Sequence[str]) -> str | None:
        """Return the pip command for the missing code of `gpu`, after a `--naming extras` split.

        Such a release has one additional project, which holds all the GPU code. That project has a
        version for each group of GPUs, and its highest version has the code for every GPU. Return
        None if there is nothing more to install for `gpu`.
        """
        project = self.wheel.device_requirements[0].name
        installed = self._installed_versions(project)
        every_gpu_version = self._every_gpu_version()
        if every_gpu_version in installed:
            return None
        if extra := _extra_named_for(gpu, extras):
            requirements = self._requirements_of(extra)
            versions = {bound.version for each in requirements for bound in each.specifier}
            return None if versions & installed else self._install_command(extra)
        oldest_served = min(_extras_by_capability(extras), default=0)
        if gpu.vendor == NVIDIA and gpu.number < oldest_served:
            return None
        return f'pip install "{project}=={every_gpu_version}"'

    def _installed_versions(self, project: str) -> set[str]:
        name = canonicalize_name(project)
        return {each.version for each in self.installed if canonicalize_name(each.name) == name}

    def _every_gpu_version(self) -> str:
        """Return the version that has every GPU's code, after a `--naming extras` split.

        That is the upper bound in this wheel's requirement on the project that holds the GPU code.
        Return "" if the requirement has no upper bound.
        """
        for requirement in self.wheel.device_requirements:
            for bound in requirement.specifier:
                if bound.operator == "<=":
                    return bound.version
        return ""


def _extras_by_capability(extras: Sequence[str]) -> dict[int, str]:
    """Return the extras that are named after NVIDIA GPUs, as in {86: "sm86"}."""
    by_capability = {}
    for extra in extras:
        if match := _NVIDIA_EXTRA.search(extra):
            by_capability[int(match[1])] = extra
    return by_capability


def _extra_named_for(gpu: Gpu, extras: Sequence[str]) -> str | None:
    """Return the extra that is named after `gpu` or a close relative, or else None.

    A close relative is the nearest older GPU of the same major version. For an A10 (capability
    8.6), the result is "sm86" if there is such an extra, and otherwise "sm80".
    """
    if gpu.vendor != NVIDIA:
        return next((extra for extra in extras if extra.endswith(f"gfx{gpu.number:x}")), None)
    by_capability = _extras_by_capability(extras)
    fitting = [number for number in by_capability if gpu.family * 10 <= number <= gpu.number]
    return by_capability[max(fitting)] if fitting else None
