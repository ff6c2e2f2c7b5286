"""The verdict on one package: whether a GPU runs it, and what it lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from wheelslim.coverage.alternatives import families_of
from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import Regression
from wheelslim.coverage.missing_extras import SplitHost
from wheelslim.coverage.specialties import Group, groups_in, is_specialty
from wheelslim.coverage.working_code import WorkingCode
from wheelslim.formats.kernels import template_of
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu
from wheelslim.packages.base import InstalledPackage
from wheelslim.reports.base import Status
from wheelslim.reports.verdicts import Cause, Shortfall, Verdict

WORST_FIRST: tuple[Status, ...] = ("cannot-run", "unknown", "partial", "jit", "native")
_EXAMPLES = 3


class _Lack(NamedTuple):
    group: Group
    cause: Cause
    is_gap: bool


class Package:
    """Libraries that are installed together. A wheel is one package, and an environment many."""

    def __init__(
        self,
        identity: InstalledPackage | None,
        codes: Sequence[WorkingCode],
        coverage: Coverage,
        split_host: SplitHost | None = None,
    ) -> None:
        """The GPUs of `coverage` are all that it may be asked about."""
        self.identity, self.codes, self.coverage = identity, codes, coverage
        self._split_host = split_host
        self._verdicts: dict[Gpu, Verdict] = {}

    @cached_property
    def families(self) -> list[list[WorkingCode]]:
        """Its libraries that matter to a GPU, with alternatives together."""
        return families_of(code for code in self.codes if code.kept or code.library.needs.driver)

    @cached_property
    def _groups(self) -> dict[WorkingCode, list[Group]]:
        return {code: list(groups_in(code, self.coverage.gpus)) for code in self.codes}

    @property
    def has_kernels(self) -> bool:
        """Whether the runtime loads kernels for it, or would if they were installed."""
        is_host = any(code.place == "device_wheel" for code in self.coverage.unmanaged)
        return is_host or any(self._groups.values())

    def chosen(self, gpu: Gpu) -> list[WorkingCode]:
        """From each family, the library that suits `gpu` best."""

        def merit(code: WorkingCode) -> tuple[int, int]:
            alone = self.coverage.only(code).standing(gpu)
            return WORST_FIRST.index(alone.status), -max(
                alone.driver or 0, code.library.needs.driver
            )

        return [max(codes, key=merit) if codes[1:] else codes[0] for codes in self.families]

    def verdict(self, gpu: Gpu) -> Verdict:
        """The verdict without the names of kernels, for which every slice has to be decoded."""
        if gpu not in self._verdicts:
            self._verdicts[gpu] = self._judge(gpu, names_kernels=False)
        return self._verdicts[gpu]

    def detailed_verdict(self, gpu: Gpu) -> Verdict:
        """The verdict with the names of kernels."""
        stubs = {
            template_of(name)
            for code in self.chosen(gpu)
            for slice_ in code.loaded_slices(gpu)
            for name in code.library.kernels.disabled_in(slice_)
        }
        return replace(self._judge(gpu, names_kernels=True), stubs=tuple(sorted(stubs)))

    def _judge(self, gpu: Gpu, names_kernels: bool) -> Verdict:
        codes = self.chosen(gpu)
        standing = replace(self.coverage, codes=codes).standing(gpu)
        groups = [group for code in codes for group in self._groups[code]]
        install = self._split_host.command_for(gpu) if self._split_host else None
        lacks = list(_lacks(groups, gpu, is_incomplete=bool(install)))
        served = [group for group in groups if gpu in group.runners]
        by_jit = sum(len(group.containers) for group in served if gpu not in group.native)
        status = standing.status
        if served:
            has_gap = bool(standing.lost_kernels) or any(lack.is_gap for lack in lacks)
            status = "partial" if has_gap else "jit" if by_jit else "native"
        elif self._split_host and not groups:
            status = "cannot-run"  # its device libraries are not installed
        driver, reason = standing.driver, None
        host = max((code.library for code in codes), key=lambda lib: lib.needs.driver, default=None)
        if served and host and gpu.vendor == NVIDIA and host.needs.driver > (driver or 0):
            driver, reason = host.needs.driver, f"{host.name} {host.needs.driver_reason}"
        gaps = [lack for lack in lacks if lack.is_gap or not served]
        specialties = [lack for lack in lacks if served and not lack.is_gap and lack.group.targets]
        return Verdict(
            gpu.id,
            gpu.names,
            status,
            driver,
            reason,
            2 * by_jit > sum(len(group.containers) for group in served),
            tuple(self._shortfalls(gaps, gpu, names_kernels)),
            tuple(self._shortfalls(specialties, gpu, names_kernels)),
            install=install if status != "native" else None,
        )

    def _shortfalls(self, lacks: Sequence[_Lack], gpu: Gpu, names: bool) -> Iterator[Shortfall]:
        """One for each library and cause."""
        found = defaultdict(list)
        for lack in lacks:
            found[lack.group.code, lack.cause].append(lack.group)
        for (code, cause), groups in found.items():
            examples = [located for group in groups for located in group.containers[:_EXAMPLES]]
            index = code.library.kernels
            kernels = {k for at in examples if names for k in index.names_in(code.kept[at])}
            # CUB puts its empty kernel in nearly every fatbin.
            templates = sorted(t for t in set(map(template_of, kernels)) if "EmptyKernel" not in t)
            yield Shortfall(
                code.library.name,
                cause,
                not any(gpu in group.runners for group in self._groups[code]),
                tuple(map(str, sorted({target for group in groups for target in group.targets}))),
                tuple(templates[:_EXAMPLES]),
            )


def _lacks(groups: Sequence[Group], gpu: Gpu, is_incomplete: bool) -> Iterator[_Lack]:
    """`is_incomplete` says that some of a split package's code for `gpu` is not installed."""
    regressions = {code: code.regressions(gpu) for code in {group.code for group in groups}}
    for group in (group for group in groups if gpu in group.lacking):
        code = group.code
        if not code.has_device_links:
            yield _Lack(group, "not_linked", True)
        elif code.as_loaded.services(gpu)[group.containers[0]].runs:
            yield _Lack(group, "traps", not is_specialty(group, gpu, groups))
        elif Regression.LOST in map(regressions[code].get, group.containers):
            yield _Lack(group, "removed", True)
        elif is_incomplete:
            yield _Lack(group, "not_installed", True)
        else:
            yield _Lack(group, "not_built", not is_specialty(group, gpu, groups))
