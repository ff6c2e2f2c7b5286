"""Read the [tool.wheelslim] table of a configuration file, and merge it with the flags.

An override is an entry of [[tool.wheelslim.overrides]]. It has a glob, and sets options only for
what the glob matches: either whole wheels, or files inside a wheel.
"""

from __future__ import annotations

import codecs
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wheelslim.errors import InputError, errors_about
from wheelslim.options.model import Display, Options, matches
from wheelslim.options.table import OPTION_KEYS, PATH_KEYS, RETIRED, parse_options
from wheelslim.options.values import is_retired_naming

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_OPPOSITES = {"quiet": "verbose", "verbose": "quiet", "json": "markdown", "markdown": "json"}
# The file's value for a key on the left is ignored unless the option on the right is set.
_PREREQUISITES = {"auditwheel_args": "auditwheel", "max_growth": "baseline"}


@dataclass(frozen=True)
class Config:
    """The options of one configuration file, as the TOML parser gave them."""

    # The main table. Its key "overrides" holds only the overrides for members.
    values: dict[str, Any] = field(default_factory=dict)
    # The overrides for wheels: a glob of file names, and the options that it sets.
    by_wheel: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    path: Path | None = None  # None if no file sets any option
    warnings: tuple[str, ...] = ()  # about settings of earlier releases, which are ignored

    def settings(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Merge the file's values with the flags. Where both set an option, the flag wins.

        A flag also cancels the opposite option in the file. For example, -v cancels `quiet = true`.
        """
        cancelled = {opposite for key, opposite in _OPPOSITES.items() if flags.get(key)}
        from_file = {key: value for key, value in self.values.items() if key not in cancelled}
        return {**from_file, **flags}

    def options(self, flags: Mapping[str, Any], wheel: Path | None = None) -> Options:
        """Return the parsed options for `wheel`, or for the whole command if `wheel` is None.

        Flags take precedence over overrides, and overrides over the rest of the file.
        """
        values = self.settings(flags)
        for pattern, override in self.by_wheel:
            if wheel and matches(wheel.name, pattern):
                values |= override
        values |= flags
        for key, prerequisite in _PREREQUISITES.items():
            if key not in flags and not values.get(prerequisite):
                values.pop(key, None)
        if values.get("html") == "":  # `--html "$PAGE"` with an empty variable means no page
            del values["html"]
        values["overrides"] = [
            {key: value for key, value in override.items() if key not in flags}
            for override in values.get("overrides", [])
        ]
        return parse_options({key: value for key, value in values.items() if key in OPTION_KEYS})


def load_config(given: str | None, uses_naming: bool = False) -> Config:
    """Load the file that --config names, or else ./pyproject.toml if it exists.

    `uses_naming` says that the command will act on the file's `naming` option. If so, the removed
    setting `naming = "extras"` is an error. If not, that setting only causes a warning.
    """
    path = Path(given or "pyproject.toml")
    if not path.is_file():
        if given is None:
            return Config()
        raise InputError("no such configuration file", wheel=given)
    with errors_about(path):
        table = _read_options_table(path, is_required=bool(given))
        values = _normalised(table, path.parent)
        warnings = _remove_retired_keys(values)
        if not uses_naming:
            warnings += _remove_retired_naming(values)
        config = _validated_config(values)
    return replace(config, path=path if table else None, warnings=warnings)


def _read_options_table(path: Path, is_required: bool) -> Any:
    """Return the [tool.wheelslim] table of a TOML file.

    If there is no such table, the result depends on the kind of file. For a project file such as
    pyproject.toml, return {}, or raise InputError if `is_required`. For any other file, return the
    whole document as the table of options.
    """
    document = _read_toml(path)
    tool = document.get("tool")
    if isinstance(tool, dict) and "wheelslim" in tool:
        return tool["wheelslim"]
    is_project_file = path.name == "pyproject.toml" or "project" in document or "tool" in document
    if not is_project_file:
        return document
    if is_required:
        raise InputError("the file has no [tool.wheelslim] table")
    return {}


def _read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file in UTF-8, or in UTF-16 with a byte order mark, with any line endings."""
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        message = f"the file is not UTF-8 text (see byte {error.start}); save it as UTF-8"
        raise InputError(message) from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"the file is not valid TOML: {error}") from error


def _normalised(table: Any, folder: Path) -> dict[str, Any]:
    """Return a copy of `table` with each - in a key changed to _, and with its paths resolved.

    A relative path is taken to be relative to `folder`.
    """
    if not isinstance(table, dict):
        raise InputError(f"expected a table of options, not {table!r}")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise InputError(
            "an option is set twice, because - and _ mean the same in a key "
            "(as in dry-run and dry_run); delete one of the two keys"
        )
    for key in PATH_KEYS:
        if isinstance(values.get(key), str):
            values[key] = str(folder / values[key])
    if "overrides" in values:
        if not isinstance(values["overrides"], list):
            raise InputError(
                "overrides must be an array of tables: start each with [[tool.wheelslim.overrides]]"
            )
        values["overrides"] = [_normalised(override, folder) for override in values["overrides"]]
    return values


def _all_tables(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [values, *values.get("overrides", [])]


def _remove_retired_keys(values: dict[str, Any]) -> tuple[str, ...]:
    """Delete the options that only earlier releases had, and return a warning about each."""
    warnings = []
    for key, explanation in RETIRED.items():
        outdated = [table for table in _all_tables(values) if key in table]
        for table in outdated:
            del table[key]
        if outdated:
            name = key.replace("_", "-")
            warnings.append(f"{name} is ignored, and can be deleted. {explanation}")
    return tuple(warnings)


def _remove_retired_naming(values: dict[str, Any]) -> tuple[str, ...]:
    """Delete each `naming = "extras"`, and return one warning if there was any."""
    outdated = [table for table in _all_tables(values) if is_retired_naming(table.get("naming"))]
    for table in outdated:
        del table["naming"]
    if not outdated:
        return ()
    return (
        'naming = "extras" is ignored, because that value has been removed. Delete the line. '
        "split then writes add-ons, and users can still install extras such as demo[sm90].",
    )


def _validated_config(values: dict[str, Any]) -> Config:
    """Return a Config of these values, or raise InputError if any of them is invalid."""
    if values.get("in_place") is True and "wheel_dir" in values:
        raise InputError("in-place and wheel-dir cannot be used together")
    by_wheel = []
    by_member = []
    for override in values.pop("overrides", []):
        if ("wheels" in override) == ("members" in override):
            raise InputError(
                'each override needs either wheels = "GLOB" or members = "GLOB", but not both'
            )
        if "members" in override:
            by_member.append(override)
        else:
            pattern = override.pop("wheels")
            _validate_wheel_override(pattern, override)
            by_wheel.append((pattern, override))
    config = Config({**values, "overrides": by_member}, by_wheel)
    parse_options(config.values)
    return config


def _validate_wheel_override(pattern: Any, override: Mapping[str, Any]) -> None:
    if not isinstance(pattern, str):
        raise InputError(f"wheels: expected a glob, not {pattern!r}")
    for key in override:
        if key in Display.__annotations__:
            raise InputError(f"{key} applies to the whole command, so an override cannot set it")
    parse_options(override)
