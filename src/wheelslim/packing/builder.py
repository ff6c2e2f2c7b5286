"""Build a plan's libraries, reusing the results of equal plans."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.options.model import Effort
from wheelslim.packing.encoder import Encoder
from wheelslim.packing.model import Build, BuiltLibrary, Rewritten
from wheelslim.packing.rewrite import rewrite
from wheelslim.packing.room import cramped_concatenations
from wheelslim.plan.concatenated import keeping_whole
from wheelslim.plan.model import LibraryPlan, Obstacles, Plan
from wheelslim.plan.planner import leaving_alone
from wheelslim.support.workspace import Workspace


class Builder:
    """Carries plans out. A library that turns out to be malformed is left alone."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._encoder = Encoder(workspace)
        self._rewritten: dict[Hashable, Rewritten | MalformedError | None] = {}

    def encode(
        self, plan: Plan, members: Collection[str], fast_members: Collection[str] = ()
    ) -> Build:
        """Encode the slices that these members keep, but write no library.

        The members in `fast_members` get the effort "fast": only stripped slices are recompressed.
        """
        efforts = {
            library: _effort(plan, library, fast_members)
            for library in plan.libraries
            if any(n in members and n not in plan.removals.names for n in library.names)
        }
        encoded, errors = self._encoder.encode(efforts)
        if errors:
            return self.encode(
                leaving_alone(plan, _failures(errors.items())), members, fast_members
            )
        cramped = {each: cramped_concatenations(each, encoded[each]) for each in efforts}
        if any(cramped.values()):
            libraries = (
                keeping_whole(library, cramped[library]) if cramped.get(library) else library
                for library in plan.libraries
            )
            return self.encode(replace(plan, libraries=tuple(libraries)), members, fast_members)
        return Build(plan, tuple(BuiltLibrary(library, encoded[library]) for library in efforts))

    def build(
        self, plan: Plan, members: Collection[str], fast_members: Collection[str] = ()
    ) -> Build:
        """Encode, and write each library that changes."""
        build = self.encode(plan, members, fast_members)
        keys = {b: _key(b.plan, _effort(plan, b.plan, fast_members)) for b in build.libraries}
        todo = {key: built for built, key in keys.items() if key not in self._rewritten}
        results = self.workspace.workers.map(
            "rewrite", self._rewrite, list(todo.values()), lambda b: len(b.plan.library.data) // 64
        )
        self._rewritten |= zip(todo, results, strict=True)
        libraries, errors = [], []
        for built, key in keys.items():
            if isinstance(result := self._rewritten[key], MalformedError):
                errors.append((built.plan, result))
            else:
                libraries.append(replace(built, rewritten=result))
        if errors:
            return self.build(leaving_alone(build.plan, _failures(errors)), members, fast_members)
        return Build(build.plan, tuple(libraries))

    def _rewrite(self, built: BuiltLibrary) -> Rewritten | MalformedError | None:
        if built.plan.left_alone:
            return None
        try:
            return rewrite(built.plan, built.encoded, self.workspace)
        except MalformedError as error:
            return error


def _effort(plan: Plan, library: LibraryPlan, fast_members: Collection[str]) -> Effort:
    return "fast" if library.name in fast_members else plan.slimming.effort


def _key(plan: LibraryPlan, effort: Effort) -> Hashable:
    """A cache key: equal keys mean equal bytes."""
    soname = plan.detach and plan.detach.soname
    return plan.library, plan.left_alone, plan.options.strip, effort, soname, *plan.slices.values()


def _failures(errors: Iterable[tuple[LibraryPlan, MalformedError]]) -> Obstacles:
    return {
        name: LeftAlone(Cause.MALFORMED, str(error))
        for plan, error in errors
        for name in plan.library.names
    }
