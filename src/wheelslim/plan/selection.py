"""Choose the slices that stay: by the options, by what GPUs load, and among twins."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from wheelslim.coverage.coverage import spare_twins
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.options.model import LibraryOptions
from wheelslim.plan.model import LibraryPlan, Plan, may_take_zstd


def select(
    code: DeviceCode, options: LibraryOptions, gpus: Sequence[Gpu], given_up: Collection[Target]
) -> DeviceCode:
    """Drop the named targets, then what --arch does not ask for, then what no GPU would load.

    What --require asks for outlasts --drop-arch here, since it may yet go as a twin.
    """
    original = code
    if options.drop_arch or given_up:
        required = code.wanted_by(options.require)

        def is_dropped(slice_: Slice, target: Target) -> bool:
            named = any(spec.names(target) for spec in options.drop_arch)
            return (named or target in given_up) and slice_ not in required

        code = _keeping(code, lambda _, s: not (s.target and is_dropped(s, s.target)))
    vendors = {spec.gpu.vendor for spec in options.arch}
    if vendors:
        wanted = code.wanted_by(options.arch)
        code = _keeping(code, lambda at, s: at.container.vendor not in vendors or s in wanted)
    # AMD has no list of future GPUs to prove a slice dead, since generic targets grow.
    if NVIDIA not in vendors and not options.keep_unreachable:
        alive = code.loaded_by(gpus)
        alive |= {s for at, slices in code.kept.items() if at.awaits_link for s in slices}
        code = _keeping(code, lambda at, s: at.stray or at.container.vendor != NVIDIA or s in alive)
    return _with_a_cubin_in_inert_fatbins(original, code)


def without_named(plan: LibraryPlan) -> LibraryPlan:
    """The plan less what --drop-arch names and `select` spared. Any such loss is refused later."""
    named = plan.options.drop_arch
    if plan.left_alone or not (named and plan.options.require):
        return plan
    code = _keeping(plan.after, lambda _, s: not any(s.target and n.names(s.target) for n in named))
    return replace(plan, after=_with_a_cubin_in_inert_fatbins(plan.before, code))


def _keeping(code: DeviceCode, keep: Callable[[LocatedContainer, Slice], bool]) -> DeviceCode:
    """The slices that `keep` accepts, and those that are not understood."""
    return code.narrowed(
        {
            located: tuple(s for s in slices if s.opaque or keep(located, s))
            for located, slices in code.kept.items()
        }
    )


def _with_a_cubin_in_inert_fatbins(original: DeviceCode, code: DeviceCode) -> DeviceCode:
    """Keep one cubin in each fatbin that has no kernels.

    Later runs would take an empty one for a fatbin whose kernels were dropped.
    """
    remnants = {
        located: tuple(s for s in original.kept[located] if s.target and not s.is_ptx)[-1:]
        for located, slices in code.kept.items()
        if located.container.inert and located.role == "plain" and not slices
    }
    return code.narrowed({**code.kept, **remnants})


def without_twins(inventory: Inventory, plans: Sequence[LibraryPlan]) -> list[LibraryPlan]:
    """The same plans, less the cubins whose GPUs fall back to the same code.

    CUB picks launch shapes for all fatbins by the architecture of one empty kernel. So a twin
    that holds that kernel goes only if no cubin of its target stays anywhere. A library that
    shares the answer with the whole process keeps it, since its neighbours there are unknown.
    """
    unsafe: set[Target | None] = set()
    while True:
        spare = {plan: _spare(plan, unsafe) for plan in plans}
        guides = {
            slice_.target
            for plan, twins in spare.items()
            for slice_ in twins
            if plan.library.kernels.twins.guides_cub(slice_)
        }
        if guides and _sees_every_cubin(inventory):
            staying = {s.target for p in plans for s in p.after.slices() if s not in spare[p]}
            staying |= {code.target for code in inventory.unmanaged if code.place == "archive"}
            guides &= staying
        if not guides:
            return [_without(plan, twins) for plan, twins in spare.items()]
        unsafe |= guides


def _sees_every_cubin(inventory: Inventory) -> bool:
    """Whether all cubins are known: nothing is split off, malformed or yet to be linked."""
    return not inventory.is_split and not any(
        library.fault or (library.host and not library.host.is_linked and library.containers)
        for library in inventory.libraries
    )


def _spare(plan: LibraryPlan, unsafe: Collection[Target | None]) -> frozenset[Slice]:
    options, index = plan.options, plan.library.kernels.twins
    if plan.left_alone or options.keep_twins:
        return frozenset()
    is_narrowed = any(spec.gpu.vendor == NVIDIA for spec in options.arch)
    is_shared = bool(plan.library.host and plan.library.host.shares_ptx_version)

    def permits(located: LocatedContainer, gone: Slice, instead: Slice) -> bool:
        return not (
            (located.stray and not is_narrowed)
            or located.awaits_link  # the link asks for a target by name
            or (located.role == "object" and options.keep_unreachable)  # it may never be loaded
            or (instead.codec == "zstd" and not may_take_zstd(located, gone, options))
            or ((is_shared or gone.target in unsafe) and index.guides_cub(gone))
        )

    named = (gpu for spec in (*options.arch, *options.require) for gpu in spec.gpus)
    return spare_twins(plan.after, [*plan.gpus, *named], permits)


def _without(plan: LibraryPlan, twins: frozenset[Slice]) -> LibraryPlan:
    return replace(plan, after=plan.after.without(twins), twins=twins) if twins else plan


def inseparable_libraries(plan: Plan) -> list[frozenset[str]]:
    """The members that may change, in sets that have to change together.

    Copies are read from one file. Twins with CUB's empty kernel go from all libraries or from none,
    so their libraries come last, when it is known whether the others could be built.
    """
    copies: dict[Library, frozenset[str]] = {}
    last: set[Library] = set()
    for planned in plan.libraries:
        library, names = planned.library, frozenset(planned.names) - plan.removals.names
        if planned.may_change and names:
            copies[library] = copies.get(library, frozenset()) | names
            if any(map(library.kernels.twins.guides_cub, planned.twins)):
                last.add(library)
    together = frozenset[str]().union(*(copies.pop(library) for library in last))
    return list(filter(None, [*copies.values(), together]))
