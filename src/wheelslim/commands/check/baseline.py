"""The findings of `check --baseline`, which compares with an earlier build of other code.

Kernels and fatbins come and go between builds, so only each GPU's standing is compared.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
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
    """A finding if the size rose by more than --max-growth."""
    if after - before > allowed.size + allowed.share * before:
        share = (after - before) / max(before, 1)
        message = f"it grew by {exact(after - before)}, or {share:.1%}; {allowed.text} is allowed"
        yield Finding("growth", None, message)


def standing_findings(earlier: Inventory, inventory: Inventory) -> Iterator[Finding]:
    """The GPUs that are served worse or need a newer driver, by library where it has one name."""
    had, has = Coverage.of(earlier), Coverage.of(inventory)
    gpus = had.listed_gpus()
    before, after = judge(earlier, had, gpus), judge(inventory, has, gpus)
    yield from disabled_kernels(had, has)
    by_name = {name: code for code in has.codes if code.kept for name in code.library.names}
    libraries = [
        _Pair(
            old.library.name,
            before.libraries[old.library],
            after.libraries[new.library],
            revealed_drivers(had.only(old), has.only(new)),
        )
        for old in had.codes
        if old.kept and (new := by_name.get(old.library.name))
    ]
    whole = _Pair(None, before.standings, after.standings, revealed_drivers(had, has))
    found: dict[Finding, list[Gpu]] = defaultdict(list)
    for gpu in gpus:
        findings = list(filter(None, (library.compare(gpu) for library in libraries)))
        for finding in findings or filter(None, [whole.compare(gpu)]):
            found[finding].append(gpu)
    for finding, affected in found.items():
        message = f"{finding.message}, on {'; '.join(map(str, affected))}"
        yield Finding(finding.check, finding.member, message)


class _Pair(NamedTuple):
    """A library, or with no member the whole input, in both builds."""

    member: str | None
    before: Standings
    after: Standings
    revealed: Collection[int]  # drivers that were needed before too, but could not be read

    def compare(self, gpu: Gpu) -> Finding | None:
        was, now = self.before[gpu], self.after[gpu]
        is_older = was.status == now.status == "native" and _newest(now) < _newest(was)
        if is_older or _is_worse(was, now) or _has_slipped(was, now):
            message = f"it loaded {_loads(was)}, and now loads {_loads(now)}"
            return Finding("gpu", self.member, message)
        if was.driver and (now.driver or 0) > was.driver and now.driver not in self.revealed:
            message = f"driver {now.driver} is needed, where {was.driver} was enough"
            return Finding("driver", self.member, message)
        return None


def _newest(standing: Standing) -> int:
    """The highest architecture among the cubins that are loaded."""
    return max(map(int, re.findall(r"sm_(\d+)", " ".join(standing.targets))), default=0)


def _is_worse(was: Standing, now: Standing) -> bool:
    """Whether the verdict fell. A new specialty for other GPUs changes only the counts."""
    return WORST_FIRST.index(now.status) < WORST_FIRST.index(was.status)


def _has_slipped(was: Standing, now: Standing) -> bool:
    """Whether fatbins that ran are missing, or that were native need JIT."""
    lost = now.missing > was.missing and now.native + now.jit < was.native + was.jit
    slower = now.jit > was.jit and now.native < was.native
    return lost or slower


def _loads(standing: Standing) -> str:
    if not standing.targets:
        return "nothing"
    details = [f"{counted(standing.jit, 'fatbin')} by JIT"] if standing.jit else []
    details += [f"no code in {counted(standing.missing, 'fatbin')}"] if standing.missing else []
    return ", ".join(standing.targets) + (f" ({', '.join(details)})" if details else "")
