"""Slim one wheel."""

from __future__ import annotations

from pathlib import Path

from wheelslim.core.options import Options
from wheelslim.core.report import RepairReport
from wheelslim.errors import concerning
from wheelslim.operations.budget import fit
from wheelslim.operations.job import deliver, open_job, refuse_overwrite
from wheelslim.support.workers import Progress

_HINT = "Pass --in-place to overwrite it, or choose another folder with -w."


def repair(wheel: Path, options: Options, progress: Progress | None = None) -> RepairReport:
    def destination(name: str) -> Path:
        if options.in_place:
            return (
                wheel.resolve()
                if name == wheel.name and wheel.is_symlink()
                else wheel.with_name(name)
            )
        refuse_overwrite(wheel, options.wheel_dir / name, _HINT)
        return options.wheel_dir / name

    if not options.auditwheel:
        with concerning(wheel):
            destination(wheel.name)  # refuse before the work, not after it
    with open_job(wheel, options, progress) as packer:
        output = destination(packer.inventory.path.name)
        (report,) = deliver(wheel, packer, [(output, fit(packer, options))])
        # auditwheel may have changed the platform tag, and one wheel is to be left.
        if options.in_place and not options.dry_run and not output.samefile(wheel):
            wheel.unlink()
    return report
