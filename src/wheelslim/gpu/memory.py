"""How much memory work on slices takes, so that workers can share a budget."""

from __future__ import annotations

from collections.abc import Sequence

from wheelslim.gpu import codecs
from wheelslim.gpu.model import Container, Slice
from wheelslim.gpu.targets import NVIDIA


def working_memory(container: Container, batch: Sequence[Slice], zstd_level: int = 0) -> int:
    """About how many bytes it takes to decode a batch, and to encode it at that level."""
    sizes = [slice_.content_size for slice_ in container.slices]
    content, whole = sum(slice_.content_size for slice_ in batch), container.codec != "raw"
    if container.vendor != NVIDIA and not whole:
        return 2 * max(sizes, default=0)  # its entries are only copied, one at a time
    tables = codecs.zstd_memory(content, zstd_level, whole_window=whole) if zstd_level else 0
    return tables + (4 * sum(sizes) if whole else 2 * content + sum(s.size for s in batch))
