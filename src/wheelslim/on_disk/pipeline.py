"""The pass for a folder or a single library: read it and plan once, then slim each library."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from wheelslim.commands.repair_report import RepairReporter
from wheelslim.inventory.reader import read_inventory
from wheelslim.inventory.unmanaged import is_code_file_name
from wheelslim.on_disk.destination import DiskDestination
from wheelslim.on_disk.ledgers import update_ledgers
from wheelslim.on_disk.libraries import LibrarySlimmer
from wheelslim.on_disk.replacing import remove_files
from wheelslim.on_disk.spared import spared
from wheelslim.options.model import Options
from wheelslim.packages.base import DiskSource
from wheelslim.packages.folder.records import FileState
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import make_plan
from wheelslim.plan.refusals import refuse_if_harmful
from wheelslim.reports.repair import RepairReport
from wheelslim.support.workspace import Workspace
from wheelslim.verification import verify_removed_files


def run_disk_pass(
    source: DiskSource, output: Path | None, options: Options, workspace: Workspace
) -> RepairReport:
    """Slim the source in place, or a single library into the file `output`."""
    slimming = options.slimming
    inventory = read_inventory(source, workspace, slimming=slimming)
    plan = make_plan(inventory, slimming, setbacks=spared(inventory, source, slimming))
    refuse_if_harmful(plan)
    verify_removed_files(plan, workspace.workers)
    slimmer = LibrarySlimmer(source, plan, output, options, workspace.workers)
    edits_source = not output and not options.output.dry_run
    try:
        package = DiskDestination().pack(slimmer.slim_all())
        skipped = [f"{name} was skipped: {why}" for name, why in source.listing.skipped.items()]
        report = RepairReporter(workspace.workers, options.output.dry_run).report(
            source.path, output or source.path, package, slimmer.proof, skipped + slimmer.warnings
        )
        if edits_source:
            remove_files(source.root, sorted(package.removed))
    finally:
        # After a failure too, since the libraries before it have been replaced.
        mended = _update_ledgers(source, plan, slimmer) if edits_source else []
    return replace(report, warnings=(*report.warnings, *mended))


def _update_ledgers(source: DiskSource, plan: Plan, slimmer: LibrarySlimmer) -> list[str]:
    inventory, slimming = plan.inventory, plan.slimming

    def may_be_gone(name: str) -> bool:
        is_chosen_among = is_code_file_name(name) and plan.narrows(slimming.for_member(name))
        return is_chosen_among or slimming.removes(name)

    before = {
        name: FileState(inventory.digests[name], len(library.data))
        for library in inventory.libraries
        for name in library.names
    }
    return update_ledgers(source, before, slimmer.replaced, may_be_gone)
