"""Check that a debugger would find the complete debug info of each stripped library."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from wheelslim.errors import VerificationError
from wheelslim.submission import StagedFile
from wheelslim.verify.libraries import Stripped
from wheelslim.verify.read.image import Image, SectionView
from wheelslim.verify.read.library import read_image

_NOTE = struct.Struct("<III4s")  # the header of a GNU note
_NAME_DIGITS = 16  # without a build id, this many digits of a library's SHA-256 name its debug file


def check_debug_files(
    folder: Path, libraries: Iterable[Stripped], files: Sequence[StagedFile]
) -> None:
    """Check that each stripped library will have its debug file in `folder`.

    `files` are the debug files to be written. Each must belong to one of `libraries`.
    """
    libraries_by_path = defaultdict(list)
    for library in libraries:
        libraries_by_path[folder / _debug_file_name(library.old)].append(library)
    staged = {file.path: file for file in files}
    for path, sharing in libraries_by_path.items():
        _check_debug_file(path, staged.get(path), sharing)
    if unexpected := staged.keys() - libraries_by_path.keys():
        message = "this debug file belongs to none of the stripped libraries"
        raise VerificationError(message, member=str(min(unexpected)))


def _check_debug_file(path: Path, staged: StagedFile | None, libraries: list[Stripped]) -> None:
    """Check the debug file at `path`, which `libraries` share.

    `staged` is the file to be written there, if any. If the libraries lost only symbols, an
    existing file must not be replaced, since it may hold their full debug info.
    """
    must_be_written = not path.exists() or any(library.lost_debug_info for library in libraries)
    if staged is None:
        if must_be_written:
            message = (
                f"this library was stripped, but a debugger would not find its debug file {path}"
            )
            raise VerificationError(message, member=libraries[0].name)
        return
    saved = read_image(staged.data)
    if not any(_describes(saved, library.old) for library in libraries):
        message = "this debug file lacks the debug info of its library"
        raise VerificationError(message, member=str(path))
    if not must_be_written:
        message = (
            "this debug file would be replaced by one that holds only symbols, "
            "so any debug info in the existing file would be lost"
        )
        raise VerificationError(message, member=str(path))


def _debug_file_name(library: Image) -> str:
    """Return the path of a library's debug file, relative to the debug folder."""
    if digits := _build_id(library).hex():
        return f".build-id/{digits[:2]}/{digits[2:]}.debug"
    return f"{library.data.digest().hex()[:_NAME_DIGITS]}.debug"


def _build_id(image: Image) -> bytes:
    """Return a library's GNU build id, or b"" if it has none."""
    for section in image.sections:
        if section.name == ".note.gnu.build-id" and len(section.data) > _NOTE.size:
            is_little = image.data.read(5, 1) == b"\1"
            size = int.from_bytes(section.data.read(4, 4), "little" if is_little else "big")
            return section.data.peek(_NOTE.size, size)
    return b""


def _describes(saved: Image, library: Image) -> bool:
    """Return whether `saved` is a complete debug file for the unstripped `library`.

    If `saved` is ELF, its header, build id, segments and sections must match the library's. In any
    other format, `saved` must be an exact copy of the library.
    """
    if saved.data.peek(0, 4) != b"\x7fELF":
        return saved.data.equals(library.data)
    if saved.facts["header"] != library.facts["header"] or _build_id(saved) != _build_id(library):
        return False
    if _memory_ranges(saved) != _memory_ranges(library):
        return False
    if len(saved.sections) != len(library.sections):
        return False
    pairs = zip(library.sections, saved.sections, strict=True)
    return all(_is_section_saved(original, copy) for original, copy in pairs)


def _memory_ranges(image: Image) -> list[tuple[int, int]]:
    return [(mapping.address, mapping.memory_size) for mapping in image.mappings]


def _is_section_saved(original: SectionView, saved: SectionView) -> bool:
    """Return whether a debug file has a section's header, and any bytes that a debugger needs."""
    if saved.name != original.name or saved.address != original.address:
        return False
    if saved.traits[1:] != original.traits[1:]:  # all but the type, which may become SHT_NOBITS
        return False
    stays_in_library = original.loaded and original.kind != "SHT_NOTE"
    if stays_in_library or not original.data:
        return True
    return saved.kind == original.kind and saved.data.equals(original.data)
