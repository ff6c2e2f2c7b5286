"""What CUDA fatbins and HIP bundles have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.drivers import ZSTD_DRIVER
from wheelslim.gpu.targets import Target
from wheelslim.support.spans import Piece, Span

# Opaque slices that are known not to hold code which a GPU loads by itself.
HOST_ENTRY, LTO_IR = "the host entry", "LTO-IR"


@dataclass(frozen=True, eq=False)
class Slice:
    """The code for one target."""

    target: Target | None
    opaque: str  # why it must be kept byte for byte; empty if it is understood
    codec: Codec
    size: int  # bytes that it takes in the library
    content_size: int
    header: bytes  # a fatbin slice's header, or a bundle entry's id
    payload: Span

    @property
    def label(self) -> str:
        return str(self.target) if self.target else "other"


@dataclass(frozen=True)
class Encoding:
    """How hard to work on a slice."""

    lz4_level: int
    zstd_level: int
    zstd_everywhere: bool = False
    strip_debug: bool = False
    only_changed: bool = False


@dataclass(frozen=True)
class Encoded:
    """A slice as it will be written."""

    pieces: tuple[Piece, ...]
    codec: Codec
    debug_removed: int = 0  # bytes, before compression
    debug_share: float = 0.0  # about how much of the stored slice they took
    debug_kept: int = 0
    zstd_saving: int = 0  # about how many zipped bytes zstd would save, where it is not allowed


@dataclass(frozen=True, eq=False)
class Container(ABC):
    """A fatbin or a bundle: the alternatives among which the driver picks one."""

    vendor: ClassVar[str]
    alignment: ClassVar[int]

    span: Span
    slices: tuple[Slice, ...]
    toolkit: int = 0  # the CUDA major version that built it, where that is known
    inert: bool = False  # holds no kernel or variable, so no GPU misses it

    def zstd_is_free(self, slice_: Slice) -> bool:
        """Whether every driver that loads this slice reads zstd. Its neighbours do not count."""
        return slice_.codec == "zstd" or self.driver(slice_, slice_.codec) >= ZSTD_DRIVER

    @abstractmethod
    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        """Decode these slices."""

    @abstractmethod
    def batches(self, kept: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        """Split the kept slices into groups that are encoded independently."""

    @abstractmethod
    def working_memory(self, batch: Sequence[Slice], zstd_level: int = 0) -> int:
        """About how many bytes it takes to decode a batch, and to encode it at that level."""

    @abstractmethod
    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        """Encode a batch. With no encoding, prove that it decodes and leave it as it is."""

    @abstractmethod
    def assemble(self, kept: Sequence[Slice], encoded: Sequence[Encoded]) -> list[Piece]:
        """The new container, from its encoded batches."""

    @abstractmethod
    def estimate(self, slice_: Slice, content: bytes, encoding: Encoding) -> tuple[int, int]:
        """About how many zipped bytes the slice would take: by default, and with zstd allowed."""

    @abstractmethod
    def identity(self, slice_: Slice) -> bytes:
        """The part of a slice's header that no re-encoding may change."""

    def cheapest(self, kept: Sequence[Slice], encoded: Sequence[Encoded]) -> Sequence[Encoded]:
        """The encoded batches, less those encodings that do not pay beside their neighbours."""
        return encoded

    def driver(self, slice_: Slice, codec: Codec) -> int:
        """The oldest NVIDIA driver that loads this slice in this codec, or 0 if none is known."""
        return 0
