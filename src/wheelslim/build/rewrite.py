"""Write a library anew: pack its containers together, and let the host cut out the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from wheelslim.binary.model import Edit, Region
from wheelslim.build.encoder import EncodedBatches
from wheelslim.build.model import Content, Rewritten
from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.model import Slice
from wheelslim.gpu.writers import writer_for
from wheelslim.inventory.library import LocatedContainer
from wheelslim.plan.model import LibraryPlan
from wheelslim.support.spans import Piece, Span, align_up, total_size

Changed = Mapping[LocatedContainer, Sequence[Piece]]


def rewrite(plan: LibraryPlan, encoded: EncodedBatches, path: Path) -> Rewritten | None:
    """Write the library to `path`. None if the plan changes nothing."""
    library = plan.library
    if plan.left_alone or not library.host:
        return None
    changed, codecs = _changed_containers(plan, encoded)
    if not changed and not library.strippable(plan.options.strip):
        return None
    edit, zeroed = Edit(plan.options.strip), 0
    for region in dict.fromkeys(located.region for located in changed if located.region):
        inside = [located for located in library.containers if located.region == region]
        zeroed += _pack(region, inside, changed, edit)
    for located, pieces in changed.items():
        if not located.region:
            freed = located.size - total_size(pieces)
            _patch(edit, located.offset, [*pieces, Span.of_zeros(freed)])
            zeroed += freed
    outcome = library.host.write(edit, path)
    outcome = outcome._replace(zeroed=outcome.zeroed + zeroed)
    return Rewritten(Content.of(Span.of_file(path)), outcome, codecs)


def _changed_containers(
    plan: LibraryPlan, encoded: EncodedBatches
) -> tuple[Changed, dict[Slice, Codec]]:
    """The new bytes of the containers that are worth changing, and their slices' codecs."""
    changed: dict[LocatedContainer, list[Piece]] = {}
    codecs: dict[Slice, Codec] = {}
    for located, kept in plan.after.kept.items():
        writer, batches = writer_for(located.container), located.container.batches(kept)
        chosen = writer.cheapest(kept, [encoded[batch] for batch in batches])
        pieces = writer.assemble(chosen)
        if total_size(pieces) < located.size or any(new.debug_removed for new in chosen):
            changed[located] = pieces
            for batch, new in zip(batches, chosen, strict=True):
                codecs |= dict.fromkeys(batch, new.codec)
    return changed, codecs


def _pack(
    region: Region, containers: Sequence[LocatedContainer], changed: Changed, edit: Edit
) -> int:
    """Slide the movable containers down. Returns the bytes that are zeroed before the others."""
    cursor, filled = region.offset, 0
    for located in containers:
        start = located.offset
        if located.movable:
            aligned = region.offset + align_up(cursor - region.offset, located.container.alignment)
            start = min(start, aligned)
        if start != located.offset:
            edit.moves[located.offset] = start
        pieces = changed.get(located, [located.container.span])
        cursor = _patch(edit, cursor, [Span.of_zeros(start - cursor), *pieces])
        filled += total_size(pieces)
    edit.used[region] = cursor - region.offset
    _patch(edit, cursor, [Span.of_zeros(region.end - cursor)])
    return 0 if all(located.movable for located in containers) else edit.used[region] - filled


def _patch(edit: Edit, offset: int, pieces: Sequence[Piece]) -> int:
    for piece in pieces:
        edit.patches.append((offset, piece))
        offset += len(piece)
    return offset
