"""[tool.wheelslim], and how it combines with flags."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wheelslim.errors import InputError, concerning
from wheelslim.options.model import Display, Options, matches
from wheelslim.options.table import OPTION_KEYS, PATH_KEYS, RETIRED, parse_options
from wheelslim.options.values import is_retired_naming

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_OPPOSITES = {"quiet": "verbose", "verbose": "quiet", "json": "markdown", "markdown": "json"}


@dataclass(frozen=True)
class Config:
    values: dict[str, Any] = field(default_factory=dict)
    by_wheel: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    path: Path | None = None
    notices: tuple[str, ...] = ()  # what became of each retired key that the file has

    def settings(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """A flag also wins over its opposite in the file."""
        beaten = {other for key, other in _OPPOSITES.items() if flags.get(key)}
        return {**{k: v for k, v in self.values.items() if k not in beaten}, **flags}

    def options(self, flags: Mapping[str, Any], wheel: Path | None = None) -> Options:
        """Flags win over overrides, and overrides over the rest of the file."""
        values = {key: value for key, value in self.settings(flags).items() if key in self.values}
        for pattern, override in self.by_wheel:
            if wheel and matches(wheel.name, pattern):
                values |= override
        if not {**values, **flags}.get("auditwheel"):
            values.pop("auditwheel_args", None)  # they are for the runs that use auditwheel
        if not {**values, **flags}.get("baseline"):
            values.pop("max_growth", None)  # likewise
        if {**values, **flags}.get("html") == "":  # as an empty variable of a shell gives it
            flags = {**flags, "html": None}
        values["overrides"] = [
            {key: value for key, value in table.items() if key not in flags}
            for table in values.get("overrides", [])
        ]
        return parse_options({k: v for k, v in {**values, **flags}.items() if k in OPTION_KEYS})


def load_config(given: str | None, uses_naming: bool = False) -> Config:
    path = Path(given or "pyproject.toml")
    if not path.is_file():
        if given is None:
            return Config()
        raise InputError("no such configuration file", wheel=given)
    with concerning(path):
        document = _read(path)
        tool = document.get("tool")
        table = tool.get("wheelslim") if isinstance(tool, dict) else None
        if table is None:
            # A file of its own may leave the table's name out.
            is_project = path.name == "pyproject.toml" or {"project", "tool"} & document.keys()
            if is_project and given:
                raise InputError("it has no [tool.wheelslim] table")
            table = {} if is_project else document
        values = _normalised(table, path.parent)
        notices = _remove_retired_keys(values)
        if not uses_naming:
            notices += _remove_retired_naming(values)
        return replace(_checked(values), path=path if table else None, notices=notices)


def _read(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise InputError(f"it is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"it is not valid TOML: {error}") from error


def _normalised(table: Any, folder: Path) -> dict[str, Any]:
    """Keys may use - or _, and paths start at the file's folder."""
    if not isinstance(table, dict):
        raise InputError(f"expected a table of options, not {table!r}")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise InputError("an option is set twice, once with - and once with _")
    for key in PATH_KEYS:
        if isinstance(values.get(key), str):
            values[key] = str(folder / values[key])
    if "overrides" in values:
        if not isinstance(values["overrides"], list):
            raise InputError("overrides is a list of tables: write [[tool.wheelslim.overrides]]")
        values["overrides"] = [_normalised(override, folder) for override in values["overrides"]]
    return values


def _remove_retired_keys(values: dict[str, Any]) -> tuple[str, ...]:
    """Take retired keys out of the table and its overrides, and return a line about each."""
    notices = []
    for key, change in RETIRED.items():
        tables = [table for table in (values, *values.get("overrides", [])) if key in table]
        for table in tables:
            del table[key]
        if tables:
            notices.append(f"{key.replace('_', '-')} is ignored, and can be deleted. {change}")
    return tuple(notices)


def _remove_retired_naming(values: dict[str, Any]) -> tuple[str, ...]:
    """Delete `naming = "extras"` from the table and its overrides, and return a warning if any."""
    tables = [values, *values.get("overrides", [])]
    outdated = [table for table in tables if is_retired_naming(table.get("naming"))]
    for table in outdated:
        del table["naming"]
    if not outdated:
        return ()
    return (
        'naming = "extras" is ignored, because split no longer writes such wheels. '
        "Delete the line to get add-ons, which keep the extras such as demo[sm90].",
    )


def _checked(values: dict[str, Any]) -> Config:
    if values.get("in_place") is True and "wheel_dir" in values:
        raise InputError("in-place and wheel-dir cannot be used together")
    by_wheel, by_member = [], []
    for table in values.pop("overrides", []):
        if ("wheels" in table) == ("members" in table):
            raise InputError("each override needs a glob under either wheels or members")
        if "members" in table:
            by_member.append(table)
        elif isinstance(pattern := table.pop("wheels"), str):
            for key in table.keys() & Display.__annotations__:
                raise InputError(f"{key} holds for the whole command, and not for some wheels")
            parse_options(table)
            by_wheel.append((pattern, table))
        else:
            raise InputError(f"wheels: expected a glob, not {pattern!r}")
    config = Config({**values, "overrides": by_member}, by_wheel)
    parse_options(config.values)
    return config
