"""Build the libraries of a plan, and cache the results for later plans."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Concatenation
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.options.model import Effort
from wheelslim.packing.encoder import Encoder
from wheelslim.packing.model import Build, BuiltLibrary, Rewritten
from wheelslim.packing.rewrite import rewrite
from wheelslim.packing.room import cramped_concatenations
from wheelslim.plan.concatenated import keeping_whole
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.planner import leaving_alone
from wheelslim.support.workspace import Workspace


class Builder:
    """Carries out plans: it compresses the kept slices, and writes the edited libraries.

    If a library turns out to be malformed, the builder switches to a plan that leaves it unedited.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._encoder = Encoder(workspace)
        self._rewritten: dict[Hashable, Rewritten | MalformedError | None] = {}

    def encode(
        self, plan: Plan, members: Collection[str], fast_members: Collection[str] = ()
    ) -> Build:
        """Compress the kept slices of the libraries in `members`, but do not write the libraries.

        In the libraries of `fast_members`, a slice is recompressed only if it was stripped.
        """
        efforts: dict[LibraryPlan, Effort] = {
            library: "fast" if library.name in fast_members else plan.slimming.effort
            for library in plan.libraries
            if any(name in members for name in plan.copies(library))
        }
        encoded, errors = self._encoder.encode(efforts)
        if errors:
            return self.encode(_without_malformed(plan, errors), members, fast_members)
        cramped = {
            library: cramped_concatenations(library, encoded[library]) for library in efforts
        }
        if any(cramped.values()):
            return self.encode(_with_cramped_whole(plan, cramped), members, fast_members)
        built = (BuiltLibrary(library, efforts[library], encoded[library]) for library in efforts)
        return Build(plan, tuple(built))

    def build(
        self, plan: Plan, members: Collection[str], fast_members: Collection[str] = ()
    ) -> Build:
        """Compress slices as `encode` does, and write each changed library to a scratch file."""
        build = self.encode(plan, members, fast_members)
        keys = {built: _cache_key(built) for built in build.libraries}
        todo = {key: built for built, key in keys.items() if key not in self._rewritten}
        results = self.workspace.workers.map(
            "rewrite", self._rewrite, list(todo.values()), _rewrite_memory
        )
        self._rewritten.update(zip(todo, results, strict=True))
        libraries = []
        errors = {}
        for built, key in keys.items():
            result = self._rewritten[key]
            if isinstance(result, MalformedError):
                errors[built.plan] = result
            else:
                libraries.append(replace(built, rewritten=result))
        if errors:
            return self.build(_without_malformed(build.plan, errors), members, fast_members)
        return Build(build.plan, tuple(libraries))

    def _rewrite(self, built: BuiltLibrary) -> Rewritten | MalformedError | None:
        if built.plan.left_alone:
            return None
        try:
            return rewrite(built.plan, built.encoded, self.workspace)
        except MalformedError as error:
            return error


def _rewrite_memory(built: BuiltLibrary) -> int:
    """Estimate the memory for rewriting a library. Most of the file is only streamed."""
    return len(built.plan.library.data) // 64


def _cache_key(built: BuiltLibrary) -> Hashable:
    """Return a key that is equal for two builds only if they give the same library bytes."""
    plan = built.plan
    soname = plan.detach.soname if plan.detach else None
    settings = (plan.left_alone, plan.options.strip, built.effort, soname)
    return plan.library, settings, *plan.slices.values()


def _without_malformed(plan: Plan, errors: Mapping[LibraryPlan, MalformedError]) -> Plan:
    """Return a plan that leaves every copy of these malformed libraries unedited."""
    obstacles = {}
    for failed, error in errors.items():
        for name in failed.library.names:
            obstacles[name] = LeftAlone(Cause.MALFORMED, str(error))
    return leaving_alone(plan, obstacles)


def _with_cramped_whole(plan: Plan, cramped: Mapping[LibraryPlan, set[Concatenation]]) -> Plan:
    """Return a copy of the plan that leaves the `cramped` slices merged.

    `nvcc --concat` merged those slices, and their library has no room to store them separately.
    """
    libraries = tuple(
        keeping_whole(library, cramped[library]) if cramped.get(library) else library
        for library in plan.libraries
    )
    return replace(plan, libraries=libraries)
