"""Prove that a debugger would find the debug info of each stripped library, and find it whole."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from wheelslim.errors import VerificationError
from wheelslim.submission import StagedFile
from wheelslim.verify.libraries import Stripped
from wheelslim.verify.read.image import Image
from wheelslim.verify.read.library import read_image

_NOTE = struct.Struct("<III4s")
_NAME_DIGITS = 16  # of its SHA-256, which names the file of a library without a build id


def check_debug_files(
    folder: Path, libraries: Iterable[Stripped], files: Sequence[StagedFile]
) -> None:
    """Raise unless these are the files that `folder` has to gain for these libraries."""
    sought = defaultdict(list)
    for library in libraries:
        sought[folder / _place(library.old)].append(library)
    staged = {file.path: file for file in files}
    for path, sharing in sought.items():
        if path in staged:
            saved = read_image(staged[path].data)
            if not any(_describes(saved, library.old) for library in sharing):
                raise VerificationError("it lacks the debug info of its library", member=str(path))
            if path.exists() and not any(library.lost_debug_info for library in sharing):
                raise VerificationError("symbols alone would replace it", member=str(path))
        elif not path.exists() or any(library.lost_debug_info for library in sharing):
            message = f"it was stripped, but a debugger would not find {path}"
            raise VerificationError(message, member=sharing[0].name)
    for path in sorted(staged.keys() - sought.keys()):
        raise VerificationError("it is the debug file of no stripped library", member=str(path))


def _place(library: Image) -> str:
    if digits := _build_id(library).hex():
        return f".build-id/{digits[:2]}/{digits[2:]}.debug"
    return f"{library.data.digest().hex()[:_NAME_DIGITS]}.debug"


def _build_id(image: Image) -> bytes:
    for section in image.sections:
        if section.name == ".note.gnu.build-id" and len(section.data) > _NOTE.size:
            is_little = image.data.read(5, 1) == b"\1"
            size = int.from_bytes(section.data.read(4, 4), "little" if is_little else "big")
            return section.data.peek(_NOTE.size, size)
    return b""


def _describes(saved: Image, library: Image) -> bool:
    """It needs the library's identity, its sections' addresses, and all that is not loaded."""
    if saved.data.peek(0, 4) != b"\x7fELF":
        return saved.data.equals(library.data)
    return (
        saved.facts["header"] == library.facts["header"]
        and _build_id(saved) == _build_id(library)
        and [(m.address, m.memory_size) for m in saved.mappings]
        == [(m.address, m.memory_size) for m in library.mappings]
        and len(saved.sections) == len(library.sections)
        and all(
            (new.name, new.address, new.traits[1:]) == (old.name, old.address, old.traits[1:])
            and (
                (old.loaded and old.kind != "SHT_NOTE")
                or not old.data
                or (new.kind == old.kind and new.data.equals(old.data))
            )
            for old, new in zip(library.sections, saved.sections, strict=True)
        )
    )
