"""Handle the fatbins in which nvcc --enable-tile puts Tile kernels.

These fatbins differ from others in two ways. First, their cubins from sm_90 up are built for an `a`
target such as sm_90a, although the flags in the slice headers do not say so. Second, they hold Tile
IR instead of PTX. The driver compiles Tile IR at load time, as it does PTX.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Slice
from wheelslim.formats.cuda import cubin
from wheelslim.formats.cuda.slices import (
    CUDA_13_CUBIN_VERSION,
    compat_records_in,
    decode,
    slice_fields,
)

PLACEHOLDER_KERNEL = b"__$dummy_kernel"
_HOPPER = 90  # the first capability with an `a` target
_LARGEST_DECODED = 32 * 2**20


def is_placeholder(content: bytes) -> bool:
    """Return whether `content` is nvcc's dummy code for a source file without Tile kernels."""
    return PLACEHOLDER_KERNEL in content


def mark_ir_beside_ptx_opaque(slices: Sequence[Slice]) -> list[Slice]:
    """Return a fatbin's slices, with Tile IR marked as not understood if the fatbin has PTX too.

    nvcc never puts both in one fatbin, and it is not known which of them a driver would prefer.
    """
    if not any(slice_.ptx_version for slice_ in slices):
        return list(slices)
    marked = []
    for slice_ in slices:
        if slice_.tile_release and not slice_.opaque and not slice_.concatenation:
            slice_ = replace(slice_, opaque="Tile IR beside PTX")
        marked.append(slice_)
    return marked


def with_own_targets(slices: Sequence[Slice]) -> list[Slice]:
    """Return a fatbin's slices, with the suffix `a` added to targets whose header omits it.

    For example, a slice whose header says sm_90 becomes sm_90a if the cubin inside says sm_90a.
    """
    suffixed = _cubins_with_hidden_suffix(slices)
    corrected = []
    for slice_ in slices:
        if slice_.target and slice_ in suffixed:
            slice_ = replace(slice_, target=slice_.target._replace(suffix="a"))
        corrected.append(slice_)
    return corrected


def _cubins_with_hidden_suffix(slices: Sequence[Slice]) -> set[Slice]:
    """Return the cubins that are built for a target like sm_90a, but whose flags omit the `a`."""
    found = set()
    undecided = []
    may_be_tile_fatbin = True
    for slice_ in filter(_may_hide_suffix, slices):
        # From sm_100 up, a header holds a copy of the cubin's records, which spares decoding it.
        records = compat_records_in(slice_.header)
        if not records:
            undecided.append(slice_)
        elif cubin.marks_suffix_a(records):
            found.add(slice_)
        else:
            may_be_tile_fatbin = False  # in a Tile fatbin, all these cubins have the suffix
    if may_be_tile_fatbin:
        found.update(filter(_cubin_has_suffix, undecided))
    return found


def _may_hide_suffix(slice_: Slice) -> bool:
    """Return whether a slice is a cubin worth checking for an `a` suffix that its flags omit."""
    target = slice_.target
    if slice_.opaque or not target or target.virtual or target.suffix == "a":
        return False
    if target.number != _HOPPER:
        return target.number > _HOPPER
    # sm_90 and sm_90a serve the same GPUs, so an old or a huge cubin is not worth decoding.
    fields = slice_fields(slice_.header)
    is_recent = (fields.major, fields.minor) >= CUDA_13_CUBIN_VERSION
    return is_recent and slice_.content_size <= _LARGEST_DECODED


def _cubin_has_suffix(slice_: Slice) -> bool:
    try:
        return cubin.has_suffix_a(decode(slice_))
    except MalformedError:
        return False  # the error is reported later, when the slice is encoded or checked
