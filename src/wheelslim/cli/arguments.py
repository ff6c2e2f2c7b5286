"""Flags. One that is not given is absent from the result, so a configuration file can fill it."""

from __future__ import annotations

import argparse
import difflib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, get_args

from wheelslim.errors import InputError
from wheelslim.options.model import Effort, Naming, Strip

_LISTS = """\
A LIST names GPUs or targets, in any letter case, separated by commas,
semicolons or (in quotes) spaces: A100, Hopper, 8.6, sm_90a, compute_90,
80-real, 90-virtual, 8.0+PTX, gfx942, MI300X. A bare 90 means sm_90 and
compute_90, as in CMake."""
_EXAMPLES = """\
examples:
  wheelslim show dist/demo-1.0-*.whl
  wheelslim repair dist/*.whl --max-size pypi
  wheelslim check wheelhouse/*.whl --require A100,H100"""
_EXIT_CODES = """\
Exit status: 0 success; 1 a requirement or a check is not met; 2 bad usage or
bad input; 3 verification or the machine failed."""
_SIZE = "320MiB, 1.5GiB, bytes, or pypi for 100 MiB; MB means MiB"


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

    def command(name: str, summary: str, lists: bool = True) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        epilog = f"{_LISTS}\n\n{_EXIT_CODES}" if lists else _EXIT_CODES
        usage = {"show": "WHEEL", "diff": "OLD NEW"}.get(name, "WHEEL...")
        return commands.add_parser(
            name,
            help=summary,
            description=description,
            epilog=epilog,
            usage=f"%(prog)s [options] {usage}",
        )

    repair = command("repair", "slim wheels; by default no GPU and no driver is lost")
    _add_slimming(repair, in_place=True)

    split = command("split", "make one slimmed wheel for each group of GPUs")
    group = split.add_argument_group("variants")
    group.add_argument(
        "--variant",
        dest="variants",
        action="append",
        metavar="LABEL=LIST",
        help="a group, such as sm90=H100; repeatable (default: one for each major architecture)",
    )
    group.add_argument(
        "--naming",
        type=str.lower,
        choices=get_args(Naming),
        help="extras: demo[sm90], for PyPI; local: 1.0+sm90 (default); name: demo-sm90; "
        "variant: PEP 825, experimental",
    )
    group.add_argument(
        "--device-name", metavar="NAME", help="the device wheels' project (default: NAME-device)"
    )
    group.add_argument(
        "--cpu-extra", metavar="NAME", help="the extra that installs no GPU code (default: cpu)"
    )
    _add_slimming(split, in_place=False)

    show = command("show", "explain where the bytes are, and which GPUs can run them", lists=False)
    show.add_argument("wheels", nargs=1, metavar="WHEEL", help="a wheel, a library or a folder")
    _add_switch(show, "--kernels", "list the largest kernels, templates and duplicates instead")
    show.add_argument("--html", metavar="FILE", help="also write a page with a treemap")

    diff = command(
        "diff", "show what grew or shrank, and which GPUs are served differently", lists=False
    )
    diff.add_argument("old", metavar="OLD", help="a wheel, a library or a folder")
    diff.add_argument("new", metavar="NEW", help="the one to compare with it")
    _add_switch(diff, "--markdown", "write Markdown, for a pull request or a job summary")

    check = command("check", "test wheels for CI, and write nothing")
    check.add_argument("wheels", nargs="+", metavar="WHEEL", help="wheels, libraries or folders")
    check.add_argument("--max-size", metavar="SIZE", help=f"fail above this size: {_SIZE}")
    _add_list(check, "--require", "fail unless these GPUs run it, natively or by JIT")
    _add_switch(check, "--allow-partial", "accept a required GPU that lacks some fatbins")
    check.add_argument(
        "--against",
        metavar="ORIGINAL",
        help="fail if a GPU is served worse, a newer driver is needed, or a slice did not survive",
    )
    check.add_argument(
        "--baseline",
        metavar="PATH",
        help="an earlier build; fail if a GPU is served worse or needs a newer driver",
    )
    check.add_argument(
        "--max-growth", metavar="AMOUNT", help="fail if it grew more since then: 5%%, or a size"
    )
    for subparser in (repair, split, show, diff, check):
        _add_common(subparser)
    return parser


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


