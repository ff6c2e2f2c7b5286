"""Run a command line: call the command for each input, print the results, and set the status."""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wheelslim.cli.arguments import parse_arguments
from wheelslim.cli.commands import COMMANDS, Call, Result
from wheelslim.cli.config import Config, load_config
from wheelslim.cli.inputs import Inputs, find_inputs
from wheelslim.cli.job_summary import add_to_job_summary
from wheelslim.cli.overlap import Work, can_overlap, overlapped
from wheelslim.cli.render import markdown
from wheelslim.cli.render.layout import error_lines
from wheelslim.cli.terminal import emit, progress_for, showing_log
from wheelslim.errors import InputError, MachineError, SizeError, WheelslimError
from wheelslim.options.model import Options
from wheelslim.options.table import WRITING_COMMANDS
from wheelslim.reports.base import SCHEMA_VERSION
from wheelslim.support.workers import Pool
from wheelslim.support.workspace import Invocation

_log = logging.getLogger(__name__)
_ERROR_FIELDS = ("exit_code", "wheel", "member", "offset", "message", "hint")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    output = _Output(wants_json="--json" in argv)
    try:
        flags = parse_arguments(argv)
        with ExitStack() as stack:
            if flags.get("shows_log"):
                stack.enter_context(showing_log())
            _log.debug("arguments: %s", argv)
            _execute(flags, output)
    except WheelslimError as error:
        output.add_error(error)
    output.finish()
    return output.status


def _execute(flags: Mapping[str, Any], output: _Output) -> None:
    """Load the configuration, find the inputs, and run the command on each of them."""
    command = flags["command"]
    output.settings = flags  # in case the configuration cannot be loaded
    uses_naming = command == "split" and "naming" not in flags
    config = load_config(flags.get("config"), uses_naming)
    output.settings = config.settings(flags)
    for warning in config.warnings:
        emit([f"wheelslim: warning: {config.path}: {warning}"], sys.stderr)
    options = config.options(flags)  # so a bad flag is reported once, and not for each wheel
    if config.path and command in WRITING_COMMANDS and not options.display.quiet:
        emit([f"wheelslim: options from {config.path}"], sys.stderr)
    inputs = find_inputs(flags, output.settings)
    _Runner(flags, config, options, inputs).run_all(output)
    for wheel in inputs.unpaired:
        output.add_unpaired(wheel)


