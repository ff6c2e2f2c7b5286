"""The Python functions. They print nothing and read no configuration file.

Each imports its command when it is called, so that importing wheelslim loads no codec.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar

from wheelslim.errors import InputError
from wheelslim.options.model import Effort, Naming, Options, Strip
from wheelslim.options.table import check_key, keywords_of, parse_options
from wheelslim.reports.check import CheckReport
from wheelslim.reports.diff import DiffReport
from wheelslim.reports.repair import RepairReport
from wheelslim.reports.show import ShowReport
from wheelslim.reports.split import SplitReport
from wheelslim.support.workers import Pool
from wheelslim.support.workspace import Invocation

if TYPE_CHECKING:
    from typing_extensions import Unpack


Result = TypeVar("Result")
StrPath: TypeAlias = "str | os.PathLike[str]"


ArchList: TypeAlias = "str | Sequence[str]"


class SlimOptions(TypedDict, total=False):
    """Keyword arguments of `repair` and `split`. Each is the flag of the same name."""

    wheel_dir: StrPath
    strip: Strip
    arch: ArchList | None
    drop_arch: ArchList | None
    allow_gpu_loss: bool
    keep_unreachable: bool
    remove: str | Sequence[str]
    cache_dir: StrPath | None
    exclude: str | Sequence[str]
    min_driver: int | str | None
    effort: Effort
    max_size: int | str | None
    require: ArchList | None
    allow_partial: bool
    debug_dir: StrPath | None
    remove_signature: bool
    ignore_checksums: bool
    auditwheel: bool
    auditwheel_args: str | Sequence[str]
    overrides: Sequence[Mapping[str, Any]]
    dry_run: bool
    jobs: int | None


def _run(command: Callable[..., Result], *inputs: object, options: Options) -> Result:
    with closing(Invocation(Pool(options.jobs))) as invocation:
        return command(*inputs, options, invocation)


def _slim_options(command: str, given: Mapping[str, Any]) -> Options:
    for key in given:
        check_key(key, keywords_of(command), joiner="_")
    return parse_options(given)


def repair(
    wheel: StrPath, *, in_place: bool = False, **options: Unpack[SlimOptions]
) -> RepairReport:
    """Slim one wheel, verify it, and write it to `wheel_dir` or over the input."""
    from wheelslim.commands.repair import repair

    if in_place and options.get("wheel_dir") is not None:
        raise InputError("in_place and wheel_dir cannot be used together")
    parsed = _slim_options("repair", {**options, "in_place": in_place})
    return _run(repair, Path(wheel), options=parsed)


def split(
    wheel: StrPath | Sequence[StrPath],
    *,
    variants: Mapping[str, ArchList] | None = None,
    naming: Naming = "addons",
    device_name: str | None = None,
    default_gpus: ArchList = "all",
    extra_prefix: str | None = None,
    device_max_size: int | str | None = None,
    **options: Unpack[SlimOptions],
) -> SplitReport:
    """Split the wheels of a release into host wheels and add-ons. All are written, or none.

    With a naming other than "addons", it takes one wheel and writes one for each group of GPUs.
    """
    from wheelslim.commands.split.command import split

    wheels = [wheel] if isinstance(wheel, str | os.PathLike) else wheel
    named = {
        "variants": variants,
        "naming": naming,
        "device_name": device_name,
        "default_gpus": default_gpus,
        "extra_prefix": extra_prefix,
        "device_max_size": device_max_size,
    }
    parsed = _slim_options("split", {**options, **named})
    return _run(split, list(map(Path, wheels)), options=parsed)


def show(path: StrPath, *, kernels: bool = False, jobs: int | None = None) -> ShowReport:
    """Explain a wheel or library. With `kernels`, list them instead of predicting savings."""
    from wheelslim.commands.show.command import show

    options = parse_options({"kernels": kernels, "jobs": jobs})
    return _run(show, Path(path), options=options)


def diff(old: StrPath, new: StrPath, *, jobs: int | None = None) -> DiffReport:
    """Compare two wheels or libraries."""
    from wheelslim.commands.diff import diff

    return _run(diff, Path(old), Path(new), options=parse_options({"jobs": jobs}))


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
    from wheelslim.commands.check.command import check

    given = {"max_size": max_size, "require": require, "allow_partial": allow_partial}
    compared = {"against": against, "baseline": baseline, "max_growth": max_growth}
    return _run(check, Path(path), options=parse_options({**given, **compared, "jobs": jobs}))
