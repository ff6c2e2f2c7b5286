"""Zip the add-ons of a release into wheels, cutting an add-on into parts if it is too large.

Each add-on has a label, such as sm90. Besides its wheels with code, an add-on has an empty wheel
that installs on any platform. So an installer can meet the host wheel's requirements on every
machine.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from wheelslim.commands.split.hosts import HostPlan
from wheelslim.commands.split.model import AddonOutput, HostOutput
from wheelslim.commands.split.packs import HostCode, Written
from wheelslim.errors import SizeError
from wheelslim.options.model import LEVELS, Options
from wheelslim.packages.base import PackedFiles
from wheelslim.packages.wheel.addons import AddonProjects, addon_version, part_of
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.device_wheel import AddonWriter, Files
from wheelslim.packages.wheel.names import Tags, addon_tags, is_universal, universal_tags
from wheelslim.support.sizes import exact, human
from wheelslim.support.workspace import Workspace

_ESTIMATE_MARGIN = 1.02  # an estimated zipped size may be too high by this factor


class EncodedHost(NamedTuple):
    """A host wheel's plan, and the compressed GPU code that is to move to its add-ons."""

    planned: HostPlan
    code: HostCode


class AddonWheels(NamedTuple):
    """All the add-on wheels of a release.

    An add-on over the size limit is cut into parts. So each value of `wheels` and `empty` is a
    sequence, with one wheel for each part.
    """

    written: Mapping[Tags, Written]  # the joiners and packs, by the tags of their host wheel
    wheels: Mapping[tuple[Tags, str], Sequence[PackedFiles]]  # by the host's tags and the label
    empty: Mapping[str, Sequence[PackedFiles]]  # the wheels without code, by label

    def outputs(self, hosts: Sequence[HostOutput], projects: AddonProjects) -> list[AddonOutput]:
        """Return an output for each distinct wheel, in the order of upload.

        The empty wheels come last. If an empty wheel were uploaded first, installers would choose
        it until the wheel with code arrived.
        """
        by_tags = {Tags.of(host.packed.path.name): host for host in hosts}
        addons = [(hosts[0], label, parts) for label, parts in self.empty.items()]
        addons += [(by_tags[tags], label, parts) for (tags, label), parts in self.wheels.items()]
        outputs: dict[Path, AddonOutput] = {}
        for host, label, parts in addons:
            extra = projects.first_extra(label)
            for number, wheel in enumerate(parts, 1):
                if wheel.path not in outputs:
                    project = projects.name(part_of(label, number))
                    outputs[wheel.path] = AddonOutput.of(host, wheel, project, extra)
        return sorted(outputs.values(), key=lambda output: is_universal(output.packed.path))


