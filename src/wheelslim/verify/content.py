"""Tell whether two slices hold the same code, debug sections aside."""

from __future__ import annotations

import hashlib
import io

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from wheelslim.gpu.cubin import BYTELESS_TYPES, is_debug_section

_SECTION_KEYS = ("sh_type", "sh_flags", "sh_addr", "sh_link", "sh_info", "sh_addralign")
_SEGMENT_KEYS = ("p_type", "p_flags", "p_vaddr", "p_filesz", "p_memsz", "p_align")
_HEADER_KEYS = ("e_type", "e_machine", "e_version", "e_entry", "e_flags", "e_shstrndx")


def fingerprint(content: bytes) -> bytes:
    """A digest that stripping a cubin, or padding PTX, does not change."""
    if content.startswith(b"\x7fELF"):
        try:
            return _elf_fingerprint(content)
        except (ELFError, ArithmeticError, ValueError):
            return hashlib.sha256(content).digest()
    return hashlib.sha256(content.rstrip(b"\0")).digest()


def _elf_fingerprint(content: bytes) -> bytes:
    binary, view = ELFFile(io.BytesIO(content)), memoryview(content)
    digest = hashlib.sha256(content[:16] + repr([binary[key] for key in _HEADER_KEYS]).encode())
    if max(binary.num_sections(), binary.num_segments()) > len(content) // 32:
        raise ValueError("more rows than could fit")
    names = binary._get_section_header(binary.get_shstrndx())
    strings = content[names["sh_offset"] : names["sh_offset"] + names["sh_size"]]
    segments = [binary._get_segment_header(n) for n in range(binary.num_segments())]
    digest.update(repr([[s[key] for key in _SEGMENT_KEYS] for s in segments]).encode())
    digest.update(repr([s["p_offset"] == binary["e_phoff"] for s in segments]).encode())
    for index in range(binary.num_sections()):
        row = binary._get_section_header(index)
        name = strings[row["sh_name"] : strings.find(b"\0", row["sh_name"])]
        digest.update(name + repr([row[key] for key in _SECTION_KEYS]).encode())
        if is_debug_section(name):
            continue
        offset, size = row["sh_offset"], row["sh_size"]
        digest.update(b"%d" % size)
        if size and row["sh_type"] not in ("SHT_NULL", "SHT_NOBITS", *BYTELESS_TYPES):
            # A section must also keep its alignment, and its place in its segment.
            starts = (
                s["p_offset"] for s in segments if 0 <= offset - s["p_offset"] < s["p_filesz"]
            )
            places = [offset % max(row["sh_addralign"], 1), *(offset - start for start in starts)]
            digest.update(repr(places).encode())
            digest.update(view[offset : offset + size])
    return digest.digest()
