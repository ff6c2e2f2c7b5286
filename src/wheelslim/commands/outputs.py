"""The last step in building an output of `repair` or `split`, before it is verified."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from wheelslim.coverage.packages import find_packages
from wheelslim.coverage.verdicts import BeforeAndAfter, judge
from wheelslim.coverage.weights import weigh
from wheelslim.formats.binary import Binary
from wheelslim.formats.elf.debug_file import debug_file_name, write_debug_file
from wheelslim.formats.elf.library import Elf
from wheelslim.options.model import Options
from wheelslim.packages.base import NewFile, PackedFiles
from wheelslim.packing.model import Build, Output
from wheelslim.sizing.savings import library_savings
from wheelslim.submission import FileKind
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace


def finish(
    output: Output, options: Options, workspace: Workspace, earlier: Output | None = None
) -> Output:
    """Return `output`, completed with the files for --debug-dir and the data for its report.

    The data always says which GPUs can run the output. For a detailed report, it also has the bytes
    saved by each step, and the SHA-256. A folder is repaired in batches of files, and `earlier` is
    then the previous batch's output.
    """
    packed = output.packed
    if options.output.debug_dir and not options.output.dry_run:
        packed = _with_debug_files(output, options.output.debug_dir, workspace.scratch)
    verdicts = _updated_verdicts(output.build, earlier.verdicts if earlier else None)
    if not workspace.invocation.shows_details:
        return replace(output, packed=packed, verdicts=verdicts)
    savings = library_savings(output, workspace.workers)
    return replace(
        output, packed=packed, verdicts=verdicts, savings=savings, sha256=packed.sha256()
    )


def _updated_verdicts(build: Build, earlier: BeforeAndAfter | None) -> BeforeAndAfter:
    """Add the libraries of `build` to the record of which GPUs run the input and the output.

    `earlier` is the record for the previous batches of files, or None for the first batch. This
    function reads the input, so call it before --in-place replaces the files.
    """
    plan = build.plan
    result = plan.inventory.without(plan.removals.names)
    if earlier is None:
        before = judge(plan.inventory, plan.before, plan.before.listed_gpus())
        earlier = BeforeAndAfter(before, find_packages(result), ())
    gpus = list(earlier.before.standings)
    # Warnings can also be about GPUs that --arch names and that the report does not list.
    for built in build.libraries:
        gpus += (spec.gpu for spec in built.plan.options.arch)
    codes = weigh(result, (built.code for built in build.libraries), gpus)
    return replace(earlier, codes=(*earlier.codes, *codes))


def _with_debug_files(output: Output, folder: Path, scratch: Scratch) -> PackedFiles:
    """Return the output's files, plus a debug file in `folder` for each stripped library."""
    files = list(output.packed.files)
    warnings = list(output.packed.warnings)
    for plan, rewritten in output.build.rewritten.items():
        binary = plan.library.binary
        if not binary or not rewritten.outcome.stripped:
            continue
        if binary.build_id:
            path = folder / debug_file_name(binary.build_id)
        else:
            path = folder / f"{output.plan.inventory.digests[plan.name].hex()[:16]}.debug"
            warnings.append(
                f"{plan.name} has no build id, so gdb will not find its debug info by itself: "
                f"load {path} with symbol-file, or link with -Wl,--build-id"
            )
        # A file with only symbols must not replace the full debug info that an earlier run saved.
        if binary.strippable("debug") or not path.exists():
            files.append(NewFile(path, FileKind.DEBUG_FILE, [_debug_file_of(binary, scratch)]))
    return output.packed._replace(files=tuple(files), warnings=tuple(warnings))


def _debug_file_of(binary: Binary, scratch: Scratch) -> Span:
    """Return the content of a debug file, from which a debugger reads the stripped sections."""
    if not isinstance(binary, Elf):
        return binary.data  # for a PE file, debuggers take the whole unstripped file
    path = scratch.new_path()
    write_debug_file(binary, path)
    return Span.of_file(path)
