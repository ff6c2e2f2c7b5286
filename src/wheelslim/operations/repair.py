"""Slim one wheel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from wheelslim.build.publish import refuse_overwrite
from wheelslim.errors import concerning
from wheelslim.options.model import Options, OutputOptions
from wheelslim.pipeline import Delivery, Input, Output, run_pass
from wheelslim.reports.repair import RepairReport
from wheelslim.sizing.fit import fit
from wheelslim.support.workers import Progress


def repair(wheel: Path, options: Options, progress: Progress | None = None) -> RepairReport:
    """Slim a wheel, verify it and publish it."""

    def recipe(inputs: Sequence[Input]) -> Delivery:
        (origin,) = inputs
        path = _output_path(wheel, origin.source.path.name, options.output)
        make = partial(origin.slimmer.make, origin.destination())
        return Delivery(
            [Output(origin, fit(make, options.slimming, origin.workspace.workers), path)]
        )

    with concerning(wheel):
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
    hint = "Pass --in-place to overwrite it, or choose another folder with -w."
    refuse_overwrite(wheel, options.wheel_dir / name, hint)
    return options.wheel_dir / name
