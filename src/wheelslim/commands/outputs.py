"""Add to an output of `repair` or `split` what goes with it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from wheelslim.coverage.packages import find_packages
from wheelslim.coverage.verdicts import BeforeAndAfter, judge
from wheelslim.coverage.weights import weigh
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


def finish(
    output: Output, options: Options, workspace: Workspace, earlier: Output | None = None
) -> Output:
    """Return the output with its debug files and verdicts, and if shown, its savings and digest.

    `earlier` is the output of the unit before it, if one input has several.
    """
    build, package = output.build, output.packed
    if (folder := options.output.debug_dir) and not options.output.dry_run:
        for file, warning in _debug_files(build, folder, workspace.scratch):
            package = package._replace(
                files=(*package.files, *filter(None, [file])),
                warnings=(*package.warnings, *filter(None, [warning])),
            )
    verdicts = _judged(build, earlier.verdicts if earlier else None)
    if not workspace.invocation.shows_details:
        return replace(output, packed=package, verdicts=verdicts)
    savings, digest = library_savings(output, workspace.workers), package.sha256()
    return replace(output, packed=package, verdicts=verdicts, savings=savings, sha256=digest)


def _judged(build: Build, earlier: BeforeAndAfter | None) -> BeforeAndAfter:
    """Judge the input once, and weigh this unit's libraries, before publishing replaces them."""
    plan = build.plan
    result = plan.inventory.without(plan.removals.names)
    if earlier is None:
        before = judge(plan.inventory, plan.before, plan.before.listed_gpus())
        earlier = BeforeAndAfter(before, find_packages(result), ())
    # The warnings also speak of GPUs that the options name, and that the report does not list.
    specs = [spec for built in build.libraries for spec in built.plan.options.arch]
    gpus = [*earlier.before.standings, *(spec.gpu for spec in specs)]
    codes = weigh(result, (built.code for built in build.libraries), gpus)
    return replace(earlier, codes=(*earlier.codes, *codes))


def _debug_files(
    build: Build, folder: Path, scratch: Scratch
) -> Iterator[tuple[NewFile | None, str]]:
    """For each stripped library, the file for --debug-dir, and a warning if gdb cannot find it."""
    for plan, rewritten in build.rewritten.items():
        host, warning = plan.library.binary, ""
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
