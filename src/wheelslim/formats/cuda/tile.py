"""What is special about the fatbins in which nvcc --enable-tile puts Tile kernels.

Their cubins from sm_90 up are built for the `a` target, although the slices' flags do not say so.
In the place of PTX they hold Tile IR, which the driver compiles in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Slice
from wheelslim.formats.cuda import cubin
from wheelslim.formats.cuda.slices import compat_records_in, decode, slice_fields

PLACEHOLDER_KERNEL = b"__$dummy_kernel"
_HOPPER = 90  # the first capability with an `a` target
_FORMAT_OF_CUDA_13 = (1, 8)
_LARGEST_OPENED = 32 * 2**20


def is_placeholder(content: bytes) -> bool:
    """Return whether this is the code that nvcc writes for a source file without Tile kernels."""
    return PLACEHOLDER_KERNEL in content


def with_unranked_ir_opaque(slices: Sequence[Slice]) -> list[Slice]:
    """Return a fatbin's slices, with Tile IR made opaque if there is PTX beside it.

    nvcc keeps the two apart, and nothing says which of them a driver would prefer.
    """
    if not any(slice_.ptx_version for slice_ in slices):
        return list(slices)
    return [
        replace(slice_, opaque="Tile IR beside PTX")
        if slice_.tile_release and not slice_.opaque and not slice_.concatenation
        else slice_
        for slice_ in slices
    ]


def with_own_targets(slices: Sequence[Slice]) -> list[Slice]:
    """Return a fatbin's slices, with the suffix `a` on each cubin that only has it inside."""
    doubtful = list(filter(_may_hide_suffix, slices))
    # From sm_100 up, a header holds a copy of the cubin's records, which spares decoding it.
    has_suffix = {
        slice_: cubin.marks_suffix_a(records)
        for slice_ in doubtful
        if (records := compat_records_in(slice_.header))
    }
    # All cubins of a Tile fatbin hide the suffix, so one that does not rules out the others.
    if all(has_suffix.values()):
        has_suffix |= {s: _cubin_has_suffix(s) for s in doubtful if s not in has_suffix}
    return [
        replace(slice_, target=slice_.target._replace(suffix="a"))
        if slice_.target and has_suffix.get(slice_)
        else slice_
        for slice_ in slices
    ]


def _may_hide_suffix(slice_: Slice) -> bool:
    target = slice_.target
    if slice_.opaque or not target or target.virtual or target.suffix == "a":
        return False
    if target.number != _HOPPER:
        return target.number > _HOPPER
    # sm_90 and sm_90a serve the same GPUs, so an old or a huge cubin is not worth decoding.
    fields = slice_fields(slice_.header)
    is_recent = (fields.major, fields.minor) >= _FORMAT_OF_CUDA_13
    return is_recent and slice_.content_size <= _LARGEST_OPENED


def _cubin_has_suffix(slice_: Slice) -> bool:
    try:
        return cubin.has_suffix_a(decode(slice_))
    except MalformedError:
        return False  # whoever encodes or checks the slice reports that
