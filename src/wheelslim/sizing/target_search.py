"""Search for GPU targets to drop, so as to save the most bytes and harm the fewest GPUs.

A *target* is an architecture that code is built for, such as sm_90 or compute_80. A GPU is *harmed*
if it can no longer run the code, has to JIT-compile PTX, or has to load code for an older GPU.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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

_LARGEST_GROUP = 5  # every subset of a group of targets is tried, so groups have to be small
_MOST_CANDIDATES = 60  # about this many are kept after each step of the search


class Candidate(NamedTuple):
    """A set of targets to drop, with the harm to GPUs and the size that would result."""

    harm: tuple[int, ...]  # the result of `harm_of`; a smaller tuple means less harm
    size: int  # the predicted size of the output
    targets: frozenset[Target]

    def sort_key(self) -> tuple[tuple[int, ...], int, int, list[Target]]:
        """Return a key that sorts by harm, then by size, and then by the number of targets."""
        return self.harm, self.size, len(self.targets), sorted(self.targets)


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
    """Return whether any of the `required` GPUs is among the `harmed` ones.

    A required AMD GPU is harmed if any of its modes, such as xnack+ or xnack-, is among `harmed`.
    """
    return any(one.includes(other) or other.includes(one) for one in required for other in harmed)


def harm_of(worse: Mapping[Gpu, Regression], favoured: Collection[Gpu]) -> tuple[int, ...]:
    """Return a sort key for the harm done to the GPUs in `worse`. A smaller key means less harm.

    The key counts the GPUs that are lost, then those that move to JIT, then those that load older
    code. Within each kind of harm, one `favoured` GPU outweighs any number of others.
    """
    counts = Counter((harm, gpu in favoured) for gpu, harm in worse.items())
    harms = (Regression.LOST, Regression.JIT, Regression.OLDER)
    return tuple(counts[harm, is_favoured] for harm in harms for is_favoured in (True, False))


def candidates(
    baseline: Plan, estimates: Estimates, favoured: Collection[Gpu] = ()
) -> list[Candidate]:
    """Return the sets of targets worth dropping from the plan `baseline`, the least harmful first.

    Each candidate gives a smaller output than the one before it. None harms a GPU that --require
    names. Harm to a `favoured` GPU counts for more than harm to others.
    """
    inventory, estimates = _condensed(baseline.inventory, estimates)
    malformed = {
        name: why for name, why in baseline.obstacles.items() if why.cause is Cause.MALFORMED
    }
    required = [spec.gpu for spec in baseline.slimming.defaults.require]
    existing_harm = regressions(baseline, Intent.GIVEN_UP)

    def evaluate(targets: frozenset[Target]) -> Candidate | None:
        """Predict the size and the harm to GPUs that dropping `targets` would give.

        Return None if no target would remain, or if a GPU that --require names would be harmed.
        """
        plan = make_plan(inventory, dropping(baseline.slimming, targets), malformed)
        worse = regressions(plan, Intent.GIVEN_UP)
        worse = {gpu: harm for gpu, harm in worse.items() if harm != existing_harm.get(gpu)}
        if not plan.after.targets() or harms_required(worse, required):
            return None
        return Candidate(harm_of(worse, favoured), estimates.predict(plan), targets)

    understood = [slice_ for _, _, slice_ in inventory.slices() if not slice_.opaque]
    return _search(sorted({slice_.target for slice_ in understood if slice_.target}), evaluate)


def _search(
    targets: Sequence[Target], evaluate: Callable[[frozenset[Target]], Candidate | None]
) -> list[Candidate]:
    """Return the best sets of `targets` to drop, without evaluating every combination.

    PTX runs on many GPU families, but native code runs on only one family, such as sm_80 to sm_89.
    So once the PTX to drop is chosen, the families do not affect each other, and each is searched
    in turn.
    """
    ptx = [target for target in targets if target.virtual]
    native = [target for target in targets if not target.virtual]
    groups = _groups([*ptx[_LARGEST_GROUP:], *native])
    found = []
    for dropped_ptx in (frozenset[Target](), *_subsets(ptx[:_LARGEST_GROUP])):
        start = evaluate(dropped_ptx)
        if not start:
            continue
        best = [start]
        for group in groups:
            tried = (evaluate(old.targets | more) for old in best for more in _subsets(group))
            best = _undominated([*best, *filter(None, tried)])
        found += best
    return _undominated(found)


def _groups(targets: Sequence[Target]) -> list[Sequence[Target]]:
    """Group the targets that can replace one another, such as sm_80, sm_86 and sm_89.

    A family with more than `_LARGEST_GROUP` targets is cut into several groups.
    """
    families = defaultdict(list)
    for target in targets:
        family_number = target.number if target.vendor == AMD else target.number // 10
        families[family_number].append(target)
    groups: list[Sequence[Target]] = []
    for family in families.values():
        for start in range(0, len(family), _LARGEST_GROUP):
            groups.append(family[start : start + _LARGEST_GROUP])
    return groups


def _subsets(group: Sequence[Target]) -> Iterator[frozenset[Target]]:
    """Yield every non-empty subset of `group`, the smallest first."""
    for size in range(1, len(group) + 1):
        yield from map(frozenset, combinations(group, size))


def _undominated(found: list[Candidate]) -> list[Candidate]:
    """Sort candidates by harm, and keep each one only if it gives a smaller output than all before.

    If many remain, only every nth is returned, plus the candidate with the smallest output.
    """
    best: list[Candidate] = []
    for candidate in sorted(found, key=Candidate.sort_key):
        if not best or candidate.size < best[-1].size:
            best.append(candidate)
    step = max(1, math.ceil(len(best) / _MOST_CANDIDATES))
    return best[:-1:step] + best[-1:]


def _condensed(inventory: Inventory, estimates: Estimates) -> tuple[Inventory, Estimates]:
    """Return a smaller inventory that is quick to plan, and size estimates for that inventory.

    A library may have thousands of fatbins, but the planner treats many of them alike (see
    `_kind_of`). So one fatbin represents each group of alike fatbins. Its sm_90 slice, for example,
    is given the total size of all the group's sm_90 slices.
    """
    costs: dict[Slice, SliceCost] = {}
    hosts = {}
    for library in inventory.libraries:
        representatives, represented = _representatives(library)
        kernels = KernelIndex((), library.kernels.twins)
        for representative, slices in represented.items():
            kernels[representative] = KernelSet.union(library.kernels[slice_] for slice_ in slices)
            slice_costs = [estimates.slices[slice_] for slice_ in slices]
            costs[representative] = SliceCost(
                sum(cost.zipped for cost in slice_costs),
                sum(cost.repaired for cost in slice_costs),
                sum(cost.with_zstd for cost in slice_costs),
            )
        if representatives or library.strippable("all"):
            condensed = replace(library, containers=representatives, kernels=kernels)
            hosts[condensed] = estimates.hosts[library]
    return replace(inventory, libraries=tuple(hosts)), Estimates(costs, hosts, {})


def _representatives(
    library: Library,
) -> tuple[tuple[LocatedContainer, ...], dict[Slice, list[Slice]]]:
    """Group a library's fatbins and bundles by `_kind_of`, and pick one from each group.

    Return the picked fatbins, and a map from each picked slice to the slices that it represents.
    Those are the slices at the same position in every fatbin of the group.
    """
    by_kind: dict[object, LocatedContainer] = {}
    represented = defaultdict(list)
    for located in library.containers:
        picked = by_kind.setdefault(_kind_of(library, located), located)
        for own, picked_slice in zip(
            located.container.slices, picked.container.slices, strict=True
        ):
            represented[picked_slice].append(own)
    return tuple(by_kind.values()), represented


def _kind_of(library: Library, located: LocatedContainer) -> object:
    """Return a key that is equal for two fatbins or bundles if the planner treats them alike.

    Two fatbins are alike if they have the same targets and the same duplicate cubins. Also, if
    falling back from one slice to another loses kernels in one fatbin, it must do so in the other.
    """
    slices = located.container.slices
    kernels = [library.kernels[slice_] for slice_ in slices]
    losses = tuple(bool(old.lost_in(new)) for old, new in permutations(kernels, 2))
    shape = tuple((slice_.target, slice_.opaque) for slice_ in slices)
    twins = tuple((slices.index(s), s.codec) for s in library.kernels.twins.spare(slices))
    return located.role, located.stray, located.container.inert, shape, losses, twins
