"""What CUDA fatbins and HIP bundles have in common, to read them and to write them."""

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

# Opaque slices that are known not to hold code which a GPU loads by itself.
HOST_ENTRY, LTO_IR = "the host entry", "LTO-IR"


@dataclass(frozen=True, eq=False)
class Concatenation:
    """What nvcc --concat writes: several slices of a fatbin, compressed as one."""

    stored: Span  # its header and its payload
    codec: Codec
    content_size: int


@dataclass(frozen=True, eq=False)
class Slice:
    """The code for one target."""

    target: Target | None
    opaque: str  # why it must be kept byte for byte; empty if it is understood
    codec: Codec
    size: int  # bytes that it takes in the library, or its share of those compressed with it
    content_size: int
    header: bytes  # a fatbin slice's header, or a bundle entry's id
    payload: Span
    ptx_version: tuple[int, int] | None = None
    is_bytecode: bool = False  # Tile IR or SPIR-V, whose kernels are not read
    tile_release: tuple[int, int] | None = None  # the release of CUDA whose Tile IR it is
    concatenation: Concatenation | None = None  # if it is a member of one; `payload` is then shared
    start: int = 0  # where a member's code lies in the decoded payload

    @property
    def is_ptx(self) -> bool:
        """Whether the driver has to compile it."""
        return bool(self.target and self.target.virtual)

    @property
    def label(self) -> str:
        """Its target, for a message."""
        return str(self.target) if self.target else "other"


@dataclass(frozen=True, eq=False)
class Container(ABC):
    """A fatbin or a bundle: the alternatives among which the driver picks one."""

    vendor: ClassVar[str]
    alignment: ClassVar[int]

    span: Span
    slices: tuple[Slice, ...]
    toolkit: int = 0  # the CUDA major version that built it, where that is known
    inert: bool = False  # holds no kernel or variable, so no GPU misses it
    codec: Codec = "raw"  # of the container as a whole, as in a compressed HIP bundle

    @property
    def is_concatenated(self) -> bool:
        """Whether some of its slices are members of a concatenated slice."""
        return any(slice_.concatenation for slice_ in self.slices)

    def oldest_driver(self, slice_: Slice, codec: Codec) -> int:
        """The first driver that loads a slice in this codec. 0 for AMD, or if none is known."""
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
        """Decode these slices."""

    @abstractmethod
    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        """Split these slices into the groups that are decoded and encoded together."""


@dataclass(frozen=True)
class Encoding:
    """The codec that a batch of slices may take, and how hard to work on it."""

    codec: Codec
    lz4_level: int
    zstd_level: int
    strip_debug: bool = False
    only_changed: bool = False  # leave a slice as it is unless its content changes


@dataclass(frozen=True)
class Encoded:
    """A batch of slices as it will be written."""

    pieces: tuple[Piece, ...]
    codec: Codec
    debug_removed: int = 0  # bytes, before compression
    debug_share: float = 0.0  # about how much of the stored slice they took
    debug_kept: int = 0
    zstd_saving: int = 0  # about how many zipped bytes zstd would save, where it is not allowed


class ContainerWriter(ABC):
    """Writes one container anew, with some of its slices."""

    @abstractmethod
    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        """Encode a batch. With no encoding, prove that it decodes and leave it as it is."""

    @abstractmethod
    def origin(self, batch: Sequence[Slice]) -> Span | None:
        """The stored bytes from which `encode` works. None if it would only copy them."""

    def cheapest(self, kept: Sequence[Slice], encoded: Sequence[Encoded]) -> Sequence[Encoded]:
        """The encoded batches, less those encodings that do not pay beside their neighbours."""
        return encoded

    @abstractmethod
    def assemble(self, encoded: Sequence[Encoded]) -> list[Piece]:
        """The new container, from its encoded batches."""


def working_memory(container: Container, batch: Sequence[Slice], zstd_level: int = 0) -> int:
    """About how many bytes it takes to decode a batch, and to encode it at that level."""
    sizes = [slice_.content_size for slice_ in container.slices]
    content, whole = sum(slice_.content_size for slice_ in batch), container.codec != "raw"
    if container.vendor != NVIDIA and not whole:
        return 2 * max(sizes, default=0)  # its entries are only copied, one at a time
    tables = codecs.zstd_memory(content, zstd_level, whole_window=whole) if zstd_level else 0
    concatenations = {slice_.concatenation for slice_ in batch}
    tables += sum(2 * each.content_size for each in concatenations if each)
    return tables + (4 * sum(sizes) if whole else 2 * content + sum(s.size for s in batch))
