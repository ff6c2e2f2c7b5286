"""Search for the targets whose loss saves the most while it serves the fewest GPUs worse."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from typing import NamedTuple

from wheelslim.coverage.device_code import Regression
from wheelslim.formats.containers import Slice
from wheelslim.gpus.archlist import ArchSpec, Intent
from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.kernel_index import KernelIndex, KernelSet
from wheelslim.inventory.library import Cause, Library, LocatedContainer
from wheelslim.options.model import SlimmingOptions
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import make_plan
from wheelslim.plan.regressions import regressions
from wheelslim.sizing.measure import Estimates, SliceCost

_LARGEST_GROUP = 5
_FRONTIER_SIZE = 60


class Candidate(NamedTuple):
    """Targets to drop, with what that costs and leaves."""

    cost: tuple[int, ...]  # as `harm_of` gives it
    size: int  # predicted
    targets: frozenset[Target]


def dropping(slimming: SlimmingOptions, targets: Collection[Target]) -> SlimmingOptions:
    """Return the options with these targets added to --drop-arch."""
    added = [
        ArchSpec(
            str(target),
            Gpu(target.vendor, target.number, target.features),
            real=not target.virtual,
            virtual=target.virtual,
            suffix=target.suffix,
            exact=True,
        )
        for target in sorted(targets)
    ]
    return slimming.with_flag("drop_arch", (*slimming.defaults.drop_arch, *added))


def drop_flags(plan: Plan) -> tuple[str, ...]:
    """Return the flags that make `repair` drop what this plan drops."""
    options = plan.slimming.defaults
    flags = ("--drop-arch", ",".join(dict.fromkeys(spec.text for spec in options.drop_arch)))
    if options.allow_gpu_loss or Regression.LOST in regressions(plan).values():
        return (*flags, "--allow-gpu-loss")
    return flags


def harms_required(harmed: Collection[Gpu], required: Collection[Gpu]) -> bool:
    """Whether a required GPU is among the harmed ones, in any of its modes."""
    return any(one.includes(other) or other.includes(one) for one in required for other in harmed)


def harm_of(worse: Mapping[Gpu, Regression], favoured: Collection[Gpu]) -> tuple[int, ...]:
    """Count the GPUs that are lost, move to JIT and load older code, as a key to sort by.

    Harm to a `favoured` GPU weighs more than the same harm to any number of others.
    """
    counts = Counter((harm, gpu in favoured) for gpu, harm in worse.items())
    harms = (Regression.LOST, Regression.JIT, Regression.OLDER)
    return tuple(counts[harm, is_favoured] for harm in harms for is_favoured in (True, False))


def candidates(
    baseline: Plan, estimates: Estimates, favoured: Collection[Gpu] = ()
) -> list[Candidate]:
    """List what `baseline` could drop, from the least cost to the most. Each saves more.

    No candidate serves a GPU of --require worse.
    """
    inventory, estimates = _condensed(baseline.inventory, estimates)
    malformed = {n: why for n, why in baseline.obstacles.items() if why.cause is Cause.MALFORMED}
    required = [spec.gpu for spec in baseline.slimming.defaults.require]
    already = regressions(baseline, Intent.GIVEN_UP)

    def judge(targets: frozenset[Target]) -> Candidate | None:
        plan = make_plan(inventory, dropping(baseline.slimming, targets), malformed)
        worse = regressions(plan, Intent.GIVEN_UP)
        worse = {gpu: harm for gpu, harm in worse.items() if harm != already.get(gpu)}
        if not plan.after.targets() or harms_required(worse, required):
            return None
        return Candidate(harm_of(worse, favoured), estimates.predict(plan), targets)

    targets = sorted({s.target for _, _, s in inventory.slices() if s.target and not s.opaque})
    ptx = [target for target in targets if target.virtual]
    groups = _groups([*ptx[_LARGEST_GROUP:], *(t for t in targets if not t.virtual)])
    found = []
    # Every family falls back on the PTX. Once that is fixed, families do not affect one another.
    for dropped in (frozenset[Target](), *_subsets(ptx[:_LARGEST_GROUP])):
        frontier = list(filter(None, [judge(dropped)]))
        for group in groups:
            tried = (judge(old.targets | more) for old in frontier for more in _subsets(group))
            frontier = _undominated([*frontier, *filter(None, tried)])
        found += frontier
    return _undominated(found)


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
    for candidate in sorted(
        found, key=lambda c: (c.cost, c.size, len(c.targets), sorted(c.targets))
    ):
        if not frontier or candidate.size < frontier[-1].size:
            frontier.append(candidate)
    step = -(-len(frontier) // _FRONTIER_SIZE) or 1
    return frontier[:-1:step] + frontier[-1:]


def _condensed(inventory: Inventory, estimates: Estimates) -> tuple[Inventory, Estimates]:
    """Let one container stand for all that GPUs would treat alike, at their summed cost."""
    costs: dict[Slice, SliceCost] = {}
    hosts = {}
    for library in inventory.libraries:
        deputies: dict[object, LocatedContainer] = {}
        stood_for = defaultdict(list)
        for located in library.containers:
            deputy = deputies.setdefault(_kind_of(library, located), located)
            for original, other in zip(
                located.container.slices, deputy.container.slices, strict=True
            ):
                stood_for[other].append(original)
        kernels = KernelIndex((), library.kernels.twins)
        for slice_, slices in stood_for.items():
            kernels[slice_] = KernelSet.union(library.kernels[s] for s in slices)
            summed = [estimates.slices[s] for s in slices]
            costs[slice_] = SliceCost(
                sum(cost.zipped for cost in summed),
                sum(cost.repaired for cost in summed),
                sum(cost.with_zstd for cost in summed),
            )
        if deputies or library.strippable("all"):
            condensed = replace(library, containers=tuple(deputies.values()), kernels=kernels)
            hosts[condensed] = estimates.hosts[library]
    return replace(inventory, libraries=tuple(hosts)), Estimates(costs, hosts, {})


def _kind_of(library: Library, located: LocatedContainer) -> object:
    """Equal for containers with the same targets and twins, where the same moves lose kernels."""
    slices = located.container.slices
    kernels = [library.kernels[slice_] for slice_ in slices]
    losses = tuple(bool(old.lost_in(new)) for old, new in permutations(kernels, 2))
    shape = tuple((slice_.target, slice_.opaque) for slice_ in slices)
    twins = tuple((slices.index(s), s.codec) for s in library.kernels.twins.spare(slices))
    return located.role, located.stray, located.container.inert, shape, losses, twins
