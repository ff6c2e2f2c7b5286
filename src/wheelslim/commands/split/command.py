"""`split`: share a wheel, or the wheels of a release, among several."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.caching import open_cache
from wheelslim.commands.split.addons import AddonsSplit
from wheelslim.commands.split.release_checks import SDIST_ENDING
from wheelslim.commands.split.whole_wheels import WholeWheelSplit
from wheelslim.errors import InputError, concerning, in_wheel
from wheelslim.options.model import Options
from wheelslim.packages.kinds import open_wheel
from wheelslim.pipeline import run_pipeline
from wheelslim.reports.split import SplitReport
from wheelslim.support.sizes import is_for_pypi
from wheelslim.support.workspace import Invocation, open_workspace
from wheelslim.verify.verifier import ReleaseVerifier, WholeWheelsVerifier


def split(given: Sequence[Path], options: Options, invocation: Invocation) -> SplitReport:
    """Split the wheels of a release, or with another naming one wheel. All appear, or none."""
    wheels = _wheels_among(given, options)
    with (
        concerning(wheels[0].parent if wheels[1:] else wheels[0]),
        open_workspace(invocation, open_cache(invocation, options.cache_dir)) as workspace,
    ):
        slimming, groups = options.slimming.with_native_gpus(), options.split.with_native_gpus()
        options, sources = replace(options, slimming=slimming, split=groups), []
        for wheel in wheels:
            with in_wheel(wheel):
                sources.append(open_wheel(wheel, options, workspace))
        if options.split.takes_a_release:
            release = AddonsSplit(sources, given, options)
            published = run_pipeline(sources, release, ReleaseVerifier(options), options, workspace)
            report = release.report(published)
        else:
            job = WholeWheelSplit(sources[0], options)
            published = run_pipeline(sources, job, WholeWheelsVerifier(options), options, workspace)
            report = job.report(published)
    return replace(report, warnings=(*report.warnings, *_option_warnings(options)))


def _option_warnings(options: Options) -> Iterator[str]:
    split = options.split
    if split.naming in ("local", "variant") and is_for_pypi(options.slimming.max_size):
        yield f"PyPI takes no wheels of --naming {split.naming}; --naming addons is for PyPI"
    if split.naming != "addons" and (split.default_gpus is not None or split.extra_prefix):
        yield "--default-gpus and --extra-prefix count only with --naming addons"


def _wheels_among(given: Sequence[Path], options: Options) -> Sequence[Path]:
    if not options.split.takes_a_release:
        if len(given) != 1:
            raise InputError("give one wheel; only --naming addons takes a whole release")
        return given
    wheels = sorted((p for p in given if not p.name.endswith(SDIST_ENDING)), key=lambda p: p.name)
    if not wheels:
        raise InputError("there is no wheel among the inputs")
    return wheels
