"""Recognise the kind of a binary file from its first bytes, and open it."""

from __future__ import annotations

import re
import struct
from pathlib import Path

from wheelslim.formats import ar
from wheelslim.formats.binary import Binary, FatbinFile
from wheelslim.formats.elf import sections as elf_sections
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.tables import (
    EI_DATA,
    EI_NIDENT,
    ELFDATA2MSB,
    EM_AMDGPU,
    EM_CUDA,
    ET_DYN,
    ET_EXEC,
)
from wheelslim.formats.elf.tables import MAGIC as ELF_MAGIC
from wheelslim.formats.elf.unlinked import THIN_ARCHIVE, Unlinked
from wheelslim.formats.lief_model import ModelReader
from wheelslim.formats.pe.library import RELOCATABLE_SECTION as PE_RELOCATABLE
from wheelslim.formats.pe.library import Pe
from wheelslim.formats.pe.tables import is_pe64
from wheelslim.support.spans import Span

RELOCATABLE_SECTIONS = (elf_sections.RELOCATABLE_SECTION, PE_RELOCATABLE)

# Reasons that `why_left_alone` returns, and that its callers compare with.
ARCHIVE = "it is a static archive"
CODE_OBJECT = "it is a standalone cubin or AMD code object, not a library"
OBJECT_FILE = "it is an object file, not a linked library"
UNLINKED = (ARCHIVE, THIN_ARCHIVE, OBJECT_FILE)

_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_PE_MAGIC = b"MZ"
_ELF_HEAD_SIZE = 20  # enough of an ELF header to hold e_type and e_machine
_MACHINES = {
    3: "i686", 21: "ppc64", 22: "s390x", 40: "armv", 62: "x86_64", 183: "aarch64",
    243: "riscv64", 258: "loongarch64",
}  # fmt: skip
_MACH_O = (b"\xfe\xed\xfa\xce", b"\xfe\xed\xfa\xcf", b"\xce\xfa\xed\xfe", b"\xcf\xfa\xed\xfe")
# A Java class file has the same magic number as a universal Mach-O file. The next field tells them
# apart: it is a version of 45 or more in Java, and a small count of architectures in Mach-O.
_UNIVERSAL_MACH_O = re.compile(rb"\xca\xfe\xba[\xbe\xbf]\0\0\0[\x01-\x2c]")


def may_be_binary(head: bytes) -> bool:
    """Return whether `head` is the start of an ELF file, PE file, fatbin or static archive."""
    return head.startswith((ELF_MAGIC, _PE_MAGIC, _FATBIN_MAGIC, ar.MAGIC, ar.THIN_MAGIC))


def machine_of(head: bytes) -> str:
    """Return the processor of an ELF file as wheel tags spell it, such as "x86_64".

    `head` is the start of the file. Return "" if it is not an ELF file.
    """
    if not _is_elf(head):
        return ""
    _, machine = _elf_type_and_machine(head)
    return _MACHINES.get(machine, f"ELF machine {machine}")


def _is_elf(head: bytes) -> bool:
    return head.startswith(ELF_MAGIC) and len(head) >= _ELF_HEAD_SIZE


def _elf_type_and_machine(head: bytes) -> tuple[int, int]:
    byte_order = ">" if head[EI_DATA] == ELFDATA2MSB else "<"
    file_type, machine = struct.unpack_from(byte_order + "HH", head, EI_NIDENT)
    return file_type, machine


def why_left_alone(name: str, head: bytes) -> str:
    """Return why a file that resembles a library is not edited, such as "it is a linker script".

    `head` is the start of the file. Return "" for a real library, and for any unrelated file.
    """
    if head.startswith(ar.MAGIC):
        return ARCHIVE
    if head.startswith(ar.THIN_MAGIC):
        return THIN_ARCHIVE
    if head.startswith(_MACH_O) or _UNIVERSAL_MACH_O.match(head):
        return "it is a Mach-O file, a format that wheelslim does not edit"
    if _is_elf(head):
        file_type, machine = _elf_type_and_machine(head)
        if machine in (EM_CUDA, EM_AMDGPU):
            return CODE_OBJECT
        return "" if file_type in (ET_EXEC, ET_DYN) else OBJECT_FILE
    has_library_name = name.endswith(".so") or ".so." in name
    if has_library_name and (b"INPUT" in head or b"GROUP" in head):
        return "it is a linker script"
    return ""


def open_binary(path: Path, lief: ModelReader) -> Binary | None:
    """Open a file as the right subclass of `Binary`. Return None if its format is unsupported."""
    data = Span.of_file(path)
    head = data.peek(0, _ELF_HEAD_SIZE)
    if why_left_alone("", head) in UNLINKED:
        return Unlinked(data)
    if head.startswith(_FATBIN_MAGIC):
        return FatbinFile(data)
    if head.startswith(ELF_MAGIC):
        return Elf(path, lief)
    if head.startswith(_PE_MAGIC) and is_pe64(data):
        return Pe(path, lief)
    return None
