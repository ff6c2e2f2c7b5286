"""Every option, once. Flags, configuration keys and the API's keywords all come from this table.

A row's value goes to each field of the same name in `options.model`.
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
_SIZE = "320MiB, 1.5GiB, bytes, or pypi for 100 MiB; MB means MiB"
WRITERS = ("repair", "split")


class Kind(NamedTuple):
    """A kind of value."""

    parse: Callable[[Any], Any]
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    repeats: bool = False  # the flag may be given several times


class Option(NamedTuple):
    """One option. `drop_arch` is the keyword, `drop-arch` in a file, and the flag `--drop-arch`."""

    key: str
    kind: Kind
    help: str
    flags: tuple[str, ...] = ()  # where they do not follow from the key
    per_member: bool = False  # an override may set it for some members


class Section(NamedTuple):
    """Options that these commands take, under one heading of --help."""

    title: str
    commands: tuple[str, ...]
    options: tuple[Option, ...]


def _choice(literal: Any) -> Kind:
    return Kind(values.one_of(get_args(literal)), choices=get_args(literal))


SWITCH = Kind(values.boolean)
_FOLDER, _FILE = Kind(values.path, "DIR"), Kind(values.path, "FILE")
_GPUS, _GLOBS = Kind(values.gpu_list, "LIST", repeats=True), Kind(values.strings, "GLOB", (), True)
_BYTES, _NAME = Kind(parse_size, "SIZE"), Kind(values.name, "NAME")
_ALLOW_PARTIAL = Option(
    "allow_partial", SWITCH, "accept gaps on a required GPU, but not a package with no code for it"
)

SECTIONS = (
    Section("variants", ("split",), (
        Option("variants", Kind(values.variants, "LABEL=LIST", repeats=True),
               "a group, such as sm90=H100; repeatable (default: one for each major architecture)",
               flags=("--variant",)),
        Option("naming", Kind(values.naming, "{" + ",".join(get_args(Naming)) + "}"),
               "addons: demo[sm90], for PyPI (default); local: 1.0+sm90; name: demo-sm90; "
               "variant: PEP 825, experimental"),
        Option("default_gpus", Kind(values.default_gpus, "all|none|LIST", repeats=True),
               "addons: whose code a plain install brings (default: all)"),
        Option("extra_prefix", Kind(values.name, "WORD"), "addons: call the extras WORD-sm90"),
        Option("device_name", _NAME, "how the new projects' names start (default: NAME-device)"),
        Option("device_max_size", _BYTES, "the new projects' limit (default: --max-size)"),
    )),
    Section("output", ("repair",), (
        Option("in_place", SWITCH, "overwrite each input; needed for a folder"),
    )),
    Section("output", WRITERS, (
        Option("wheel_dir", _FOLDER, "the folder (default: wheelhouse)", ("-w", "--wheel-dir")),
        Option("dry_run", SWITCH, "do and verify everything, but write nothing"),
        Option("debug_dir", _FOLDER, "save stripped host debug info for gdb"),
    )),
    Section("what to keep", WRITERS, (
        Option("arch", _GPUS, "keep only what these GPUs load", per_member=True),
        Option("drop_arch", _GPUS, "remove these targets, unless a GPU would stop running",
               per_member=True),
        Option("allow_gpu_loss", SWITCH, "let --drop-arch stop GPUs from running"),
        Option("keep_unreachable", SWITCH, "keep slices that no GPU would load", per_member=True),
        Option("strip", _choice(Strip), "debug: debug info (default); all: static symbols too",
               per_member=True),
        Option("exclude", _GLOBS, "leave these members alone; repeatable"),
        Option("remove", _GLOBS, "leave these members out; repeatable"),
        Option("remove_signature", SWITCH, "edit signed Windows libraries, which unsigns them",
               per_member=True),
        Option("ignore_checksums", SWITCH, "edit libraries whose checksum the wheel holds",
               per_member=True),
    )),
    Section("size", WRITERS, (
        Option("min_driver", Kind(values.driver, "VERSION"), "550 or more allows zstd everywhere"),
        Option("effort", _choice(Effort), "how hard to compress; max is slow"),
        Option("cache_dir", _FOLDER, "keep encoded slices for later runs"),
        Option("max_size", _BYTES, f"meet this limit, dropping no GPU, or fail: {_SIZE}"),
        Option("require", _GPUS, "fail unless these GPUs run the result"),
        _ALLOW_PARTIAL,
    )),
    Section("auditwheel", WRITERS, (
        Option("auditwheel", SWITCH, "run auditwheel repair first"),
        Option("auditwheel_args", Kind(values.arguments, "ARGS"),
               "its options, as one quoted string"),
    )),
    Section("report", ("show",), (
        Option("kernels", SWITCH, "list the largest kernels, templates and duplicates instead"),
        Option("html", _FILE, "also write a page with a treemap"),
    )),
    Section("report", ("diff",), (
        Option("markdown", SWITCH, "write Markdown, for a pull request or a job summary"),
    )),
    Section("demands", ("check",), (
        Option("max_size", _BYTES, f"fail above this size: {_SIZE}"),
        Option("require", _GPUS,
               "fail unless these GPUs run it, natively or by JIT; names what blocks them"),
        _ALLOW_PARTIAL,
        Option("against", Kind(values.path, "ORIGINAL"),
               "fail if a GPU is served worse, a newer driver is needed, or a slice is lost"),
        Option("baseline", Kind(values.path, "PATH"),
               "an earlier build; fail if a GPU is served worse or needs a newer driver"),
        Option("max_growth", Kind(values.growth, "AMOUNT"),
               "fail if it grew more since then: 5%%, or a size"),
    )),
    Section("general", (*WRITERS, "show", "diff", "check"), (
        Option("json", SWITCH, "write one JSON document to standard output"),
        Option("quiet", SWITCH, "print only warnings and errors", ("-q", "--quiet")),
        Option("verbose", SWITCH, "print more detail; -vv adds a debug log", ("-v", "--verbose")),
        Option("jobs", Kind(values.count, "N"), "workers (default: all cores)", ("-j", "--jobs")),
    )),
)  # fmt: skip
# Options of earlier releases, with what changed. A configuration file that has one still loads.
RETIRED = {
    "keep_twins": "Every GPU now keeps code of the same capability, so no option is needed.",
    "cpu_extra": "It belonged to the naming extras, which is no longer written.",
}
_BY_KEY = {option.key: option for section in SECTIONS for option in section.options}
OPTION_KEYS = (*_BY_KEY, "overrides")
MEMBER_KEYS = tuple(key for key, option in _BY_KEY.items() if option.per_member)
PATH_KEYS = tuple(key for key, option in _BY_KEY.items() if option.kind.parse is values.path)


def keywords_of(command: str) -> list[str]:
    """The keywords of one of the API's functions. It prints nothing, so some options are none."""
    keys = (option.key for s in SECTIONS if command in s.commands for option in s.options)
    return [*(key for key in keys if key not in model.Display.__annotations__), "overrides"]


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check the values, which go by their keys, and sort them into groups."""
    parsed = _parse(given, OPTION_KEYS)

    def group(kind: type[OptionsClass], **parts: Any) -> OptionsClass:
        return kind(**parts, **{k: v for k, v in parsed.items() if k in kind.__annotations__})

    return group(
        Options,
        input=group(model.InputOptions),
        slimming=group(model.SlimmingOptions, defaults=group(model.LibraryOptions)),
        output=group(model.OutputOptions),
        split=group(model.SplitOptions),
        check=group(model.CheckOptions),
        display=group(model.Display),
    )


def _parse(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    parsed = {}
    for key, value in given.items():
        check_key(key, known)
        try:
            if value is not None:
                parsed[key] = (_overrides if key == "overrides" else _BY_KEY[key].kind.parse)(value)
        except InputError as error:
            error.message = f"{key.replace('_', '-')}: {error.message}"
            raise
    return parsed


def _overrides(value: Any) -> tuple[Override, ...]:
    overrides = []
    for table in values.expect(value, (list, tuple), "a list of tables"):
        rest = dict(values.expect(table, Mapping, "a table"))
        pattern = values.expect(rest.pop("members", None), str, "a glob under the key members")
        overrides.append(Override(pattern, tuple(_parse(rest, MEMBER_KEYS).items())))
    return tuple(overrides)


def check_key(key: str, known: Collection[str], joiner: str = "-") -> None:
    """Refuse an unknown option, and suggest the nearest one, spelt with `joiner`."""
    if key not in known:
        spelt = [name.replace("_", joiner) for name in known]
        close = difflib.get_close_matches(key.replace("_", joiner), spelt, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(spelt)}."
        message = f"unknown option {key.replace('_', joiner)!r}"
        raise InputError(message, hint=RETIRED.get(key, hint))
