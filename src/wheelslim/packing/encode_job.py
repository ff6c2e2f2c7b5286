"""Strip and compress a few slices in a worker, or fetch the result from the cache on disk."""

from __future__ import annotations

import struct
from dataclasses import replace
from typing import NamedTuple, get_args

from wheelslim.errors import MalformedError
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import ContainerWriter, Encoded, Encoding, Slice
from wheelslim.support.cache import Cache
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Piece, Span

_SMALLEST_SPOOLED = 512  # smaller pieces stay in memory
_CODECS: tuple[Codec, ...] = get_args(Codec)
_ENTRY_HEADER = struct.Struct("<BQdQQ")  # the codec's index, and then the numbers of `Encoded`


class EncodeJob(NamedTuple):
    """What a worker needs to encode one batch of slices.

    The fatbin's other slices are left out, so that the job is quick to send to a process.
    """

    writer: ContainerWriter
    batch: tuple[Slice, ...]
    encoding: Encoding | None
    cache_key: bytes | None  # None if the job is too quick to be worth caching
    memory: int


def run_encode_job(
    job: EncodeJob, scratch: Scratch, cache: Cache | None
) -> Encoded | MalformedError:
    """Return the encoded batch. For a malformed slice, return the error instead of raising it."""
    original = job.writer.origin(job.batch)
    if cache and job.cache_key and original:
        entry = cache.get(job.cache_key, scratch)
        if entry and (cached := _from_cache_entry(entry, original)):
            return cached
    try:
        encoded = job.writer.encode(job.batch, job.encoding)
    except MalformedError as error:
        return error.with_traceback(None)
    if cache and job.cache_key and original:
        cache.put(job.cache_key, _as_cache_entry(encoded, original))
    return replace(encoded, pieces=tuple(_spooled(piece, scratch) for piece in encoded.pieces))


def _spooled(piece: Piece, scratch: Scratch) -> Piece:
    """Move a large piece from memory to a scratch file."""
    if isinstance(piece, Span) or len(piece) < _SMALLEST_SPOOLED:
        return piece
    return scratch.spool(piece)


def _as_cache_entry(encoded: Encoded, original: Span) -> list[Piece]:
    """Serialise `encoded` for the cache. If its bytes equal `original`, they are not stored."""
    header = _ENTRY_HEADER.pack(
        _CODECS.index(encoded.codec),
        encoded.debug_removed,
        encoded.debug_share,
        encoded.debug_kept,
        encoded.zstd_saving,
    )
    if encoded.pieces == (original,):
        return [header]
    return [header, *encoded.pieces]


def _from_cache_entry(entry: Span, original: Span) -> Encoded | None:
    """Parse what `_as_cache_entry` wrote. Return None if the entry is not valid."""
    if len(entry) < _ENTRY_HEADER.size:
        return None
    codec_index, *numbers = entry.unpack(_ENTRY_HEADER)
    if codec_index >= len(_CODECS):
        return None
    body = entry.part(_ENTRY_HEADER.size) or original
    return Encoded((body,), _CODECS[codec_index], *numbers)
