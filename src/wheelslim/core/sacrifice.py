"""Search for the targets whose loss saves the most while harming the fewest GPUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from typing import NamedTuple

from wheelslim.core.coverage import Harm
from wheelslim.core.harms import harms
from wheelslim.core.inventory import Inventory
from wheelslim.core.kernel_index import KernelIndex, KernelSet
from wheelslim.core.library import Placed
from wheelslim.core.options import Options
from wheelslim.core.plan import make_plan
from wheelslim.core.survey import SliceCost, Survey
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import AMD, Target

_LARGEST_GROUP = 5
_FRONTIER_SIZE = 60


class Candidate(NamedTuple):
    harm: tuple[int, int, int]  # GPUs that are lost, that move to JIT, that load older code
    size: int  # predicted
    targets: frozenset[Target]


def candidates(inventory: Inventory, survey: Survey, options: Options) -> list[Candidate]:
    """Sets of targets to give up, from the least harm to the most. Each saves more."""
    inventory, survey = _condensed(inventory, survey)

    def judge(targets: frozenset[Target]) -> Candidate | None:
        plan = make_plan(inventory, replace(options, given_up=targets))
        if not any(s.target for code in plan.after for kept in code.kept.values() for s in kept):
            return None
        worse = list(harms(plan).values())
        counts = worse.count(Harm.LOST), worse.count(Harm.JIT), worse.count(Harm.OLDER)
        return Candidate(counts, survey.predict(plan), targets)

    targets = _targets(inventory)
    ptx = [target for target in targets if target.virtual]
    groups = _groups([*ptx[_LARGEST_GROUP:], *(t for t in targets if not t.virtual)])
    found = []
    # Every family falls back on the PTX. Once that is fixed, families do not affect one another.
    for dropped in (frozenset[Target](), *_subsets(ptx[:_LARGEST_GROUP])):
        frontier = list(filter(None, [judge(dropped)]))
        for group in groups:
            tried = (judge(each.targets | more) for each in frontier for more in _subsets(group))
            frontier = _undominated([*frontier, *filter(None, tried)])
        found += frontier
    return _undominated(found)


def _targets(inventory: Inventory) -> list[Target]:
    placed = (each for library in inventory.libraries for each in library.placed)
    found = {s.target for each in placed for s in each.container.slices if not s.opaque}
    return sorted(filter(None, found))


def _groups(targets: Sequence[Target]) -> list[Sequence[Target]]:
    """Targets that stand in for one another."""
    families = defaultdict(list)
    for target in targets:
        families[target.number if target.vendor == AMD else target.number // 10].append(target)
    return [
        family[start : start + _LARGEST_GROUP]
        for family in families.values()
        for start in range(0, len(family), _LARGEST_GROUP)
    ]


def _subsets(group: Sequence[Target]) -> Iterator[frozenset[Target]]:
    for size in range(1, len(group) + 1):
        yield from map(frozenset, combinations(group, size))


def _undominated(found: list[Candidate]) -> list[Candidate]:
    frontier: list[Candidate] = []
    for each in sorted(found, key=lambda c: (c.harm, c.size, len(c.targets), sorted(c.targets))):
        if not frontier or each.size < frontier[-1].size:
            frontier.append(each)
    step = -(-len(frontier) // _FRONTIER_SIZE) or 1
    return frontier[:-1:step] + frontier[-1:]


def _condensed(inventory: Inventory, survey: Survey) -> tuple[Inventory, Survey]:
    """Let one container stand for all that hold the same targets, at their summed cost."""
    costs: dict[Slice, SliceCost] = defaultdict(lambda: SliceCost(0))
    libraries, hosts = [], {}
    for library in inventory.libraries:
        first: dict[object, Placed] = {}
        stood_for = defaultdict(list)
        for each in library.placed:
            container = each.container
            shape = tuple((s.target, s.opaque) for s in container.slices)
            sets = [library.kernels[s] for s in container.slices]
            losses = tuple(bool(old.lost_in(new)) for old, new in permutations(sets, 2))
            deputy = first.setdefault((each.role, each.stray, container.inert, shape, losses), each)
            for own, other in zip(container.slices, deputy.container.slices, strict=True):
                stood_for[other].append(library.kernels[own])
                costs[other].zipped += survey.slices[own].zipped
                costs[other].repaired += survey.slices[own].repaired
                costs[other].with_zstd += survey.slices[own].with_zstd
        if first or (library.host and library.host.strippable("all")):
            kernels = KernelIndex(())
            for slice_, own_sets in stood_for.items():
                kernels[slice_] = KernelSet.union(own_sets)
            libraries.append(replace(library, placed=tuple(first.values()), kernels=kernels))
            hosts[libraries[-1]] = survey.hosts[library]
    return replace(inventory, libraries=tuple(libraries)), Survey(costs, hosts, {})
