"""The five public functions. They print nothing and read no configuration file.

They log their decisions to the logger "wheelslim" at DEBUG level, and add no handler to it.
Each function imports the code of its command only when called, so that `import wheelslim` loads no
compression library.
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
ArchList: TypeAlias = "str | Sequence[str]"  # GPUs or targets, such as "A100,sm_90" or ["A100"]


class SlimOptions(TypedDict, total=False):
    """The keyword arguments that `repair` and `split` share. `repair` describes each of them."""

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
    """Call a command with a pool of workers that lasts only for the call."""
    with closing(Invocation(Pool(options.jobs))) as invocation:
        return command(*inputs, options, invocation)


def _slim_options(command: str, given: Mapping[str, Any]) -> Options:
    """Parse the `given` keyword arguments. Raise InputError unless `command` accepts them all."""
    for key in given:
        check_key(key, keywords_of(command), separator="_")
    return parse_options(given)


def repair(
    wheel: StrPath, *, in_place: bool = False, **options: Unpack[SlimOptions]
) -> RepairReport:
    """Make one wheel smaller, verify the result, write it, and return a report.

    By default no GPU and no driver is lost. Each keyword works like the flag of the same name.
    A list of GPUs or targets is a string such as "A100,sm_90", or a sequence of strings.

    Args:
        wheel: A wheel, a library, or a folder such as an environment.
        in_place: Overwrite the input instead of writing to `wheel_dir`. A folder needs this.
        wheel_dir: The output folder. The default is "wheelhouse".
        dry_run: Build and verify the result, but do not keep it.
        debug_dir: A folder in which to save the stripped host debug info, for gdb.
        arch: Keep only the code that these GPUs load.
        drop_arch: Remove the code for these targets, but fail if a GPU would stop running.
        allow_gpu_loss: Let `drop_arch` remove code even if a GPU then stops running.
        keep_unreachable: Keep GPU code that no GPU would ever load.
        strip: "debug" (the default) removes debug info, "all" also removes static symbols, and
            "none" removes neither.
        exclude: Globs of files to keep unchanged.
        remove: Globs of files to delete from the result.
        remove_signature: Edit signed Windows libraries too, which removes their signatures.
        ignore_checksums: Edit a library even if another file records the library's checksum.
        min_driver: The oldest NVIDIA driver to support. 550 or newer allows zstd compression.
        effort: How hard to compress: "fast", "default" or "max".
        cache_dir: A folder that keeps compressed data, to speed up later runs.
        max_size: Fail unless the result fits this size: bytes, text such as "320MiB", or "pypi".
        require: Fail unless these GPUs can run the result.
        allow_partial: Accept a required GPU that can run only part of the input's GPU code.
        auditwheel: Run `auditwheel repair` on the wheel first.
        auditwheel_args: Further arguments for `auditwheel repair`.
        overrides: Options that apply only to the files that match a glob, such as
            [{"members": "*.so", "strip": "none"}].
        jobs: The most workers to run at a time. The default is one for each core.

    Raises:
        InputError: An option or the input is invalid.
        RequirementError: A GPU requirement cannot be met. Its subclass SizeError means that the
            result does not fit `max_size`.
        VerificationError: The result failed verification, and was discarded.
        MachineError: The disk, the memory or a worker process failed.
    """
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
    """Move the GPU code of a release into add-on wheels, write them all, and return a report.

    Each group of GPUs gets an add-on, which is a new project. What remains of an input is a host
    wheel, which depends on the add-ons. After an error, no wheel is written.

    Args:
        wheel: One wheel, or all the wheels of a release.
        variants: The groups of GPUs by label, such as {"sm90": "H100"}. By default, each major
            architecture is a group.
        naming: "addons" writes host wheels and add-ons. The other values take one wheel, and
            write a complete wheel for each group: "local" adds the label to the version
            (1.0+sm90), "name" adds it to the project (demo-sm90), and "variant" follows PEP 825.
        device_name: The prefix of the new projects' names. The default is "NAME-device".
        default_gpus: The GPUs whose add-ons are installed when the user asks for no extra:
            "all", "none", or a list of GPUs.
        extra_prefix: A prefix for the extras. With "gpu", demo[sm90] becomes demo[gpu-sm90].
        device_max_size: The size limit for the new projects' wheels. The default is `max_size`.
        **options: Any keyword argument of `repair`, except `in_place`.

    Raises:
        WheelslimError: One of its subclasses, as for `repair`.
    """
    from wheelslim.commands.split.command import split

    wheels = [wheel] if isinstance(wheel, str | os.PathLike) else wheel
    split_options = {
        "variants": variants,
        "naming": naming,
        "device_name": device_name,
        "default_gpus": default_gpus,
        "extra_prefix": extra_prefix,
        "device_max_size": device_max_size,
    }
    parsed = _slim_options("split", {**options, **split_options})
    return _run(split, [Path(path) for path in wheels], options=parsed)


def show(path: StrPath, *, kernels: bool = False, jobs: int | None = None) -> ShowReport:
    """Return a report on what takes up an input's size, which GPUs run it, and how to slim it.

    Args:
        path: A wheel, a library, or a folder such as an environment.
        kernels: List the kernels and their sizes, instead of suggesting ways to save space.
        jobs: The most workers to run at a time. The default is one for each core.

    Raises:
        InputError: An option or the input is invalid.
    """
    from wheelslim.commands.show.command import show

    options = parse_options({"kernels": kernels, "jobs": jobs})
    return _run(show, Path(path), options=options)


def diff(old: StrPath, new: StrPath, *, jobs: int | None = None) -> DiffReport:
    """Return a report on what grew or shrank between two builds, and how GPU support changed.

    Args:
        old: The earlier build: a wheel, a library, or a folder such as an environment.
        new: The later build.
        jobs: The most workers to run at a time. The default is one for each core.

    Raises:
        InputError: An option or an input is invalid.
    """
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
    """Check that an input is intact and meets the given requirements, and return a report.

    A failed check raises nothing. The report's `ok` is then False, and its `findings` say why.

    Args:
        path: A wheel, a library, a folder of wheels, or a folder such as an environment.
        max_size: The largest size allowed: bytes, text such as "320MiB", or "pypi", which also
            applies PyPI's other rules for uploads.
        require: The GPUs that must be able to run the input, such as "A100,H100".
        allow_partial: Accept a required GPU that can run only part of the GPU code.
        against: The original from which the input was slimmed, or a folder of originals. The
            check fails if a GPU lost code that it loaded from the original, or needs a newer
            driver.
        baseline: An earlier build, or a folder of them. The check fails if a GPU now runs less of
            the code, falls back to an older cubin or PTX, or needs a newer driver.
        max_growth: How much larger than `baseline` the input may be: a size, or text such as "5%".
        jobs: The most workers to run at a time. The default is one for each core.

    Raises:
        InputError: An option is invalid, or an input cannot be read.
    """
    from wheelslim.commands.check.command import check

    given = {
        "max_size": max_size,
        "require": require,
        "allow_partial": allow_partial,
        "against": against,
        "baseline": baseline,
        "max_growth": max_growth,
        "jobs": jobs,
    }
    return _run(check, Path(path), options=parse_options(given))
