"""Add to an output of `repair` or `split` what goes with it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from wheelslim.formats.elf.debug_file import debug_file_name, write_debug_file
from wheelslim.formats.elf.library import Elf
from wheelslim.options.model import Options
from wheelslim.packages.base import NewFile
from wheelslim.packing.model import Build, Output
from wheelslim.sizing.savings import library_savings
from wheelslim.submission import FileKind
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace


def finish(output: Output, options: Options, workspace: Workspace) -> Output:
    """Return the output with its debug files, and with its savings and digest if they are shown."""
    build, package = output.build, output.package
    if (folder := options.output.debug_dir) and not options.output.dry_run:
        for file, warning in _debug_files(build, folder, workspace.scratch):
            package = package._replace(
                files=(*package.files, *filter(None, [file])),
                warnings=(*package.warnings, *filter(None, [warning])),
            )
    if not workspace.invocation.shows_details:
        return replace(output, package=package)
    savings = library_savings(output, workspace.workers)
    return replace(output, package=package, savings=savings, sha256=package.sha256())


def _debug_files(
    build: Build, folder: Path, scratch: Scratch
) -> Iterator[tuple[NewFile | None, str]]:
    """For each stripped library, the file for --debug-dir, and a warning if gdb cannot find it."""
    for plan, rewritten in build.rewritten.items():
        host, warning = plan.library.host, ""
        if not rewritten.outcome.stripped or not host:
            continue
        if host.build_id:
            path = folder / debug_file_name(host.build_id)
        else:
            path = folder / f"{build.plan.inventory.digests[plan.name].hex()[:16]}.debug"
            warning = (
                f"{plan.name} has no build id, so gdb will not find its debug info by itself: "
                f"load {path} with symbol-file, or link with -Wl,--build-id"
            )
        # Symbols alone must not replace the debug info that an earlier run saved.
        if not host.strippable("debug") and path.exists():
            yield None, warning
        elif isinstance(host, Elf):
            write_debug_file(host, written := scratch.new_path())
            yield NewFile(path, FileKind.DEBUG_FILE, [Span.of_file(written)]), warning
        else:  # a debugger takes a whole PE file for its own debug file
            yield NewFile(path, FileKind.DEBUG_FILE, [host.data]), warning
