"""Choose the slices of a library that stay."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.library import LocatedContainer
from wheelslim.options.model import LibraryOptions
from wheelslim.plan.model import LibraryPlan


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
