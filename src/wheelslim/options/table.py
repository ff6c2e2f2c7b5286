"""The table of all options. Flags, configuration keys and the API's keywords all come from it.

`parse_options` copies each option's value into the dataclasses of `options.model`, wherever a field
has the same name as the option.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar, get_args

from wheelslim.errors import InputError
from wheelslim.options import model, values
from wheelslim.options.model import Effort, Naming, Options, Override, Strip
from wheelslim.support.sizes import parse_size

OptionsClass = TypeVar("OptionsClass")
WRITING_COMMANDS = ("repair", "split")


class Kind(NamedTuple):
    """The type of an option's value: how it is parsed, and how --help shows it."""

    parse: Callable[[Any], Any]
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    repeats: bool = False  # the flag may be given several times


class Option(NamedTuple):
    """One option. The key `drop_arch` is `drop-arch` in a file, and `--drop-arch` as a flag."""

    key: str
    kind: Kind
    help: str
    flags: tuple[str, ...] = ()  # the flag's spellings, if they differ from the key
    per_member: bool = False  # an override may set the option for only some files of a wheel


class Section(NamedTuple):
    """The options under one heading of --help, and the commands that take them."""

    title: str
    commands: tuple[str, ...]
    options: tuple[Option, ...]


def _choice(literal: Any) -> Kind:
    """Return the Kind whose values are those of a `Literal` type."""
    return Kind(values.one_of(get_args(literal)), choices=get_args(literal))


SWITCH = Kind(values.boolean)
_FOLDER = Kind(values.path, "DIR")
_FILE = Kind(values.path, "FILE")
_GPUS = Kind(values.gpu_list, "LIST", repeats=True)
_GLOBS = Kind(values.strings, "GLOB", repeats=True)
_SIZE = Kind(parse_size, "SIZE")
_ALLOW_PARTIAL = Option(
    "allow_partial", SWITCH, "let --require accept a GPU that can run only part of the GPU code"
)

SECTIONS = (
    Section("how to split", ("split",), (
        Option("variants", Kind(values.variants, "LABEL=LIST", repeats=True),
               "define a group of GPUs, such as sm90=H100; repeatable "
               "(default: one group for each major architecture)",
               flags=("--variant",)),
        Option("naming", Kind(values.naming, "{" + ",".join(get_args(Naming)) + "}"),
               "'addons' (the default) writes add-ons for PyPI, which users install as demo[sm90]. "
               "The other values write a complete wheel for each group of GPUs: "
               "'local' gives it a version like 1.0+sm90, 'name' a project name like demo-sm90, "
               "and 'variant' follows PEP 825 (experimental)"),
        Option("default_gpus", Kind(values.default_gpus, "all|none|LIST", repeats=True),
               "the GPUs whose add-ons are installed when a user names no extra (default: all)"),
        Option("extra_prefix", Kind(values.name, "WORD"),
               "name the add-ons' extras like demo[WORD-sm90] instead of demo[sm90]"),
        Option("device_name", Kind(values.name, "NAME"),
               "the prefix of the new projects' names (default: PROJECT-device)"),
        Option("device_max_size", _SIZE,
               "the size limit for the new projects' wheels (default: same as --max-size)"),
    )),
    Section("output", ("repair",), (
        Option("in_place", SWITCH, "overwrite each input; required for an environment"),
    )),
    Section("output", WRITING_COMMANDS, (
        Option("wheel_dir", _FOLDER, "write the results to this folder (default: wheelhouse)",
               flags=("-w", "--wheel-dir")),
        Option("dry_run", SWITCH, "build and verify the results, but do not keep them"),
        Option("debug_dir", _FOLDER, "save the stripped host debug info in this folder, for gdb"),
    )),
    Section("what to keep", WRITING_COMMANDS, (
        Option("arch", _GPUS, "keep only the code that these GPUs load", per_member=True),
        Option("drop_arch", _GPUS,
               "remove the code for these targets; fail if a GPU would stop running",
               per_member=True),
        Option("allow_gpu_loss", SWITCH,
               "let --drop-arch remove code even if a GPU then stops running"),
        Option("keep_unreachable", SWITCH, "keep GPU code that no GPU would ever load",
               per_member=True),
        Option("strip", _choice(Strip),
               "'debug' (the default) removes debug info; 'all' also removes static symbols",
               per_member=True),
        Option("exclude", _GLOBS, "keep the matching files unchanged; repeatable"),
        Option("remove", _GLOBS, "delete the matching files from the result; repeatable"),
        Option("remove_signature", SWITCH,
               "edit signed Windows libraries too, which removes their signatures",
               per_member=True),
        Option("ignore_checksums", SWITCH,
               "edit a library even if another file records the library's checksum",
               per_member=True),
    )),
    Section("size", WRITING_COMMANDS, (
        Option("min_driver", Kind(values.driver, "VERSION"),
               "the oldest NVIDIA driver to support; 550 or newer allows zstd, which is smaller"),
        Option("effort", _choice(Effort), "how hard to compress; max is slow"),
        Option("cache_dir", _FOLDER, "keep compressed data in this folder, to speed up later runs"),
        Option("max_size", _SIZE, "fit within this size without dropping a GPU, or else fail"),
        Option("require", _GPUS, "fail unless these GPUs can run the result"),
        _ALLOW_PARTIAL,
    )),
    Section("auditwheel", WRITING_COMMANDS, (
        Option("auditwheel", SWITCH, "run auditwheel repair on each wheel first"),
        Option("auditwheel_args", Kind(values.arguments, "ARGS"),
               "options for auditwheel repair, as one quoted string"),
    )),
    Section("report", ("show",), (
        Option("kernels", SWITCH,
               "list the largest kernels, templates and duplicates, instead of the usual report"),
        Option("html", _FILE, "also write the report as an HTML page, with a treemap of sizes"),
    )),
    Section("report", ("diff",), (
        Option("markdown", SWITCH, "print Markdown, for a pull request or a job summary"),
    )),
    Section("requirements", ("check",), (
        Option("max_size", _SIZE, "fail if the input is larger than this"),
        Option("require", _GPUS, "fail unless these GPUs can run the input, natively or by JIT"),
        _ALLOW_PARTIAL,
        Option("against", Kind(values.path, "ORIGINAL"),
               "compare with the original, from before slimming; "
               "fail if a GPU lost code that it used to load, or needs a newer driver"),
        Option("baseline", Kind(values.path, "PATH"),
               "compare with an earlier build; fail if a GPU now runs less of the code, "
               "falls back to an older cubin or PTX, or needs a newer driver"),
        Option("max_growth", Kind(values.growth, "AMOUNT"),
               "fail if the input grew by more than this since --baseline, such as 5%% or 2MiB"),
    )),
    Section("general", (*WRITING_COMMANDS, "show", "diff", "check"), (
        Option("json", SWITCH, "print one JSON document instead of the text report"),
        Option("quiet", SWITCH, "print only warnings and errors", flags=("-q", "--quiet")),
        Option("verbose", SWITCH, "print more detail; -vv also prints a debug log",
               flags=("-v", "--verbose")),
        Option("jobs", Kind(values.count, "N"),
               "run at most N workers at a time (default: one for each core)",
               flags=("-j", "--jobs")),
    )),
)  # fmt: skip
# Options of earlier releases, with what changed. A configuration file that has one still loads.
RETIRED = {
    "keep_twins": "The option is no longer needed: "
    "wheelslim now drops a duplicate cubin only if one of the same capability stays.",
    "cpu_extra": "The option belonged to --naming extras, which has been removed.",
}
_BY_KEY = {option.key: option for section in SECTIONS for option in section.options}
OPTION_KEYS = (*_BY_KEY, "overrides")
MEMBER_KEYS = tuple(key for key, option in _BY_KEY.items() if option.per_member)
PATH_KEYS = tuple(key for key, option in _BY_KEY.items() if option.kind.parse is values.path)


