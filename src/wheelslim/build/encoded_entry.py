"""An encoded batch of slices as the bytes of a cache entry."""

from __future__ import annotations

import struct
from typing import get_args

from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.encoding import Encoded
from wheelslim.support.spans import Piece, Span

_CODECS: tuple[Codec, ...] = get_args(Codec)
_FACTS = struct.Struct("<BQdQQ")


def as_entry(encoded: Encoded, origin: Span) -> list[Piece]:
    """Its facts, and its bytes unless they are just the `origin` that it was made from."""
    facts = _FACTS.pack(
        _CODECS.index(encoded.codec),
        encoded.debug_removed,
        encoded.debug_share,
        encoded.debug_kept,
        encoded.zstd_saving,
    )
    return [facts, *(() if encoded.pieces == (origin,) else encoded.pieces)]


def from_entry(entry: Span, origin: Span) -> Encoded | None:
    """The reverse of `as_entry`. None if these bytes are no such entry."""
    if len(entry) < _FACTS.size:
        return None
    codec, *numbers = entry.unpack(_FACTS)
    body = entry.part(_FACTS.size) or origin
    return Encoded((body,), _CODECS[codec], *numbers) if codec < len(_CODECS) else None
