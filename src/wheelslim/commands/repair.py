"""`repair`: slim one wheel, library or folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wheelslim.commands.outputs import finish
from wheelslim.commands.repair_report import read_for_report, repair_report
from wheelslim.errors import concerning
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.options.model import Options
from wheelslim.packages.base import Destination
from wheelslim.packages.kinds import open_for_repair
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import Order, Output
from wheelslim.pipeline import Published, run_pipeline
from wheelslim.plan.planner import leaving_alone, plan_or_refuse
from wheelslim.plan.selection import inseparable_libraries
from wheelslim.reports.repair import RepairReport
from wheelslim.sizing.fit import fit
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import Invocation, open_workspace
from wheelslim.verify.request import Claims


def repair(path: Path, options: Options, invocation: Invocation) -> RepairReport:
    """Slim whatever lies at `path`, verify it and publish it."""
    with concerning(path), open_workspace(invocation, options.cache_dir) as workspace:
        options = replace(options, slimming=options.slimming.with_native_gpus())
        destination = open_for_repair(path, options, workspace)
        job = _Repair(destination, options, workspace.workers)
        return repair_report(run_pipeline([destination.source], job, options, workspace), options)


@dataclass(frozen=True)
class _Repair:
    """One input, in as many units as its destination takes it in."""

    destination: Destination
    options: Options
    workers: Workers

    def plan(self, inventories: Sequence[Inventory]) -> list[Order]:
        plan = plan_or_refuse(inventories[0], self.options.slimming)
        read_for_report(plan, self.workers)
        touched = plan.removals.names.union(*inseparable_libraries(plan))
        stuck = self.destination.irreplaceable(sorted(touched)).items()
        plan = leaving_alone(plan, {n: LeftAlone(Cause.IRREPLACEABLE, why) for n, why in stuck})
        units = self.destination.units(inseparable_libraries(plan), self.workers.pool.jobs)
        return [Order(plan, self.destination, members) for members in units]

    def build(self, unit: Order, builder: Builder, earlier: Sequence[Published]) -> list[Output]:
        # The last plan leaves alone what could not be built so far, which may keep twins here.
        output = fit(unit._replace(plan=earlier[-1].output.plan) if earlier else unit, builder)
        _judge_gpus(output)
        return [finish(output, Claims(), self.options, builder.workspace)]


def _judge_gpus(output: Output) -> None:
    """Judging a GPU may read old slices. The report comes too late for that, once they are gone."""
    plan = output.plan
    for built in output.build.libraries:
        options = built.plan.options
        specs = (*options.arch, *options.require, *plan.slimming.defaults.arch)
        for gpu in {*plan.inventory.gpus, *(g for spec in specs for g in (spec.gpu, *spec.gpus))}:
            built.plan.after.services(gpu)
