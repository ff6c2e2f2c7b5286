"""Parse the command line, with flags that are built from `options/table.py`.

The parsed result has only the flags that the user gave, so that a configuration file can set the
others.
"""

from __future__ import annotations

import argparse
import difflib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from wheelslim.errors import InputError
from wheelslim.options import values
from wheelslim.options.table import RETIRED, SECTIONS, SWITCH, Option


class _Command(NamedTuple):
    """The help texts of one command."""

    summary: str
    usage: str  # its positional arguments, as the usage line shows them
    inputs: str  # what those arguments may be


_ANY_INPUTS = "wheels, libraries, glob patterns, or folders such as environments"
_COMMANDS = {
    "repair": _Command(
        "make wheels smaller; by default no GPU and no driver is lost", "WHEEL...", _ANY_INPUTS
    ),
    "split": _Command(
        "move a release's GPU code into add-on wheels, one for each group of GPUs",
        "WHEEL...",
        "all the wheels of one release: files, glob patterns, or a folder of wheels",
    ),
    "show": _Command(
        "say which GPUs run a wheel or environment, and how to make it smaller",
        "WHEEL",
        "a wheel, a library, or a folder such as an environment",
    ),
    "diff": _Command(
        "show what grew or shrank between two builds, and how GPU support changed",
        "OLD NEW",
        "a wheel, a library or a folder",
    ),
    "check": _Command(
        "check the integrity, size and GPU support of wheels or an environment",
        "WHEEL...",
        _ANY_INPUTS,
    ),
}
_LISTS = """\
A LIST names GPUs or targets, in any letter case, separated by commas,
semicolons or (in quotes) spaces: A100, Hopper, 8.6, sm_90a, compute_90,
80-real, 90-virtual, 8.0+PTX, gfx942, MI300X. A bare 90 means sm_90 and
compute_90, as in CMake.

A SIZE is a number of bytes, a size such as 320MiB or 1.5GiB, or pypi for
PyPI's limit of 100 MiB. As on PyPI, MB means MiB."""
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
bad input; 3 failed verification, a system error such as a full disk, or a bug."""
_LEAST_SIMILARITY = 0.75  # between an unknown flag and the one that is suggested for it


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError on a mistake, instead of exiting."""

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
    """The parser of one command. It rejects an unknown argument, and suggests a similar flag."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            message = f"unrecognized arguments: {' '.join(unknown)}"
            raise InputError(message, hint=self._hint_for(unknown[0]))
        return parsed, unknown

    def _hint_for(self, argument: str) -> str:
        """Return the hint for the error about an unknown argument, such as "Did you mean ...?"."""
        see_help = f"See {self.prog} --help."
        flag = argument.partition("=")[0]
        if not flag.startswith("-"):
            return (
                "Name all the wheels together, with no flag between them, "
                f"and join a LIST with commas, as in A100,H100. {see_help}"
            )
        key = flag.lstrip("-").replace("-", "_")
        if key in RETIRED:
            return RETIRED[key]
        known = self._option_string_actions
        if similar := difflib.get_close_matches(flag, known, n=1, cutoff=_LEAST_SIMILARITY):
            return f"Did you mean {similar[0]}? {see_help}"
        return see_help


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line, with a subparser for each command."""
    parser = _Parser(
        prog="wheelslim",
        description="Make finished CUDA and ROCm wheels smaller, and prove what was kept.",
        epilog=f"{_EXAMPLES}\n\n{_EXIT_CODES}",
    )
    _add_version(parser)
    subparsers = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, parser_class=_CommandParser
    )
    for name, command in _COMMANDS.items():
        summary = command.summary
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_EXIT_CODES,
            usage=f"%(prog)s [options] {command.usage}",
        )
        _add_inputs(subparser, name)
        _add_options(subparser, name)
    return parser


def _add_inputs(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the positional arguments of a command to its parser."""
    inputs = _COMMANDS[command].inputs
    if command == "diff":
        parser.add_argument("old", metavar="OLD", help=f"the earlier build: {inputs}")
        parser.add_argument("new", metavar="NEW", help="the later build, to compare with OLD")
    else:
        count = 1 if command == "show" else "+"
        parser.add_argument("wheels", nargs=count, metavar="WHEEL", help=inputs)


def _add_options(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the flags of a command to its parser, under the headings that --help shows."""
    sections = [section for section in SECTIONS if command in section.commands]
    titles = dict.fromkeys(section.title for section in sections)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for section in sections:
        for option in section.options:
            _add_option(groups[section.title], option)
            if option.kind.metavar == "LIST":
                parser.epilog = f"{_LISTS}\n\n{_EXIT_CODES}"
    groups["general"].add_argument(
        "--config", metavar="FILE", help="read options from this file (default: ./pyproject.toml)"
    )
    _add_version(groups["general"])


def _add_option(group: argparse._ActionsContainer, option: Option) -> None:
    kind = option.kind
    name = option.key.replace("_", "-")
    flags = option.flags or (f"--{name}",)
    settings: dict[str, Any]
    if kind is SWITCH:
        settings = {"action": "count" if option.key == "verbose" else "store_true"}
    elif kind.choices:
        settings = {"type": str.lower, "choices": kind.choices}
    else:
        settings = {
            "action": "append" if kind.repeats else "store",
            "type": int if kind.parse is values.count else str,
            "metavar": kind.metavar,
        }
    group.add_argument(*flags, dest=option.key, help=option.help, **settings)
    if kind is SWITCH:
        # Every switch has an opposite, so that a flag can undo a configuration file.
        group.add_argument(
            f"--no-{name}", dest=option.key, action="store_false", help=argparse.SUPPRESS
        )


class _PrintVersion(argparse.Action):
    """The action of --version. It looks the version up only when asked, since that is slow."""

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
    """Return the command, its inputs, and the value of each flag that was given, by option key.

    -vv sets both "verbose" and "shows_log". Bad usage raises InputError.
    """
    flags = vars(build_parser().parse_args(_attach_auditwheel_args(argv)))
    if flags.get("in_place") and "wheel_dir" in flags:
        raise InputError("-w and --in-place cannot be used together")
    if flags.get("json") and flags.get("markdown"):
        raise InputError("--json and --markdown cannot be used together")
    if "verbose" in flags:
        times_given = flags["verbose"]
        flags["verbose"] = times_given >= 1
        flags["shows_log"] = times_given >= 2
    if "wheel_dir" in flags:
        flags["in_place"] = False  # -w overrules `in-place = true` in a configuration file
    if "variants" in flags:
        flags["variants"] = _variants_by_label(flags["variants"])
    return flags


def _attach_auditwheel_args(argv: Sequence[str]) -> list[str]:
    """Return `argv` with each `--auditwheel-args X` rewritten as `--auditwheel-args=X`.

    X starts with a dash, so argparse would otherwise take it for a flag.
    """
    words = list(argv)
    while "--auditwheel-args" in words[:-1]:
        index = words.index("--auditwheel-args")
        value = words.pop(index + 1)
        words[index] = f"--auditwheel-args={value}"
    return words


def _variants_by_label(arguments: Sequence[str]) -> dict[str, str]:
    """Turn the values of --variant, such as "sm90=H100", into {"sm90": "H100"}."""
    variants = {}
    for argument in arguments:
        label, equals_sign, gpus = argument.partition("=")
        if not equals_sign or label in variants:
            raise InputError(
                "each --variant needs the form LABEL=LIST, such as sm90=H100, "
                "and no label may be used twice"
            )
        variants[label] = gpus
    return variants
