"""What CUDA fatbins and HIP bundles have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.targets import Target
from wheelslim.support.spans import Span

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
    ptx_version: tuple[int, int] | None = None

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

    @abstractmethod
    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        """Decode these slices."""

    @abstractmethod
    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        """Split these slices into the groups that are decoded and encoded together."""