def keywords_of(command: str) -> list[str]:
    """Return the keyword arguments that the API's function for `command` accepts.

    Display options are left out, because the API prints nothing.
    """
    keys = []
    for section in SECTIONS:
        if command in section.commands:
            keys += [option.key for option in section.options]
    keys.append("overrides")
    return [key for key in keys if key not in model.Display.__annotations__]


def parse_options(given: Mapping[str, Any]) -> Options:
    """Turn raw values, keyed by option, into `Options`. Raise InputError if any is invalid."""
    parsed = _parse(given, OPTION_KEYS)

    def build(group: type[OptionsClass], **subgroups: Any) -> OptionsClass:
        fields = {key: value for key, value in parsed.items() if key in group.__annotations__}
        return group(**subgroups, **fields)

    return build(
        Options,
        input=build(model.InputOptions),
        slimming=build(model.SlimmingOptions, defaults=build(model.LibraryOptions)),
        output=build(model.OutputOptions),
        split=build(model.SplitOptions),
        check=build(model.CheckOptions),
        display=build(model.Display),
    )


def _parse(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return the parsed value of each option in `given`. Skip None values, which mean "unset"."""
    parsed = {}
    for key, value in given.items():
        check_key(key, known)
        if value is None:
            continue
        parse = _parse_overrides if key == "overrides" else _BY_KEY[key].kind.parse
        try:
            parsed[key] = parse(value)
        except InputError as error:
            error.message = f"{key.replace('_', '-')}: {error.message}"
            raise
    return parsed


def _parse_overrides(value: Any) -> tuple[Override, ...]:
    overrides = []
    for table in values.expect(value, (list, tuple), "a list of tables"):
        options = dict(values.expect(table, Mapping, "a table"))
        pattern = values.expect(options.pop("members", None), str, "a glob as its 'members' key")
        parsed = _parse(options, MEMBER_KEYS)
        overrides.append(Override(pattern, tuple(parsed.items())))
    return tuple(overrides)


def check_key(key: str, known: Collection[str], separator: str = "-") -> None:
    """Raise InputError, with a suggestion, unless `key` is one of the `known` options.

    `separator` sets how the message spells an option: "-" gives drop-arch, and "_" gives drop_arch.
    """
    if key in known:
        return
    name = key.replace("_", separator)
    known_names = [other.replace("_", separator) for other in known]
    if key in RETIRED:
        hint = RETIRED[key]
    elif similar := difflib.get_close_matches(name, known_names, n=1):
        hint = f"Did you mean {similar[0]}?"
    else:
        hint = f"The options are {', '.join(known_names)}."
    raise InputError(f"unknown option {name!r}", hint=hint)
