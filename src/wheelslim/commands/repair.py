"""`repair`: slim one wheel, library or folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelslim.commands.outputs import finish
from wheelslim.commands.repair_report import repair_report
from wheelslim.errors import concerning
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.options.model import Options
from wheelslim.packages.base import Destination
from wheelslim.packages.kinds import open_for_repair
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import BuildRequest, Output
from wheelslim.pipeline import Published, run_pipeline
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import leaving_alone, plan_or_refuse
from wheelslim.reports.repair import RepairReport
from wheelslim.sizing.fit import fit
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import Invocation, open_workspace
from wheelslim.verify.verifier import RepairVerifier


def repair(path: Path, options: Options, invocation: Invocation) -> RepairReport:
    """Slim whatever lies at `path`, verify it and publish it."""
    with concerning(path), open_workspace(invocation, options.cache_dir) as workspace:
        options = replace(options, slimming=options.slimming.with_native_gpus())
        destination = open_for_repair(path, options, workspace)
        job = _Repair(destination, options, workspace.workers)
        verifier = RepairVerifier(options)
        published = run_pipeline([destination.source], job, verifier, options, workspace)
        return repair_report(published, options)


@dataclass(frozen=True)
class _Repair:
    """The job for one input. Its destination divides it into units."""

    destination: Destination
    options: Options
    workers: Workers

    def plan(self, inventories: Sequence[Inventory]) -> list[BuildRequest]:
        plan = plan_or_refuse(inventories[0], self.options.slimming)
        touched = plan.removals.names.union(*_changing_libraries(plan))
        stuck = self.destination.irreplaceable(sorted(touched)).items()
        plan = leaving_alone(plan, {n: LeftAlone(Cause.IRREPLACEABLE, why) for n, why in stuck})
        units = self.destination.units(_changing_libraries(plan), self.workers.pool.jobs)
        return [BuildRequest(plan, self.destination, members) for members in units]

    def build(
        self, unit: BuildRequest, builder: Builder, earlier: Sequence[Published]
    ) -> list[Output]:
        # The last unit's plan knows which libraries failed so far, and the report needs them all.
        last = earlier[-1].output if earlier else None
        output = fit(unit._replace(plan=last.plan) if last else unit, builder)
        return [finish(output, self.options, builder.workspace, last)]


def _changing_libraries(plan: Plan) -> list[frozenset[str]]:
    """Return the members that may change. The copies of a library are one set: one file is read."""
    copies: dict[Library, frozenset[str]] = {}
    for planned in plan.libraries:
        if planned.may_change and (names := plan.copies(planned)):
            copies[planned.library] = copies.get(planned.library, frozenset()).union(names)
    return list(copies.values())
