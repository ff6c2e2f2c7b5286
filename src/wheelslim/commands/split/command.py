"""`split`: share a wheel, or the wheels of a release, among several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.split.extras import ExtrasSplit
from wheelslim.commands.split.release_checks import SDIST_ENDING
from wheelslim.commands.split.whole_wheels import WholeWheelSplit
from wheelslim.errors import InputError, concerning, in_wheel
from wheelslim.options.model import Options
from wheelslim.packages.kinds import open_wheel
from wheelslim.pipeline import run_pipeline
from wheelslim.reports.split import SplitReport
from wheelslim.support.workspace import Invocation, open_workspace


def split(given: Sequence[Path], options: Options, invocation: Invocation) -> SplitReport:
    """Split a wheel, or with --naming extras a release. All the files appear, or none."""
    wheels = _wheels_among(given, options)
    with (
        concerning(wheels[0]),
        open_workspace(invocation, options.jobs, options.cache_dir) as workspace,
    ):
        slimming, groups = options.slimming.with_native_gpus(), options.split.with_native_gpus()
        options, sources = replace(options, slimming=slimming, split=groups), []
        for wheel in wheels:
            with in_wheel(wheel):
                sources.append(open_wheel(wheel, options, workspace))
        if options.split.takes_a_release:
            release = ExtrasSplit(sources, given, options)
            return release.report(run_pipeline(sources, release, options, workspace))
        job = WholeWheelSplit(sources[0], options)
        return job.report(run_pipeline(sources, job, options, workspace))


def _wheels_among(given: Sequence[Path], options: Options) -> Sequence[Path]:
    if not options.split.takes_a_release:
        if len(given) != 1:
            raise InputError("give one wheel; only --naming extras takes a whole release")
        return given
    wheels = sorted((p for p in given if not p.name.endswith(SDIST_ENDING)), key=lambda p: p.name)
    if not wheels:
        raise InputError("there is no wheel among the inputs")
    return wheels
