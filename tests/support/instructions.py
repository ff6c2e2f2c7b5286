"""Hand-assembled ways in which code takes an address. Each is given its own address and that."""

import struct

NOP = 0xD503201F


def _relative(opcode: str, immediate: str = ""):
    head, tail = bytes.fromhex(opcode), bytes.fromhex(immediate)
    return lambda at, to: head + struct.pack("<i", to - at - len(head + tail) - 4) + tail


X86 = {
    "lea": _relative("488d05"),
    "lea r9": _relative("4c8d0d"),
    "mov eax": _relative("8b05"),
    "movzx": _relative("0fb605"),
    "cmp imm8": _relative("48833d", "07"),
    "cmp imm16": _relative("66813d", "3412"),
    "cmp imm32": _relative("813d", "50ed55ba"),
    "vmovdqu": _relative("c5fa6f05"),
}


def _words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _adr(distance: int, register: int = 1) -> int:
    return 0x10000000 | (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5 | register


def adrp(at: int, to: int) -> int:
    """Of x1."""
    return 0x80000000 | _adr((to >> 12) - (at >> 12))


def add(to: int, register: int = 1) -> int:
    return 0x91000000 | (to & 0xFFF) << 10 | register << 5


def _paged(*between: int, register: int = 1):
    return lambda at, to: _words(adrp(at, to), *between, add(to, register))


AARCH64_PLAIN = {
    "adr": lambda at, to: _words(_adr(to - at)),
    "adrp add": _paged(),
    "adrp, others, add": _paged(*[NOP] * 20),
    "adrp ldr": lambda at, to: _words(adrp(at, to), 0xF9400020 | (to & 0xFFF) // 8 << 10),
}
AARCH64_INDIRECT = {
    "across a branch": _paged(0x14000002, 0xD2800001),  # b over mov x1, 0
    "across a call": _paged(0x94000010),
    "copied": _paged(0xAA0103F3, 0xD2800001, register=19),  # mov x19, x1; mov x1, 0
    "ldr literal": lambda at, to: _words(0x58000000 | (to - at >> 2 & 0x7FFFF) << 5),
    "adr of the page": lambda at, to: _words(_adr((to & ~0xFFF) - at), add(to)),
}
spilled = _paged(0xF90003E1, 0xD2800001, 0xF94003E5, register=5)  # str x1, [sp]; ...; ldr x5, [sp]
overwritten = _paged(0xD2800001)
