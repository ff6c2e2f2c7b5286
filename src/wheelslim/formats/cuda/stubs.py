"""Tell a kernel that does work from a stub, which `#if __CUDA_ARCH__` has left with no body.

A stub may print, assert or trap, but touches no memory. Where that can't be told, a kernel is
neither.
"""

from __future__ import annotations

import re

from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import Target

_FIRST_WITH_WIDE_INSTRUCTIONS = 70
# The low nine bits of LD, LDG, LDS, ST, STG, STS, ATOM, ATOMS, RED, ATOMG and LDGSTS.
_MEMORY_OPCODES = frozenset(
    {0x180, 0x181, 0x184, 0x185, 0x186, 0x188, 0x18A, 0x18C, 0x18E, 0x1A8, 0x1AE}
)
# Textures and tensor copies have opcodes of their own, but never fit in this many bytes.
_LARGEST_STUB = 1024
_SIZE_OF_EMPTY, _SIZE_OF_WORKING = 64, 512  # for instruction sets that are not decoded
_PTX_WORK = re.compile(
    rb"\s(?:(?:ldu?|st)\.(?!param|local|const)|(?:atom|red|cp|tex|tld4|suld|sust|sured|multimem)\."
    rb"|call(?:\.uni)?\s+(?:\([^)]*\),\s*)?(?!vprintf|__assertfail)[\w%$])"
)


def machine_code_works(target: Target, code: memoryview) -> bool | None:
    """Whether a kernel's machine code does any work, or None if that is not known."""
    if target.vendor == AMD or target.number < _FIRST_WITH_WIDE_INSTRUCTIONS:
        known = not _SIZE_OF_EMPTY < len(code) <= _SIZE_OF_WORKING
        return len(code) > _SIZE_OF_EMPTY if known else None
    opcodes = code[: len(code) // 16 * 16].cast("H")[::8]
    if any(opcode & 0x1FF in _MEMORY_OPCODES for opcode in opcodes):
        return True
    return False if len(code) <= _LARGEST_STUB else None


def ptx_works(ptx: bytes, start: int, end: int) -> bool:
    """Whether the kernel whose text lies between these offsets does any work."""
    return _PTX_WORK.search(ptx, start, end) is not None
