"""Make one wheel for each group of GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from wheelslim.core.coverage import DeviceCode, is_served, targets_in
from wheelslim.core.harms import lost_gpus
from wheelslim.core.inventory import Inventory
from wheelslim.core.options import Options
from wheelslim.core.pack import Packed, Packer
from wheelslim.core.publish import locked
from wheelslim.core.report import RepairReport, Report
from wheelslim.errors import InputError, RequirementError
from wheelslim.gpu.archlist import Entry, without_unserved
from wheelslim.gpu.targets import AMD, CAPABILITIES, INTEGRATED, NVIDIA, Gpu, Target
from wheelslim.operations.budget import fit
from wheelslim.operations.job import deliver, open_job, refuse_overwrite
from wheelslim.support.workers import Progress
from wheelslim.wheel import identity, variants
from wheelslim.wheel.identity import Identity

Groups = dict[str, tuple[Entry, ...]]

_NAMING_NOTES = {
    "local": "PyPI refuses local versions. Installers take the highest label, not the right one, "
    "so give each label its own index, or have users pin it exactly.",
    "name": "These projects own the same files, so only one of them can be installed at a time.",
    "variant": "Wheel variants are experimental while PEP 825 is. uv selects one with "
    "--preview-features wheel-variants, pip takes the fallback, and PyPI accepts only that. "
    "The metadata follows uv, which needs a providers table that PEP 825's schema 0.1.1 forbids.",
}
_LOOKUP = rb"\b(?:version|metadata|distribution|get_distribution|require|metadata\.files)\(\s*"


@dataclass(frozen=True)
class Variant:
    label: str | None  # None for the fallback of --naming variant
    gpus: tuple[str, ...]
    report: RepairReport


@dataclass(frozen=True)
class SplitReport(Report):
    wheel: str
    naming: str
    dry_run: bool
    variants: tuple[Variant, ...]
    index: str | None
    left_out: tuple[str, ...]
    note: str
    warnings: tuple[str, ...]


def split(wheel: Path, options: Options, progress: Progress | None = None) -> SplitReport:
    with open_job(wheel, options, progress) as packer, ExitStack() as locks:
        whole = packer.builder.plan(options)
        inventory = packer.inventory
        served = [gpu for gpu in inventory.gpus if is_served(whole.after, gpu)]
        groups = {label: without_unserved(own, served) for label, own in options.variants}
        groups = groups or _default_groups(
            whole.after, served, without_unserved(options.arch, served)
        )
        if options.naming == "variant" and any(
            entry.gpu.vendor == AMD for entries in groups.values() for entry in entries
        ):
            raise InputError(
                "--naming variant cannot name AMD GPUs: uv is not known to select by them",
                hint="Use --naming local or --naming name.",
            )
        members = {label: _members(entries, served) for label, entries in groups.items()}
        _check_required(
            without_unserved(options.require, served),
            [gpu for gpus in members.values() for gpu in gpus],
        )
        names = [_identity(inventory, options, *each).file_name for each in members.items()]
        if len(set(names)) < len(names):
            raise InputError("two labels give the same file name")
        names += [inventory.path.name] * (options.naming == "variant")
        for name in names:
            refuse_overwrite(wheel, options.wheel_dir / name, "Choose another -w folder.")
        warnings = tuple(_own_name_lookups(packer)) if options.naming == "name" else ()
        built: dict[str | None, Packed] = {}
        for label, entries in groups.items():
            own = _narrowed(options, entries, members[label])
            built[label], members[label] = _build(packer, own, label, members[label])
        left_out = set.intersection(*(lost_gpus(packed.plan) for packed in built.values()))
        capabilities = {label: _capabilities(gpus, options) for label, gpus in members.items()}
        extras = {}
        if options.naming == "variant":
            index = options.wheel_dir / variants.index_name(inventory.path.name)
            variants.merged_index(index, capabilities)  # a dry run finds a conflict too
            extras[index] = partial(_merge_index, index, capabilities, locks)
            # The limit is for the variants. The fallback has to serve every GPU.
            built[None] = packer.pack(replace(options, max_size=None))
        outputs = [(options.wheel_dir / each.identity.file_name, each) for each in built.values()]
        reports = deliver(wheel, packer, outputs, extras)
    if options.naming == "variant":
        warnings += tuple(_misdirected(capabilities, reports))
    return SplitReport(
        wheel=str(wheel),
        naming=options.naming,
        dry_run=options.dry_run,
        variants=tuple(
            Variant(label, _ids(members[label] if label else served), report)
            for label, report in zip(built, reports, strict=True)
        ),
        index=next(map(str, extras), None),
        left_out=_ids([gpu for gpu in inventory.gpus if gpu in left_out]),
        note=_NAMING_NOTES[options.naming],
        warnings=warnings,
    )


def _merge_index(index: Path, capabilities: Mapping[str, Sequence[int]], locks: ExitStack) -> bytes:
    """The new index. No other run may read the old one until `locks` closes, after publishing."""
    locks.enter_context(locked(index))
    return variants.merged_index(index, capabilities)


def _build(
    packer: Packer, options: Options, label: str, gpus: list[Gpu]
) -> tuple[Packed, list[Gpu]]:
    """A variant, and the GPUs that it is for. It must not claim one that the size limit cost."""
    packed = fit(packer, options, _identity(packer.inventory, options, label, gpus))
    lost = lost_gpus(packed.plan)
    left = [gpu for gpu in gpus if gpu not in lost]
    if left == gpus or not _capabilities(left, options):
        return packed, gpus
    return fit(packer, packed.plan.options, _identity(packer.inventory, options, label, left)), left


def _ids(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    return tuple(gpu.id for gpu in gpus if gpu.is_listed)


def _default_groups(
    codes: Sequence[DeviceCode], served: Sequence[Gpu], arch: Sequence[Entry]
) -> Groups:
    """One group for each major with cubins. A GPU that runs by JIT joins the nearest older one."""
    targets = targets_in(codes)
    real = [target for target in targets if not target.virtual]
    vendor = NVIDIA if any(target.vendor == NVIDIA for target in real) else AMD
    gpus = [gpu for gpu in served if gpu.vendor == vendor]
    present = {gpu.family for gpu in gpus if not gpu.is_future}
    lowest: dict[int, Target] = {}
    for target in real:
        if target.vendor == vendor and (family := Gpu(vendor, target.number).family) in present:
            lowest.setdefault(family, target)
    if not lowest:
        raise InputError(
            "it holds no cubins or AMD code objects to split by",
            hint="Name the groups with --variant LABEL=LIST." if targets else None,
        )
    groups: Groups = {}
    listed = [entry for entry in arch if entry.gpu.vendor == vendor]
    for entry in listed or [Entry(gpu.id, gpu) for gpu in gpus]:
        older = (family for family in lowest if family <= entry.gpu.family)
        number = lowest[max(older, default=min(lowest))].number
        label = f"gfx{number:x}" if vendor == AMD else f"sm{number}"
        groups[label] = (*groups.get(label, ()), entry)
    return groups


def _check_required(required: Sequence[Entry], grouped: Sequence[Gpu]) -> None:
    for entry in required:
        if entry.gpu not in grouped and entry.gpu.vendor in {gpu.vendor for gpu in grouped}:
            raise RequirementError(f"{entry.gpu} is required, but no variant lists it")


def _members(entries: Sequence[Entry], served: Sequence[Gpu]) -> list[Gpu]:
    listed = {gpu for entry in entries for gpu in entry.gpus}
    numbers = {gpu[:2] for gpu in listed if not gpu.features}
    return sorted(
        {entry.gpu for entry in entries} | {g for g in served if g in listed or g[:2] in numbers}
    )


def _capabilities(gpus: Sequence[Gpu], options: Options) -> list[int]:
    """One index serves all platforms, so a default label has to mean the same on Arm."""
    numbers = [gpu.number for gpu in gpus if not gpu.is_future]
    return numbers if options.variants else [n for n in numbers if n not in INTEGRATED] or numbers


def _misdirected(
    capabilities: Mapping[str, Sequence[int]], reports: Sequence[RepairReport]
) -> Iterator[str]:
    """A GPU that no variant lists gets the nearest older one of its major, not the fallback."""
    listed = {number for own in capabilities.values() for number in own}
    for (label, own), report in zip(capabilities.items(), reports, strict=False):
        changes = {change.gpu: change for change in report.gpus}
        for number in CAPABILITIES:
            gpu = Gpu(NVIDIA, number)
            nearest = max((n for n in listed if gpu.family * 10 <= n <= number), default=None)
            change = changes.get(gpu.id)
            if nearest in own and change and change.after.missing > change.before.missing:
                yield f"uv gives {label} to {gpu}, which lacks code in it: add it to a variant"


def _narrowed(options: Options, entries: tuple[Entry, ...], gpus: Sequence[Gpu]) -> Options:
    """A variant's list replaces any arch option, and --require counts for its own GPUs."""
    vendors = {entry.gpu.vendor for entry in entries}
    others = tuple(entry for entry in options.arch if entry.gpu.vendor not in vendors)
    required = (e for e in options.require if e.gpu in gpus or e.gpu.vendor not in vendors)
    overrides = tuple(
        each._replace(values=tuple(pair for pair in each.values if pair[0] != "arch"))
        for each in options.overrides
    )
    return replace(options, arch=entries + others, require=tuple(required), overrides=overrides)


def _identity(inventory: Inventory, options: Options, label: str, gpus: Sequence[Gpu]) -> Identity:
    if options.naming == "variant":
        return variants.as_variant(inventory.wheel, label, _capabilities(gpus, options))
    rename = identity.with_local_version if options.naming == "local" else identity.with_name_suffix
    return rename(inventory.wheel, label)


def _own_name_lookups(packer: Packer) -> Iterator[str]:
    archive = packer.inventory.wheel
    name = identity.metadata_field(archive, "Name")
    spelt = b"[-_.]+".join(re.escape(part.encode()) for part in re.split(r"[-_.]+", name))
    by_name = re.compile(_LOOKUP + rb"(?:\w+=)?(?:['\"]%b['\"]|__name__|__package__)" % spelt, re.I)
    for member in archive.members.values():
        if member.name.endswith(".py") and member.size < 2**24:
            source = archive.read(member.name)
            if re.search(rb"importlib|pkg_resources", source) and by_name.search(source):
                yield f"{member.name} looks up {name} by name, which fails once it is renamed"
