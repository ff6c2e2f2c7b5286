"""The Python functions. They print nothing and read no configuration file.

Each imports its operation when it is called, so that importing wheelslim loads no codec.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wheelslim.errors import InputError
from wheelslim.options.keywords import ArchList, SlimOptions, StrPath
from wheelslim.options.model import Naming, Options
from wheelslim.options.parse import check_key, parse_options
from wheelslim.reports.check import CheckReport
from wheelslim.reports.diff import DiffReport
from wheelslim.reports.repair import RepairReport
from wheelslim.reports.show import ShowReport
from wheelslim.reports.split import SplitReport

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
    from wheelslim.commands import repair as operation

    if in_place and options.get("wheel_dir") is not None:
        raise InputError("in_place and wheel_dir cannot be used together")
    return operation.repair(Path(wheel), _slim_options(options, in_place=in_place))


def split(
    wheel: StrPath | Sequence[StrPath],
    *,
    variants: Mapping[str, ArchList] | None = None,
    naming: Naming = "local",
    device_name: str | None = None,
    cpu_extra: str = "cpu",
    **options: Unpack[SlimOptions],
) -> SplitReport:
    """Write one slimmed wheel for each group of GPUs: all of them, or none.

    With `naming="extras"`, `wheel` may list all the wheels of a release.
    """
    from wheelslim.commands.split import command as operation

    wheels = [wheel] if isinstance(wheel, str | os.PathLike) else wheel
    own = {
        "variants": variants,
        "naming": naming,
        "device_name": device_name,
        "cpu_extra": cpu_extra,
    }
    return operation.split(list(map(Path, wheels)), _slim_options(options, **own))


def show(path: StrPath, *, kernels: bool = False, jobs: int | None = None) -> ShowReport:
    """Explain a wheel or library. With `kernels`, list them instead of predicting savings."""
    from wheelslim.commands.show import command as operation

    options = parse_options({"kernels": kernels, "jobs": jobs})
    return operation.show(Path(path), options)


def diff(old: StrPath, new: StrPath, *, jobs: int | None = None) -> DiffReport:
    """Compare two wheels or libraries."""
    from wheelslim.commands import diff as operation

    return operation.diff(Path(old), Path(new), parse_options({"jobs": jobs}))


def check(
    path: StrPath,
    *,
    max_size: int | str | None = None,
    require: ArchList | None = None,
    allow_partial: bool = False,
    against: StrPath | None = None,
    baseline: StrPath | None = None,
    max_growth: int | str | None = None,
    jobs: int | None = None,
) -> CheckReport:
    """Check a wheel or library. Findings are returned, not raised."""
    from wheelslim.commands.check import command as operation

    given = {"max_size": max_size, "require": require, "allow_partial": allow_partial}
    compared = {"against": against, "baseline": baseline, "max_growth": max_growth}
    return operation.check(Path(path), parse_options({**given, **compared, "jobs": jobs}))
