"""Pack the add-ons of a release into wheels, in as few parts as fit the size limit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from wheelslim.commands.split.hosts import HostPlan
from wheelslim.commands.split.packs import HostCode, Written
from wheelslim.commands.split.release import AddonOutput, HostOutput
from wheelslim.errors import SizeError
from wheelslim.options.model import LEVELS, Options
from wheelslim.packages.base import PackedFiles
from wheelslim.packages.wheel.addons import AddonProjects, addon_version, part_of
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.device_wheel import DeviceWheelWriter, Files
from wheelslim.packages.wheel.names import Tags, device_tags, is_universal, universal_tags
from wheelslim.support.sizes import exact, human
from wheelslim.support.workspace import Workspace

_ESTIMATE_MARGIN = 1.02


class EncodedHost(NamedTuple):
    """A host wheel whose slices are encoded."""

    planned: HostPlan
    code: HostCode


class AddonWheels(NamedTuple):
    """The add-ons of a release. Each has one wheel for each of its parts."""

    written: Mapping[Tags, Written]  # by host
    wheels: Mapping[tuple[Tags, str], Sequence[PackedFiles]]  # by host and place
    empty: Mapping[str, Sequence[PackedFiles]]  # by place, for the machines that need no code

    def outputs(self, hosts: Sequence[HostOutput], projects: AddonProjects) -> list[AddonOutput]:
        """Return each wheel once, in the order of upload.

        The empty wheels come last: installers take them while no wheel with code is there.
        """
        by_tags = {Tags.of(host.packed.path.name): host for host in hosts}
        every = [(hosts[0], place, parts) for place, parts in self.empty.items()]
        every += [(by_tags[tags], place, parts) for (tags, place), parts in self.wheels.items()]
        outputs: dict[Path, AddonOutput] = {}
        for host, place, parts in every:
            extra = projects.first_extra(place)
            for number, wheel in enumerate(parts, 1):
                if wheel.path not in outputs:
                    project = projects.name(part_of(place, number))
                    outputs[wheel.path] = AddonOutput.of(host, wheel, project, extra)
        return sorted(outputs.values(), key=lambda output: is_universal(output.packed.path))


@dataclass(frozen=True)
class AddonPacker:
    """Packs the add-ons of these hosts."""

    hosts: Sequence[EncodedHost]
    projects: AddonProjects
    options: Options
    deflater: Deflater
    workspace: Workspace

    def pack_to_fit(self) -> AddonWheels:
        """Cut each add-on into as few parts as fit, and into as many on every platform."""
        limit = self.options.split.device_max_size or self.options.slimming.max_size
        if not limit:
            return self._pack(dict.fromkeys(self.projects.places, 1))
        counts = {
            place: max(_least_parts(host.code, place, limit) for host in self.hosts)
            for place in self.projects.places
        }
        while True:
            addons = self._pack(counts)
            over = {
                place: wheel
                for (_, place), parts in addons.wheels.items()
                for wheel in parts
                if wheel.size > limit
            }
            if not over:
                return addons
            for place, wheel in over.items():
                sizes = [host.code.zipped_sizes(place) for host in self.hosts]
                _refuse_if_uncuttable(wheel, sizes, counts[place], limit)
                counts[place] += 1

    def _pack(self, counts: Mapping[str, int]) -> AddonWheels:
        """Pack each place into so many parts. Hosts with equal code share their wheels."""
        hosts = {host.planned.tags: host for host in self.hosts}
        written = {tags: host.code.write(self.projects, counts) for tags, host in hosts.items()}
        universal = universal_tags(hosts)
        wheels, empty = {}, {}
        for place, count in counts.items():
            parts = [part_of(place, number) for number in range(1, count + 1)]
            files = {host: [written[host].packs.get(part, {}) for part in parts] for host in hosts}
            paths = {host: frozenset(p for part in files[host] for p in part) for host in hosts}
            empty[place] = self._pack_parts(place, self.hosts[0], universal, [{}] * count)
            packed = {universal: empty[place]}
            for host, tags in device_tags(paths).items():
                if tags not in packed:
                    packed[tags] = self._pack_parts(place, hosts[host], tags, files[host])
                wheels[host, place] = packed[tags]
        return AddonWheels(written, wheels, empty)

    def _pack_parts(
        self, place: str, host: EncodedHost, tags: Tags, parts: Sequence[Files]
    ) -> list[PackedFiles]:
        """Pack a wheel for each part of a place, under the licence of `host`."""
        archive, projects = host.planned.source.archive, self.projects
        folder, level = self.options.output.wheel_dir, LEVELS[self.options.slimming.effort].deflate
        writer = DeviceWheelWriter(archive, tags, folder, level, self.deflater, self.workspace)
        metadata = archive.read(archive.metadata_name)
        return [
            writer.pack(
                projects.name(part_of(place, number)),
                str(addon_version(projects.version)),
                projects.addon_metadata(metadata, place, number, len(parts)),
                files,
            )
            for number, files in enumerate(parts, 1)
        ]


def _least_parts(code: HostCode, place: str, limit: int | None) -> int:
    """By an estimate, which spares deflating a large add-on just to learn that it is too large."""
    if not limit or sum(map(len, code.slices_in(place).values())) <= limit:
        return 1
    sizes = code.zipped_sizes(place)
    return min(len(sizes), 1 + int(sum(sizes.values()) / _ESTIMATE_MARGIN) // limit)


def _refuse_if_uncuttable(
    wheel: PackedFiles, slices: Sequence[Mapping[bytes, int]], parts: int, limit: int
) -> None:
    largest = max(size for sizes in slices for size in (0, *sizes.values()))
    if parts >= max(map(len, slices)) or largest > limit * _ESTIMATE_MARGIN:
        raise SizeError(
            f"{wheel.path.name} takes {exact(wheel.size)}, over the limit of {exact(limit)}. "
            f"More parts would not help: its largest slice alone takes about {human(largest)}",
            hint="Try --min-driver 550 or --effort max, or build it from smaller sources.",
        )
