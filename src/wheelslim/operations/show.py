"""Explain a wheel: where its bytes are, who can run it, and what to do next."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelslim.core import cautions
from wheelslim.core.breakdown import (
    CodecUse,
    MemberSize,
    Part,
    TargetCost,
    codec_use,
    member_sizes,
    parts_of,
    target_costs,
)
from wheelslim.core.concessions import CONCESSIONS
from wheelslim.core.coverage import DeviceCode, Harm
from wheelslim.core.harms import describe_harms, harms
from wheelslim.core.inventory import Inventory, read_wheel_or_library
from wheelslim.core.kernel_table import KernelTable, kernel_table
from wheelslim.core.library import Library
from wheelslim.core.missing_code import Gap, find_gaps
from wheelslim.core.options import Options
from wheelslim.core.plan import make_plan
from wheelslim.core.report import Report
from wheelslim.core.standing import Standing, driver_needed, listed_gpus, standing
from wheelslim.core.survey import Survey, survey
from wheelslim.core.unmanaged import UnmanagedCode, describe
from wheelslim.core.workspace import open_workspace
from wheelslim.errors import concerning
from wheelslim.gpu.targets import Gpu, Target
from wheelslim.support.sizes import PYPI_LIMIT, human
from wheelslim.support.workers import Progress

LINK_LIMIT = 2**31
_LINK_WARNING_SHARE = 0.75
_WORTH_SUGGESTING = 0.01


@dataclass(frozen=True)
class GpuStanding:
    gpu: str
    names: str
    standing: Standing


@dataclass(frozen=True)
class Suggestion:
    command: str
    saving: int
    size: int
    costs: tuple[str, ...]


@dataclass(frozen=True)
class LibraryFacts:
    member: str
    duplicates: tuple[str, ...]
    fatbins: int
    driver: int | None
    loaded_span: int
    fatbin_bytes: int


@dataclass(frozen=True)
class UnmanagedCount:
    """Code objects outside fatbins, of one target in one member."""

    member: str
    place: str
    target: str
    count: int
    installed: int


@dataclass(frozen=True)
class ShowReport(Report):
    wheel: str
    size: int
    installed: int
    limit: int
    parts: tuple[Part, ...]
    members: tuple[MemberSize, ...]
    targets: tuple[TargetCost, ...]
    libraries: tuple[LibraryFacts, ...]
    gpus: tuple[GpuStanding, ...]
    gaps: tuple[Gap, ...]
    compression: tuple[CodecUse, ...]
    suggestions: tuple[Suggestion, ...]
    kernels: KernelTable | None
    warnings: tuple[str, ...]
    unmanaged: tuple[UnmanagedCount, ...] = ()


def show(
    path: Path, options: Options, progress: Progress | None = None, predict: bool = True
) -> ShowReport:
    """`predict` estimates what repair would save, which takes most of the time."""
    with concerning(path), open_workspace(options.jobs, progress) as workspace:
        inventory = read_wheel_or_library(path, workspace, to_edit=predict)
        defaults = Options()
        encoding = defaults.encoding if predict else None
        measured = survey(inventory, workspace.workers, encoding, options.kernels)
        codes = [DeviceCode(library) for library in inventory.libraries]
        gpus = listed_gpus(inventory.gpus, codes, inventory.unmanaged)
        parts = parts_of(inventory, measured)
        size = sum(part.zipped for part in parts)
        advisor = _Advisor(inventory, measured, size) if predict else None
        return ShowReport(
            wheel=str(path),
            size=size,
            installed=inventory.installed_size,
            limit=PYPI_LIMIT,
            parts=tuple(parts),
            members=tuple(member_sizes(inventory, measured)),
            targets=tuple(
                replace(cost, saving=advisor.drop(target).saving if advisor else None)
                for target, cost in target_costs(inventory, measured).items()
            ),
            libraries=tuple(_facts(code, inventory.gpus) for code in codes),
            gpus=tuple(
                GpuStanding(gpu.id, gpu.names, standing(codes, gpu, inventory.unmanaged))
                for gpu in gpus
            ),
            gaps=tuple(find_gaps(codes, gpus)),
            compression=tuple(codec_use(inventory)),
            suggestions=advisor.suggest() if advisor and inventory.archive else (),
            kernels=kernel_table(inventory, measured) if options.kernels else None,
            warnings=tuple(_warnings(codes, measured, inventory.unmanaged)),
            unmanaged=tuple(
                UnmanagedCount(code.member, code.place, code.label, code.count, code.size)
                for code in inventory.unmanaged
            ),
        )


class _Advisor:
    def __init__(self, inventory: Inventory, measured: Survey, size: int) -> None:
        self.inventory, self.measured, self.size = inventory, measured, size
        self.repaired = measured.predict(make_plan(inventory, Options()))
        self._drops: dict[Target, Suggestion] = {}

    def _suggestion(self, flags: Sequence[str], size: int, costs: Sequence[str]) -> Suggestion:
        command = shlex.join(["wheelslim", "repair", *flags, str(self.inventory.path)])
        return Suggestion(
            command, (self.repaired if flags else self.size) - size, size, tuple(costs)
        )

    def drop(self, target: Target) -> Suggestion:
        if target not in self._drops:
            plan = make_plan(self.inventory, Options(given_up=frozenset({target})))
            worse = harms(plan)
            flags = [
                "--drop-arch",
                str(target),
                *["--allow-gpu-loss"] * (Harm.LOST in worse.values()),
            ]
            costs = describe_harms(plan)
            self._drops[target] = self._suggestion(flags, self.measured.predict(plan), costs)
        return self._drops[target]

    def suggest(self) -> tuple[Suggestion, ...]:
        further = list(self._drops.values())
        for flags, cost, apply in CONCESSIONS:
            size = self.measured.predict(make_plan(self.inventory, apply(Options())))
            further.append(self._suggestion(flags, size, [cost]))
        found = [self._suggestion((), self.repaired, ()), *sorted(further, key=lambda s: -s.saving)]
        return tuple(each for each in found if each.saving > self.size * _WORTH_SUGGESTING)


def _fatbin_bytes(library: Library) -> int:
    return sum(len(each.container.span) for each in library.placed)


def _facts(code: DeviceCode, gpus: Sequence[Gpu]) -> LibraryFacts:
    library = code.library
    span = library.host.loaded_span if library.host else 0
    driver = driver_needed([code], gpus)
    return LibraryFacts(
        library.name, library.names[1:], len(library.placed), driver, span, _fatbin_bytes(library)
    )


def _warnings(
    codes: Sequence[DeviceCode], measured: Survey, unmanaged: Sequence[UnmanagedCode]
) -> Iterator[str]:
    if unmanaged:
        yield f"who can run it is judged by fatbins, but it also holds {describe(unmanaged)}"
    for code in codes:
        library = code.library
        if fault := library.malformed or measured.faults.get(library):
            yield f"{library.name} is malformed: {fault}"
        yield from (f"{library.name}: {note}" for note in cautions.opaque_notes(code))
        span = library.host.loaded_span if library.host else 0
        if span >= LINK_LIMIT * _LINK_WARNING_SHARE:
            yield (
                f"{library.name} spans {human(span)}, {span / LINK_LIMIT:.0%} of the 2 GiB at "
                "which 32-bit relocations stop it from linking; "
                f"{_fatbin_bytes(library) / span:.0%} of it is fatbin. "
                "Slimming does not help the linker. These do: -Xfatbin -compress-all, "
                "--compress-mode=size, fewer -gencode targets, no -lineinfo, -mcmodel=large."
            )
