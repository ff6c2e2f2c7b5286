"""The Python functions. They print nothing and read no configuration file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wheelslim.core.options import (
    ArchList,
    Naming,
    Options,
    SlimOptions,
    StrPath,
    check_key,
    parse_options,
)
from wheelslim.core.report import RepairReport
from wheelslim.errors import InputError
from wheelslim.operations import check as checking
from wheelslim.operations import diff as diffing
from wheelslim.operations import repair as repairing
from wheelslim.operations import show as showing
from wheelslim.operations import split as splitting

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _slim_options(given: Mapping[str, Any], **own: Any) -> Options:
    for key in given:
        check_key(key, [*SlimOptions.__annotations__, *own], joiner="_")
    return parse_options({**given, **own})


def repair(
    wheel: StrPath, *, in_place: bool = False, **options: Unpack[SlimOptions]
) -> RepairReport:
    """Slim one wheel, verify it, and write it to `wheel_dir` or over the input."""
    if in_place and options.get("wheel_dir") is not None:
        raise InputError("in_place and wheel_dir cannot be used together")
    return repairing.repair(Path(wheel), _slim_options(options, in_place=in_place))


def split(
    wheel: StrPath,
    *,
    variants: Mapping[str, ArchList] | None = None,
    naming: Naming = "local",
    **options: Unpack[SlimOptions],
) -> splitting.SplitReport:
    """Write one slimmed wheel for each group of GPUs: all of them, or none."""
    return splitting.split(Path(wheel), _slim_options(options, variants=variants, naming=naming))


def show(path: StrPath, *, kernels: bool = False, jobs: int | None = None) -> showing.ShowReport:
    """Explain a wheel or library. With `kernels`, list them instead of predicting savings."""
    options = parse_options({"kernels": kernels, "jobs": jobs})
    return showing.show(Path(path), options, predict=not kernels)


def diff(old: StrPath, new: StrPath, *, jobs: int | None = None) -> diffing.DiffReport:
    """Compare two wheels or libraries."""
    return diffing.diff(Path(old), Path(new), parse_options({"jobs": jobs}))


def check(
    path: StrPath,
    *,
    max_size: int | str | None = None,
    require: ArchList | None = None,
    allow_partial: bool = False,
    against: StrPath | None = None,
    jobs: int | None = None,
) -> checking.CheckReport:
    """Check a wheel or library. Findings are returned, not raised."""
    given = {"max_size": max_size, "require": require, "allow_partial": allow_partial}
    return checking.check(Path(path), parse_options({**given, "against": against, "jobs": jobs}))
