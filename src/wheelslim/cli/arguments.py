"""Flags. One that is not given is absent from the result, so a configuration file can fill it."""

from __future__ import annotations

import argparse
import difflib
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from wheelslim.errors import InputError
from wheelslim.options import values
from wheelslim.options.table import RETIRED, SECTIONS, SWITCH, Option

_COMMANDS = {
    "repair": ("slim wheels; by default no GPU and no driver is lost", "WHEEL..."),
    "split": ("move a release's GPU code into an add-on for each group of GPUs", "WHEEL..."),
    "show": ("say which GPUs run a wheel or environment, and how to slim it", "WHEEL"),
    "diff": ("show what grew or shrank, and which GPUs are served differently", "OLD NEW"),
    "check": ("test wheels or an environment, and write nothing", "WHEEL..."),
}
_LISTS = """\
A LIST names GPUs or targets, in any letter case, separated by commas,
semicolons or (in quotes) spaces: A100, Hopper, 8.6, sm_90a, compute_90,
80-real, 90-virtual, 8.0+PTX, gfx942, MI300X. A bare 90 means sm_90 and
compute_90, as in CMake."""
_EXAMPLES = """\
examples:
  wheelslim show dist/demo-1.0-*.whl
  wheelslim repair dist/*.whl --max-size pypi
  wheelslim split dist/*.whl --max-size pypi
  wheelslim check wheelhouse/*.whl --require A100,H100
  wheelslim check /opt/venv --require H100    # which package blocks this GPU?
  wheelslim repair --in-place --arch H100 /opt/venv"""
_EXIT_CODES = """\
Exit status: 0 success; 1 a requirement or a check is not met; 2 bad usage or
bad input; 3 verification or the machine failed."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(
            **settings,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would break when a flag is added
        )

    def error(self, message: str) -> NoReturn:
        hint = f"See {self.prog} --help."
        if message.startswith("argument --strip"):  # auditwheel's --strip takes no value
            hint = f"Debug info is stripped by default. {hint}"
        raise InputError(message, hint=hint)


class _CommandParser(_Parser):
    """Refuses unknown words itself, since only it knows the command's flags."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        parsed, unknown = super().parse_known_args(args, namespace)
        if not unknown:
            return parsed, unknown
        hint, word = f"See {self.prog} --help.", unknown[0].partition("=")[0]
        if not word.startswith("-"):
            hint = f"Keep the wheels together, and join a LIST with commas. {hint}"
        elif change := RETIRED.get(word.lstrip("-").replace("-", "_")):
            hint = change
        elif close := difflib.get_close_matches(word, self._option_string_actions, 1, 0.75):
            hint = f"Did you mean {close[0]}? {hint}"
        raise InputError(f"unrecognized arguments: {' '.join(unknown)}", hint=hint)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="wheelslim",
        description="Make finished CUDA and ROCm wheels smaller, and prove what was kept.",
        epilog=f"{_EXAMPLES}\n\n{_EXIT_CODES}",
    )
    _add_version(parser)
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, parser_class=_CommandParser
    )

    for name, (summary, inputs) in _COMMANDS.items():
        sections = [section for section in SECTIONS if name in section.commands]
        has_lists = any(o.kind.metavar == "LIST" for section in sections for o in section.options)
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"{_LISTS}\n\n{_EXIT_CODES}" if has_lists else _EXIT_CODES,
            usage=f"%(prog)s [options] {inputs}",
        )
        _add_inputs(command, name, inputs)
        groups = {section.title: command.add_argument_group(section.title) for section in sections}
        for section in sections:
            for option in section.options:
                _add_option(groups[section.title], option)
        groups["general"].add_argument(
            "--config", metavar="FILE", help="read options here (default: ./pyproject.toml)"
        )
        _add_version(groups["general"])
    return parser


def _add_inputs(command: argparse.ArgumentParser, name: str, inputs: str) -> None:
    if inputs == "OLD NEW":
        command.add_argument("old", metavar="OLD", help="a wheel, a library or a folder")
        command.add_argument("new", metavar="NEW", help="the one to compare with it")
    elif inputs == "WHEEL":
        command.add_argument(
            "wheels",
            nargs=1,
            metavar=inputs,
            help="a wheel, a library, or a folder such as an environment",
        )
    elif name == "split":
        text = "all the wheels of one release: files, patterns, or a folder of wheels"
        command.add_argument("wheels", nargs="+", metavar="WHEEL", help=text)
    else:
        text = "wheels, libraries, patterns, or folders such as environments"
        command.add_argument("wheels", nargs="+", metavar="WHEEL", help=text)


def _add_option(group: argparse._ActionsContainer, option: Option) -> None:
    key, kind, name = option.key, option.kind, option.key.replace("_", "-")
    add = partial(group.add_argument, *(option.flags or [f"--{name}"]), dest=key, help=option.help)
    if kind is SWITCH:
        add(action="count" if key == "verbose" else "store_true")
        # Every switch has an opposite, so that a flag can undo a configuration file.
        group.add_argument(f"--no-{name}", dest=key, action="store_false", help=argparse.SUPPRESS)
    elif kind.choices:
        add(type=str.lower, choices=kind.choices)
    else:
        convert = int if kind.parse is values.count else str
        add(action="append" if kind.repeats else "store", type=convert, metavar=kind.metavar)


class _PrintVersion(argparse.Action):
    """argparse's own action wants the version in advance, and looking it up is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        sys.stdout.write(f"wheelslim {version('wheelslim')}\n")
        parser.exit()


def _add_version(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--version",
        action=_PrintVersion,
        nargs=0,
        default=argparse.SUPPRESS,
        help="print the version",
    )


def parse_arguments(argv: Sequence[str]) -> dict[str, Any]:
    # The value of --auditwheel-args starts with a dash, which argparse would take for a flag.
    words = list(argv)
    while "--auditwheel-args" in words[:-1]:
        at = words.index("--auditwheel-args")
        words[at : at + 2] = [f"--auditwheel-args={words[at + 1]}"]
    flags = vars(build_parser().parse_args(words))
    if flags.get("in_place") and "wheel_dir" in flags:
        raise InputError("-w and --in-place cannot be used together")
    if flags.get("json") and flags.get("markdown"):
        raise InputError("--json and --markdown cannot be used together")
    if "verbose" in flags:
        flags["shows_log"] = flags["verbose"] >= 2
        flags["verbose"] = flags["verbose"] >= 1
    if "wheel_dir" in flags:
        flags["in_place"] = False
    if "variants" in flags:
        pairs = [text.partition("=") for text in flags["variants"]]
        flags["variants"] = {label: gpus for label, _, gpus in pairs}
        if len(flags["variants"]) < len(pairs) or not all(equals for _, equals, _ in pairs):
            raise InputError("each --variant needs the form LABEL=LIST, and a label of its own")
    return flags
