"""What the writers of fatbins and bundles are told, and what they give back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.model import Slice
from wheelslim.support.spans import Piece, Span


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
