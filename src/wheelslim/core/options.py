"""Options, checked once, whether they come from flags, a file or the Python API."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from wheelslim.binary.model import Strip
from wheelslim.errors import InputError
from wheelslim.gpu.archlist import Entry, parse_list
from wheelslim.gpu.drivers import ZSTD_DRIVER, ZSTD_DRIVER_EXACT
from wheelslim.gpu.model import Encoding
from wheelslim.gpu.targets import Target
from wheelslim.support.sizes import parse_size

Effort = Literal["fast", "default", "max"]
Naming = Literal["local", "name", "variant"]
StrPath: TypeAlias = "str | os.PathLike[str]"
ArchList: TypeAlias = "str | Sequence[str]"

STRIPS: tuple[Strip, ...] = ("debug", "all", "none")
EFFORTS: tuple[Effort, ...] = ("fast", "default", "max")
NAMINGS: tuple[Naming, ...] = ("local", "name", "variant")
MEMBER_KEYS = (
    "strip",
    "arch",
    "drop_arch",
    "keep_unreachable",
    "remove_signature",
    "ignore_checksums",
)


class Levels(NamedTuple):
    lz4: int
    zstd: int
    deflate: int


LEVELS = {"fast": Levels(3, 3, 5), "default": Levels(6, 9, 7), "max": Levels(12, 22, 12)}


class SlimOptions(TypedDict, total=False):
    """Keyword arguments of `repair` and `split`. Each is the flag of the same name."""

    wheel_dir: StrPath
    strip: Strip
    arch: ArchList | None
    drop_arch: ArchList | None
    allow_gpu_loss: bool
    keep_unreachable: bool
    exclude: str | Sequence[str]
    min_driver: int | str | None
    effort: Effort
    max_size: int | str | None
    require: ArchList | None
    debug_dir: StrPath | None
    remove_signature: bool
    ignore_checksums: bool
    auditwheel: bool
    auditwheel_args: str | Sequence[str]
    overrides: Sequence[Mapping[str, Any]]
    dry_run: bool
    jobs: int | None


class Override(NamedTuple):
    members: str
    values: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Options:
    wheel_dir: Path = Path("wheelhouse")
    in_place: bool = False
    strip: Strip = "debug"
    arch: tuple[Entry, ...] = ()
    drop_arch: tuple[Entry, ...] = ()
    allow_gpu_loss: bool = False
    keep_unreachable: bool = False
    exclude: tuple[str, ...] = ()
    min_driver: tuple[int, ...] = ()
    effort: Effort = "default"
    max_size: int | None = None
    require: tuple[Entry, ...] = ()
    allow_partial: bool = False
    against: Path | None = None
    debug_dir: Path | None = None
    remove_signature: bool = False
    ignore_checksums: bool = False
    auditwheel: bool = False
    auditwheel_args: tuple[str, ...] = ()
    naming: Naming = "local"
    variants: tuple[tuple[str, tuple[Entry, ...]], ...] = ()
    overrides: tuple[Override, ...] = ()
    kernels: bool = False
    dry_run: bool = False
    jobs: int | None = None
    given_up: frozenset[Target] = frozenset()  # chosen by the size budget, never by a user

    @property
    def allows_zstd(self) -> bool:
        return self.min_driver == (ZSTD_DRIVER,) or self.min_driver >= ZSTD_DRIVER_EXACT

    @property
    def encoding(self) -> Encoding:
        levels = LEVELS[self.effort]
        return Encoding(
            levels.lz4, levels.zstd, self.allows_zstd, self.strip != "none", self.effort == "fast"
        )

    @property
    def selects(self) -> bool:
        """Whether slices that some GPU would load are to go."""
        return bool(self.arch or self.drop_arch or self.given_up)

    def excludes(self, member: str) -> bool:
        return any(matches(member, pattern) for pattern in self.exclude)

    def for_member(self, member: str) -> Options:
        options = self
        for override in self.overrides:
            if matches(member, override.members):
                options = replace(options, **dict(override.values))
        return options


def matches(path: str, pattern: str) -> bool:
    return fnmatchcase(path, pattern) or fnmatchcase(path.rpartition("/")[2], pattern)


def parse_options(values: Mapping[str, Any]) -> Options:
    return Options(**_parse(values, _PARSERS))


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
    if key not in known:
        spelt = [name.replace("_", joiner) for name in known]
        close = difflib.get_close_matches(key.replace("_", joiner), spelt, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(spelt)}."
        raise InputError(f"unknown option {key.replace('_', joiner)!r}", hint=hint)


def _expect(value: Any, kinds: type | tuple[type, ...], wanted: str) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and kinds is not bool):
        raise InputError(f"expected {wanted}, not {value!r}")
    return value


def boolean(value: Any) -> bool:
    return bool(_expect(value, bool, "true or false"))


def path(value: Any) -> Path:
    return Path(_expect(value, (str, os.PathLike), "a path"))


def _one_of(choices: tuple[str, ...]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            raise InputError(f"expected one of {', '.join(choices)}, not {value!r}")
        return str(value)

    return parse


def _strings(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else _expect(value, (list, tuple), "a list")
    return tuple(_expect(item, str, "text") for item in items)


def _entries(value: Any) -> tuple[Entry, ...]:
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


def _jobs(value: Any) -> int:
    if _expect(value, int, "a number") < 1:
        raise InputError(f"expected 1 or more, not {value}")
    return int(value)


def _arguments(value: Any) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(value)) if isinstance(value, str) else _strings(value)
    except ValueError as error:
        raise InputError(f"{value!r} cannot be split into words: {error}") from error


def _variants(value: Any) -> tuple[tuple[str, tuple[Entry, ...]], ...]:
    _expect(value, Mapping, "a table of labels and their GPUs")
    for label, gpus in value.items():
        if not re.fullmatch(r"[0-9a-z]+([_.][0-9a-z]+)*", str(label)) or label == "null":
            raise InputError(
                f"{label!r} cannot be a label",
                hint="Use lower-case letters and digits, with _ or . between them; null is taken.",
            )
        if not _entries(gpus):
            raise InputError(f"{label} lists no GPU")
    return tuple((label, _entries(gpus)) for label, gpus in value.items())


def _overrides(value: Any) -> tuple[Override, ...]:
    overrides = []
    for table in _expect(value, (list, tuple), "a list of tables"):
        rest = dict(_expect(table, Mapping, "a table"))
        pattern = _expect(rest.pop("members", None), str, "a glob under the key members")
        overrides.append(Override(pattern, tuple(_parse(rest, MEMBER_KEYS).items())))
    return tuple(overrides)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("wheel_dir", "debug_dir", "against"), path),
    **dict.fromkeys(("arch", "drop_arch", "require"), _entries),
    **dict.fromkeys(("in_place", "allow_gpu_loss", "keep_unreachable", "allow_partial"), boolean),
    **dict.fromkeys(("remove_signature", "ignore_checksums"), boolean),
    **dict.fromkeys(("auditwheel", "kernels", "dry_run"), boolean),
    "strip": _one_of(STRIPS),
    "effort": _one_of(EFFORTS),
    "naming": _one_of(NAMINGS),
    "exclude": _strings,
    "min_driver": _driver,
    "max_size": parse_size,
    "auditwheel_args": _arguments,
    "variants": _variants,
    "overrides": _overrides,
    "jobs": _jobs,
}
OPTION_KEYS = tuple(_PARSERS)
