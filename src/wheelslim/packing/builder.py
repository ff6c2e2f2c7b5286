"""Build the libraries that a plan asks for, none of them twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from wheelslim.errors import MalformedError
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.options.model import Effort
from wheelslim.packing.encoder import EncodedBatches, Encoder
from wheelslim.packing.model import Build, BuiltLibrary, Destination, Rewritten, SetbackError
from wheelslim.packing.rewrite import rewrite
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.support.workspace import Workspace

OnDraft = Callable[[Build], None]
_NO_GAIN = LeftAlone(Cause.NO_GAIN, "it is already compressed better than its edit would be")


class Builder:
    """Carries plans out. Its methods raise `SetbackError` for libraries that defeat them."""

    def __init__(self, workspace: Workspace, cache_dir: Path | None = None) -> None:
        self._workspace = workspace
        self._encoder = Encoder(workspace, cache_dir)
        self._rewritten: dict[Hashable, Rewritten | MalformedError | None] = {}

    def encode(self, plan: Plan) -> dict[LibraryPlan, EncodedBatches]:
        """Only encode the kept slices, which also shows whether they are sound."""
        return self._encoder.encode(plan.libraries, plan.slimming.effort)

    def build(self, plan: Plan, destination: Destination, on_draft: OnDraft | None = None) -> Build:
        """Build every library so that it costs no more in `destination` than it did.

        `on_draft` is shown the build before that cost is known. It is nearly always the result.
        """
        effort = plan.slimming.effort

        def grown(libraries: Sequence[BuiltLibrary]) -> list[LibraryPlan]:
            contents = {new.plan: new.rewritten.content for new in libraries if new.rewritten}
            growth = destination.growth(contents, effort)
            return [library for library in contents if growth[library] > 0]

        full = self._build(plan.libraries, effort)
        if on_draft:
            on_draft(Build(plan, tuple(full)))
        # Re-encoded slices can zip worse, which need not cost the other savings.
        light = self._build(grown(full), "fast")
        still_grown = grown(light)
        lighter = {new.plan: new for new in light if new.rewritten and new.plan not in still_grown}
        if setbacks := {
            name: _NO_GAIN
            for new in light
            if new.plan not in lighter and not plan.narrows(new.plan.options)
            for name in new.plan.names
        }:
            raise SetbackError(setbacks)
        return Build(plan, tuple(lighter.get(new.plan, new) for new in full))

    def _build(self, plans: Sequence[LibraryPlan], effort: Effort) -> list[BuiltLibrary]:
        encoded = self._encoder.encode(plans, effort)
        keys = {
            plan: (
                plan.library,
                plan.left_alone,
                plan.options.strip,
                effort,
                plan.detach and plan.detach.soname,
                *plan.slices.values(),
            )
            for plan in plans
        }

        def attempt(plan: LibraryPlan) -> Rewritten | MalformedError | None:
            try:
                return rewrite(plan, encoded[plan], self._workspace.new_path())
            except MalformedError as error:
                return error

        todo = {key: plan for plan, key in keys.items() if key not in self._rewritten}
        results = self._workspace.workers.map(
            "rewrite", attempt, list(todo.values()), lambda plan: len(plan.library.data) // 64
        )
        self._rewritten |= zip(todo, results, strict=True)
        built: list[BuiltLibrary] = []
        setbacks: dict[str, LeftAlone] = {}
        for plan in plans:
            if isinstance(result := self._rewritten[keys[plan]], MalformedError):
                setbacks |= dict.fromkeys(
                    plan.library.names, LeftAlone(Cause.MALFORMED, str(result))
                )
            else:
                built.append(BuiltLibrary(plan, encoded[plan], result))
        if setbacks:
            raise SetbackError(setbacks)
        return built
