"""Slim one wheel, library or folder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from wheelslim.errors import InputError, concerning
from wheelslim.options.model import Options, OutputOptions
from wheelslim.packages.base import FileSource, FolderSource, is_wheel
from wheelslim.pipeline import Delivery, Input, Output, run_pass
from wheelslim.publish import refuse_overwrite
from wheelslim.reports.repair import RepairReport
from wheelslim.support.workers import Progress
from wheelslim.support.workspace import open_workspace


def repair(path: Path, options: Options, progress: Progress | None = None) -> RepairReport:
    """Slim whatever lies at `path`, verify it and publish it."""
    with concerning(path):
        len(options.slimming.defaults.arch)  # a machine without a native GPU fails before the work
        return (_repair_wheel if is_wheel(path) else _repair_on_disk)(path, options, progress)


def _repair_on_disk(path: Path, options: Options, progress: Progress | None) -> RepairReport:
    from wheelslim.on_disk.pipeline import run_disk_pass
    from wheelslim.on_disk.replacing import finish_killed_run

    _refuse_options_for_wheels(path, options)
    output = options.output
    with open_workspace(options.jobs, progress) as workspace:
        if not path.is_dir():
            target = _output_path(path, path.name, output)
            file = FileSource(target if output.in_place else path)
            return run_disk_pass(file, None if output.in_place else target, options, workspace)
        folder = FolderSource(path)
        if folder.listing.leftovers and not output.dry_run:
            finish_killed_run(folder.root, folder.listing)
            folder = FolderSource(path)
        return run_disk_pass(folder, None, options, workspace)


def _refuse_options_for_wheels(path: Path, options: Options) -> None:
    if path.is_dir() and not (options.output.in_place or options.output.dry_run):
        raise InputError(
            "it is a folder, which can only be slimmed in place",
            hint="Pass --in-place to edit its libraries, or --dry-run to see what that would save.",
        )
    if options.input.auditwheel or options.input.auditwheel_args:
        raise InputError("--auditwheel is for wheels, and this is none")
    if options.slimming.max_size:
        hint = "Choose its GPUs with --arch. wheelslim check --max-size tests the result."
        raise InputError("--max-size is for wheels, and this is none", hint=hint)
    if not path.is_dir() and options.slimming.removes(path.name):
        raise InputError("--remove names the input itself")


def _repair_wheel(wheel: Path, options: Options, progress: Progress | None) -> RepairReport:
    def recipe(inputs: Sequence[Input]) -> Delivery:
        (origin,) = inputs
        path = _output_path(wheel, origin.source.path.name, options.output)
        make = partial(origin.slimmer.make, origin.destination())
        if options.slimming.max_size is None:
            package = make(options.slimming, on_draft=origin.start_proving)
        else:
            from wheelslim.sizing.fit import fit

            package = fit(make, options.slimming, origin.workspace.workers)
        return Delivery([Output(origin, package, path)])

    if not options.input.auditwheel:
        _output_path(wheel, wheel.name, options.output)  # refuse before the work, not after it
    _, (report,) = run_pass([wheel], recipe, options, progress)
    # auditwheel may have changed the platform tag, and one wheel is to be left.
    replaces = options.output.in_place and not options.output.dry_run
    if replaces and not Path(report.output).samefile(wheel):
        wheel.unlink()
    return report


def _output_path(wheel: Path, name: str, options: OutputOptions) -> Path:
    if options.in_place:
        return (
            wheel.resolve() if name == wheel.name and wheel.is_symlink() else wheel.with_name(name)
        )
    if not options.dry_run:
        hint = "Pass --in-place to overwrite it, or choose another folder with -w."
        refuse_overwrite(wheel, options.wheel_dir / name, hint)
    return options.wheel_dir / name
