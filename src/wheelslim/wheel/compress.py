"""Deflate members. How a member is cut into jobs never depends on the number of workers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import deflate
from zlib_ng import zlib_ng

from wheelslim.support.spans import OpenFile, Piece, Span, stream
from wheelslim.support.workers import Workers
from wheelslim.wheel.open_stream import EMPTY_BLOCK, reopened

# A larger member is deflated in pieces, which workers share and which fit in memory.
PIECE = 8 * 2**20


class _Job(NamedTuple):
    owner: int
    piece: Span
    is_last: bool


def _jobs(owner: int, content: Span) -> list[_Job]:
    count = max(1, -(-len(content) // PIECE))
    cuts = [len(content) * index // count for index in range(count + 1)]
    return [
        _Job(owner, content.part(start, end - start), end == len(content))
        for start, end in pairwise(cuts)
    ]


def _run(job: _Job, level: int) -> bytes:
    content = job.piece.read()
    finished = bytes(deflate.deflate_compress(content, level))
    if job.is_last:
        return finished
    return reopened(finished, content) or _open_by_zlib(content, level)


def _open_by_zlib(content: bytes, level: int) -> bytes:
    deflater = zlib_ng.compressobj(min(level, zlib_ng.Z_BEST_COMPRESSION), wbits=-15)
    return deflater.compress(content) + deflater.flush(zlib_ng.Z_SYNC_FLUSH)


def deflate_all(
    contents: Sequence[Span], level: int, workers: Workers, spool: OpenFile
) -> list[Span]:
    """Compress each of `contents` into the spool."""
    jobs = [job for owner, content in enumerate(contents) for job in _jobs(owner, content)]
    parts = workers.map(
        "pack", lambda job: spool.append(_run(job, level)), jobs, lambda job: 3 * len(job.piece)
    )
    by_owner: list[list[Span]] = [[] for _ in contents]
    for job, part in zip(jobs, parts, strict=True):
        by_owner[job.owner].append(part)
    return [own[0] if len(own) == 1 else _joined(own, spool) for own in by_owner]


def padded(deflated: Span, extra: int, spool: OpenFile) -> Span:
    """A deflate stream of the same content that is `extra` bytes longer, or up to four more."""
    return _joined([EMPTY_BLOCK * -(-extra // len(EMPTY_BLOCK)), deflated], spool)


def _joined(parts: Sequence[Piece], spool: OpenFile) -> Span:
    copies = [spool.append(chunk) for chunk in stream(parts)]
    return Span(spool, copies[0].offset, sum(map(len, copies)))
