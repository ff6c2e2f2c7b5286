"""Parsers for the value of one option. Each raises InputError if the value is invalid.

A value may be the text of a flag, a TOML value, or any Python object given to the API.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, get_args

from wheelslim.errors import InputError
from wheelslim.gpus.archlist import ArchSpec, parse_list
from wheelslim.options.model import Growth, Naming
from wheelslim.support.sizes import parse_size


def expect(value: Any, kinds: type | tuple[type, ...], wanted: str) -> Any:
    """Return `value` if it is an instance of `kinds`, and otherwise raise InputError.

    `wanted` describes a valid value for the error message, as in "a list of tables".
    """
    is_unwanted_bool = isinstance(value, bool) and kinds is not bool  # Python counts it as an int
    if not isinstance(value, kinds) or is_unwanted_bool:
        raise InputError(f"expected {wanted}, not {value!r}")
    return value


def boolean(value: Any) -> bool:
    """Parse a switch, which must be exactly True or False."""
    return bool(expect(value, bool, "true or false"))


def path(value: Any) -> Path:
    """Parse a string or a path-like object as a path."""
    return Path(expect(value, (str, os.PathLike), "a path"))


def one_of(choices: tuple[str, ...]) -> Callable[[Any], str]:
    """Return a parser that accepts any of `choices`, in any letter case."""

    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, not {value!r}")
        return value.lower()

    return parse


def is_retired_naming(value: Any) -> bool:
    """Return whether a value of --naming is `extras`, which only earlier releases accepted."""
    return str(value).lower() == "extras"


def naming(value: Any) -> str:
    """Parse the value of --naming. For the removed value `extras`, the error says what to do."""
    if is_retired_naming(value):
        raise InputError(
            "extras is no longer supported, "
            "because lock files silently left out the GPU code of wheels split that way",
            hint="Remove the option. split then writes add-ons, "
            "and users can still install extras such as demo[sm90]. "
            "Add-ons are new projects, so upload them before the host wheels.",
        )
    return one_of(get_args(Naming))(value)


def strings(value: Any) -> tuple[str, ...]:
    """Parse one string, or a list of strings."""
    items = [value] if isinstance(value, str) else expect(value, (list, tuple), "a list")
    return tuple(expect(item, str, "text") for item in items)


def gpu_list(value: Any) -> tuple[ArchSpec, ...]:
    """Parse GPUs or targets, such as "A100,sm_90", 8.6 or ["H100", 75]."""
    expect(value, (str, int, float, list, tuple), "a list of GPUs or architectures")
    if isinstance(value, list | tuple):
        return parse_list(value) if value else ()
    return parse_list(str(value))


def driver(value: Any) -> tuple[int, ...]:
    """Parse an NVIDIA driver version: "550.54" gives (550, 54)."""
    if not re.fullmatch(r"\d{3,4}(\.\d{1,3}){0,2}", str(value)):
        raise InputError(
            f"expected a driver version such as 550, not {value!r}",
            hint="Give the driver's version, not the CUDA version. CUDA 12.4 came with driver 550.",
        )
    return tuple(int(number) for number in str(value).split("."))


def growth(value: Any) -> Growth:
    """Parse the value of --max-growth: a percentage such as "5%", or a size."""
    text = str(expect(value, (str, int), "a percentage such as 5%, or a size")).strip()
    if percentage := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *%", text):
        return Growth(text, share=Fraction(percentage[1]) / 100)
    try:
        size = 0 if text == "0" else parse_size(text)
    except InputError as error:
        raise InputError(f"expected a percentage such as 5%, or a size, not {value!r}") from error
    return Growth(f"{text} B" if text.isdigit() else text, size)


def name(value: Any) -> str:
    """Parse a name that is valid for a Python project or an extra."""
    if not re.fullmatch(r"[A-Za-z0-9]+([-_.]+[A-Za-z0-9]+)*", expect(value, str, "a name")):
        raise InputError(
            f"{value!r} is not a valid name: use letters and digits, with -, _ or . between them"
        )
    return str(value)


def count(value: Any) -> int:
    """Parse an integer that is at least 1."""
    if expect(value, int, "a number") < 1:
        raise InputError(f"expected 1 or more, not {value}")
    return int(value)


def arguments(value: Any) -> tuple[str, ...]:
    """Parse command-line arguments: a list, or one string that is split as a shell would."""
    try:
        return tuple(shlex.split(value)) if isinstance(value, str) else strings(value)
    except ValueError as error:
        raise InputError(f"{value!r} cannot be split into arguments: {error}") from error


def variants(value: Any) -> tuple[tuple[str, tuple[ArchSpec, ...]], ...]:
    """Parse groups of GPUs, such as {"sm90": "H100"}, into pairs of a label and its GPUs."""
    expect(value, Mapping, "a table of labels and their GPUs")
    for label, gpus in value.items():
        if not re.fullmatch(r"[0-9a-z]+([_.][0-9a-z]+)*", str(label)) or label == "null":
            raise InputError(
                f"{label!r} cannot be a label",
                hint="Use lower-case letters and digits, with _ or . between them. "
                "The label null is reserved.",
            )
        if not gpu_list(gpus):
            raise InputError(f"the group {label} lists no GPU")
    return tuple((label, gpu_list(gpus)) for label, gpus in value.items())


def default_gpus(value: Any) -> tuple[ArchSpec, ...] | None:
    """Parse the value of --default-gpus. Return None for "all", () for "none", or else the GPUs."""
    items = value if isinstance(value, list | tuple) else [value]
    words = [str(item).strip().lower() for item in items]
    if words == ["all"]:
        return None
    if words == ["none"]:
        return ()
    return gpu_list(value)
