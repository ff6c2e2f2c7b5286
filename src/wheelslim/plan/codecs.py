"""Which codec a slice may take without costing a driver that the user wants to keep."""

from __future__ import annotations

from wheelslim.gpu import drivers
from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import NVIDIA
from wheelslim.inventory.library import LocatedContainer
from wheelslim.options.model import LibraryOptions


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
    # The driver reads only the slice that it chooses, so its neighbours do not count.
    is_free = drivers.for_slice(container, slice_, slice_.codec) >= drivers.ZSTD_DRIVER
    return "zstd" if is_free or options.allows_zstd else "lz4"