class _Runner:
    """Runs the chosen command, such as `repair`, on each input of the command line."""

    def __init__(
        self, flags: Mapping[str, Any], config: Config, options: Options, inputs: Inputs
    ) -> None:
        self._flags = flags
        self._config = config
        self._options = options
        self._inputs = inputs
        self._command = flags["command"]
        self._writes = self._command in WRITING_COMMANDS
        self._takes_a_release = self._command == "split" and options.split.takes_a_release
        self._first_path_by_name = {path.name: path for path in reversed(inputs.paths)}
        self._temporary_cache: Path | None = None

    def run_all(self, output: _Output) -> None:
        """Give each input's result or error to `output`, in the order of the command line."""
        paths = self._inputs.paths
        batches = [paths] if self._takes_a_release else [[path] for path in paths]
        with ExitStack() as stack:
            if self._writes and len(batches) > 1:
                # The wheels of a release often hold the same GPU code, so encode it only once.
                folder = stack.enter_context(TemporaryDirectory(prefix="wheelslim-"))
                self._temporary_cache = Path(folder)
            invocation = Invocation(Pool(self._options.jobs), inputs=paths)
            stack.enter_context(closing(invocation))
            works: list[Work[Result]] = [partial(self._run_one, batch) for batch in batches]
            if can_overlap(self._command, paths):
                works = stack.enter_context(overlapped(works, invocation))
            for batch, work in zip(batches, works, strict=True):
                name = _describe_batch(batch)
                try:
                    output.add_result(name, self._run_with_progress(name, work, invocation))
                except WheelslimError as error:
                    output.add_error(error)

    def _run_with_progress(self, name: str, work: Work[Result], invocation: Invocation) -> Result:
        """Call `work` while showing its progress. Turn any unexpected error into MachineError."""
        shows_progress = not self._options.display.quiet and (self._writes or sys.stderr.isatty())
        allow_bar = not self._flags.get("shows_log")  # a bar would redraw over the log's lines
        try:
            with progress_for(name, shows_progress, allow_bar) as progress:
                return work(replace(invocation, progress=progress))
        except (WheelslimError, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("WHEELSLIM_TRACEBACK"):
                raise
            hint = "This is a bug in wheelslim. Set WHEELSLIM_TRACEBACK=1 to see the traceback."
            raise MachineError(f"unexpected {error!r}", wheel=name, hint=hint) from error

    def _run_one(self, paths: Sequence[Path], invocation: Invocation) -> Result:
        """Run the command on one input, or on all the wheels of a release."""
        path = paths[0]
        options = self._options_for(paths)
        self._refuse_repeated_file_name(path, options)
        shows_details = options.display.json or options.display.verbose
        call = Call(paths, options, replace(invocation, shows_details=shows_details))
        if self._command == "check":
            in_release = any(Path(argument) == path.parent for argument in self._flags["wheels"])
            call = call._replace(peers=self._inputs.peers, in_release=in_release)
        elif self._command == "diff":
            old = self._inputs.partners[path]
            was_paired = old != Path(self._flags["old"]) or path != Path(self._flags["new"])
            call = call._replace(old=old, was_paired=was_paired)
        return COMMANDS[self._command](call)

    def _options_for(self, paths: Sequence[Path]) -> Options:
        """Return the options for these inputs, with the configured overrides that match them."""
        if self._takes_a_release:
            by_wheel = {path: self._config.options(self._flags, path).slimming for path in paths}
            options = replace(self._options, slimming_by_wheel=by_wheel)
        else:
            options = self._config.options(self._flags, paths[0])
        return replace(options, cache_dir=options.cache_dir or self._temporary_cache)

    def _refuse_repeated_file_name(self, path: Path, options: Options) -> None:
        """Raise InputError if an earlier input has the same file name, and so the same output."""
        is_in_place = self._command == "repair" and options.output.in_place
        if self._writes and not is_in_place and self._first_path_by_name[path.name] != path:
            raise InputError(
                "another input has the same file name, so one output would overwrite the other",
                wheel=str(path),
            )


def _describe_batch(paths: Sequence[Path]) -> str:
    if len(paths) == 1:
        return str(paths[0])
    return f"{len(paths)} files, in {paths[0].parent}"


class _Output:
    """Prints results and errors as they come, and collects them for --json and the exit status."""

    def __init__(self, wants_json: bool) -> None:
        # The flags and the configuration, as far as they have been read.
        self.settings: Mapping[str, Any] = {"json": wants_json}
        self.status = 0
        self._reports: list[dict[str, Any]] = []
        self._errors: list[dict[str, Any]] = []
        self._unpaired: list[str] = []

    @property
    def _is_markdown(self) -> bool:
        return self.settings["command"] == "diff" and bool(self.settings.get("markdown"))

    def add_result(self, name: str, result: Result) -> None:
        """Print and record the report and the warnings for the input called `name`."""
        self._reports.append(result.report.to_dict())
        self.status = max(self.status, result.status)
        warnings = [f"wheelslim: warning: {text}" for text in result.warnings]
        emit(warnings, sys.stderr)
        is_silenced = self.settings.get("quiet") and result.status == 0
        if not self.settings.get("json") and not is_silenced:
            emit(result.lines)
        if self._is_markdown:
            add_to_job_summary("\n".join(result.lines) + "\n\n")
        else:
            lines = [*result.lines, *warnings]
            add_to_job_summary(markdown.summary(self.settings["command"], name, lines))

    def add_error(self, error: WheelslimError) -> None:
        """Print and record an error."""
        lines = list(error_lines(error))
        emit(lines, sys.stderr)
        add_to_job_summary(markdown.summary("failed", error.wheel or "usage", lines))
        record = {key: getattr(error, key) for key in _ERROR_FIELDS}
        remedies = error.remedies if isinstance(error, SizeError) else ()
        record["remedies"] = [asdict(remedy) for remedy in remedies]
        self._errors.append(record)
        self.status = max(self.status, error.exit_code)

    def add_unpaired(self, wheel: Path) -> None:
        """Warn that `wheel` was not compared, since the other folder has no matching wheel."""
        self._unpaired.append(str(wheel))
        add_to_job_summary(markdown.unpaired(wheel) + "\n\n")
        if self._is_markdown:
            emit([markdown.unpaired(wheel), ""])
        else:
            emit([f"wheelslim: warning: {wheel} {markdown.NO_PARTNER}"], sys.stderr)

    def finish(self) -> None:
        """Print the JSON document, if the user asked for one."""
        if self.settings.get("json"):
            document = {
                "schema_version": SCHEMA_VERSION,
                "command": self.settings.get("command"),
                "reports": self._reports,
                "errors": self._errors,
                "unpaired": self._unpaired,
            }
            print(json.dumps(document, indent=2), flush=True)
