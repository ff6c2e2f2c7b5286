"""Choose the slices that stay: by the options, by what GPUs load, and among twins."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.library import LocatedContainer
from wheelslim.options.model import LibraryOptions
from wheelslim.plan.model import may_take_zstd


def select(code: DeviceCode, options: LibraryOptions, gpus: Sequence[Gpu]) -> DeviceCode:
    """Drop the named targets, then what --arch does not ask for, then what no GPU would load."""
    original = code
    if options.drop_arch:
        code = _keeping(code, lambda _, slice_: not _is_named(slice_, options))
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


def _is_named(slice_: Slice, options: LibraryOptions) -> bool:
    target = slice_.target
    return target is not None and any(spec.names(target) for spec in options.drop_arch)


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


def spare_twins(code: DeviceCode, options: LibraryOptions) -> frozenset[Slice]:
    """Return the cubins that can go because a twin of the same capability stays."""
    is_narrowed = any(spec.gpu.vendor == NVIDIA for spec in options.arch)
    spare = set()
    for located, slices in code.kept.items():
        if located.stray and not is_narrowed:
            continue
        if located.awaits_link:  # the link asks for a target by name
            continue
        if located.role == "object" and options.keep_unreachable:  # it may never be loaded
            continue
        for cubin, twin in code.library.kernels.twins.spare(slices).items():
            needs_newer_driver = twin.codec == "zstd" and not may_take_zstd(located, cubin, options)
            if not needs_newer_driver:
                spare.add(cubin)
    return frozenset(spare)
