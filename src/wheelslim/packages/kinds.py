"""Tell the kinds of input apart, and give each its `Source` and its `Destination`."""

from __future__ import annotations

import os
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.formats import ar
from wheelslim.options.model import Options, OutputOptions
from wheelslim.packages.base import Destination, Source
from wheelslim.packages.folder.destination import CopyDestination, InPlaceDestination
from wheelslim.packages.folder.records import records_above
from wheelslim.packages.folder.replacing import LEFTOVER, finish_killed_run
from wheelslim.packages.folder.source import FileSource, FolderSource
from wheelslim.packages.packed import refuse_if_packed
from wheelslim.packages.wheel.archive import open_archive, open_input
from wheelslim.packages.wheel.auditwheel import prepare_wheel
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.support.locks import locked
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace


def open_source(path: Path, workspace: Workspace) -> Source:
    """Open a wheel, a library or a folder, whichever lies at `path`, only to read it."""
    if _opens_as_wheel(path):
        return WheelSource(path, workspace.open_inputs.enter_context(open_archive(path)))
    return FolderSource(path, follows_links=True) if path.is_dir() else FileSource(path)


def open_wheel(path: Path, options: Options, workspace: Workspace) -> WheelSource:
    """Open a wheel to slim it, or with --auditwheel, what auditwheel makes of it."""
    prepared = prepare_wheel(path, options.input, workspace)
    return WheelSource(path, workspace.open_inputs.enter_context(open_archive(prepared)))


def open_for_repair(path: Path, options: Options, workspace: Workspace) -> Destination:
    """Where `repair` puts whatever lies at `path`. The destination knows its source."""
    output = options.output
    if _opens_as_wheel(path):
        source = open_wheel(path, options, workspace)
        target = _output_path(path, source.location.name, output)
        # auditwheel may have changed the platform tag, and one wheel is to be left.
        renamed = path if output.in_place and source.location.name != path.name else None
        return WheelDestination(source, target, options.slimming, Deflater(), supersedes=renamed)
    _refuse_unsuited_options(path, options)
    if not (path.is_dir() or output.in_place):
        if Span.of_file(path).peek(0, len(ar.THIN_MAGIC)) == ar.THIN_MAGIC:
            hint = "Repair the object files that it names, with --in-place."
            raise InputError(
                "it is a thin archive, and a copy would not find its members", hint=hint
            )
        return CopyDestination(FileSource(path), _output_path(path, path.name, output))
    if not output.dry_run:
        _take_over(path.resolve(), workspace)
    if path.is_dir():
        folder = FolderSource(path)
        if folder.listing.leftovers and not output.dry_run:
            finish_killed_run(folder.location, folder.listing.files, folder.listing.leftovers)
            folder = FolderSource(path)
        return InPlaceDestination(folder, options.slimming, output.dry_run)
    library = FileSource(_output_path(path, path.name, output), workspace.invocation.inputs)
    return InPlaceDestination(library, options.slimming, output.dry_run)


def refuse_overwrite(original: Path, output: Path, hint: str) -> None:
    """Raise an error if writing `output` would destroy the input."""
    # Resolved, since "missing/.." leads nowhere until its folders have been made.
    real = Path(os.path.realpath(output))
    if real.exists() and original.exists() and real.samefile(original):
        raise InputError(f"the output {output} would overwrite the input", hint=hint)


def _opens_as_wheel(path: Path) -> bool:
    """False for a folder or a library. A tarball or an image is refused here, with advice."""
    if path.is_dir():
        return False
    with open_input(path) as (file, _):
        if path.suffix != ".whl":
            refuse_if_packed(path, file.read(0, 512))
        return path.suffix == ".whl" or file.read(0, 2) == b"PK"


def _take_over(path: Path, workspace: Workspace) -> None:
    """Keep other runs from these files and their records, and clear up after a killed one."""
    folder, records = path if path.is_dir() else path.parent, list(records_above(path))
    outermost = records[-1].parents[1] if records else folder
    workspace.locks.enter_context(locked(outermost, workspace.workers.progress))
    for place in {*(record.parent for record in records), folder} - {path}:
        for leftover in place.glob(".wheelslim-*"):
            if LEFTOVER.fullmatch(leftover.name):
                leftover.unlink()


def _refuse_unsuited_options(path: Path, options: Options) -> None:
    if path.is_dir() and not (options.output.in_place or options.output.dry_run):
        raise InputError(
            "it is a folder, which can only be slimmed in place",
            hint="Pass --in-place to edit its libraries, or --dry-run to see what that would save.",
        )
    if options.input.auditwheel or options.input.auditwheel_args:
        raise InputError("--auditwheel is for wheels, and this is none")
    if options.slimming.max_size:
        hint = "Choose its GPUs with --arch. wheelslim check --max-size tests the result."
        raise InputError("--max-size is for wheels, and this is none", hint=hint)
    if not path.is_dir() and options.slimming.removes(path.name):
        raise InputError("--remove names the input itself")


def _output_path(path: Path, name: str, options: OutputOptions) -> Path:
    if options.in_place:
        return path.resolve() if name == path.name and path.is_symlink() else path.with_name(name)
    if not options.dry_run:
        hint = "Pass --in-place to overwrite it, or choose another folder with -w."
        refuse_overwrite(path, options.wheel_dir / name, hint)
    return options.wheel_dir / name
