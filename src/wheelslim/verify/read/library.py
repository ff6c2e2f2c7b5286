"""The second reading of a library, which never uses LIEF."""

from __future__ import annotations

from elftools.common.exceptions import ELFError

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import NamedFile, Span
from wheelslim.verify.read.elf import read_elf
from wheelslim.verify.read.image import Image, Mapping
from wheelslim.verify.read.objects import is_unlinked, read_unlinked


def read_image(data: Span) -> Image:
    """Read a file on disk: an ELF or PE file, an archive, or else bare device code."""
    assert isinstance(data.source, NamedFile)
    head = data.peek(0, 4)
    try:
        if is_unlinked(data):
            return read_unlinked(data)
        if head == b"\x7fELF":
            return read_elf(data, data.source.path)
        if head[:2] == b"MZ":
            from wheelslim.verify.read.pe import read_pe

            return read_pe(data, data.source.path)
    except (ELFError, MalformedError, ArithmeticError, ValueError) as error:
        raise VerificationError(f"its headers cannot be read: {error}") from error
    return Image(data, [Mapping(0, 0, len(data), len(data), 0)], device_ranges=[(0, len(data))])