@dataclass(frozen=True)
class AddonPacker:
    """Makes the add-on wheels for all the host wheels of a release."""

    hosts: Sequence[EncodedHost]
    projects: AddonProjects
    options: Options
    deflater: Deflater
    workspace: Workspace

    def pack_to_fit(self) -> AddonWheels:
        """Return the add-on wheels, with each add-on in as few parts as fit the size limit.

        An add-on has the same number of parts on every platform.
        """
        limit = self.options.split.device_max_size or self.options.slimming.max_size
        if not limit:
            return self._pack(dict.fromkeys(self.projects.labels, 1))
        part_counts = {
            label: max(_least_parts(host.code, label, limit) for host in self.hosts)
            for label in self.projects.labels
        }
        while True:
            addons = self._pack(part_counts)
            too_large = _wheels_over(limit, addons)
            if not too_large:
                return addons
            for label, wheel in too_large.items():
                slice_sizes = [host.code.zipped_sizes(label) for host in self.hosts]
                _refuse_if_uncuttable(wheel, slice_sizes, part_counts[label], limit)
                part_counts[label] += 1

    def _pack(self, part_counts: Mapping[str, int]) -> AddonWheels:
        """Make each add-on's wheels, in as many parts as `part_counts` gives for its label.

        Host wheels with the same GPU code share their add-on wheels.
        """
        hosts = {host.planned.tags: host for host in self.hosts}
        written = {tags: hosts[tags].code.write(self.projects, part_counts) for tags in hosts}
        universal = universal_tags(hosts)
        wheels = {}
        empty = {}
        for label, count in part_counts.items():
            files = {tags: _files_by_part(written[tags], label, count) for tags in hosts}
            # A pack's path holds a hash of its code, so equal paths mean equal code.
            paths = {tags: frozenset(chain.from_iterable(files[tags])) for tags in hosts}
            empty[label] = self._pack_parts(label, self.hosts[0], universal, [{}] * count)
            packed = {universal: empty[label]}
            for host_tags, tags in addon_tags(paths).items():
                if tags not in packed:
                    host, parts = hosts[host_tags], files[host_tags]
                    packed[tags] = self._pack_parts(label, host, tags, parts)
                wheels[host_tags, label] = packed[tags]
        return AddonWheels(written, wheels, empty)

    def _pack_parts(
        self, label: str, host: EncodedHost, tags: Tags, parts: Sequence[Files]
    ) -> list[PackedFiles]:
        """Make one wheel for each part of the add-on `label`. Each gets the licence of `host`."""
        projects = self.projects
        archive = host.planned.source.archive
        folder = self.options.output.wheel_dir
        level = LEVELS[self.options.slimming.effort].deflate
        writer = AddonWriter(archive, tags, folder, level, self.deflater, self.workspace)
        host_metadata = archive.read(archive.metadata_name)
        return [
            writer.pack(
                projects.name(part_of(label, number)),
                str(addon_version(projects.version)),
                projects.addon_metadata(host_metadata, label, number, len(parts)),
                files,
            )
            for number, files in enumerate(parts, 1)
        ]


def _files_by_part(written: Written, label: str, count: int) -> list[Files]:
    """Return the GPU code files of the add-on `label`, one group for each of its `count` parts."""
    return [written.packs.get(part_of(label, number), {}) for number in range(1, count + 1)]


def _wheels_over(limit: int, addons: AddonWheels) -> dict[str, PackedFiles]:
    """Find the add-ons that have a wheel over `limit`. Map each one's label to such a wheel."""
    found = {}
    for (_, label), parts in addons.wheels.items():
        for wheel in parts:
            if wheel.size > limit:
                found[label] = wheel
    return found


def _least_parts(code: HostCode, label: str, limit: int) -> int:
    """Estimate how many parts the add-on `label` needs at least, for each to be within `limit`.

    Starting from this number avoids zipping a large add-on only to learn that it is too large.
    """
    if sum(map(len, code.slices_in(label).values())) <= limit:
        return 1
    sizes = code.zipped_sizes(label)
    least_total = int(sum(sizes.values()) / _ESTIMATE_MARGIN)
    return min(len(sizes), 1 + least_total // limit)


def _refuse_if_uncuttable(
    wheel: PackedFiles, slice_sizes: Sequence[Mapping[bytes, int]], parts: int, limit: int
) -> None:
    """Raise `SizeError` if cutting an add-on into more parts cannot bring `wheel` under the limit.

    `slice_sizes` gives, for each host, the zipped size of each slice in the add-on.
    """
    largest = max(max(sizes.values(), default=0) for sizes in slice_sizes)
    has_a_part_for_each_slice = parts >= max(map(len, slice_sizes))
    if has_a_part_for_each_slice or largest > limit * _ESTIMATE_MARGIN:
        raise SizeError(
            f"{wheel.path.name} takes {exact(wheel.size)}, over the limit of {exact(limit)}. "
            "Cutting this add-on into more wheels would not help, because its largest slice "
            f"alone takes about {human(largest)}",
            hint="Try --min-driver 550 or --effort max, or divide the largest GPU source file.",
        )
