"""A gate for CI. It writes nothing, and gathers every finding."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

from wheelslim.core.coverage import (
    DeviceCode,
    Level,
    Service,
    harm,
    is_served,
    services_of,
    spell_code,
)
from wheelslim.core.inventory import Inventory, read_wheel_or_library
from wheelslim.core.library import Library, Placed
from wheelslim.core.options import Options
from wheelslim.core.plan import reachable
from wheelslim.core.report import Report
from wheelslim.core.standing import Standing, listed_gpus, standing
from wheelslim.core.unmanaged import describe, doubt_about
from wheelslim.core.workspace import open_workspace
from wheelslim.errors import MalformedError, VerificationError, concerning
from wheelslim.gpu import drivers
from wheelslim.gpu.archlist import without_unserved
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import Gpu
from wheelslim.support.sizes import counted, exact
from wheelslim.support.workers import Progress, Workers
from wheelslim.verify.content import fingerprint
from wheelslim.verify.reader import read_image
from wheelslim.wheel import pypi
from wheelslim.wheel.naming import naming_faults


@dataclass(frozen=True)
class Finding:
    check: str  # record, zip, layout, slice, size, gpu, driver or survival
    member: str | None
    message: str


@dataclass(frozen=True)
class CheckReport(Report):
    wheel: str
    ok: bool
    size: int
    limit: int | None
    members: int
    libraries: int
    compressed_slices: int
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...] = ()  # what the verdict does not cover


class _Opened:
    """An inventory whose slices have all been decoded."""

    def __init__(self, inventory: Inventory, workers: Workers, identify: bool) -> None:
        self.inventory = inventory
        self.codes = [DeviceCode(library) for library in inventory.libraries]
        self.findings: list[Finding] = []
        self.prints: dict[Slice, bytes] = {}
        jobs = inventory.batches()

        def decode(job: tuple[Library, Placed, tuple[Slice, ...]]) -> Finding | None:
            library, each, batch = job
            try:
                for slice_, content in zip(batch, each.container.contents(batch), strict=True):
                    self.prints[slice_] = fingerprint(content) if identify else b""
            except MalformedError as error:
                return Finding("slice", library.name, str(error))
            return None

        found = workers.map("check", decode, jobs, lambda j: j[1].container.working_memory(j[2]))
        self.findings = list(filter(None, found))


def check(path: Path, options: Options, progress: Progress | None = None) -> CheckReport:
    with concerning(path), open_workspace(options.jobs, progress) as workspace:
        inventory = read_wheel_or_library(path, workspace)
        opened = _Opened(inventory, workspace.workers, identify=bool(options.against))
        findings = [*_archive_findings(inventory), *_layout_findings(inventory), *opened.findings]
        if options.max_size and inventory.size > options.max_size:
            message = f"{exact(inventory.size)} is over the limit of {exact(options.max_size)}"
            findings.append(Finding("size", None, message))
        findings += _required(opened, options)
        if options.against:
            with concerning(options.against):
                original = read_wheel_or_library(options.against, workspace)
                before = _Opened(original, workspace.workers, identify=True)
            findings += [*_served_worse(before, opened), *_lost_slices(before, opened)]
            findings += _lost_unmanaged(original, inventory)
    return CheckReport(
        wheel=str(path),
        ok=not findings,
        size=inventory.size,
        limit=options.max_size,
        members=len(inventory.digests),
        libraries=sum(len(library.names) for library in inventory.libraries),
        compressed_slices=sum(s.codec != "raw" and not s.opaque for s in opened.prints),
        findings=tuple(findings),
        warnings=tuple(
            doubt
            for gpu in dict.fromkeys(entry.gpu for entry in options.require)
            if (doubt := doubt_about(inventory.unmanaged, gpu))
        ),
    )


def _archive_findings(inventory: Inventory) -> Iterator[Finding]:
    if not inventory.archive:
        return
    for name, problem in inventory.record_audit.problems.items():
        yield Finding("record", name, f"in RECORD, it {problem}")
    yield from (Finding("zip", *fault) for fault in naming_faults(inventory.archive))
    for member, rule in pypi.zip_violations(inventory.archive.data):
        yield Finding("zip", member, f"PyPI refuses it: {rule}")
    if pypi.bomb_shortfall(inventory.size, inventory.installed_size):
        yield Finding(
            "zip", None, "PyPI refuses it: it unpacks to over 64 MiB and 50 times its size"
        )


def _layout_findings(inventory: Inventory) -> Iterator[Finding]:
    for library in inventory.libraries:
        faults = [library.malformed] if library.malformed else []
        if library.host and library.host.loaded_span:
            try:
                faults = read_image(library.data).faults
            except VerificationError as error:
                faults = [error.message]
        yield from (Finding("layout", library.name, fault) for fault in dict.fromkeys(faults))


def _required(opened: _Opened, options: Options) -> Iterator[Finding]:
    codes, unmanaged = opened.codes, opened.inventory.unmanaged
    served = [gpu for gpu in opened.inventory.gpus if is_served(codes, gpu)]
    for gpu in dict.fromkeys(entry.gpu for entry in without_unserved(options.require, served)):
        found = standing(codes, gpu, unmanaged)
        if found.status == "cannot-run":
            held = spell_code(codes, unmanaged)
            yield Finding("gpu", None, f"{gpu} cannot run it: it holds {held}")
        elif found.status == "unknown":
            yield Finding("gpu", None, f"{gpu} may not run it: {_why_unknown(opened, gpu)}")
        elif found.status == "partial" and not options.allow_partial:
            message = f"{gpu} has no code in {counted(found.missing, 'fatbin')}"
            yield Finding("gpu", None, f"{message} (--allow-partial accepts that)")


def _why_unknown(opened: _Opened, gpu: Gpu) -> str:
    if any(service.level for service in services_of(opened.codes, gpu)):
        return "a Jetson and the other GPUs of its major may not load one another's cubins"
    if fitting := [code for code in opened.inventory.unmanaged if code.may_run_on(gpu)]:
        return f"no fatbin serves it, only {describe(fitting)}"
    return "its device code is not understood"


def _served_worse(before: _Opened, after: _Opened) -> Iterator[Finding]:
    by_name = {name: code for code in after.codes for name in code.library.names}
    pairs = [(None, before.codes, after.codes)] + [
        (code.library.name, [code], [by_name[code.library.name]])
        for code in before.codes
        if code.library.name in by_name
    ]
    raised: dict[str | None, dict[tuple[int, int], list[Gpu]]] = defaultdict(dict)
    for gpu in listed_gpus(before.inventory.gpus, before.codes):
        old, new = _ranked(before.codes, gpu), _ranked(after.codes, gpu)
        pairwise = zip(old, chain(new, repeat(Service(Level.MISSING))), strict=False)
        if any(harm(then, now) for then, now in pairwise):
            was, now = standing(before.codes, gpu), standing(after.codes, gpu)
            message = f"{gpu} is served worse: it loaded {_loads(was)}, and now loads {_loads(now)}"
            yield Finding("gpu", None, message)
            continue
        for member, old_codes, new_codes in pairs:
            if rise := _driver_rise(old_codes, new_codes, gpu):
                raised[member].setdefault(rise, []).append(gpu)
    for member, rises in raised.items():
        for (had, needs), gpus in rises.items() if member or len(raised) == 1 else ():
            message = f"driver {needs} is needed, where {had or 'an older one'} was enough"
            yield Finding("driver", member, f"{message}, on {'; '.join(map(str, gpus))}")


def _driver_rise(
    before: Sequence[DeviceCode], after: Sequence[DeviceCode], gpu: Gpu
) -> tuple[int, int] | None:
    """The old and new driver, if any fatbin needs a newer one on `gpu`."""
    had, needs = (
        sorted(
            (service.driver for service in services_of(codes, gpu) if service.runs), reverse=True
        )
        for codes in (before, after)
    )
    # A toolkit that was unknown before and can be read now is no new demand.
    unknown = any(not each.container.toolkit for code in before for each in code.kept)
    toolkits = {each.container.toolkit for code in after for each in code.kept} if unknown else ()
    revealed = set(map(drivers.for_toolkit, toolkits))
    rises = (
        (old, new)
        for old, new in zip(had, needs, strict=False)
        if new > old and new not in revealed
    )
    return next(rises, None)


def _loads(found: Standing) -> str:
    if not found.targets:
        return "nothing"
    served = found.native + found.jit
    return f"{', '.join(found.targets)} in {counted(served, 'fatbin')}" + (
        f" ({found.jit:,} by JIT)" if found.jit else ""
    )


def _ranked(codes: Sequence[DeviceCode], gpu: Gpu) -> list[Service]:
    """The fatbins of two wheels can't be paired by place, so they are paired by rank."""
    services = (service for service in services_of(codes, gpu) if service.level)
    return sorted(services, key=lambda s: (s.level, s.native_share, s.number), reverse=True)


def _lost_unmanaged(before: Inventory, after: Inventory) -> Iterator[Finding]:
    lost = Counter[str]()
    for inventory, sign in ((before, 1), (after, -1)):
        for code in inventory.unmanaged:
            lost[code.label] += sign * code.count
    for label, count in (+lost).items():
        objects = counted(count, f"{label} code object")
        yield Finding("survival", None, f"{objects} outside fatbins did not survive")


def _lost_slices(before: _Opened, after: _Opened) -> Iterator[Finding]:
    """Each slice that a GPU could load, or that is not understood, has to be somewhere still."""
    present = {(slice_.target, digest) for slice_, digest in after.prints.items()}
    for code in before.codes:
        alive = reachable(code, before.inventory.gpus)
        lost = Counter(
            slice_.label
            for slices in code.kept.values()
            for slice_ in slices
            if (slice_ in alive or slice_.opaque) and slice_ in before.prints
            if (slice_.target, before.prints[slice_]) not in present
        )
        for label, count in lost.items():
            message = f"{counted(count, f'{label} slice')} of the original did not survive"
            yield Finding("survival", code.library.name, message)
