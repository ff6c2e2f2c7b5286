"""Recognise whether a path is a wheel, a folder or a library, and open it accordingly."""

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

_TAR_HEADER_SIZE = 512


def open_source(path: Path, workspace: Workspace) -> Source:
    """Open the wheel, library or folder at `path` for reading only."""
    if _opens_as_wheel(path):
        return WheelSource(path, workspace.open_inputs.enter_context(open_archive(path)))
    return FolderSource(path, follows_links=True) if path.is_dir() else FileSource(path)


def open_wheel(path: Path, options: Options, workspace: Workspace) -> WheelSource:
    """Open a wheel for slimming. With --auditwheel, run auditwheel first and open its output."""
    prepared = prepare_wheel(path, options.input, workspace)
    return WheelSource(path, workspace.open_inputs.enter_context(open_archive(prepared)))


def open_for_repair(path: Path, options: Options, workspace: Workspace) -> Destination:
    """Open an input of `repair`, and return the `Destination` for its output.

    The opened input is available as the destination's `source`.
    """
    output = options.output
    if _opens_as_wheel(path):
        return _wheel_destination(path, options, workspace)
    _refuse_unsuited_options(path, options)
    if path.is_dir() or output.in_place:
        return _in_place_destination(path, options, workspace)
    if Span.of_file(path).peek(0, len(ar.THIN_MAGIC)) == ar.THIN_MAGIC:
        raise InputError(
            "this is a thin archive, which holds only the paths of its object files, "
            "so a copy would not find its members",
            hint="Repair the object files themselves, with --in-place.",
        )
    return CopyDestination(FileSource(path), _output_path(path, path.name, output))


def _wheel_destination(path: Path, options: Options, workspace: Workspace) -> WheelDestination:
    source = open_wheel(path, options, workspace)
    output_path = _output_path(path, source.location.name, options.output)
    # If auditwheel changed the platform tag, --in-place has to delete the wheel with the old name.
    is_renamed = source.location.name != path.name
    superseded = path if options.output.in_place and is_renamed else None
    return WheelDestination(
        source, output_path, options.slimming, Deflater(), supersedes=superseded
    )


def _in_place_destination(path: Path, options: Options, workspace: Workspace) -> InPlaceDestination:
    """Lock an installed folder or library, clean up after any killed run, and open the input."""
    is_dry_run = options.output.dry_run
    if not is_dry_run:
        _lock_and_clean_up(path.resolve(), workspace)
    if not path.is_dir():
        real_path = _output_path(path, path.name, options.output)
        library = FileSource(real_path, workspace.invocation.inputs)
        return InPlaceDestination(library, options.slimming, is_dry_run)
    folder = FolderSource(path)
    if folder.listing.leftovers and not is_dry_run:
        finish_killed_run(folder.location, folder.listing.files, folder.listing.leftovers)
        folder = FolderSource(path)
    return InPlaceDestination(folder, options.slimming, is_dry_run)


def refuse_overwrite(original: Path, output: Path, hint: str) -> None:
    """Raise `InputError` if `output` is the same file as the input `original`."""
    # Resolve the path first: "missing/../a.whl" does not exist until "missing" has been created.
    real = Path(os.path.realpath(output))
    if real.exists() and original.exists() and real.samefile(original):
        raise InputError(f"the output {output} would overwrite the input", hint=hint)


def _opens_as_wheel(path: Path) -> bool:
    """Return True for a .whl or other zip file, and False for a folder or a library.

    A tarball or a compressed file raises `InputError`, with advice on what to do instead.
    """
    if path.is_dir():
        return False
    with open_input(path) as (file, _):
        if path.suffix != ".whl":
            refuse_if_packed(path, file.read(0, _TAR_HEADER_SIZE))
        return path.suffix == ".whl" or file.read(0, 2) == b"PK"


def _lock_and_clean_up(path: Path, workspace: Workspace) -> None:
    """Lock `path`, and the RECORD files of its parent folders, against other runs of wheelslim.

    Then delete the temporary files that a killed run left beside those RECORD files. If `path` is a
    single library, delete the temporary files beside it too. If `path` is a folder,
    `finish_killed_run` cleans up inside it later.
    """
    folder = path if path.is_dir() else path.parent
    records = list(records_above(path))
    outermost = records[-1].parents[1] if records else folder
    workspace.locks.enter_context(locked(outermost, workspace.workers.progress))
    folders_to_clean = {folder, *(record.parent for record in records)} - {path}
    for folder_to_clean in folders_to_clean:
        for leftover in folder_to_clean.glob(".wheelslim-*"):
            if LEFTOVER.fullmatch(leftover.name):
                leftover.unlink()


def _refuse_unsuited_options(path: Path, options: Options) -> None:
    """Raise `InputError` if the options cannot apply to the folder or library at `path`."""
    if path.is_dir() and not (options.output.in_place or options.output.dry_run):
        raise InputError(
            "the input is a folder, which can only be slimmed in place",
            hint="Pass --in-place to edit its libraries, or --dry-run to see what that would save.",
        )
    if options.input.auditwheel or options.input.auditwheel_args:
        raise InputError("--auditwheel works only on wheels")
    if options.slimming.max_size:
        hint = (
            "Use --arch to keep fewer GPUs, "
            "then test the size of the result with wheelslim check --max-size."
        )
        raise InputError("--max-size works only on wheels", hint=hint)
    if not path.is_dir() and options.slimming.removes(path.name):
        raise InputError("--remove matches the input itself, so there would be no output")


def _output_path(path: Path, name: str, options: OutputOptions) -> Path:
    """Return where to write the output for the input `path`, given the output's file name."""
    if options.in_place:
        if name == path.name and path.is_symlink():
            return path.resolve()  # replace the file, and keep the link to it
        return path.with_name(name)
    if not options.dry_run:
        hint = "Pass --in-place to overwrite the input, or choose another output folder with -w."
        refuse_overwrite(path, options.wheel_dir / name, hint)
    return options.wheel_dir / name
