"""Write a library anew: pack its containers together, and let the host cut out the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from wheelslim.formats.binary import Binary, Edit, EditOutcome, Region
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import Slice
from wheelslim.formats.scan import writer_for
from wheelslim.inventory.library import LocatedContainer
from wheelslim.packages.base import Content
from wheelslim.packing.encoder import EncodedBatches
from wheelslim.packing.model import Rewritten
from wheelslim.plan.model import LibraryPlan
from wheelslim.support.spans import Piece, Span, align_up, total_size
from wheelslim.support.workspace import Workspace

Changed = Mapping[LocatedContainer, Sequence[Piece]]


class Assembled(NamedTuple):
    """A container with the slices that a plan keeps."""

    pieces: Sequence[Piece]
    codecs: Mapping[Slice, Codec]  # empty unless it changed
    is_changed: bool


class Placement(NamedTuple):
    """The changes to a library's device sections."""

    edit: Edit
    codecs: Mapping[Slice, Codec]  # of the slices in the containers that changed
    zeroed: int  # freed bytes that lie before a container which cannot move


def rewrite(plan: LibraryPlan, encoded: EncodedBatches, workspace: Workspace) -> Rewritten | None:
    """Write the library to a scratch file. None if the plan changes nothing."""
    library = plan.library
    if not library.binary:
        return None
    edit, codecs, zeroed = lay_out(plan, encoded)
    if not edit.patches and not library.strippable(plan.options.strip):
        return None
    path = workspace.scratch.new_path()
    outcome, content = workspace.workers.call(_write, library.binary, edit, path)
    outcome = outcome._replace(zeroed=outcome.zeroed + zeroed - outcome.blanked)
    return Rewritten(content, outcome, codecs)


def _write(host: Binary, edit: Edit, path: Path) -> tuple[EditOutcome, Content]:
    return host.write(edit, path), Content.of(Span.of_file(path))


def assemble(plan: LibraryPlan, located: LocatedContainer, encoded: EncodedBatches) -> Assembled:
    """The new bytes of one container, or its old ones if those are no larger."""
    kept = plan.after.kept[located]
    writer, batches = writer_for(located.container), located.container.batches(kept)
    chosen = writer.cheapest(kept, [encoded[batch] for batch in batches])
    pieces = writer.assemble(chosen)
    is_edited = any(new.debug_removed for new in chosen) or plan.takes_apart(located)
    if total_size(pieces) >= located.size and not is_edited:
        return Assembled([located.container.span], {}, is_changed=False)
    codecs = {s: new.codec for batch, new in zip(batches, chosen, strict=True) for s in batch}
    return Assembled(pieces, codecs, is_changed=True)


def lay_out(plan: LibraryPlan, encoded: EncodedBatches) -> Placement:
    """Work out where each container goes, without writing anything."""
    leaving = plan.detach.symbols if plan.detach else {}
    changed: dict[LocatedContainer, Sequence[Piece]] = {}
    codecs: dict[Slice, Codec] = {}
    for located in plan.after.kept:
        new = assemble(plan, located, encoded)
        codecs |= new.codecs
        if new.is_changed or located.offset in leaving:
            changed[located] = new.pieces
    edit, zeroed = Edit(plan.options.strip, detach=plan.detach), 0
    for region in dict.fromkeys(located.region for located in changed if located.region):
        inside = [at for at in plan.after.kept if at.region == region and at.offset not in leaving]
        zeroed += _pack(region, inside, changed, edit)
    for located, pieces in changed.items():
        if not located.region:
            freed = located.size - total_size(pieces)
            _patch(edit, located.offset, [*pieces, Span.of_zeros(freed)])
            zeroed += freed
    return Placement(edit, codecs, zeroed)


def _pack(
    region: Region, containers: Sequence[LocatedContainer], changed: Changed, edit: Edit
) -> int:
    """Move the movable containers together. Returns the bytes that are zeroed before the others."""
    cursor, filled = region.offset, 0
    for located in containers:
        start = located.offset
        if located.movable:
            aligned = region.offset + align_up(cursor - region.offset, located.container.alignment)
            # One whose concatenated slices are taken apart may grow, and push the next ones up.
            start = aligned if start < cursor else min(start, aligned)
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
