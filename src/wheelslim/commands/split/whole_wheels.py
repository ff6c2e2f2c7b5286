"""The namings local, name and variant, in which each group of GPUs gets a whole wheel."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.gpus.targets import AMD, CAPABILITIES, INTEGRATED, NVIDIA, Gpu
from wheelslim.options.model import Options, SplitOptions
from wheelslim.packages.wheel import identity, variants
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packing.model import Package
from wheelslim.pipeline import Delivery, Input, Output
from wheelslim.plan.groups import Group, make_groups
from wheelslim.plan.regressions import lost_gpus
from wheelslim.publish import locked, refuse_overwrite
from wheelslim.sizing.fit import fit

_LOOKUP = rb"\b(?:version|metadata|distribution|get_distribution|require|metadata\.files)\(\s*"
_LARGEST_SOURCE = 2**24


@dataclass(frozen=True, kw_only=True)
class WholeWheels(Delivery):
    """A wheel for each group, and with --naming variant, the fallback and the index."""

    gpus: Mapping[
        str | None, Sequence[Gpu]
    ]  # by label, in the outputs' order; None is the fallback
    left_out: Sequence[Gpu]
    warnings: tuple[str, ...]


def make_whole_wheels(origin: Input, options: Options) -> WholeWheels:
    """Build the wheels of one input."""
    split, archive, folder = options.split, origin.source.archive, options.output.wheel_dir
    whole = origin.slimmer.encode(options.slimming).plan.after
    groups = make_groups(whole, split, options.slimming.defaults)
    _refuse_unnameable(origin, groups, options)
    warnings = list(_own_name_lookups(archive)) if split.naming == "name" else []
    built = dict(_build(origin, group, options) for group in groups)
    lost = set.intersection(*(lost_gpus(package.plan) for package in built.values()))
    gpus: dict[str | None, Sequence[Gpu]] = {group.label: group.gpus for group in built}
    packages, shared_files = list(built.values()), {}
    if split.naming == "variant":
        index = folder / variants.index_name(archive.path.name)
        capabilities = {group.label: _capabilities(group, split) for group in built}
        variants.merged_index(index, capabilities)  # a dry run finds a conflict too
        shared_files[index] = partial(_merge_index, index, capabilities)
        warnings += _misdirected(capabilities, packages)
        # The limit is for the variants. The fallback has to serve every GPU.
        unlimited = replace(options.slimming, max_size=None)
        packages.append(origin.slimmer.make(origin.destination(), unlimited))
        gpus[None] = whole.served_gpus()
    return WholeWheels(
        [Output(origin, package, folder / package.file_name) for package in packages],
        shared_files,
        gpus=gpus,
        left_out=[gpu for gpu in whole.gpus if gpu in lost],
        warnings=tuple(warnings),
    )


def _refuse_unnameable(origin: Input, groups: Sequence[Group], options: Options) -> None:
    is_variant = options.split.naming == "variant"
    if is_variant and any(spec.gpu.vendor == AMD for group in groups for spec in group.arch):
        raise InputError(
            "--naming variant cannot name AMD GPUs: uv is not known to select by them",
            hint="Use --naming local or --naming name.",
        )
    names = [_identity(origin.source.archive, group, options.split).file_name for group in groups]
    if len(set(names)) < len(names):
        raise InputError("two labels give the same file name")
    if options.output.dry_run:
        return
    for name in names + [origin.source.path.name] * is_variant:
        refuse_overwrite(origin.path, options.output.wheel_dir / name, "Choose another -w folder.")


def _build(origin: Input, group: Group, options: Options) -> tuple[Group, Package]:
    """A group's wheel. The group that comes back lacks any GPU that the size limit cost."""

    def maker(named: Group) -> partial[Package]:
        own = _identity(origin.source.archive, named, options.split)
        return partial(origin.slimmer.make, origin.destination(own))

    workers = origin.workspace.workers
    package = fit(maker(group), group.slimming(options.slimming), workers, is_variant=True)
    lost = lost_gpus(package.plan)
    left = group._replace(gpus=tuple(gpu for gpu in group.gpus if gpu not in lost))
    if left == group or not _capabilities(left, options.split):
        return group, package
    make, given_up = maker(left), package.plan.given_up
    return left, fit(
        lambda slimming, more: make(slimming, more or given_up),
        package.plan.slimming,
        workers,
        True,
    )


def _identity(archive: Archive, group: Group, split: SplitOptions) -> Identity:
    if split.naming == "variant":
        return variants.as_variant(archive, group.label, _capabilities(group, split))
    rename = identity.with_local_version if split.naming == "local" else identity.with_name_suffix
    return rename(archive, group.label)


def _capabilities(group: Group, split: SplitOptions) -> list[int]:
    """One index serves all platforms, so a default label has to mean the same on Arm."""
    numbers = [gpu.number for gpu in group.gpus if not gpu.is_future]
    return numbers if split.variants else [n for n in numbers if n not in INTEGRATED] or numbers


def _merge_index(index: Path, capabilities: Mapping[str, Sequence[int]], locks: ExitStack) -> bytes:
    """The new index. No other run may read the old one until `locks` closes, after publishing."""
    locks.enter_context(locked(index))
    return variants.merged_index(index, capabilities)


def _misdirected(
    capabilities: Mapping[str, Sequence[int]], packages: Sequence[Package]
) -> Iterator[str]:
    """A GPU that no variant lists gets the nearest older one of its major, not the fallback."""
    listed = {number for own in capabilities.values() for number in own}
    for (label, own), package in zip(capabilities.items(), packages, strict=True):
        before, after = package.plan.before, package.plan.after
        for gpu in before.listed_gpus():
            nearest = max((n for n in listed if gpu.family * 10 <= n <= gpu.number), default=None)
            is_given = gpu.vendor == NVIDIA and gpu.number in CAPABILITIES and nearest in own
            if is_given and after.standing(gpu).missing > before.standing(gpu).missing:
                yield f"uv gives {label} to {gpu}, which lacks code in it: add it to a variant"


def _own_name_lookups(archive: Archive) -> Iterator[str]:
    name = identity.metadata_field(archive, "Name")
    spelt = b"[-_.]+".join(re.escape(part.encode()) for part in re.split(r"[-_.]+", name))
    by_name = re.compile(_LOOKUP + rb"(?:\w+=)?(?:['\"]%b['\"]|__name__|__package__)" % spelt, re.I)
    for member in archive.members.values():
        if member.name.endswith(".py") and member.size < _LARGEST_SOURCE:
            source = archive.read(member.name)
            if re.search(rb"importlib|pkg_resources", source) and by_name.search(source):
                yield f"{member.name} looks up {name} by name, which fails once it is renamed"
