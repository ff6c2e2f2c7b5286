"""Tell files apart by their content, not their names."""

from __future__ import annotations

import re
import struct
from pathlib import Path

from wheelslim.formats import ar
from wheelslim.formats.binary import BareCode, Binary
from wheelslim.formats.elf import sections as elf_sections
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.tables import EM_AMDGPU, EM_CUDA
from wheelslim.formats.elf.unlinked import THIN_ARCHIVE, Unlinked
from wheelslim.formats.lief_model import ModelReader
from wheelslim.formats.pe.library import RELOCATABLE_SECTION as PE_RELOCATABLE
from wheelslim.formats.pe.library import Pe, is_pe64
from wheelslim.support.spans import Span

RELOCATABLE_SECTIONS = (elf_sections.RELOCATABLE_SECTION, PE_RELOCATABLE)
_FATBIN = b"\x50\xed\x55\xba"
_MACHINES = {
    3: "i686", 21: "ppc64", 22: "s390x", 40: "armv", 62: "x86_64", 183: "aarch64",
    243: "riscv64", 258: "loongarch64",
}  # fmt: skip
ARCHIVE, CODE_OBJECT = "it is a static archive", "it is a bare code object"
OBJECT_FILE = "it is an object file, not a linked library"
UNLINKED = (ARCHIVE, THIN_ARCHIVE, OBJECT_FILE)
_MACH_O = (b"\xfe\xed\xfa\xce", b"\xfe\xed\xfa\xcf", b"\xce\xfa\xed\xfe", b"\xcf\xfa\xed\xfe")
# Java's classes start alike, but go on with a version from 45 up instead of a count of machines.
_UNIVERSAL = re.compile(rb"\xca\xfe\xba[\xbe\xbf]\0\0\0[\x01-\x2c]")


def may_be_binary(head: bytes) -> bool:
    return head.startswith((b"\x7fELF", b"MZ", _FATBIN, ar.MAGIC, ar.THIN_MAGIC))


def machine_of(head: bytes) -> str:
    """The processor of the ELF file that starts so, as wheel tags spell it. Empty if not ELF."""
    if not head.startswith(b"\x7fELF") or len(head) < 20:
        return ""
    _, number = _elf_identity(head)
    return _MACHINES.get(number, f"ELF machine {number}")


def _elf_identity(head: bytes) -> tuple[int, int]:
    kind, machine = struct.unpack_from(">HH" if head[5] == 2 else "<HH", head, 16)
    return kind, machine


def why_left_alone(name: str, head: bytes) -> str:
    """The reason that a file which looks like a library is not one to edit, if there is one."""
    if head.startswith((ar.MAGIC, ar.THIN_MAGIC)):
        return ARCHIVE if head.startswith(ar.MAGIC) else THIN_ARCHIVE
    if head.startswith(_MACH_O) or _UNIVERSAL.match(head):
        return "it is a Mach-O file, and those are not edited"
    if head.startswith(b"\x7fELF") and len(head) >= 20:
        kind, machine = _elf_identity(head)
        if machine in (EM_CUDA, EM_AMDGPU):
            return CODE_OBJECT
        return "" if kind in (2, 3) else OBJECT_FILE
    if (name.endswith(".so") or ".so." in name) and (b"INPUT" in head or b"GROUP" in head):
        return "it is a linker script"
    return ""


def open_host(path: Path, lief: ModelReader) -> Binary | None:
    """Open a file by its content. None if it is of no kind that is edited."""
    data = Span.of_file(path)
    if why_left_alone("", data.peek(0, 20)) in UNLINKED:
        return Unlinked(data)
    head = data.peek(0, 4)
    if head == _FATBIN:
        return BareCode(data)
    if head == b"\x7fELF":
        return Elf(path, lief)
    return Pe(path, lief) if head[:2] == b"MZ" and is_pe64(data) else None
