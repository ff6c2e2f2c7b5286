"""Choose which slices of a library stay."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.library import LocatedContainer
from wheelslim.options.model import LibraryOptions
from wheelslim.plan.model import may_take_zstd
from wheelslim.plan.removals import is_dropped_by_name


def select(code: DeviceCode, options: LibraryOptions, gpus: Sequence[Gpu]) -> DeviceCode:
    """Return a library's GPU code with only the slices that should stay.

    Three kinds of slice are dropped, in this order: those that --drop-arch names, those that --arch
    does not ask for, and those that none of `gpus` would load.
    """
    original = code
    if options.drop_arch:
        code = _keeping(code, lambda _, slice_: not is_dropped_by_name(slice_.target, options))
    listed_vendors = {spec.gpu.vendor for spec in options.arch}
    if listed_vendors:
        code = _keeping_wanted(code, options, listed_vendors)
    if NVIDIA not in listed_vendors and not options.keep_unreachable:
        code = _keeping_reachable(code, gpus)
    return _with_a_cubin_in_inert_fatbins(original, code)


def _keeping_wanted(
    code: DeviceCode, options: LibraryOptions, listed_vendors: Collection[str]
) -> DeviceCode:
    """Keep the slices that --arch asks for, and all slices of any vendor that --arch omits."""
    wanted = code.wanted_by(options.arch)

    def keep(located: LocatedContainer, slice_: Slice) -> bool:
        return located.container.vendor not in listed_vendors or slice_ in wanted

    return _keeping(code, keep)


def _keeping_reachable(code: DeviceCode, gpus: Sequence[Gpu]) -> DeviceCode:
    """Drop the CUDA slices that none of `gpus` would load.

    A fatbin keeps all its slices if it lies outside the usual sections, or is yet to be linked.
    """
    loaded = code.loaded_by(gpus)

    def keep(located: LocatedContainer, slice_: Slice) -> bool:
        # AMD's generic targets grow to cover new GPUs, so no AMD slice is provably unused.
        if located.container.vendor != NVIDIA:
            return True
        return located.stray or located.awaits_link or slice_ in loaded

    return _keeping(code, keep)


def _keeping(code: DeviceCode, keep: Callable[[LocatedContainer, Slice], bool]) -> DeviceCode:
    """Return the code with only the slices that `keep` accepts, and any in an unknown format."""
    kept = {}
    for located, slices in code.kept.items():
        kept[located] = tuple(slice_ for slice_ in slices if slice_.opaque or keep(located, slice_))
    return code.narrowed(kept)


def _with_a_cubin_in_inert_fatbins(original: DeviceCode, code: DeviceCode) -> DeviceCode:
    """If a fatbin without kernels would lose all its slices, put one cubin back.

    Otherwise, the next time that wheelslim reads the empty fatbin, it would assume that kernels had
    been dropped from it.
    """
    kept = dict(code.kept)
    for located, slices in code.kept.items():
        if located.container.inert and located.role == "plain" and not slices:
            cubins = tuple(s for s in original.kept[located] if s.target and not s.is_ptx)
            kept[located] = cubins[-1:]
    return code.narrowed(kept)


def spare_twins(code: DeviceCode, options: LibraryOptions) -> frozenset[Slice]:
    """Return the redundant cubins: each is identical to a kept cubin of the same capability."""
    arch_lists_nvidia = any(spec.gpu.vendor == NVIDIA for spec in options.arch)
    spare = set()
    for located, slices in code.kept.items():
        if located.stray and not arch_lists_nvidia:  # such a fatbin is edited only on request
            continue
        if located.awaits_link:  # the device link asks for a target by name
            continue
        if located.role == "object" and options.keep_unreachable:  # it may never be loaded
            continue
        for cubin, twin in code.library.kernels.twins.spare(slices).items():
            needs_newer_driver = twin.codec == "zstd" and not may_take_zstd(located, cubin, options)
            if not needs_newer_driver:
                spare.add(cubin)
    return frozenset(spare)
