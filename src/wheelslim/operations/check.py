"""A gate for CI. It writes nothing, and gathers every finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wheelslim.core.coverage import DeviceCode, services_of, spell_targets, targets_in
from wheelslim.core.inventory import Inventory, read_wheel_or_library
from wheelslim.core.library import Library, Placed
from wheelslim.core.options import Options
from wheelslim.core.plan import reachable
from wheelslim.core.report import Report
from wheelslim.core.standing import Standing, listed_gpus, standing
from wheelslim.core.workspace import open_workspace
from wheelslim.errors import MalformedError, VerificationError, concerning
from wheelslim.gpu.drivers import ZSTD_DRIVER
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
        findings += _required(opened.codes, options)
        if options.against:
            with concerning(options.against):
                original = read_wheel_or_library(options.against, workspace)
                before = _Opened(original, workspace.workers, identify=True)
            findings += [*_served_worse(before, opened), *_lost_slices(before, opened)]
    return CheckReport(
        wheel=str(path),
        ok=not findings,
        size=inventory.size,
        limit=options.max_size,
        members=len(inventory.digests),
        libraries=sum(len(library.names) for library in inventory.libraries),
        compressed_slices=sum(s.codec != "raw" and not s.opaque for s in opened.prints),
        findings=tuple(findings),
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


def _required(codes: Sequence[DeviceCode], options: Options) -> Iterator[Finding]:
    for gpu in dict.fromkeys(entry.gpu for entry in options.require):
        found = standing(codes, gpu)
        if found.status == "cannot-run":
            held = spell_targets(targets_in(codes))
            yield Finding("gpu", None, f"{gpu} cannot run it: it holds {held}")
        elif found.status == "unknown":
            yield Finding("gpu", None, f"{gpu} may not run it: its device code is not understood")
        elif found.status == "partial" and not options.allow_partial:
            message = f"{gpu} has no code in {counted(found.missing, 'fatbin')}"
            yield Finding("gpu", None, f"{message} (--allow-partial accepts that)")


def _served_worse(before: _Opened, after: _Opened) -> Iterator[Finding]:
    by_name = {name: code for code in after.codes for name in code.library.names}
    pairs = [(None, before.codes, after.codes)] + [
        (code.library.name, [code], [by_name[code.library.name]])
        for code in before.codes
        if code.library.name in by_name
    ]
    raised = {}
    for gpu in listed_gpus(before.inventory.gpus, before.codes):
        old, new = _ranks(before.codes, gpu), _ranks(after.codes, gpu)
        if len(new) < len(old) or any(now < then for then, now in zip(old, new, strict=False)):
            was, now = standing(before.codes, gpu), standing(after.codes, gpu)
            message = f"{gpu} is served worse: it loaded {_loads(was)}, and now loads {_loads(now)}"
            yield Finding("gpu", None, message)
            continue
        for member, old_codes, new_codes in pairs:
            had, needs = (standing(codes, gpu).driver or 0 for codes in (old_codes, new_codes))
            # A toolkit that was unknown before and can be read now is no new demand.
            if needs > had and (had or needs == ZSTD_DRIVER):
                raised[member] = (
                    f"it needs driver {needs}, where {had or 'an older one'} was enough"
                )
    for member, message in raised.items():
        if member or len(raised) == 1:
            yield Finding("driver", member, message)


def _loads(found: Standing) -> str:
    if not found.targets:
        return "nothing"
    served = found.native + found.jit
    return f"{', '.join(found.targets)} in {counted(served, 'fatbin')}" + (
        f" ({found.jit:,} by JIT)" if found.jit else ""
    )


def _ranks(codes: Sequence[DeviceCode], gpu: Gpu) -> list[tuple[float, float]]:
    services = services_of(codes, gpu)
    return sorted(((s.native_share, s.number) for s in services if s.level), reverse=True)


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
