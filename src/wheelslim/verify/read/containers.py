"""A fatbin or a HIP bundle, and its slices, as the verifier reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import zstandard

from wheelslim.errors import MalformedError
from wheelslim.support import lz4_block
from wheelslim.support.limits import MAX_SLICE_BYTES
from wheelslim.support.spans import Span
from wheelslim.verify.gpus import Target

Codec = Literal["raw", "lz4", "zstd"]


@dataclass(frozen=True, eq=False, slots=True)
class Slice:
    """The code for one target."""

    target: Target | None
    understood: bool  # if not, it must stay byte for byte
    identity: bytes  # all that its header says, but for how the content is stored
    stored: Span
    size: int  # of the content
    codec: Codec = "raw"
    version: tuple[int, int] = (0, 0)  # of the PTX ISA, or of the cubin format
    packed_digest: bytes = b""  # of the content, if a compressed bundle holds it
    holds_no_gpu_code: bool = False  # a bundle's host entry, or LTO-IR

    @property
    def label(self) -> str:
        """The target's name, for messages."""
        return str(self.target or "unknown")

    @property
    def is_compressed(self) -> bool:
        """Whether it is understood and lies compressed, by itself or with its bundle."""
        return self.understood and (self.codec != "raw" or bool(self.packed_digest and self.size))

    @property
    def memory(self) -> int:
        """About how many bytes it takes to decode it."""
        return self.size + len(self.stored)

    def content(self) -> bytes:
        """The decoded cubin, PTX or code object."""
        return self.decode(self.stored.read())

    def decode(self, stored: bytes) -> bytes:
        """As `content`, for a caller that has read the stored bytes already."""
        if self.codec == "raw":
            return stored
        fault = MalformedError(f"a {self.label} slice does not decompress to the size it claims")
        if self.size > MAX_SLICE_BYTES:
            raise fault
        try:
            if self.codec == "lz4":
                content = lz4_block.decompress(stored, self.size)
            else:
                decoder = zstandard.ZstdDecompressor(max_window_size=2**31)
                content = decoder.stream_reader(stored, read_across_frames=True).read(self.size + 1)
        except (lz4_block.Lz4Error, zstandard.ZstdError) as error:
            raise fault from error
        if len(content) != self.size:
            raise fault
        return content


@dataclass(frozen=True, eq=False, slots=True)
class Container:
    """The alternatives among which a driver picks one."""

    vendor: str
    span: Span
    slices: tuple[Slice, ...]
    alignment: int  # of the address that it may be moved to
    form: tuple[int, ...] = ()  # a compressed bundle's version and method, which must stay
    entry_alignment: int = 1  # that all of a bundle's entries have
