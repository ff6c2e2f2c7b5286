"""What `show` suggests running next, with the size that each command would leave."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wheelslim.gpu.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Slimming
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import make_plan
from wheelslim.plan.regressions import describe_regressions
from wheelslim.reports.show import Suggestion
from wheelslim.sizing.estimates import Estimates
from wheelslim.sizing.fit import drop_flags
from wheelslim.sizing.tradeoffs import TRADEOFFS

_WORTH_SUGGESTING = 0.01


class Advice(NamedTuple):
    """What dropping each target saves beyond a plain repair, and the commands worth running."""

    savings: Mapping[Target, int]
    suggestions: tuple[Suggestion, ...]


def advise(inventory: Inventory, estimates: Estimates, size: int) -> Advice:
    """Weigh a plain repair, each trade-off and the loss of each target."""
    defaults = Slimming()
    plain = make_plan(inventory, defaults)
    repaired = estimates.predict(plain)

    def suggestion(flags: Sequence[str], plan: Plan, costs: Sequence[str]) -> Suggestion:
        command = shlex.join(["wheelslim", "repair", *flags, str(inventory.source.path)])
        left = estimates.predict(plan)
        return Suggestion(command, (repaired if flags else size) - left, left, tuple(costs))

    drops = {}
    for target in plain.before.targets():
        plan = make_plan(inventory, defaults, given_up=frozenset({target}))
        drops[target] = suggestion(drop_flags(plan), plan, describe_regressions(plan))
    further = list(drops.values())
    for flags, cost, apply in TRADEOFFS:
        further.append(suggestion(flags, make_plan(inventory, apply(defaults)), [cost]))
    found = [suggestion((), plain, ()), *sorted(further, key=lambda s: -s.saving)]
    worthwhile = tuple(s for s in found if s.saving > size * _WORTH_SUGGESTING)
    savings = {target: drop.saving for target, drop in drops.items()}
    return Advice(savings, worthwhile if inventory.source.is_zipped else ())
