"""Deflate members. How a member is cut into jobs never depends on the number of workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import deflate
from zlib_ng import zlib_ng

from wheelslim.support.spans import OpenFile, Span, stream
from wheelslim.support.workers import Workers

# libdeflate is smaller and faster but cannot stream, so larger members go to zlib-ng in pieces.
WHOLE_LIMIT = 192 * 2**20
PIECE = 8 * 2**20
_WINDOW = 32 * 2**10


class _Job(NamedTuple):
    owner: int
    content: Span
    start: int
    size: int
    level: int


def _jobs(owner: int, content: Span, level: int, stored: int) -> list[_Job]:
    if len(content) <= WHOLE_LIMIT and not stored:
        return [_Job(owner, content, 0, len(content), level)]
    return [
        _Job(owner, content, start, min(PIECE, end - start), piece_level)
        for first, end, piece_level in ((0, stored, 0), (stored, len(content), min(level, 9)))
        for start in range(first, end, PIECE)
    ]


def _run(job: _Job) -> bytes:
    data = job.content.read(job.start, job.size)
    if job.size == len(job.content) and job.level:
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
    contents: Sequence[Span], level: int, workers: Workers, spool: OpenFile, stored: int = 0
) -> list[Span]:
    """Compress each of `contents` into the spool, leaving its first `stored` bytes as they are."""
    jobs = [
        job
        for owner, content in enumerate(contents)
        for job in _jobs(owner, content, level, min(stored, len(content)))
    ]
    parts = workers.map("pack", lambda job: spool.append(_run(job)), jobs, lambda job: 2 * job.size)
    by_owner: list[list[Span]] = [[] for _ in contents]
    for job, part in zip(jobs, parts, strict=True):
        by_owner[job.owner].append(part)
    return [own[0] if len(own) == 1 else _joined(own, spool) for own in by_owner]


def _joined(parts: list[Span], spool: OpenFile) -> Span:
    copies = [spool.append(chunk) for chunk in stream(parts)]
    return Span(spool, copies[0].offset, sum(map(len, copies)))
