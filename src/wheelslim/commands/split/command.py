"""Make one wheel for each group of GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from wheelslim.commands.split.extras import make_release
from wheelslim.commands.split.release_checks import SDIST_ENDING, sdist_warnings, stale_warnings
from wheelslim.commands.split.whole_wheels import make_whole_wheels
from wheelslim.errors import InputError
from wheelslim.gpus.targets import Gpu
from wheelslim.options.model import Options
from wheelslim.pipeline import run_pass
from wheelslim.reports.split import SplitReport, Variant
from wheelslim.support.workers import Progress

_NAMING_NOTES = {
    "local": "PyPI refuses local versions; --naming extras is for PyPI. Installers take the "
    "highest label, not the right one, so give each label its own index, or have users pin it.",
    "name": "These projects own the same files, so only one of them can be installed at a time.",
    "variant": "Wheel variants are experimental while PEP 825 is. uv selects one with "
    "--preview-features wheel-variants, pip takes the fallback, and PyPI accepts only that. "
    "The metadata follows uv, which needs a providers table that PEP 825's schema 0.1.1 forbids.",
}


def split(
    wheels: Sequence[Path], options: Options, progress: Progress | None = None
) -> SplitReport:
    """Split a wheel, or with --naming extras a release. All the files appear, or none."""
    if options.split.naming == "extras":
        return _split_release(wheels, options, progress)
    if len(wheels) != 1:
        raise InputError("give one wheel; only --naming extras takes a whole release")
    (wheel,) = wheels
    made, reports = run_pass(
        [wheel], lambda inputs: make_whole_wheels(inputs[0], options), options, progress
    )
    return SplitReport(
        wheel=str(wheel),
        naming=options.split.naming,
        dry_run=options.output.dry_run,
        variants=tuple(
            Variant(label, _ids(gpus), report)
            for (label, gpus), report in zip(made.gpus.items(), reports, strict=True)
        ),
        index=next(map(str, made.shared_files), None),
        left_out=_ids(made.left_out),
        note=_NAMING_NOTES[options.split.naming],
        warnings=made.warnings,
    )


def _split_release(
    given: Sequence[Path], options: Options, progress: Progress | None
) -> SplitReport:
    wheels = sorted((p for p in given if not p.name.endswith(SDIST_ENDING)), key=lambda p: p.name)
    if not wheels:
        raise InputError("there is no wheel among the inputs")
    made, reports = run_pass(
        wheels, lambda inputs: make_release(inputs, options), options, progress
    )
    stale = stale_warnings(options.output.wheel_dir, made.project, made.release.upload_order)
    projects = " and ".join(made.release.projects)
    return SplitReport(
        wheel=str(wheels[0]),
        naming="extras",
        dry_run=options.output.dry_run,
        variants=tuple(
            Variant(None, _ids(gpus), report)
            for gpus, report in zip(made.gpus, reports, strict=True)
        ),
        index=None,
        left_out=_ids(made.left_out),
        note=f"Before a host wheel goes up, own {projects} on the index: "
        "whoever registers such a name first would be installed by your users.",
        warnings=(*made.warnings, *sdist_warnings(given, made.project), *stale),
        release=made.release,
    )


def _ids(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    return tuple(gpu.id for gpu in gpus if gpu.is_listed)
