"""The findings of `check --baseline`, which compares with an earlier build of other code.

Kernels and fatbins come and go between builds, so only each GPU's standing is compared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from wheelslim.analysis.alternatives import Alternatives, rank
from wheelslim.coverage.coverage import Coverage
from wheelslim.gpu import drivers
from wheelslim.gpu.targets import Gpu
from wheelslim.options.model import Growth
from wheelslim.reports.check import Finding
from wheelslim.reports.gpus import Standing
from wheelslim.support.sizes import exact
from wheelslim.support.wording import counted

_RUNNING = ("native", "jit", "partial")


def growth_findings(before: int, after: int, allowed: Growth) -> Iterator[Finding]:
    """A finding if the size rose by more than --max-growth."""
    if after - before > allowed.size + allowed.share * before:
        share = (after - before) / max(before, 1)
        message = f"it grew by {exact(after - before)}, or {share:.1%}; {allowed.text} is allowed"
        yield Finding("growth", None, message)


def standing_findings(before: Coverage, after: Coverage) -> Iterator[Finding]:
    """The GPUs that are served worse or need a newer driver, by library where it has one name."""
    by_name = {name: code for code in after.codes if code.kept for name in code.library.names}
    pairs = {
        code.library.name: (before.only(code), after.only(by_name[code.library.name]))
        for code in before.codes
        if code.library.name in by_name
    }
    old, new = Alternatives(before), Alternatives(after)
    # A toolkit that was unknown before and can be read now is no new demand.
    revealed = set(map(drivers.for_toolkit, _toolkits(after))) if 0 in _toolkits(before) else set()
    found: dict[Finding, list[Gpu]] = defaultdict(list)
    for gpu in before.listed_gpus():
        findings = [
            finding
            for member, (was, now) in pairs.items()
            if (finding := _compare(member, was.standing(gpu), now.standing(gpu), revealed))
        ]
        whole = _compare(None, old.standing(gpu), new.standing(gpu), revealed)
        for finding in findings or filter(None, [whole]):
            found[finding].append(gpu)
    for finding, gpus in found.items():
        message = f"{finding.message}, on {'; '.join(map(str, gpus))}"
        yield Finding(finding.check, finding.member, message)


def _toolkits(coverage: Coverage) -> set[int]:
    return {located.container.toolkit for code in coverage.codes for located in code.kept}


def _compare(
    member: str | None, was: Standing, now: Standing, revealed: set[int]
) -> Finding | None:
    if rank(now) < rank(was) or (was.status == now.status and _has_slipped(was, now)):
        return Finding("gpu", member, f"it loaded {_loads(was)}, and now loads {_loads(now)}")
    if (
        was.status in _RUNNING
        and was.driver
        and (now.driver or 0) > was.driver
        and now.driver not in revealed
    ):
        message = f"driver {now.driver} is needed, where {was.driver} was enough"
        return Finding("driver", member, message)
    return None


def _has_slipped(was: Standing, now: Standing) -> bool:
    """Whether fatbins that ran are missing, or that were native need JIT."""
    lost = now.missing > was.missing and now.native + now.jit < was.native + was.jit
    return lost or (now.jit > was.jit and now.native < was.native)


def _loads(standing: Standing) -> str:
    if not standing.targets:
        return "nothing"
    details = [f"{counted(standing.jit, 'fatbin')} by JIT"] if standing.jit else []
    details += [f"no code in {counted(standing.missing, 'fatbin')}"] if standing.missing else []
    return ", ".join(standing.targets) + (f" ({', '.join(details)})" if details else "")
