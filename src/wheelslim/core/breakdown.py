"""Attribute every byte of a wheel, zipped and installed, to what it is."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from wheelslim.core.coverage import DeviceCode
from wheelslim.core.inventory import Inventory
from wheelslim.core.plan import reachable
from wheelslim.core.savings import apportion
from wheelslim.core.survey import Survey
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import NVIDIA, Target


@dataclass(frozen=True)
class Part:
    kind: str
    target: str | None
    zipped: int
    installed: int
    estimated: bool  # whether `zipped` is; for device debug info, `installed` too


@dataclass(frozen=True)
class MemberSize:
    member: str
    zipped: int
    installed: int


@dataclass(frozen=True)
class CodecUse:
    codec: str
    slices: int
    stored: int
    content: int


@dataclass(frozen=True)
class TargetCost:
    target: str
    slices: int
    zipped: int
    installed: int
    saving: int | None  # of --drop-arch, beyond what a plain repair saves


def member_sizes(inventory: Inventory, survey: Survey) -> list[MemberSize]:
    if not inventory.archive:
        return [
            MemberSize(inventory.path.name, survey.zipped(inventory.libraries[0]), inventory.size)
        ]
    files = (member for member in inventory.archive.members.values() if not member.is_directory)
    sizes = (MemberSize(member.name, len(member.data), member.size) for member in files)
    return sorted(sizes, key=lambda each: -each.zipped)


def parts_of(inventory: Inventory, survey: Survey) -> list[Part]:
    zipped: Counter[tuple[str, Target | None]] = Counter()
    installed: Counter[tuple[str, Target | None]] = Counter()
    for library in inventory.libraries:
        own: dict[tuple[str, Target | None], float] = defaultdict(float)
        copies = len(library.names)
        host = survey.hosts[library]
        for kind, size in host.installed.items():
            own[kind, None] += host.zipped[kind]
            installed[kind, None] += size * copies
        alive = reachable(DeviceCode(library), inventory.gpus)
        for each in library.placed:
            for slice_ in each.container.slices:
                cost, target = survey.slices[slice_], slice_.target
                share = cost.debug_share
                key = ("ptx" if target and target.virtual else "cubin", target)
                if slice_.opaque:
                    key = ("other_device_code", None)
                elif slice_ not in alive and each.container.vendor == NVIDIA:
                    key, share = ("unreachable", None), 0.0
                for part, part_zipped, part_installed in (
                    (
                        key,
                        cost.zipped - int(cost.zipped * share),
                        slice_.size - int(slice_.size * share),
                    ),
                    (("device_debug", None), int(cost.zipped * share), int(slice_.size * share)),
                ):
                    own[part] += part_zipped
                    installed[part] += part_installed * copies
        for name in library.names:
            archive = inventory.archive
            zipped.update(
                apportion(len(archive.members[name].data), own)
                if archive
                else apportion(survey.zipped(library), own)
            )
    keys = sorted(installed, key=lambda key: (key[1] is not None, key[1] or Target("", 0)))
    parts = [
        Part(
            kind,
            str(target) if target else None,
            zipped[kind, target],
            installed[kind, target],
            True,
        )
        for kind, target in keys
        if zipped[kind, target] or installed[kind, target]
    ]
    if inventory.archive:
        in_members = sum(len(member.data) for member in inventory.archive.members.values())
        rest = inventory.installed_size - sum(installed.values())
        parts.append(Part("other_files", None, in_members - sum(zipped.values()), rest, False))
        parts.append(Part("zip_headers", None, inventory.size - in_members, 0, False))
    return parts


def codec_use(inventory: Inventory) -> list[CodecUse]:
    slices = [
        slice_
        for library in inventory.libraries
        for slice_ in [s for each in library.placed for s in each.container.slices]
        * len(library.names)
        if slice_.content_size
    ]
    return [
        CodecUse(codec, len(own), sum(s.size for s in own), sum(s.content_size for s in own))
        for codec in ("raw", "lz4", "zstd", "zlib")
        if (own := [s for s in slices if s.codec == codec]) or codec != "zlib"
    ]


def target_costs(inventory: Inventory, measured: Survey) -> dict[Target, TargetCost]:
    found: dict[Target, list[Slice]] = defaultdict(list)
    for library in inventory.libraries:
        for slice_ in (s for each in library.placed for s in each.container.slices):
            if slice_.target:
                found[slice_.target] += [slice_] * len(library.names)
    return {
        target: TargetCost(
            str(target),
            len(slices),
            sum(measured.slices[s].zipped for s in slices),
            sum(s.size for s in slices),
            None,
        )
        for target, slices in sorted(found.items())
    }
