"""Cut device wheels that are over the size limit into as few parts as fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from wheelslim.commands.split.device_wheels import (
    DeviceLibrary,
    DeviceWheelFile,
    DeviceWheelPacker,
    Files,
    write_parts,
)
from wheelslim.errors import SizeError
from wheelslim.formats.zipped import estimate_zipped
from wheelslim.support.sizes import exact
from wheelslim.support.spans import Span, stream, total_size


@dataclass(frozen=True, eq=False)
class DeviceWheel:
    """What one extra installs on one platform, before it is cut."""

    packer: DeviceWheelPacker
    extra: str | None
    libraries: Sequence[DeviceLibrary]
    whole: Files

    def cut(self, parts: int) -> list[DeviceWheelFile]:
        """Its wheels, with each container, the largest first, in the part that holds least."""
        if parts == 1:
            return self.packer.pack(self.extra, [self.whole])
        loads, part_of = dict.fromkeys(range(1, parts + 1), 0), {}
        for symbol, size in self.zipped_sizes.items():
            part_of[symbol] = min(loads, key=loads.__getitem__)
            loads[part_of[symbol]] += size
        files = write_parts(self.libraries, part_of, parts, self.packer.workspace)
        return self.packer.pack(self.extra, files)

    @cached_property
    def zipped_sizes(self) -> dict[str, int]:
        """About what each container adds to a wheel, by symbol, the largest first."""
        held = [(own, len(lib.folders)) for lib in self.libraries for own in lib.containers]
        sizes = self.packer.workspace.workers.map(
            "measure",
            lambda own: estimate_zipped(Span.of_bytes(b"".join(stream(own.pieces)))),
            [own for own, _ in held],
            lambda own: 2 * total_size(own.pieces),
        )
        by_symbol = {own.symbol: size * n for (own, n), size in zip(held, sizes, strict=True)}
        return dict(sorted(by_symbol.items(), key=lambda item: -item[1]))

    def refuse_if_uncuttable(self, limit: int) -> None:
        """Raise `SizeError` if no number of parts fits: the first, or a fatbin's, is too large."""
        largest = next(iter(self.zipped_sizes), "")
        alone = [
            replace(lib, containers=tuple(c for c in lib.containers if c.symbol == largest))
            for lib in self.libraries
        ]
        files = write_parts(alone, {largest: 2}, 2, self.packer.workspace)
        first, second = self.packer.pack(self.extra, files)
        if second.size > limit and largest:
            (member,) = (library.member for library in alone if library.containers)
            raise SizeError(
                f"one of its fatbins alone takes {exact(second.size)} in {first.file_name}, "
                f"over the limit of {exact(limit)}, and a fatbin cannot be cut",
                member=member,
                hint="Try --min-driver 550 or --effort max, or build it from smaller sources.",
            )
        if first.size > limit:
            raise _too_large(first, limit)


def cut_to_fit(wheels: Sequence[DeviceWheel], limit: int | None) -> list[list[DeviceWheelFile]]:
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


def _too_large(file: DeviceWheelFile, limit: int) -> SizeError:
    return SizeError(
        f"{file.file_name} takes {exact(file.size)} however it is cut, "
        f"over the limit of {exact(limit)}"
    )
