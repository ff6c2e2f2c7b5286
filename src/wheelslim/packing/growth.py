"""Undo the edits that would make a package larger than its input."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from wheelslim.formats.zipped import roughly_zipped
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.packages.base import Edits
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import BuildRequest, BuiltLibrary, Output
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.planner import leaving_alone
from wheelslim.support.spans import joined

_SAMPLED, _CLEAR_GAIN = 8, 0.9
_LIBRARY_GROWS = "it is already compressed better than its edit would be"
_PACKAGE_GROWS = "editing it would make the zipped wheel larger"


def make_output(order: BuildRequest, builder: Builder) -> Output:
    """Build and pack. A library that grows is not recompressed, or failing that, not edited."""

    def attempt(plan: Plan, fast_members: Collection[str] = ()) -> Output:
        return _pack(order._replace(plan=plan), builder, fast_members)

    output, fast_members = attempt(order.plan), set[str]()
    if grown := [library for library, growth in _growth(output).items() if growth > 0]:
        # Recompressed slices can zip worse. Try again with only the stripping and the dropping.
        light = attempt(output.plan, {library.name for library in grown})
        shrunk = {library.name for library, growth in _growth(light).items() if growth <= 0}
        fast_members = {library.name for library in grown} & shrunk
        # An edit that drops GPUs stays, unless the whole package grows.
        hopeless = [g for g in grown if g.name not in shrunk and not g.options.narrows]
        output = attempt(_without_edits(light.plan, hopeless, _LIBRARY_GROWS), fast_members)
    while output.packed.size > output.source.size and (blamed := _to_blame(output)):
        output = attempt(_without_edits(output.plan, blamed, _PACKAGE_GROWS), fast_members)
    return output


def better_left_encoded(order: BuildRequest, builder: Builder) -> set[str]:
    """The libraries that recompression would enlarge. Only those that a sample flags are packed."""
    build = builder.encode(order.plan, order.members)
    doubtful = {name for built in build.libraries if _may_grow(built) for name in built.plan.names}
    growth = (
        _growth(_pack(order._replace(members=frozenset(doubtful)), builder, ())) if doubtful else {}
    )
    return {library.name for library in growth if growth[library] > 0}


def _may_grow(built: BuiltLibrary) -> bool:
    old = [located.container.span for located in built.plan.library.containers]
    new = [joined(encoded.pieces) for encoded in built.encoded.values()]
    return bool(old) and roughly_zipped(new, _SAMPLED) > _CLEAR_GAIN * roughly_zipped(old, _SAMPLED)


def _pack(order: BuildRequest, builder: Builder, fast_members: Collection[str]) -> Output:
    build = builder.build(order.plan, order.members, fast_members)
    inventory, removed = build.plan.inventory, build.plan.removals.names
    contents = {name: new.content for plan, new in build.rewritten.items() for name in plan.names}
    edits = Edits(
        order.members,
        {name: content for name, content in contents.items() if name not in removed},
        removed & order.members,
        frozenset(name for library in inventory.libraries for name in library.names),
        inventory.digests,
        build.plan.slimming.effort,
    )
    return Output(build, order.destination.pack(edits, builder.workspace))


def _growth(output: Output) -> dict[LibraryPlan, int]:
    """How many more bytes each edited library takes in the package, with all its copies."""
    before, after = output.source.files, output.packed.stored_sizes
    return {
        plan: sum(after[name] - before[name].stored_size for name in plan.names if name in after)
        for plan in output.build.rewritten
    }


def _to_blame(output: Output) -> list[LibraryPlan]:
    """The libraries whose edits have to go, in a package that grew."""
    growth = _growth(output)
    # Zeros in the place of dropped code can put repeated data beyond deflate's 32 KiB window.
    if sum(growth.values()) > 0:
        return [library for library in growth if growth[library] > 0]
    return [] if output.packed.may_grow else list(growth)


def _without_edits(plan: Plan, libraries: Iterable[LibraryPlan], why: str) -> Plan:
    reason = LeftAlone(Cause.NO_GAIN, why)
    return leaving_alone(plan, {name: reason for library in libraries for name in library.names})
