"""The `repair` command, which slims one wheel, library or folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelslim.commands.caching import open_cache
from wheelslim.commands.outputs import finish
from wheelslim.commands.repair_report import repair_report
from wheelslim.errors import errors_about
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
    """Slim the wheel, library or folder at `path`, verify the result, write it, and report."""
    with (
        errors_about(path),
        open_workspace(invocation, open_cache(invocation, options.cache_dir)) as workspace,
    ):
        options = replace(options, slimming=options.slimming.with_native_gpus())
        destination = open_for_repair(path, options, workspace)
        job = _Repair(destination, options, workspace.workers)
        verifier = RepairVerifier(options)
        published = run_pipeline([destination.source], job, verifier, options, workspace)
        return repair_report(published, options)


@dataclass(frozen=True)
class _Repair:
    """The steps of the pipeline that plan and build the repair of one input.

    The files are divided into batches, which the pipeline calls units. Each batch is built,
    verified and written before the next. A wheel is one batch. A folder is several, to save scratch
    space.
    """

    destination: Destination
    options: Options
    workers: Workers

    def plan(self, inventories: Sequence[Inventory]) -> list[BuildRequest]:
        """Plan the repair, and return the batches of files to build one after another.

        A file that cannot be replaced on disk is left as it is.
        """
        plan = plan_or_refuse(inventories[0], self.options.slimming)
        touched = plan.removals.names.union(*_changing_libraries(plan))
        reasons = self.destination.irreplaceable(sorted(touched))
        irreplaceable = {name: LeftAlone(Cause.IRREPLACEABLE, why) for name, why in reasons.items()}
        plan = leaving_alone(plan, irreplaceable)
        units = self.destination.units(_changing_libraries(plan), self.workers.pool.jobs)
        return [BuildRequest(plan, self.destination, members) for members in units]

    def build(
        self, unit: BuildRequest, builder: Builder, earlier: Sequence[Published]
    ) -> list[Output]:
        """Build one batch of files, `unit`. `earlier` holds the batches already written."""
        previous = earlier[-1].output if earlier else None
        if previous:
            # That plan records every library that has failed so far, which the report needs.
            unit = unit._replace(plan=previous.plan)
        output = fit(unit, builder)
        return [finish(output, self.options, builder.workspace, previous)]


def _changing_libraries(plan: Plan) -> list[frozenset[str]]:
    """For each library that the plan may change, return the names of all its identical copies."""
    copies: dict[Library, frozenset[str]] = {}
    for planned in plan.libraries:
        if planned.may_change and (names := plan.copies(planned)):
            copies[planned.library] = copies.get(planned.library, frozenset()).union(names)
    return list(copies.values())
