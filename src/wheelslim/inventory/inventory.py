"""All that is known of an input once it has been read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from wheelslim.formats.bare_code import is_code_file_name
from wheelslim.formats.containers import Slice
from wheelslim.gpus.targets import Gpu, gpus_for
from wheelslim.inventory.checksums import ChecksumReferences
from wheelslim.inventory.library import LeftAlone, Library, LocatedContainer
from wheelslim.inventory.unmanaged import UnmanagedCode
from wheelslim.packages.base import InstalledPackage, Source
from wheelslim.packages.folder.source import FolderSource
from wheelslim.packages.wheel.names import platform_is_arm
from wheelslim.support.spans import Span


class Batch(NamedTuple):
    """Slices that are decoded together."""

    library: Library
    located: LocatedContainer
    slices: tuple[Slice, ...]


@dataclass(frozen=True, eq=False)
class Inventory:
    """The members of a source, its libraries and their device code. It never changes."""

    source: Source
    digests: Mapping[str, bytes]  # SHA-256, by member
    libraries: tuple[Library, ...]
    left_alone: Mapping[str, LeftAlone]  # members that only look like libraries
    loose_code: tuple[UnmanagedCode, ...]  # in members that are no libraries
    checksums: ChecksumReferences
    addon_files: Mapping[str, Span] = field(default_factory=dict)  # joiners, packs, stand-ins
    device_files: tuple[Path, ...] = ()  # beside the source, holding its detached containers
    packed_files: tuple[str, ...] = ()  # compressed files and tarballs, which are not opened

    @cached_property
    def unmanaged(self) -> tuple[UnmanagedCode, ...]:
        """All the device code outside containers."""
        return (*(code for lib in self.libraries for code in lib.unmanaged), *self.loose_code)

    @property
    def owners(self) -> Mapping[str, InstalledPackage]:
        """For each member, the installed package that lists it. Only an environment has any."""
        return self.source.owners if isinstance(self.source, FolderSource) else {}

    @property
    def unjudged(self) -> list[UnmanagedCode]:
        """The part of that which could change a verdict. An environment runs no static archive."""
        idle = ("device_wheel", "archive") if self.owners else ("device_wheel",)
        return [code for code in self.unmanaged if code.place not in idle]

    @cached_property
    def code_files(self) -> Mapping[str, Sequence[UnmanagedCode]]:
        """The members that are nothing but device code, all of it for known targets."""
        found = defaultdict(list)
        for code in self.loose_code:
            if code.place == "file" and is_code_file_name(code.member):
                found[code.member].append(code)
        return {name: codes for name, codes in found.items() if all(code.target for code in codes)}

    @property
    def has_device_code(self) -> bool:
        """Whether any was found, in containers or outside them."""
        return bool(self.unmanaged) or any(library.containers for library in self.libraries)

    @property
    def is_split(self) -> bool:
        """Whether it holds a host library, a device library or a pack."""
        return bool(self.addon_files) or any(
            library.is_detached or library.is_device_library for library in self.libraries
        )

    def without(self, names: frozenset[str]) -> Inventory:
        """The same, less the libraries and the code of these members."""
        return replace(
            self,
            libraries=tuple(lib for lib in self.libraries if not names.issuperset(lib.names)),
            left_alone={name: why for name, why in self.left_alone.items() if name not in names},
            loose_code=tuple(code for code in self.loose_code if code.member not in names),
        )

    def slices(self) -> Iterator[tuple[Library, LocatedContainer, Slice]]:
        """Every slice, with its library and container."""
        return ((library, *pair) for library in self.libraries for pair in library.slices())

    def batches(self) -> list[Batch]:
        """Every slice, in the groups that are decoded together."""
        return [
            Batch(library, located, slices)
            for library in self.libraries
            for located in library.containers
            for slices in located.container.batches(located.container.slices)
        ]

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """Every GPU, present or future, that could be asked to run this input."""
        holders = [library for library in self.libraries if library.containers]
        may_be_arm = platform_is_arm(self.source.platform) is not False
        machines = [library.binary.is_arm for library in holders if library.binary] or [None]
        arm = any(may_be_arm if is_arm is None else is_arm for is_arm in machines)
        targets = {slice_.target for _, _, slice_ in self.slices()}
        targets |= {code.target for code in self.unmanaged}
        vendors = {located.container.vendor for lib in holders for located in lib.containers}
        vendors |= {code.vendor for code in self.unmanaged}
        return gpus_for(set(filter(None, targets)), vendors, arm)
