"""Open the wheels that `split` was given, and run the kind of split that --naming selects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.caching import open_cache
from wheelslim.commands.split.addons import AddonsSplit
from wheelslim.commands.split.release_checks import SDIST_ENDING
from wheelslim.commands.split.whole_wheels import WholeWheelSplit
from wheelslim.errors import InputError, errors_about, in_wheel
from wheelslim.options.model import Options
from wheelslim.packages.kinds import open_wheel
from wheelslim.pipeline import run_pipeline
from wheelslim.reports.split import SplitReport
from wheelslim.support.sizes import is_for_pypi
from wheelslim.support.workspace import Invocation, open_workspace
from wheelslim.verify.verifier import ReleaseVerifier, WholeWheelsVerifier


def split(given: Sequence[Path], options: Options, invocation: Invocation) -> SplitReport:
    """Split the given wheels, and return the report. Either all new wheels are written, or none.

    --naming addons accepts all the wheels of a release. The other values of --naming accept one
    wheel.
    """
    wheels = _wheels_among(given, options)
    with (
        errors_about(wheels[0].parent if len(wheels) > 1 else wheels[0]),
        open_workspace(invocation, open_cache(invocation, options.cache_dir)) as workspace,
    ):
        options = replace(
            options,
            slimming=options.slimming.with_native_gpus(),
            split=options.split.with_native_gpus(),
        )
        sources = []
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
    """Yield a warning for each option that the chosen --naming ignores or conflicts with."""
    split = options.split
    if split.naming in ("local", "variant") and is_for_pypi(options.slimming.max_size):
        yield f"PyPI takes no wheels of --naming {split.naming}; --naming addons is for PyPI"
    if split.naming != "addons" and (split.default_gpus is not None or split.extra_prefix):
        yield "--default-gpus and --extra-prefix have an effect only with --naming addons"


def _wheels_among(given: Sequence[Path], options: Options) -> Sequence[Path]:
    """Return the wheels to split, sorted by name. Sdists are skipped, so that dist/* works."""
    if not options.split.takes_a_release:
        if len(given) != 1:
            raise InputError("give one wheel, since only --naming addons splits several at once")
        return given
    wheels = [path for path in given if not path.name.endswith(SDIST_ENDING)]
    if not wheels:
        raise InputError("there is no wheel among the inputs")
    return sorted(wheels, key=lambda path: path.name)
