"""Read one option's value, from a flag, a file or a keyword, or say what is wrong with it."""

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
    if not isinstance(value, kinds) or (isinstance(value, bool) and kinds is not bool):
        raise InputError(f"expected {wanted}, not {value!r}")
    return value


def boolean(value: Any) -> bool:
    return bool(expect(value, bool, "true or false"))


def path(value: Any) -> Path:
    return Path(expect(value, (str, os.PathLike), "a path"))


def one_of(choices: tuple[str, ...]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, not {value!r}")
        return value.lower()

    return parse


def is_retired_naming(value: Any) -> bool:
    """Return whether a value of --naming is `extras`, which only earlier releases wrote."""
    return str(value).lower() == "extras"


def naming(value: Any) -> str:
    """The name of one of `split`'s namings."""
    if is_retired_naming(value):
        raise InputError(
            "extras is no longer written, because lock files lost its GPU code in silence",
            hint="Remove the option to get add-ons, which keep the extras such as demo[sm90]. "
            "They are new projects, so upload them before the host wheels.",
        )
    return one_of(get_args(Naming))(value)


def strings(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else expect(value, (list, tuple), "a list")
    return tuple(expect(item, str, "text") for item in items)


def gpu_list(value: Any) -> tuple[ArchSpec, ...]:
    expect(value, (str, int, float, list, tuple), "a list of GPUs or architectures")
    if isinstance(value, list | tuple):
        return parse_list(value) if value else ()
    return parse_list(str(value))


def driver(value: Any) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{3,4}(\.\d{1,3}){0,2}", str(value)):
        raise InputError(
            f"expected a driver version such as 550, not {value!r}",
            hint="This is not the CUDA version: CUDA 12.4 came with driver 550.",
        )
    return tuple(map(int, str(value).split(".")))


def growth(value: Any) -> Growth:
    text = str(expect(value, (str, int), "a percentage such as 5%, or a size")).strip()
    if percentage := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *%", text):
        return Growth(text, share=Fraction(percentage[1]) / 100)
    try:
        return Growth(
            f"{text} B" if text.isdigit() else text, 0 if text == "0" else parse_size(text)
        )
    except InputError as error:
        raise InputError(f"expected a percentage such as 5%, or a size, not {value!r}") from error


def name(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]+([-_.]+[A-Za-z0-9]+)*", expect(value, str, "a name")):
        raise InputError(
            f"{value!r} is no valid name: use letters and digits, with -, _ or . between"
        )
    return str(value)


def count(value: Any) -> int:
    if expect(value, int, "a number") < 1:
        raise InputError(f"expected 1 or more, not {value}")
    return int(value)


def arguments(value: Any) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(value)) if isinstance(value, str) else strings(value)
    except ValueError as error:
        raise InputError(f"{value!r} cannot be split into words: {error}") from error


def variants(value: Any) -> tuple[tuple[str, tuple[ArchSpec, ...]], ...]:
    expect(value, Mapping, "a table of labels and their GPUs")
    for label, gpus in value.items():
        if not re.fullmatch(r"[0-9a-z]+([_.][0-9a-z]+)*", str(label)) or label == "null":
            raise InputError(
                f"{label!r} cannot be a label",
                hint="Use lower-case letters and digits, with _ or . between them; null is taken.",
            )
        if not gpu_list(gpus):
            raise InputError(f"{label} lists no GPU")
    return tuple((label, gpu_list(gpus)) for label, gpus in value.items())


def default_gpus(value: Any) -> tuple[ArchSpec, ...] | None:
    words = [
        str(word).strip().lower()
        for word in (value if isinstance(value, list | tuple) else [value])
    ]
    return None if words == ["all"] else () if words == ["none"] else gpu_list(value)
