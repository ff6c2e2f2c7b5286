"""Turn arguments into runs, and runs into output and an exit status."""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wheelslim.cli.arguments import parse_arguments
from wheelslim.cli.commands import COMMANDS, Call, Result
from wheelslim.cli.config import Config, load_config
from wheelslim.cli.inputs import expand, pair, unclaimed
from wheelslim.cli.overlap import Work, can_overlap, overlapped
from wheelslim.cli.render import markdown
from wheelslim.cli.render.layout import error_lines
from wheelslim.cli.terminal import emit, progress_for, showing_log
from wheelslim.errors import InputError, MachineError, SizeError, WheelslimError
from wheelslim.options.model import Options
from wheelslim.options.table import WRITERS
from wheelslim.packages.wheel.pairing import wheels_in
from wheelslim.reports.base import SCHEMA_VERSION
from wheelslim.support.workers import Pool
from wheelslim.support.workspace import Invocation

_log = logging.getLogger(__name__)
_JOB_SUMMARY_LIMIT = 2**20  # GitHub drops a step's whole summary if it is larger


class _Run:
    """Gathers the reports and errors of one invocation."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.settings: Mapping[str, Any] = {"json": "--json" in argv}
        self.reports: list[dict[str, Any]] = []
        self.errors: list[dict[str, Any]] = []
        self.unpaired: list[Path] = []
        self.partners: dict[Path, Path] = {}  # of `diff`: the old input for each new one
        self.peers: list[Path] = []
        self.status = 0

    def execute(self, argv: Sequence[str]) -> None:
        self.settings = flags = parse_arguments(argv)
        with ExitStack() as stack:
            if flags.get("shows_log"):
                stack.enter_context(showing_log())
            _log.debug("arguments: %s", argv)
            self._execute(flags)

    def _execute(self, flags: Mapping[str, Any]) -> None:
        uses_naming = flags["command"] == "split" and "naming" not in flags
        config = load_config(flags.get("config"), uses_naming)
        self.settings = config.settings(flags)
        emit([f"wheelslim: warning: {config.path}: {text}" for text in config.notices], sys.stderr)
        config.options(flags)  # a bad flag is reported once, not for each wheel
        if config.path and flags["command"] in WRITERS and not self.settings.get("quiet"):
            emit([f"wheelslim: options from {config.path}"], sys.stderr)
        self._run_all(self._inputs(flags), config, flags)
        self._name_unpaired()

    def _run_all(self, paths: Sequence[Path], config: Config, flags: Mapping[str, Any]) -> None:
        options, writes = config.options(flags), flags["command"] in WRITERS
        with ExitStack() as stack:
            # The wheels of a release often hold the same device code, which is encoded once.
            is_release = flags["command"] == "split" and options.split.takes_a_release
            inputs, cache = [paths] if is_release else [[path] for path in paths], None
            if writes and len(inputs) > 1:
                cache = Path(stack.enter_context(TemporaryDirectory(prefix="wheelslim-")))
            invocation = stack.enter_context(closing(Invocation(Pool(options.jobs), inputs=paths)))

            first_named = {path.name: path for path in reversed(paths)}

            def work(own: Sequence[Path], invocation: Invocation) -> Result:
                if is_release:
                    by_wheel = {path: config.options(flags, path).slimming for path in own}
                    chosen = replace(options, slimming_by_wheel=by_wheel)
                else:
                    chosen = config.options(flags, own[0])
                in_place = chosen.output.in_place and flags["command"] == "repair"
                if writes and not in_place and first_named[own[0].name] != own[0]:
                    raise InputError("another input has the same file name", wheel=str(own[0]))
                chosen = replace(chosen, cache_dir=chosen.cache_dir or cache)
                is_detailed = chosen.display.json or chosen.display.verbose
                return self._call(own, chosen, replace(invocation, shows_details=is_detailed))

            works: list[Work[Result]] = [partial(work, own) for own in inputs]
            if can_overlap(flags["command"], paths):
                works = stack.enter_context(overlapped(works, invocation))
            for own, each in zip(inputs, works, strict=True):
                try:
                    self._report(own, each, invocation)
                except WheelslimError as error:
                    self.fail(error)

    def _inputs(self, flags: Mapping[str, Any]) -> list[Path]:
        if flags["command"] == "diff":
            self.partners, self.unpaired = pair(flags["old"], flags["new"])
            return list(self.partners)
        paths = expand(flags["wheels"])
        if flags["command"] == "show" and self.settings.get("html") and len(paths) > 1:
            raise InputError(f"--html writes the page of one wheel, and there are {len(paths)}")
        if flags["command"] == "check":
            # A configured list is for the whole release, even if one wheel of it is checked.
            folders = () if "require" in flags else dict.fromkeys(path.parent for path in paths)
            self.peers = list(dict.fromkeys(chain(paths, *map(wheels_in, folders))))
            for folder in filter(None, map(self.settings.get, ("against", "baseline"))):
                self.unpaired += unclaimed(wheels_in(Path(folder)), paths)
        return paths

    def _name_unpaired(self) -> None:
        for wheel in self.unpaired:
            _add_to_job_summary(markdown.unpaired(wheel) + "\n\n")
            if self.settings.get("markdown") and self.settings["command"] == "diff":
                emit([markdown.unpaired(wheel), ""])
            else:
                warning = f"wheelslim: warning: {wheel} has no partner, and was not compared"
                emit([warning], sys.stderr)

    def _call(self, paths: Sequence[Path], options: Options, invocation: Invocation) -> Result:
        path, settings = paths[0], self.settings
        old = self.partners.get(path, path)
        given = [Path(settings[side]) for side in ("old", "new") if side in settings]
        was_paired = given != [old, path]
        in_release = any(Path(word) == path.parent for word in settings.get("wheels", ()))
        call = Call(paths, options, invocation, self.peers, in_release, old, was_paired)
        return COMMANDS[settings["command"]](call)

    def _report(self, paths: Sequence[Path], work: Work[Result], invocation: Invocation) -> None:
        settings, command = self.settings, self.settings["command"]
        quiet = settings.get("quiet", False)
        talkative = not quiet and (command in WRITERS or sys.stderr.isatty())
        name = f"{len(paths)} files, in {paths[0].parent}" if paths[1:] else str(paths[0])
        try:
            with progress_for(name, talkative, not settings.get("shows_log")) as progress:
                result = work(replace(invocation, progress=progress))
        except (WheelslimError, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("WHEELSLIM_TRACEBACK"):
                raise
            hint = "This is a bug in wheelslim. WHEELSLIM_TRACEBACK=1 shows where."
            raise MachineError(f"unexpected {error!r}", wheel=name, hint=hint) from error
        self.reports.append(result.report.to_dict())
        self.status = max(self.status, result.status)
        warnings = [f"wheelslim: warning: {text}" for text in result.warnings]
        emit(warnings, sys.stderr)
        if not settings.get("json") and (not quiet or result.status):
            emit(result.lines)
        if settings.get("markdown") and command == "diff":
            _add_to_job_summary("\n".join(result.lines) + "\n\n")
        else:
            _add_to_job_summary(markdown.summary(command, name, [*result.lines, *warnings]))

    def fail(self, error: WheelslimError) -> None:
        lines = list(error_lines(error))
        emit(lines, sys.stderr)
        _add_to_job_summary(markdown.summary("failed", error.wheel or "usage", lines))
        remedies = error.remedies if isinstance(error, SizeError) else ()
        fields = ("exit_code", "wheel", "member", "offset", "message", "hint")
        record = {key: getattr(error, key) for key in fields}
        self.errors.append({**record, "remedies": [asdict(remedy) for remedy in remedies]})
        self.status = max(self.status, error.exit_code)

    def finish(self) -> int:
        if self.settings.get("json"):
            document = {
                "schema_version": SCHEMA_VERSION,
                "command": self.settings.get("command"),
                "reports": self.reports,
                "errors": self.errors,
                "unpaired": list(map(str, self.unpaired)),
            }
            print(json.dumps(document, indent=2), flush=True)
        return self.status


def _add_to_job_summary(text: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        # Inside cibuildwheel's container the variable may name a file that is not there.
        with suppress(OSError), Path(path).open("ab") as file:
            room = _JOB_SUMMARY_LIMIT - os.fstat(file.fileno()).st_size
            file.write(markdown.clipped(text, room))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    current = _Run(argv)
    try:
        current.execute(argv)
    except WheelslimError as error:
        current.fail(error)
    return current.finish()
