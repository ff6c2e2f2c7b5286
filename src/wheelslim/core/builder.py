"""Build the libraries that a plan asks for, none of them twice."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from wheelslim.core import guards
from wheelslim.core.deflater import Deflater
from wheelslim.core.encoder import Encoder
from wheelslim.core.inventory import Inventory
from wheelslim.core.library import Library
from wheelslim.core.options import Options
from wheelslim.core.plan import LibraryPlan, Plan, make_plan
from wheelslim.core.rewrite import Rewritten, rewrite
from wheelslim.core.workspace import Workspace
from wheelslim.errors import MalformedError


class Builder:
    def __init__(self, inventory: Inventory, workspace: Workspace, deflater: Deflater) -> None:
        self.inventory = inventory  # replaced whenever a library turns out to be malformed
        self.encoder = Encoder(workspace)
        self._workspace = workspace
        self._deflater = deflater
        self._rewritten: dict[Hashable, Rewritten | None] = {}

    def plan(self, options: Options) -> Plan:
        """A plan that meets the options, with its slices encoded."""
        while True:
            plan = make_plan(self.inventory, options)
            guards.enforce(plan)
            malformed = self.encoder.prepare(plan.libraries)
            if not malformed:
                return plan
            self._mark(malformed)

    def _mark(self, malformed: Mapping[Library, str]) -> None:
        libraries = (
            replace(each, malformed=malformed[each]) if each in malformed else each
            for each in self.inventory.libraries
        )
        self.inventory = replace(self.inventory, libraries=tuple(libraries))

    def build(self, options: Options, level: int) -> tuple[Plan, dict[LibraryPlan, Rewritten]]:
        """The libraries that change, and the plan as it turned out."""
        plan = self.plan(options)
        rewritten = self._rewrite(plan.libraries, level)
        if plan.inventory is not self.inventory:  # a library turned out to be malformed
            return self.build(options, level)
        libraries = []
        for each in plan.libraries:
            if each in rewritten and self._grows(each, rewritten[each], level):
                full = rewritten.pop(each)
                # Re-encoded slices can zip worse, which need not cost the other savings.
                lighter = replace(each, options=replace(each.options, effort="fast"))
                self.encoder.prepare([lighter])
                light = self._rewrite([lighter], level).get(lighter)
                if light and not self._grows(lighter, light, level):
                    each = lighter
                    rewritten[each] = light
                elif each.options.selects:
                    rewritten[each] = full
                else:
                    each = each.freeze("it is already compressed better than its edit would be")
            libraries.append(each)
        return replace(plan, libraries=tuple(libraries)), rewritten

    def _rewrite(self, plans: Sequence[LibraryPlan], level: int) -> dict[LibraryPlan, Rewritten]:
        def key(each: LibraryPlan) -> Hashable:
            own = each.options
            return each.library, each.frozen, own.strip, own.encoding, *each.after.kept.values()

        malformed = {}

        def attempt(each: LibraryPlan) -> Rewritten | None:
            try:
                return rewrite(each, self.encoder, self._workspace.new_path())
            except MalformedError as error:
                malformed[each.library] = str(error)
                return None

        todo = {key(each): each for each in plans if key(each) not in self._rewritten}
        results = self._workspace.workers.map(
            "rewrite",
            attempt,
            list(todo.values()),
            lambda each: len(each.library.data) // 64,
        )
        if malformed:
            self._mark(malformed)
        self._rewritten |= zip(todo, results, strict=True)
        rewritten = {each: new for each in plans if (new := self._rewritten[key(each)])}
        self._deflater.prepare([new.content for new in rewritten.values()], level)
        return rewritten

    def _grows(self, each: LibraryPlan, new: Rewritten, level: int) -> bool:
        """Whether it zips larger than the original, at the strongest level too."""
        old = min(len(self.inventory.wheel.members[name].data) for name in each.names)
        return not self._deflater.fits(new.content, level, old)
