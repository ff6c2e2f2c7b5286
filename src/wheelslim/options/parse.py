"""Turn the values that a user gave into options, or say what is wrong with them."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar, get_args

from wheelslim.errors import InputError
from wheelslim.gpus.archlist import ArchSpec, parse_list
from wheelslim.options.model import (
    CheckOptions,
    Effort,
    Growth,
    InputOptions,
    LibraryOptions,
    Naming,
    Options,
    OutputOptions,
    Override,
    Slimming,
    SplitOptions,
    Strip,
)
from wheelslim.support.sizes import parse_size

Group = TypeVar("Group")

MEMBER_KEYS = (
    "strip", "arch", "drop_arch", "keep_unreachable", "keep_twins", "remove_signature",
    "ignore_checksums",
)  # fmt: skip


def parse_options(values: Mapping[str, Any]) -> Options:
    """Check the values, named as the flags but with underscores, and sort them into groups."""
    parsed = _parse(values, _PARSERS)

    def group(kind: type[Group], **parts: Any) -> Group:
        return kind(**parts, **{k: v for k, v in parsed.items() if k in kind.__annotations__})

    return group(
        Options,
        input=group(InputOptions),
        slimming=group(Slimming, defaults=group(LibraryOptions)),
        output=group(OutputOptions),
        split=group(SplitOptions),
        check=group(CheckOptions),
    )


def _parse(values: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    parsed = {}
    for key, value in values.items():
        check_key(key, known)
        try:
            if value is not None:
                parsed[key] = _PARSERS[key](value)
        except InputError as error:
            error.message = f"{key.replace('_', '-')}: {error.message}"
            raise
    return parsed


def check_key(key: str, known: Iterable[str], joiner: str = "-") -> None:
    """Refuse an unknown option, and suggest the nearest one, spelt with `joiner`."""
    if key not in known:
        spelt = [name.replace("_", joiner) for name in known]
        close = difflib.get_close_matches(key.replace("_", joiner), spelt, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(spelt)}."
        raise InputError(f"unknown option {key.replace('_', joiner)!r}", hint=hint)


def _expect(value: Any, kinds: type | tuple[type, ...], wanted: str) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and kinds is not bool):
        raise InputError(f"expected {wanted}, not {value!r}")
    return value


def _boolean(value: Any) -> bool:
    return bool(_expect(value, bool, "true or false"))


def _path(value: Any) -> Path:
    return Path(_expect(value, (str, os.PathLike), "a path"))


def _one_of(choices: tuple[str, ...]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, not {value!r}")
        return value.lower()

    return parse


def _strings(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else _expect(value, (list, tuple), "a list")
    return tuple(_expect(item, str, "text") for item in items)


def _arch_specs(value: Any) -> tuple[ArchSpec, ...]:
    _expect(value, (str, int, float, list, tuple), "a list of GPUs or architectures")
    if isinstance(value, list | tuple):
        return parse_list(value) if value else ()
    return parse_list(str(value))


def _driver(value: Any) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{3,4}(\.\d{1,3}){0,2}", str(value)):
        raise InputError(
            f"expected a driver version such as 550, not {value!r}",
            hint="This is not the CUDA version: CUDA 12.4 came with driver 550.",
        )
    return tuple(map(int, str(value).split(".")))


def _growth(value: Any) -> Growth:
    text = str(_expect(value, (str, int), "a percentage such as 5%, or a size")).strip()
    if percentage := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *%", text):
        return Growth(text, share=Fraction(percentage[1]) / 100)
    try:
        return Growth(
            f"{text} B" if text.isdigit() else text, 0 if text == "0" else parse_size(text)
        )
    except InputError as error:
        raise InputError(f"expected a percentage such as 5%, or a size, not {value!r}") from error


def _name(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]+([-_.]+[A-Za-z0-9]+)*", _expect(value, str, "a name")):
        raise InputError(
            f"{value!r} is no valid name: use letters and digits, with -, _ or . between"
        )
    return str(value)


def _jobs(value: Any) -> int:
    if _expect(value, int, "a number") < 1:
        raise InputError(f"expected 1 or more, not {value}")
    return int(value)


def _arguments(value: Any) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(value)) if isinstance(value, str) else _strings(value)
    except ValueError as error:
        raise InputError(f"{value!r} cannot be split into words: {error}") from error


def _variants(value: Any) -> tuple[tuple[str, tuple[ArchSpec, ...]], ...]:
    _expect(value, Mapping, "a table of labels and their GPUs")
    for label, gpus in value.items():
        if not re.fullmatch(r"[0-9a-z]+([_.][0-9a-z]+)*", str(label)) or label == "null":
            raise InputError(
                f"{label!r} cannot be a label",
                hint="Use lower-case letters and digits, with _ or . between them; null is taken.",
            )
        if not _arch_specs(gpus):
            raise InputError(f"{label} lists no GPU")
    return tuple((label, _arch_specs(gpus)) for label, gpus in value.items())


def _overrides(value: Any) -> tuple[Override, ...]:
    overrides = []
    for table in _expect(value, (list, tuple), "a list of tables"):
        rest = dict(_expect(table, Mapping, "a table"))
        pattern = _expect(rest.pop("members", None), str, "a glob under the key members")
        overrides.append(Override(pattern, tuple(_parse(rest, MEMBER_KEYS).items())))
    return tuple(overrides)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("wheel_dir", "debug_dir", "cache_dir", "against", "baseline"), _path),
    **dict.fromkeys(("arch", "drop_arch", "require"), _arch_specs),
    **dict.fromkeys(("in_place", "allow_gpu_loss", "keep_unreachable", "allow_partial"), _boolean),
    **dict.fromkeys(("keep_twins", "remove_signature", "ignore_checksums"), _boolean),
    **dict.fromkeys(("auditwheel", "kernels", "dry_run"), _boolean),
    "strip": _one_of(get_args(Strip)),
    "effort": _one_of(get_args(Effort)),
    "naming": _one_of(get_args(Naming)),
    **dict.fromkeys(("exclude", "remove"), _strings),
    **dict.fromkeys(("device_name", "cpu_extra"), _name),
    "min_driver": _driver,
    "max_size": parse_size,
    "max_growth": _growth,
    "auditwheel_args": _arguments,
    "variants": _variants,
    "overrides": _overrides,
    "jobs": _jobs,
}
OPTION_KEYS = tuple(_PARSERS)
