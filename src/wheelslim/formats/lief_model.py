"""LIEF's reading of a library: its sections, segments and relocations.

LIEF is slow to import, and is native code that a malformed file can crash. So `read_model` is
only ever called in the pool's isolated process.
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


class RelativeRelocations(NamedTuple):
    """An ELF file's pointers to itself, of every encoding. Arrays keep a million of them small."""

    slots: array[int]  # the addresses of the pointers whose relocations hold their targets
    addends: array[int]  # the target of each of those
    slots_without_addends: array[int]  # the addresses of those that hold their targets themselves


def read_model(kind: Literal["elf", "pe"], path: Path) -> Model:
    """Have LIEF parse a file."""
    try:
        import lief
    except ImportError as error:
        raise MachineError(f"LIEF cannot be imported: {error}") from error
    lief.logging.disable()
    with path.open("rb") as file:
        try:
            # LIEF reads twice as fast by name, but cannot open an accented one on Windows.
            model = (_elf if kind == "elf" else _pe)(str(path) if str(path).isascii() else file)
        except MemoryError:
            raise
        except Exception:
            model = None
    if model is None:
        raise MalformedError("LIEF cannot read it")
    return model


def _elf(file: str | BufferedReader) -> Model | None:
    import lief

    config = lief.ELF.ParserConfig()
    config.parse_symtab_symbols = config.parse_symbol_versions = False
    config.parse_notes = config.parse_overlay = config.parse_dyn_symbols = False
    binary = lief.ELF.parse(file, config)
    if binary is None:
        return None
    is_relative = cache(lambda kind: "RELATIVE" in str(kind))  # spelling a type out is slow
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


def _pe(file: str | BufferedReader) -> Model | None:
    import lief

    config = lief.PE.ParserConfig()
    config.parse_exports = config.parse_imports = config.parse_rsrc = False
    config.parse_signature = config.parse_exceptions = False
    binary = lief.PE.parse(file, config)
    if binary is None:
        return None
    return {
        "sections": [
            [s.virtual_address, s.virtual_size, s.pointerto_raw_data, s.sizeof_raw_data]
            for s in binary.sections
        ],
        "relocations": [
            block.virtual_address + entry.position
            for block in binary.relocations
            for entry in block.entries
            if entry.type == lief.PE.RelocationEntry.BASE_TYPES.DIR64
        ],
    }
