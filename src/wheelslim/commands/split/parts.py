"""The device wheel of one extra, cut into as few parts as fit the size limit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from wheelslim.commands.split.cutting import spread
from wheelslim.errors import SizeError
from wheelslim.formats.elf.device_library import Exported, device_library
from wheelslim.formats.host import Host
from wheelslim.formats.zipped import estimate_zipped
from wheelslim.packages.base import Content, Package
from wheelslim.packages.wheel.device_wheel import DeviceWheelWriter, Files, InstalledPath
from wheelslim.packages.wheel.extras import DeviceProject
from wheelslim.plan.detaching import part_soname
from wheelslim.support.sizes import exact
from wheelslim.support.spans import joined
from wheelslim.support.workspace import Workspace


class DeviceLibrary(NamedTuple):
    """The containers that left one host library, with the slices of one extra."""

    member: str  # the host library
    host: Host
    paths: tuple[InstalledPath, ...]  # of its first part; several if the host has copies
    containers: tuple[Exported, ...]


def write_parts(
    libraries: Sequence[DeviceLibrary], part_of: Mapping[str, int], count: int, workspace: Workspace
) -> list[Files]:
    """The files of each part. `part_of` gives a container's part by symbol, and is 1 by default.

    A host needs only its first part, which needs the others. So one host suits every cut.
    """
    destinations, files = [], []
    for library in libraries:
        soname = library.paths[0].name
        used = sorted({1, *(part_of.get(c.symbol, 1) for c in library.containers)})
        for part in used:
            held = [c for c in library.containers if part_of.get(c.symbol, 1) == part]
            needed = [part_soname(soname, other) for other in used[1:] if part == 1]
            name = part_soname(soname, part)
            destinations.append((part, [path._replace(name=name) for path in library.paths]))
            files.append(joined(device_library(library.host, name, held, needed)))
    contents = workspace.workers.map("rewrite", Content.of, files, lambda file: len(file) // 1024)
    parts: list[dict[InstalledPath, Content]] = [{} for _ in range(count)]
    for (part, paths), content in zip(destinations, contents, strict=True):
        parts[part - 1] |= dict.fromkeys(paths, content)
    return list(parts)


@dataclass(frozen=True, eq=False)
class UncutWheel:
    """What one extra installs on one platform."""

    writer: DeviceWheelWriter
    project: DeviceProject
    extra: str | None
    libraries: Sequence[DeviceLibrary]
    whole: Files

    def cut(self, parts: int) -> list[Package]:
        """Its wheels, with the containers spread over so many parts."""
        if parts == 1:
            return self._pack([self.whole])
        part_of = spread(self.zipped_sizes, parts)
        return self._pack(write_parts(self.libraries, part_of, parts, self.writer.workspace))

    def _pack(self, parts: Sequence[Files]) -> list[Package]:
        project, host = self.project, self.writer.host.read(self.writer.host.metadata_name)
        return [
            self.writer.pack(
                project.part_name(part),
                project.version(self.extra),
                project.device_metadata(host, self.extra, part, len(parts)),
                files,
            )
            for part, files in enumerate(parts, 1)
        ]

    @cached_property
    def zipped_sizes(self) -> dict[str, int]:
        """About what each container adds to a wheel, by symbol, the largest first."""
        held = [(c, len(library.paths)) for library in self.libraries for c in library.containers]
        spans = [joined(container.pieces) for container, _ in held]
        sizes = self.writer.workspace.workers.map("measure", estimate_zipped, spans, len)
        by_symbol = {c.symbol: size * copies for (c, copies), size in zip(held, sizes, strict=True)}
        return dict(sorted(by_symbol.items(), key=lambda item: -item[1]))

    def refuse_if_uncuttable(self, limit: int) -> None:
        """Raise `SizeError` if no number of parts fits: the first, or a fatbin's, is too large."""
        largest = next(iter(self.zipped_sizes), "")
        alone = [
            library._replace(containers=tuple(c for c in library.containers if c.symbol == largest))
            for library in self.libraries
        ]
        first, second = self._pack(write_parts(alone, {largest: 2}, 2, self.writer.workspace))
        if second.size > limit and largest:
            (member,) = (library.member for library in alone if library.containers)
            raise SizeError(
                f"one of its fatbins alone takes {exact(second.size)} in {first.path.name}, "
                f"over the limit of {exact(limit)}, and a fatbin cannot be cut",
                member=member,
                hint="Try --min-driver 550 or --effort max, or build it from smaller sources.",
            )
        if first.size > limit:
            raise _too_large(first, limit)


def cut_to_fit(wheels: Sequence[UncutWheel], limit: int | None) -> list[list[Package]]:
    """The parts of each of these wheels, which are one version on different platforms.

    They get the same number of parts, since installers read one wheel's requirements for all.
    """
    uncut = [wheel.cut(1) for wheel in wheels]
    largest = max(file.size for (file,) in uncut)
    if limit is None or largest <= limit:
        return uncut
    for wheel in wheels:
        wheel.refuse_if_uncuttable(limit)
    most = 1 + max(len(wheel.zipped_sizes) for wheel in wheels)
    parts = -(-largest // limit)
    while True:
        cut = [wheel.cut(parts) for wheel in wheels]
        largest_part = max((file for files in cut for file in files), key=lambda file: file.size)
        if largest_part.size <= limit:
            return cut
        if parts >= most:
            raise _too_large(largest_part, limit)
        parts += 1


def _too_large(file: Package, limit: int) -> SizeError:
    return SizeError(
        f"{file.path.name} takes {exact(file.size)} however it is cut, "
        f"over the limit of {exact(limit)}"
    )