def _add_switch(parser: argparse._ActionsContainer, flag: str, text: str) -> None:
    parser.add_argument(flag, action="store_true", help=text)
    # Every switch has an opposite, so that a flag can undo a configuration file.
    opposite, destination = f"--no-{flag[2:]}", flag[2:].replace("-", "_")
    parser.add_argument(opposite, dest=destination, action="store_false", help=argparse.SUPPRESS)


def _add_list(parser: argparse._ActionsContainer, flag: str, text: str) -> None:
    parser.add_argument(flag, action="append", metavar="LIST", help=text)


def _add_slimming(parser: argparse.ArgumentParser, in_place: bool) -> None:
    parser.add_argument("wheels", nargs="+", metavar="WHEEL", help="wheels, patterns or folders")
    group = parser.add_argument_group("output")
    group.add_argument("-w", "--wheel-dir", metavar="DIR", help="the folder (default: wheelhouse)")
    if in_place:
        _add_switch(group, "--in-place", "overwrite each input")
    _add_switch(group, "--dry-run", "do and verify everything, but write nothing")
    group.add_argument("--debug-dir", metavar="DIR", help="save stripped host debug info for gdb")

    group = parser.add_argument_group("what to keep")
    _add_list(group, "--arch", "keep only what these GPUs load")
    _add_list(group, "--drop-arch", "remove these targets, unless a GPU would stop running")
    _add_switch(group, "--allow-gpu-loss", "let --drop-arch stop GPUs from running")
    _add_switch(group, "--keep-unreachable", "keep slices that no GPU would load")
    _add_switch(group, "--keep-twins", "keep cubins that only repeat the code of an older target")
    group.add_argument(
        "--strip",
        type=str.lower,
        choices=get_args(Strip),
        help="debug: debug info (default); all: static symbols too",
    )
    group.add_argument(
        "--exclude", action="append", metavar="GLOB", help="leave these members alone; repeatable"
    )
    group.add_argument(
        "--remove", action="append", metavar="GLOB", help="leave these members out; repeatable"
    )
    _add_switch(group, "--remove-signature", "edit signed Windows libraries, which unsigns them")
    _add_switch(group, "--ignore-checksums", "edit libraries whose checksum the wheel holds")

    group = parser.add_argument_group("size")
    group.add_argument("--min-driver", metavar="VERSION", help="550 or more allows zstd everywhere")
    group.add_argument(
        "--effort",
        type=str.lower,
        choices=get_args(Effort),
        help="how hard to compress; max is slow",
    )
    group.add_argument("--cache-dir", metavar="DIR", help="keep encoded slices for later runs")
    group.add_argument("--max-size", metavar="SIZE", help=f"meet this limit or fail: {_SIZE}")
    _add_list(group, "--require", "GPUs that keep their code; --max-size may give up the others")

    group = parser.add_argument_group("auditwheel")
    _add_switch(group, "--auditwheel", "run auditwheel repair first")
    group.add_argument(
        "--auditwheel-args", metavar="ARGS", help="its options, as one quoted string"
    )


def _add_common(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("general")
    _add_switch(group, "--json", "write one JSON document to standard output")
    group.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    group.add_argument("-v", "--verbose", action="store_true", help="print every row")
    group.add_argument("-j", "--jobs", type=int, metavar="N", help="threads (default: all cores)")
    group.add_argument(
        "--config", metavar="FILE", help="read options here (default: ./pyproject.toml)"
    )
    _add_version(group)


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
    if "wheel_dir" in flags:
        flags["in_place"] = False
    if "variants" in flags:
        pairs = [text.partition("=") for text in flags["variants"]]
        flags["variants"] = {label: gpus for label, _, gpus in pairs}
        if len(flags["variants"]) < len(pairs) or not all(equals for _, equals, _ in pairs):
            raise InputError("each --variant needs the form LABEL=LIST, and a label of its own")
    return flags
