"""Deflate members. How a member is cut into jobs never depends on the number of workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import deflate
from zlib_ng import zlib_ng

from wheelslim.support.spans import OpenFile, Piece, Span, stream
from wheelslim.support.workers import Workers

# libdeflate is smaller and faster but cannot stream, so larger members go to zlib-ng in pieces.
WHOLE_LIMIT = 192 * 2**20
PIECE = 8 * 2**20
_WINDOW = 32 * 2**10
_EMPTY_BLOCK = b"\0\0\0\xff\xff"  # what zlib writes for a sync flush


class _Job(NamedTuple):
    owner: int
    content: Span
    start: int
    size: int
    level: int


def _jobs(owner: int, content: Span, level: int) -> list[_Job]:
    if len(content) <= WHOLE_LIMIT:
        return [_Job(owner, content, 0, len(content), level)]
    return [
        _Job(owner, content, start, min(PIECE, len(content) - start), min(level, 9))
        for start in range(0, len(content), PIECE)
    ]


def _run(job: _Job) -> bytes:
    data = job.content.read(job.start, job.size)
    if job.size == len(job.content):
        return bytes(deflate.deflate_compress(data, job.level))
    history = job.content.read(max(0, job.start - _WINDOW), min(job.start, _WINDOW))
    deflater = (
        zlib_ng.compressobj(job.level, wbits=-15, zdict=history)
        if history
        else zlib_ng.compressobj(job.level, wbits=-15)
    )
    last = job.start + job.size == len(job.content)
    return deflater.compress(data) + deflater.flush(
        zlib_ng.Z_FINISH if last else zlib_ng.Z_SYNC_FLUSH
    )


def deflate_all(
    contents: Sequence[Span], level: int, workers: Workers, spool: OpenFile
) -> list[Span]:
    """Compress each of `contents` into the spool."""
    jobs = [job for owner, content in enumerate(contents) for job in _jobs(owner, content, level)]
    parts = workers.map("pack", lambda job: spool.append(_run(job)), jobs, lambda job: 2 * job.size)
    by_owner: list[list[Span]] = [[] for _ in contents]
    for job, part in zip(jobs, parts, strict=True):
        by_owner[job.owner].append(part)
    return [own[0] if len(own) == 1 else _joined(own, spool) for own in by_owner]


def padded(deflated: Span, extra: int, spool: OpenFile) -> Span:
    """A deflate stream of the same content that is `extra` bytes longer, or up to four more."""
    return _joined([_EMPTY_BLOCK * -(-extra // len(_EMPTY_BLOCK)), deflated], spool)


def _joined(parts: Sequence[Piece], spool: OpenFile) -> Span:
    copies = [spool.append(chunk) for chunk in stream(parts)]
    return Span(spool, copies[0].offset, sum(map(len, copies)))
