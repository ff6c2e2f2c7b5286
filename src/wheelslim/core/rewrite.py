"""Write a library anew: pack its containers together, and let the host cut out the rest."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zlib_ng import zlib_ng

from wheelslim.binary.model import Edit, Outcome, Region
from wheelslim.core.encoder import Encoder, jobs_for
from wheelslim.core.library import Placed
from wheelslim.core.plan import LibraryPlan
from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.model import Slice
from wheelslim.support.spans import Piece, Span, align_up, total_size


@dataclass(frozen=True)
class Content:
    """A member's new bytes."""

    data: Span
    digest: bytes
    crc: int

    @classmethod
    def of(cls, data: Span) -> Content:
        digest, crc = hashlib.sha256(), 0
        for chunk in data.chunks():
            digest.update(chunk)
            crc = zlib_ng.crc32(chunk, crc)
        return cls(data, digest.digest(), crc)


@dataclass(frozen=True)
class Rewritten:
    content: Content
    outcome: Outcome
    codecs: Mapping[Slice, Codec]  # of the slices in the containers that changed


def rewrite(plan: LibraryPlan, encoder: Encoder, path: Path) -> Rewritten | None:
    """None if the plan changes nothing."""
    host = plan.library.host
    if plan.frozen or not host:
        return None
    changed = {}
    codecs: dict[Slice, Codec] = {}
    for placed, kept in plan.after.kept.items():
        jobs = list(jobs_for(plan, placed))
        encoded = placed.container.cheapest(kept, [encoder[job] for job in jobs])
        pieces = placed.container.assemble(kept, encoded)
        smaller = total_size(pieces) < len(placed.container.span)
        if smaller or any(each.debug_removed for each in encoded):
            changed[placed] = pieces
            for job, new in zip(jobs, encoded, strict=True):
                codecs |= dict.fromkeys(job.batch, new.codec)
    if not changed and not host.strippable(plan.options.strip):
        return None

    edit = Edit(plan.options.strip)
    for region in {placed.region for placed in changed if placed.region}:
        _pack(
            region, [each for each in plan.library.placed if each.region == region], changed, edit
        )
    zeroed = 0
    for placed, pieces in changed.items():
        if not placed.region:
            freed = len(placed.container.span) - total_size(pieces)
            _patch(edit, placed.offset, [*pieces, Span.of_zeros(freed)])
            zeroed += freed
    for region, used in edit.used.items():
        inside = (each for each in plan.library.placed if each.region == region)
        sizes = (total_size(changed.get(each, [each.container.span])) for each in inside)
        if not all(each.movable for each in plan.library.placed if each.region == region):
            zeroed += used - sum(sizes)
    outcome = host.write(edit, path)
    outcome = outcome._replace(zeroed=outcome.zeroed + zeroed)
    return Rewritten(Content.of(Span.of_file(path)), outcome, codecs)


def _pack(
    region: Region, containers: Sequence[Placed], changed: Mapping[Placed, list[Piece]], edit: Edit
) -> None:
    """Slide the movable containers down. The others stay put, with zeros before them."""
    cursor = region.offset
    for placed in containers:
        start = placed.offset
        if placed.movable:
            aligned = region.offset + align_up(cursor - region.offset, placed.container.alignment)
            start = min(start, aligned)
        if start != placed.offset:
            edit.moves[placed.offset] = start
        pieces = changed.get(placed, [placed.container.span])
        cursor = _patch(edit, cursor, [Span.of_zeros(start - cursor), *pieces])
    edit.used[region] = cursor - region.offset
    _patch(edit, cursor, [Span.of_zeros(region.end - cursor)])


def _patch(edit: Edit, offset: int, pieces: Sequence[Piece]) -> int:
    for piece in pieces:
        edit.patches.append((offset, piece))
        offset += len(piece)
    return offset
