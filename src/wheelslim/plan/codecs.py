"""Which codec a slice may take without costing a driver that the user wants to keep."""

from __future__ import annotations

from wheelslim.gpu import drivers
from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import NVIDIA
from wheelslim.inventory.library import LocatedContainer
from wheelslim.options.model import LibraryOptions

_CUDA_13 = 13


def allowed_codec(
    located: LocatedContainer, slice_: Slice, options: LibraryOptions
) -> Codec | None:
    """The codec that this slice may be encoded in. None if its bytes have to stay."""
    container = located.container
    if located.stray:
        return None
    if container.vendor != NVIDIA:
        return container.codec  # another form of bundle may need a newer runtime
    if slice_.opaque:
        return None
    return "zstd" if may_take_zstd(located, slice_, options) else "lz4"


def may_take_zstd(located: LocatedContainer, slice_: Slice, options: LibraryOptions) -> bool:
    """Whether every wanted driver that loads this slice of a fatbin also reads zstd."""
    # The driver reads only the slice that it chooses, so its neighbours do not count.
    needed = drivers.for_slice(located.container, slice_, slice_.codec)
    if located.awaits_link:  # nvlink reads it first, and may be as old as its toolkit
        return slice_.codec == "zstd" or located.container.toolkit >= _CUDA_13
    return options.allows_zstd or needed >= drivers.ZSTD_DRIVER
