"""Write an edited library.

This module rebuilds each fatbin or HIP bundle from its kept slices, and closes the gaps between
them in each section. The ELF or PE writer then strips sections and cuts out the freed space.
"""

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

_NewBytes = Mapping[LocatedContainer, Sequence[Piece]]


class Assembled(NamedTuple):
    """The bytes of a fatbin or bundle that was rebuilt from the slices that a plan keeps."""

    pieces: Sequence[Piece]
    codecs: Mapping[Slice, Codec]  # the new codec of each slice; empty unless `is_changed`
    is_changed: bool


class _Layout(NamedTuple):
    """The patches that put a library's rebuilt containers in their new positions."""

    edit: Edit
    codecs: Mapping[Slice, Codec]  # the new codec of each slice in the containers that changed
    zeroed: int  # freed bytes that are only zeroed, because a container cannot move


def rewrite(plan: LibraryPlan, encoded: EncodedBatches, workspace: Workspace) -> Rewritten | None:
    """Write the edited library to a scratch file. Return None if the plan changes nothing."""
    library = plan.library
    if not library.binary:
        return None
    layout = _lay_out(plan, encoded)
    if not layout.edit.patches and not library.strippable(plan.options.strip):
        return None
    path = workspace.scratch.new_path()
    outcome, content = workspace.workers.call(_write, library.binary, layout.edit, path)
    outcome = outcome._replace(zeroed=outcome.zeroed + layout.zeroed - outcome.blanked)
    return Rewritten(content, outcome, layout.codecs)


def _write(binary: Binary, edit: Edit, path: Path) -> tuple[EditOutcome, Content]:
    outcome = binary.write(edit, path)
    return outcome, Content.of(Span.of_file(path))


def assemble(plan: LibraryPlan, located: LocatedContainer, encoded: EncodedBatches) -> Assembled:
    """Rebuild one fatbin or bundle from its kept, encoded slices.

    The rebuilt bytes are used if they are smaller, if debug info was stripped, or if slices that
    `nvcc --concat` merged were separated. Otherwise the original bytes are returned.
    """
    kept = plan.after.kept[located]
    writer = writer_for(located.container)
    batches = located.container.batches(kept)
    chosen = writer.undo_unhelpful_compression(kept, [encoded[batch] for batch in batches])
    pieces = writer.assemble(chosen)
    must_change = any(result.debug_removed for result in chosen) or plan.takes_apart(located)
    if total_size(pieces) >= located.size and not must_change:
        return Assembled([located.container.span], {}, is_changed=False)
    codecs: dict[Slice, Codec] = {}
    for batch, result in zip(batches, chosen, strict=True):
        codecs.update(dict.fromkeys(batch, result.codec))
    return Assembled(pieces, codecs, is_changed=True)


def _lay_out(plan: LibraryPlan, encoded: EncodedBatches) -> _Layout:
    """Work out the new bytes and position of each container, without writing anything."""
    changed: dict[LocatedContainer, Sequence[Piece]] = {}
    codecs: dict[Slice, Codec] = {}
    for located in plan.after.kept:
        assembled = assemble(plan, located, encoded)
        codecs |= assembled.codecs
        if assembled.is_changed or plan.detaches(located):
            changed[located] = assembled.pieces
    edit = Edit(plan.options.strip, detach=plan.detach)
    zeroed = 0
    staying = [located for located in plan.after.kept if not plan.detaches(located)]
    for region in dict.fromkeys(located.region for located in changed if located.region):
        in_region = [located for located in staying if located.region == region]
        zeroed += _compact(region, in_region, changed, edit)
    for located, pieces in changed.items():
        if not located.region:  # a container in ordinary data shrinks where it lies
            freed = located.size - total_size(pieces)
            _patch(edit, located.offset, [*pieces, Span.of_zeros(freed)])
            zeroed += freed
    return _Layout(edit, codecs, zeroed)


def _compact(
    region: Region, containers: Sequence[LocatedContainer], changed: _NewBytes, edit: Edit
) -> int:
    """Add patches to `edit` that move fatbins or bundles towards the start of their section.

    Some of them cannot move, and so leave gaps. Return the total size of the gaps, in bytes.
    """
    cursor = region.offset
    filled = 0
    for located in containers:
        start = located.offset
        if located.movable:
            aligned = region.offset + align_up(cursor - region.offset, located.container.alignment)
            # A fatbin whose concatenated slices were separated may have grown over this one.
            start = aligned if start < cursor else min(start, aligned)
        if start != located.offset:
            edit.moves[located.offset] = start
        pieces = changed.get(located, [located.container.span])
        cursor = _patch(edit, cursor, [Span.of_zeros(start - cursor), *pieces])
        filled += total_size(pieces)
    edit.used[region] = cursor - region.offset
    _patch(edit, cursor, [Span.of_zeros(region.end - cursor)])
    if all(located.movable for located in containers):
        return 0
    return edit.used[region] - filled


def _patch(edit: Edit, offset: int, pieces: Sequence[Piece]) -> int:
    """Add patches that write `pieces` in a row from `offset`, and return where they end."""
    for piece in pieces:
        edit.patches.append((offset, piece))
        offset += len(piece)
    return offset
