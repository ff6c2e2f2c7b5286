"""Tell files apart by their content, not their names."""

from __future__ import annotations

import struct
from pathlib import Path

from wheelslim.binary import elf, pe
from wheelslim.binary.bare import Bare
from wheelslim.binary.model import Host
from wheelslim.binary.modeller import Modeller
from wheelslim.support.spans import Span

RELOCATABLE_SECTIONS = (elf.RELOCATABLE_SECTION, pe.RELOCATABLE_SECTION)
_FATBIN = b"\x50\xed\x55\xba"
_DEVICE_MACHINES = (190, 224)  # CUDA, AMDGPU


def may_be_binary(head: bytes) -> bool:
    return head.startswith((b"\x7fELF", b"MZ", _FATBIN))


def why_left_alone(name: str, head: bytes) -> str:
    """The reason that a file which looks like a library is not one to edit, if there is one."""
    if head.startswith((b"!<arch>\n", b"!<thin>\n")):
        return "it is a static archive"
    if head.startswith(b"\x7fELF") and len(head) >= 20:
        kind, machine = struct.unpack_from(">HH" if head[5] == 2 else "<HH", head, 16)
        if machine in _DEVICE_MACHINES:
            return "it is a bare code object"
        return "" if kind in (2, 3) else "it is an object file, not a linked library"
    if (name.endswith(".so") or ".so." in name) and (b"INPUT" in head or b"GROUP" in head):
        return "it is a linker script"
    return ""


def open_host(path: Path, modeller: Modeller) -> Host | None:
    data = Span.of_file(path)
    head = data.peek(0, 4)
    if head == _FATBIN:
        return Bare(data)
    if head == b"\x7fELF":
        return elf.Elf(path, modeller)
    return pe.Pe(path, modeller) if head[:2] == b"MZ" and pe.is_pe64(data) else None
