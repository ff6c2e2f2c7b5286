"""The `Inventory`: everything that is known about an input once it has been read."""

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
    """Slices of one container that have to be decoded together."""

    library: Library
    located: LocatedContainer
    slices: tuple[Slice, ...]


@dataclass(frozen=True, eq=False)
class Inventory:
    """The members of one input, its libraries, and the GPU code that was found in them."""

    source: Source
    digests: Mapping[str, bytes]  # the SHA-256 of each member
    libraries: tuple[Library, ...]
    left_alone: Mapping[str, LeftAlone]  # members that look like libraries, but cannot be edited
    loose_code: tuple[UnmanagedCode, ...]  # GPU code in members that are not libraries
    checksums: ChecksumReferences
    # The members that a split wrote: joiners, packs and stand-ins. `joining.py` explains them.
    addon_files: Mapping[str, Span] = field(default_factory=dict)
    device_files: tuple[Path, ...] = ()  # the add-ons beside the input that were read with it
    compressed_files: tuple[str, ...] = ()  # compressed files and tarballs, which are not opened

    @cached_property
    def unmanaged(self) -> tuple[UnmanagedCode, ...]:
        """All the GPU code that is not in a library's fatbins or bundles."""
        in_libraries = (code for library in self.libraries for code in library.unmanaged)
        return (*in_libraries, *self.loose_code)

    @property
    def owners(self) -> Mapping[str, InstalledPackage]:
        """The installed package that each member belongs to. Empty except for an environment."""
        return self.source.owners if isinstance(self.source, FolderSource) else {}

    @property
    def unjudged(self) -> list[UnmanagedCode]:
        """The GPU code outside fatbins and bundles that could change which GPUs run the input.

        Static archives in an installed environment are left out, since nothing runs them. So is the
        code of add-ons that were not found.
        """
        ignored = ("device_wheel", "archive") if self.owners else ("device_wheel",)
        return [code for code in self.unmanaged if code.place not in ignored]

    @cached_property
    def code_files(self) -> Mapping[str, Sequence[UnmanagedCode]]:
        """The members that are files of GPU code, such as .cubin and .ptx files, with their code.

        A file is left out if any of its code has an unknown target.
        """
        found = defaultdict(list)
        for code in self.loose_code:
            if code.place == "file" and is_code_file_name(code.member):
                found[code.member].append(code)
        return {name: codes for name, codes in found.items() if all(code.target for code in codes)}

    @property
    def has_device_code(self) -> bool:
        """Whether the input holds any GPU code, inside or outside fatbins and bundles."""
        return bool(self.unmanaged) or any(library.containers for library in self.libraries)

    @property
    def is_split(self) -> bool:
        """Whether the input holds a file that an earlier `wheelslim split` wrote."""
        return bool(self.addon_files) or any(
            library.is_detached or library.is_device_library for library in self.libraries
        )

    def without(self, names: frozenset[str]) -> Inventory:
        """Return a copy of the inventory without the libraries and GPU code of these members."""
        libraries = (library for library in self.libraries if not names.issuperset(library.names))
        return replace(
            self,
            libraries=tuple(libraries),
            left_alone={name: why for name, why in self.left_alone.items() if name not in names},
            loose_code=tuple(code for code in self.loose_code if code.member not in names),
        )

    def slices(self) -> Iterator[tuple[Library, LocatedContainer, Slice]]:
        """Yield every slice of the input, with its library and its container."""
        for library in self.libraries:
            for located, slice_ in library.slices():
                yield library, located, slice_

    def batches(self) -> list[Batch]:
        """Return all the slices of the input, in the groups that have to be decoded together."""
        batches = []
        for library in self.libraries:
            for located in library.containers:
                for slices in located.container.batches(located.container.slices):
                    batches.append(Batch(library, located, slices))
        return batches

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """Every GPU, present or future, on which a user might try to run this input."""
        targets = {slice_.target for _, _, slice_ in self.slices()}
        targets |= {code.target for code in self.unmanaged}
        vendors = {code.vendor for code in self.unmanaged}
        for library in self.libraries:
            vendors.update(located.container.vendor for located in library.containers)
        return gpus_for({target for target in targets if target}, vendors, self._may_run_on_arm())

    def _may_run_on_arm(self) -> bool:
        """Return whether the GPU code may run on an Arm machine, such as a Jetson.

        The answer comes from the CPU type of the libraries that hold GPU code. If that leaves it
        open, the answer comes from the wheel's platform tag.
        """
        answers = {
            library.binary.is_arm
            for library in self.libraries
            if library.containers and library.binary
        }
        if True in answers:
            return True
        if answers == {False}:
            return False
        return platform_is_arm(self.source.platform) is not False
