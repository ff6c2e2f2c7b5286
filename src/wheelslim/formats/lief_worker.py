"""Models libraries with LIEF: a path a line in, a JSON model a line out.

This runs as a process of its own. LIEF is slow to import, holds a whole library in memory, and
is native code that a malformed file can crash. It imports nothing from wheelslim.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
from io import BufferedReader
from pathlib import Path
from typing import Any

import lief


def _model_elf(file: str | BufferedReader) -> dict[str, Any] | None:
    config = lief.ELF.ParserConfig()
    config.parse_symtab_symbols = config.parse_symbol_versions = False
    config.parse_notes = config.parse_overlay = config.parse_dyn_symbols = False
    binary = lief.ELF.parse(file, config)
    if binary is None:
        return None
    return {
        "sections": [(s.virtual_address, s.offset, s.size) for s in binary.sections],
        "segments": [(s.virtual_address, s.file_offset, s.physical_size) for s in binary.segments],
        "relocations": [
            (r.address, r.addend if r.is_rela else None, "RELATIVE" in str(r.type))
            for r in binary.dynamic_relocations
        ],
    }


def _model_pe(file: str | BufferedReader) -> dict[str, Any] | None:
    config = lief.PE.ParserConfig()
    config.parse_exports = config.parse_imports = config.parse_rsrc = False
    config.parse_signature = config.parse_exceptions = False
    binary = lief.PE.parse(file, config)
    if binary is None:
        return None
    return {
        "sections": [
            (s.virtual_address, s.virtual_size, s.pointerto_raw_data, s.sizeof_raw_data)
            for s in binary.sections
        ],
        "relocations": [
            block.virtual_address + entry.position
            for block in binary.relocations
            for entry in block.entries
            if entry.type == lief.PE.RelocationEntry.BASE_TYPES.DIR64
        ],
    }


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    lief.logging.disable()
    # The parent turned the collector off for the import, whose many objects all stay.
    gc.freeze()
    gc.enable()
    # Whatever native code prints must not land among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        kind, path = json.loads(line)
        model: object
        try:
            with Path(path).open("rb") as file:
                # LIEF reads twice as fast by name, but cannot open an accented one on Windows.
                model = (_model_elf if kind == "elf" else _model_pe)(
                    path if path.isascii() else file
                )
        except MemoryError:
            model = "out of memory"
        except Exception:
            model = None
        print(json.dumps(model), file=answers, flush=True)


if __name__ == "__main__":
    main()
