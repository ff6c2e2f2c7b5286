"""The tests of `check --baseline`, which compares an input with an earlier build of the project.

Kernels and fatbins come and go between builds, so the code itself is not compared. The tests
compare each GPU's `Standing` instead: its status (such as native or JIT), the driver that it needs,
and how many fatbins it can load.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from wheelslim.commands.check.comparison import disabled_kernels, revealed_drivers
from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.verdicts import WORST_FIRST, Standings, judge
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Growth
from wheelslim.reports.base import Standing
from wheelslim.reports.check import Finding
from wheelslim.support.sizes import exact
from wheelslim.support.wording import counted


def growth_findings(before: int, after: int, allowed: Growth) -> Iterator[Finding]:
    """Yield a finding if the size rose by more than --max-growth allows."""
    growth = after - before
    if growth > allowed.size + allowed.share * before:
        share = growth / max(before, 1)
        message = f"it grew by {exact(growth)}, or {share:.1%}; --max-growth allows {allowed.text}"
        yield Finding("growth", None, message)


def support_findings(earlier: Inventory, current: Inventory) -> Iterator[Finding]:
    """Yield findings for the GPUs that load worse code or need a newer driver than in `earlier`.

    A finding names the library at fault if that library has the same name in both builds.
    """
    old_coverage = Coverage.of(earlier)
    new_coverage = Coverage.of(current)
    gpus = old_coverage.listed_gpus()
    before = judge(earlier, old_coverage, gpus)
    after = judge(current, new_coverage, gpus)
    yield from disabled_kernels(old_coverage, new_coverage)

    by_name = {}
    for code in new_coverage.codes:
        if code.kept:
            by_name.update(dict.fromkeys(code.library.names, code))
    libraries = []
    for old in old_coverage.codes:
        new = by_name.get(old.library.name)
        if old.kept and new:
            revealed = revealed_drivers(old_coverage.only(old), new_coverage.only(new))
            was, now = before.libraries[old.library], after.libraries[new.library]
            libraries.append(_Comparison(old.library.name, was, now, revealed))
    revealed = revealed_drivers(old_coverage, new_coverage)
    whole = _Comparison(None, before.standings, after.standings, revealed)
    yield from _merged_findings(libraries, whole, gpus)


class _Comparison(NamedTuple):
    """Each GPU's support in the old build and in the new, for one library or the whole input."""

    member: str | None  # the library's name, or None for the whole input
    before: Standings
    after: Standings
    revealed: Collection[int]  # drivers that are not counted as new; see `revealed_drivers`

    def finding_for(self, gpu: Gpu) -> Finding | None:
        """Return a finding if `gpu` now loads worse code or needs a newer driver, or else None."""
        was, now = self.before[gpu], self.after[gpu]
        if _is_worse(was, now):
            message = f"it loaded {_describe_loaded(was)}, and now loads {_describe_loaded(now)}"
            return Finding("gpu", self.member, message)
        if was.driver and (now.driver or 0) > was.driver and now.driver not in self.revealed:
            message = f"driver {now.driver} is needed, where {was.driver} was enough"
            return Finding("driver", self.member, message)
        return None


def _merged_findings(
    libraries: Sequence[_Comparison], whole: _Comparison, gpus: Sequence[Gpu]
) -> Iterator[Finding]:
    """Yield each distinct finding once, with the GPUs that it affects.

    For each GPU, the `libraries` are compared first. The `whole` input is compared only if no
    library has a finding for that GPU.
    """
    affected: dict[Finding, list[Gpu]] = defaultdict(list)
    for gpu in gpus:
        findings = [library.finding_for(gpu) for library in libraries]
        if not any(findings):
            findings = [whole.finding_for(gpu)]
        for finding in filter(None, findings):
            affected[finding].append(gpu)
    for finding, its_gpus in affected.items():
        message = f"{finding.message}, on {'; '.join(map(str, its_gpus))}"
        yield Finding(finding.check, finding.member, message)


def _is_worse(was: Standing, now: Standing) -> bool:
    """Return whether a GPU's support `now` is worse than it `was`.

    Worse means a lower status, older cubins, fewer fatbins with code, or JIT in place of cubins.
    """
    if WORST_FIRST.index(now.status) < WORST_FIRST.index(was.status):
        return True
    if was.status == now.status == "native" and _newest_cubin(now) < _newest_cubin(was):
        return True
    # Each test needs both counts to change, because a build may simply add or delete fatbins.
    has_lost_code = now.missing > was.missing and now.native + now.jit < was.native + was.jit
    needs_more_jit = now.jit > was.jit and now.native < was.native
    return has_lost_code or needs_more_jit


def _newest_cubin(standing: Standing) -> int:
    """Return the highest architecture among the cubins that a GPU loads: 90 for sm_90, or 0."""
    numbers = re.findall(r"sm_(\d+)", " ".join(standing.targets))
    return max(map(int, numbers), default=0)


def _describe_loaded(standing: Standing) -> str:
    """Return what a GPU loads, in words such as "sm_80, compute_80 (2 fatbins by JIT)"."""
    if not standing.targets:
        return "nothing"
    details = []
    if standing.jit:
        details.append(f"{counted(standing.jit, 'fatbin')} by JIT")
    if standing.missing:
        details.append(f"no code in {counted(standing.missing, 'fatbin')}")
    targets = ", ".join(standing.targets)
    return f"{targets} ({', '.join(details)})" if details else targets
