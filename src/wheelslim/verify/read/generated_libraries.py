"""Check the ELF structure of the libraries that a split generates.

These are the joiner, which assembles fatbins at load time, the packs, which hold the add-ons' GPU
code, and the empty stand-ins that are loaded in place of packs that are not installed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from wheelslim.errors import VerificationError
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.image import EXECUTABLE, WRITABLE, Image
from wheelslim.verify.read.joiner_table import TABLE_SECTION

LARGEST_PAGES = {"x86-64": 2**12, "aarch64": 2**16}

_READABLE = 0x4
_ELF_HEADER_SIZE = 64
# ELF version 1 in both fields, the System V or GNU ABI, no flags, and rows of the usual sizes.
_USUAL_HEADER = re.compile(
    rb"\x7fELF\x02\x01\x01[\0\x03]\0{8}\x03\0..\x01\0{3}.{24}\0{4}\x40\0\x38\0..\x40\0", re.DOTALL
)
# These dynamic entries make the loader run no code and patch nothing.
_PASSIVE_TAGS = {Tag.NEEDED, Tag.RUNPATH, Tag.SONAME, Tag.GNU_HASH}
_PASSIVE_TAGS |= {Tag.STRTAB, Tag.STRSZ, Tag.SYMTAB, Tag.SYMENT}
_JOINER_TAGS = {Tag.RELA, Tag.RELASZ, Tag.RELAENT, Tag.INIT_ARRAY, Tag.INIT_ARRAYSZ}


def is_joiner(image: Image) -> bool:
    """Return whether a library is a joiner, which loads add-ons, going by its section names."""
    return any(section.name == TABLE_SECTION for section in image.sections)


def check_form(name: str, image: Image) -> None:
    """Raise unless a library that `split` generated would load on any Linux for its CPU.

    Only a joiner, the library that loads the add-ons, may have code, relocations or a constructor.
    """
    if image.machine not in LARGEST_PAGES:
        raise VerificationError(f"{name} would not load: it is not a library for x86-64 or aarch64")
    faults = [*image.faults, *_form_faults(name, image)]
    if faults:
        raise VerificationError(f"{name} would not load as it should: {faults[0]}")


def _form_faults(name: str, image: Image) -> Iterator[str]:
    """Yield a message for each way in which the library differs from what a split generates."""
    page = LARGEST_PAGES[image.machine]
    if any(mapping.alignment < page for mapping in image.mappings):
        yield f"it is not aligned for pages of {page // 1024} KiB"

    code = [mapping for mapping in image.mappings if mapping.flags & EXECUTABLE]
    most_code_segments = 1 if is_joiner(image) else 0
    has_writable_code = any(mapping.flags & WRITABLE for mapping in code)
    if len(code) > most_code_segments or has_writable_code or image.has_executable_stack:
        yield "it asks for executable memory that it should not need"

    if not _USUAL_HEADER.match(image.data.peek(0, _ELF_HEADER_SIZE)):
        yield "its ELF header is not that of an ordinary shared library"
    dynamic = (image.mapping_at(s.address) for s in image.sections if s.kind == "SHT_DYNAMIC")
    if not all(mapping and mapping.flags & WRITABLE for mapping in dynamic):
        yield "it has a read-only dynamic section, which older loaders try to write to"
    if not all(mapping.flags & _READABLE for mapping in image.mappings):
        yield "one of its segments is not readable"

    allowed_tags = _PASSIVE_TAGS | _JOINER_TAGS if is_joiner(image) else _PASSIVE_TAGS
    if any(tag not in allowed_tags for tag, _ in image.dynamic):
        yield "it has an unexpected dynamic entry"
    if DynamicTables(image).texts(Tag.SONAME) != [name]:
        yield "its soname differs from its file name"
