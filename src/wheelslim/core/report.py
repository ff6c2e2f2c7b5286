"""What a written wheel's report holds. The field names are the keys of its JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from wheelslim.core import cautions
from wheelslim.core.coverage import DeviceCode
from wheelslim.core.encoder import Encoder, jobs_for
from wheelslim.core.pack import Packed
from wheelslim.core.plan import LibraryPlan
from wheelslim.core.standing import GpuChange, changes, driver_needed
from wheelslim.core.unmanaged import describe
from wheelslim.support.sizes import MIB, PYPI_LIMIT, counted, human
from wheelslim.verify.verifier import Verification
from wheelslim.wheel import pypi, record

SCHEMA_VERSION = 1
_NAMED_IN_A_WARNING = 20


@dataclass(frozen=True)
class Report:
    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values."""
        return {"schema_version": SCHEMA_VERSION, **json.loads(json.dumps(asdict(self)))}


@dataclass(frozen=True)
class LibraryReport:
    member: str
    duplicates: tuple[str, ...]
    changed: bool
    size_before: int
    size_after: int
    installed_before: int
    installed_after: int
    slices_before: int
    slices_after: int
    driver_before: int | None
    driver_after: int | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class RepairReport(Report):
    wheel: str
    output: str
    dry_run: bool
    changed: bool
    effort: str
    size_before: int
    size_after: int
    installed_before: int
    installed_after: int
    limit: int
    room: int
    savings: dict[str, int]
    zstd_saving: int
    driver_before: int | None
    driver_after: int | None
    given_up: tuple[str, ...]
    gpus: tuple[GpuChange, ...]
    libraries: tuple[LibraryReport, ...]
    left_alone: dict[str, str]
    verified: Verification
    warnings: tuple[str, ...]


def make_report(
    wheel: Path,
    output: Path,
    packed: Packed,
    encoder: Encoder,
    proof: Verification,
    savings: dict[str, int],
) -> RepairReport:
    plan, inventory, options = packed.plan, packed.plan.inventory, packed.plan.options
    limit = options.max_size or PYPI_LIMIT
    zstd_saving = sum(
        encoder[job].zstd_saving * len(each.names)
        for each in plan.libraries
        if not each.frozen
        for placed in each.after.kept
        for job in jobs_for(each, placed)
    )
    frozen = {name: each.frozen for each in plan.libraries if each.frozen for name in each.names}
    after = [
        each.after.recoded(packed.rewritten[each].codecs)
        if each in packed.rewritten
        else each.before
        for each in plan.libraries
    ]
    gpus = changes(inventory.gpus, plan.before, after, inventory.unmanaged, inventory.unmanaged)
    return RepairReport(
        wheel=str(wheel),
        output=str(output),
        dry_run=options.dry_run,
        changed=not packed.passed_through,
        effort=options.effort,
        size_before=inventory.size,
        size_after=packed.size,
        installed_before=inventory.installed_size,
        installed_after=packed.installed_size,
        limit=limit,
        room=limit - packed.size,
        savings=savings,
        zstd_saving=zstd_saving,
        driver_before=driver_needed(plan.before, inventory.gpus),
        driver_after=driver_needed(after, inventory.gpus),
        given_up=tuple(map(str, sorted(options.given_up))),
        gpus=gpus,
        libraries=tuple(
            _library(each, code, packed, encoder)
            for each, code in zip(plan.libraries, after, strict=True)
        ),
        left_alone=inventory.left_alone | frozen,
        verified=proof,
        warnings=(
            *_wheel_warnings(packed),
            *cautions.warnings(plan),
            *cautions.raised_drivers(gpus, options.arch),
        ),
    )


def _library(
    plan: LibraryPlan, after: DeviceCode, packed: Packed, encoder: Encoder
) -> LibraryReport:
    name, gpus = plan.names[0], packed.plan.inventory.gpus
    old, new = packed.plan.inventory.wheel.members[name], packed.members[name]
    notes = list(cautions.opaque_notes(plan.before))
    if rewritten := packed.rewritten.get(plan):
        notes += rewritten.outcome.notes
        if rewritten.outcome.zeroed >= MIB // 16:
            zeroed = human(rewritten.outcome.zeroed)
            notes.append(f"{zeroed} of freed space could not be cut out safely, and is zeroed")
    if plan.library.unmanaged:
        notes.append(f"it also holds {describe(plan.library.unmanaged)}, which stay as they are")
    if strays := sum(each.stray for each in plan.library.placed):
        notes.append(
            f"{counted(strays, 'fatbin')} outside the usual sections: "
            "edited only for --arch and --drop-arch"
        )
    jobs = (job for each in plan.after.kept for job in jobs_for(plan, each) if not plan.frozen)
    if debug := sum(encoder[job].debug_kept for job in jobs):
        notes.append(f"{human(debug)} of device debug info is kept (untested from sm_100 up)")
    return LibraryReport(
        member=name,
        duplicates=plan.names[1:],
        changed=rewritten is not None,
        size_before=len(old.data),
        size_after=len(new.data),
        installed_before=old.size,
        installed_after=new.size,
        slices_before=sum(map(len, plan.before.kept.values())),
        slices_after=sum(map(len, after.kept.values())),
        driver_before=driver_needed([plan.before], gpus),
        driver_after=driver_needed([after], gpus),
        notes=tuple(notes),
    )


def _wheel_warnings(packed: Packed) -> Iterator[str]:
    inventory = packed.plan.inventory
    if problems := list(inventory.record_audit.problems.items()):
        named = [f"{name} {problem}" for name, problem in problems[:_NAMED_IN_A_WARNING]]
        more = [f"and {len(problems) - len(named):,} more"] if len(problems) > len(named) else []
        yield f"RECORD was wrong, and is rewritten: {'; '.join(named + more)}"
    for name in (name for library in packed.rewritten for name in library.names):
        if voucher := inventory.vouchers.binding.get(name):
            yield f"{name} was edited, although {voucher}"
        if sbom := inventory.vouchers.sboms.get(name):
            yield f"{name} was edited, so its digest in {sbom} is out of date"
    for name in record.signatures(inventory.wheel.dist_info):
        if name in inventory.wheel.members and name not in packed.members:
            yield f"{name} was dropped, since it signs the old RECORD"
    for fault in packed.naming_faults:
        yield f"PyPI will refuse this wheel, as it would the input: {fault.member}: {fault.message}"
    if pypi.bomb_shortfall(packed.size, packed.installed_size):
        yield "PyPI will take this wheel for a zip bomb, as it would the input"
    if packed.size > inventory.size and not packed.identity.contents:
        yield f"mending the wheel made it {packed.size - inventory.size:,} bytes larger"
