"""Read a library's sections, segments and relocations with LIEF.

The result is called the model, and holds only plain values. `read_model` is only called in a
separate process, for two reasons: LIEF is slow to import, and a malformed file can crash it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Any, Literal, NamedTuple

from wheelslim.errors import MachineError, MalformedError

Model = dict[str, Any]
ModelReader = Callable[[Literal["elf", "pe"], Path], Model]

HEADERS_DIFFER = "its headers are ambiguous: wheelslim and the parser LIEF read them differently"


class RelativeRelocations(NamedTuple):
    """The relative relocations of an ELF file, whether they are stored as RELA, REL or RELR.

    A slot is the address of a pointer that the loader relocates. Arrays are used because a library
    can have a million slots.
    """

    slots: array[int]  # the slots of the RELA relocations
    addends: array[int]  # the address that each of those slots points at
    slots_without_addends: array[int]  # REL and RELR slots, which hold the address themselves


def read_model(kind: Literal["elf", "pe"], path: Path) -> Model:
    """Parse a file with LIEF, and return its sections, relocations and, for ELF, segments.

    Raise MalformedError if LIEF cannot parse the file.
    """
    try:
        import lief
    except ImportError as error:
        raise MachineError(
            f"wheelslim needs the Python package LIEF, but cannot import it: {error}"
        ) from error
    lief.logging.disable()
    parse = _parse_elf if kind == "elf" else _parse_pe
    with path.open("rb") as file:
        try:
            # LIEF reads twice as fast from a path, but cannot open a non-ASCII path on Windows.
            model = parse(str(path) if str(path).isascii() else file)
        except MemoryError:
            raise
        except Exception:
            model = None
    if model is None:
        raise MalformedError("the binary parser LIEF cannot read it")
    return model


def _parse_elf(file: str | BufferedReader) -> Model | None:
    import lief

    config = lief.ELF.ParserConfig()
    config.parse_symtab_symbols = config.parse_symbol_versions = False
    config.parse_notes = config.parse_overlay = config.parse_dyn_symbols = False
    binary = lief.ELF.parse(file, config)
    if binary is None:
        return None

    @cache  # converting a relocation type to text is slow
    def is_relative(kind: object) -> bool:
        return "RELATIVE" in str(kind)

    found = RelativeRelocations(array("Q"), array("q"), array("Q"))
    for relocation in binary.dynamic_relocations:
        if not is_relative(relocation.type):
            continue
        if relocation.is_rela:
            found.slots.append(relocation.address)
            found.addends.append(relocation.addend)
        else:
            found.slots_without_addends.append(relocation.address)
    return {
        "sections": [[s.virtual_address, s.offset, s.size] for s in binary.sections],
        "segments": [[s.virtual_address, s.file_offset, s.physical_size] for s in binary.segments],
        "relocations": found,
    }


def _parse_pe(file: str | BufferedReader) -> Model | None:
    import lief

    config = lief.PE.ParserConfig()
    config.parse_exports = config.parse_imports = config.parse_rsrc = False
    config.parse_signature = config.parse_exceptions = False
    binary = lief.PE.parse(file, config)
    if binary is None:
        return None
    pointer_addresses = []
    for block in binary.relocations:
        for entry in block.entries:
            if entry.type == lief.PE.RelocationEntry.BASE_TYPES.DIR64:
                pointer_addresses.append(block.virtual_address + entry.position)
    return {
        "sections": [
            [s.virtual_address, s.virtual_size, s.pointerto_raw_data, s.sizeof_raw_data]
            for s in binary.sections
        ],
        "relocations": pointer_addresses,
    }
