"""The classes that CUDA fatbins and HIP bundles share, for reading and for writing.

A container is a fatbin or a bundle. It holds slices, and each slice is the code for one target. A
GPU loads one slice of a container. A batch is a group of slices that are encoded together: usually
one slice of a fatbin, or all the entries of a bundle.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from wheelslim.formats import codecs
from wheelslim.formats.codecs import Codec
from wheelslim.gpus import drivers
from wheelslim.gpus.table import CONCAT_DRIVER, NVIDIA, ZSTD_DRIVER
from wheelslim.gpus.targets import Target
from wheelslim.support.spans import Piece, Span

# Two values of `Slice.opaque`. No GPU loads such a slice directly.
HOST_ENTRY = "the host entry"
LTO_IR = "LTO-IR"


@dataclass(frozen=True, eq=False)
class Concatenation:
    """Several slices of a fatbin that nvcc --concat compressed together. Each is a "member"."""

    stored: Span  # the header and the compressed payload
    codec: Codec
    content_size: int  # bytes of all the members, once decompressed


@dataclass(frozen=True, eq=False)
class Slice:
    """The code for one target in a container, such as a fatbin's cubin for sm_90."""

    target: Target | None  # None if the slice names no target that is understood
    opaque: str  # why the slice is not understood and is kept unchanged; "" if it is understood
    codec: Codec
    size: int  # stored bytes; slices that are compressed together each get a proportional part
    content_size: int  # bytes once decompressed
    header: bytes  # a fatbin slice's header, or a bundle entry's id
    payload: Span  # the stored code; all members of a concatenation have the same payload
    ptx_version: tuple[int, int] | None = None
    is_bytecode: bool = False  # Tile IR or SPIR-V, whose kernels wheelslim cannot read
    tile_release: tuple[int, int] | None = None  # for Tile IR, the CUDA release that wrote it
    concatenation: Concatenation | None = None  # the concatenation that the slice is a member of
    start: int = 0  # for such a member, the offset of its code in the decompressed payload

    @property
    def is_ptx(self) -> bool:
        """Whether the slice is compiled at load time, as PTX, Tile IR and SPIR-V are."""
        return bool(self.target and self.target.virtual)

    @property
    def label(self) -> str:
        """The name of the slice's target, such as "sm_90", or "other" if it has none."""
        return str(self.target) if self.target else "other"


@dataclass(frozen=True, eq=False)
class Container(ABC):
    """A CUDA fatbin or a HIP bundle: a set of slices, from which the driver loads one."""

    vendor: ClassVar[str]
    alignment: ClassVar[int]

    span: Span
    slices: tuple[Slice, ...]
    toolkit: int = 0  # the major version of CUDA that built the container; 0 if unknown
    inert: bool = False  # the container has no kernel or variable, so no GPU needs it
    codec: Codec = "raw"  # of the container as a whole, as in a compressed HIP bundle

    @property
    def is_concatenated(self) -> bool:
        """Whether nvcc --concat has compressed some of the container's slices together."""
        return any(slice_.concatenation for slice_ in self.slices)

    def oldest_driver(self, slice_: Slice, codec: Codec) -> int:
        """Return the oldest NVIDIA driver that can load `slice_` if it is stored with `codec`.

        Return 0 for AMD code, and if no minimum is known.
        """
        if self.vendor != NVIDIA:
            return 0
        return max(
            drivers.for_toolkit(self.toolkit),
            drivers.for_gpu(slice_.target.number) if slice_.target else 0,
            ZSTD_DRIVER if codec == "zstd" else 0,
            CONCAT_DRIVER if codec == "concat" else 0,
            drivers.for_ptx(slice_.ptx_version) if slice_.ptx_version else 0,
            drivers.for_release(slice_.tile_release) if slice_.tile_release else 0,
        )

    @abstractmethod
    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        """Yield the decompressed code of each of `slices`, which belong to this container."""

    @abstractmethod
    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        """Split `slices` into the groups that are decoded and encoded together."""


@dataclass(frozen=True)
class Encoding:
    """The settings for encoding slices: the codec to try, and compression levels."""

    codec: Codec
    lz4_level: int
    zstd_level: int
    strip_debug: bool = False
    only_changed: bool = False  # encode a slice again only if stripping changes its content


@dataclass(frozen=True)
class Encoded:
    """The result of encoding a batch of slices: the bytes to write, and figures for reports."""

    pieces: tuple[Piece, ...]
    codec: Codec
    debug_removed: int = 0  # bytes of debug info that were stripped, before compression
    debug_share: float = 0.0  # about what fraction of the old stored size those bytes took
    debug_kept: int = 0  # bytes of debug info that were to be stripped, but had to stay
    zstd_saving: int = 0  # if zstd was not allowed, about how many zipped bytes it would save


class ContainerWriter(ABC):
    """The interface for writing a new version of a container, with the slices that are kept."""

    @abstractmethod
    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        """Return the bytes to write for a batch of slices.

        If `encoding` is None, only check that the slices decode, and keep their codec.
        """

    @abstractmethod
    def origin(self, batch: Sequence[Slice]) -> Span | None:
        """Return a batch of slices as the input file stores it, for use in a cache key.

        Return None if `encode` would only copy the batch, since a copy is not worth caching.
        """

    def undo_unhelpful_compression(
        self, kept: Sequence[Slice], encoded: Sequence[Encoded]
    ) -> Sequence[Encoded]:
        """Return the encoded slices to write, without compression that makes the wheel larger.

        Small slices can zip better if they are left uncompressed. `encoded` has the results of
        calling `encode` on the `kept` slices.
        """
        return encoded

    @abstractmethod
    def assemble(self, encoded: Sequence[Encoded]) -> list[Piece]:
        """Return the bytes of the new container, given its encoded batches."""


def working_memory(container: Container, batch: Sequence[Slice], zstd_level: int = 0) -> int:
    """Estimate the bytes of memory needed to decode a batch of slices and to encode it again.

    With `zstd_level` 0, the memory of the zstd encoder is left out.
    """
    all_sizes = [slice_.content_size for slice_ in container.slices]
    is_compressed_whole = container.codec != "raw"
    if container.vendor != NVIDIA and not is_compressed_whole:
        return 2 * max(all_sizes, default=0)  # a plain bundle's entries are copied one at a time
    content_size = sum(slice_.content_size for slice_ in batch)
    if is_compressed_whole:
        memory = 4 * sum(all_sizes)
    else:
        memory = 2 * content_size + sum(slice_.size for slice_ in batch)
    concatenations = {slice_.concatenation for slice_ in batch if slice_.concatenation}
    memory += sum(2 * concatenation.content_size for concatenation in concatenations)
    if zstd_level:
        memory += codecs.zstd_memory(content_size, zstd_level, whole_window=is_compressed_whole)
    return memory
