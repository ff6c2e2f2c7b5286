"""Build an output, and undo the edits that would make it larger than its input.

An edit that shrinks a library on disk can still make it zip worse.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable

from wheelslim.formats.zipped import roughly_zipped
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.packages.base import Edits
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import BuildRequest, BuiltLibrary, Output
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.planner import leaving_alone
from wheelslim.support.spans import joined

logger = logging.getLogger(__name__)

_SAMPLE_ONE_IN = 8
_CLEAR_GAIN = 0.9  # a sample that zips to this fraction of its old size has surely shrunk
_LIBRARY_GROWS = "it is already compressed so well that editing it would make it larger"
_PACKAGE_GROWS = "editing it would make the zipped wheel larger"


def make_output(request: BuildRequest, builder: Builder) -> Output:
    """Build the libraries and pack them, undoing any edits that make the output larger.

    If a library grows, it is built again without recompressing its slices. If it still grows, it is
    left unedited. But an edit for --arch or --drop-arch is undone only if the whole output grows.
    """

    def attempt(plan: Plan, fast_members: Collection[str] = ()) -> Output:
        return _pack(request._replace(plan=plan), builder, fast_members)

    output = attempt(request.plan)
    fast_members: set[str] = set()
    if grown := _grown(output):
        grown_names = {library.name for library in grown}
        retry = attempt(output.plan, grown_names)
        shrunk = {library.name for library, growth in _growth(retry).items() if growth <= 0}
        fast_members = grown_names & shrunk
        # An edit for --arch or --drop-arch stays, unless the whole output grows.
        hopeless = [
            library
            for library in grown
            if library.name not in shrunk and not library.options.drops_targets
        ]
        output = attempt(_without_edits(retry.plan, hopeless, _LIBRARY_GROWS), fast_members)
    while output.packed.size > output.source.size and (culprits := _edits_to_undo(output)):
        output = attempt(_without_edits(output.plan, culprits, _PACKAGE_GROWS), fast_members)
    return output


def better_left_encoded(request: BuildRequest, builder: Builder) -> set[str]:
    """Return the names of the libraries that would zip larger if their slices were recompressed.

    To save time, a sample of each library's GPU code is zipped first. The whole library is written
    and zipped only if that sample does not clearly shrink.
    """
    build = builder.encode(request.plan, request.members)
    doubtful: set[str] = set()
    for built in build.libraries:
        if _may_grow(built):
            doubtful.update(built.plan.names)
    if not doubtful:
        return set()
    output = _pack(request._replace(members=frozenset(doubtful)), builder, ())
    names = [library.name for library in _grown(output)]
    for name in names:
        logger.debug("%s: recompression undone for the add-ons: it made the code larger", name)
    return set(names)


def _may_grow(built: BuiltLibrary) -> bool:
    """Return whether recompressing might make a library zip larger.

    The answer is False if the library has no GPU code, or a sample of the code zips clearly
    smaller.
    """
    old = [located.container.span for located in built.plan.library.containers]
    if not old:
        return False
    new = [joined(encoded.pieces) for encoded in built.encoded.values()]
    return roughly_zipped(new, _SAMPLE_ONE_IN) > _CLEAR_GAIN * roughly_zipped(old, _SAMPLE_ONE_IN)


def _pack(request: BuildRequest, builder: Builder, fast_members: Collection[str]) -> Output:
    """Build the libraries, and combine them with the other members into a wheel or a file set."""
    build = builder.build(request.plan, request.members, fast_members)
    inventory = build.plan.inventory
    contents = {}
    for library, rewritten in build.rewritten.items():
        for name in build.plan.copies(library):
            contents[name] = rewritten.content
    edits = Edits(
        members=request.members,
        contents=contents,
        removed=build.plan.removals.names & request.members,
        libraries=frozenset(name for library in inventory.libraries for name in library.names),
        digests=inventory.digests,
        effort=build.plan.slimming.effort,
    )
    return Output(build, request.destination.pack(edits, builder.workspace), edits.removed)


def _growth(output: Output) -> dict[LibraryPlan, int]:
    """Return how many bytes each edited library gained in the output, summed over its copies."""
    before = output.source.files
    after = output.packed.stored_sizes
    return {
        plan: sum(after[name] - before[name].stored_size for name in plan.names if name in after)
        for plan in output.build.rewritten
    }


def _grown(output: Output) -> list[LibraryPlan]:
    """Return the edited libraries that take more room in the output than in the input."""
    return [library for library, growth in _growth(output).items() if growth > 0]


def _edits_to_undo(output: Output) -> list[LibraryPlan]:
    """Return the libraries to leave unedited, given that the output is larger than its input.

    If the edited libraries grew in total, return those that grew. If they did not, and new metadata
    or a repaired zip structure explains the growth, return []. Otherwise return every edited
    library.
    """
    # Even dropping code can do this: its zeros may push repeated data out of deflate's window.
    if sum(_growth(output).values()) > 0:
        return _grown(output)
    if output.packed.may_grow:  # new metadata or a mended zip is the cause, which is allowed
        return []
    return list(output.build.rewritten)


def _without_edits(plan: Plan, libraries: Iterable[LibraryPlan], why: str) -> Plan:
    """Return a plan that leaves these libraries unedited, and reports `why` for each."""
    reason = LeftAlone(Cause.NO_GAIN, why)
    return leaving_alone(plan, {name: reason for library in libraries for name in library.names})
