"""Find the addresses that x86-64 machine code refers to.

Instructions have no fixed length, so every byte is tried as the start of an operand. The few
candidates that give a sought address are then disassembled, because most are chance matches.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from wheelslim.formats.references.model import Loaded, Program, Sought
from wheelslim.formats.references.search import RangeSet, words

_LONGEST_IMMEDIATE = 4
_LONGEST_INSTRUCTION = 15
_FATBIN_HEADER_SIZE = 16
# How many bytes before a candidate to start disassembling. A disassembler that starts inside an
# instruction soon finds the real boundaries, but in repetitive code that takes dozens of them.
_LOOK_BEHINDS = (1024, 1023)
_WIDE_LEA_OR_MOV = (b"\x48\x8d", b"\x4c\x8d", b"\x48\x8b", b"\x4c\x8b")
_RIP_RELATIVE = re.compile(r"\[rip ([+-]) (\w+)\]")
_NUMBER = re.compile(r"0x[0-9a-f]+")


def search(program: Program, sought: Sought) -> Iterator[int]:
    """Yield the sought addresses that the program's instructions refer to."""
    near = RangeSet(sought.near)
    # A displacement counts from the instruction's end, and an immediate may lie between the two.
    roughly_near = RangeSet((low - _LONGEST_IMMEDIATE, high) for low, high in sought.near)
    headers = [(start, start + _FATBIN_HEADER_SIZE) for start in sought.starts]
    ends = [(high - 1, high) for _, high in sought.within]
    headers_and_ends = RangeSet(headers + ends)
    for code in program.code:
        for address, chunk in code.chunks():
            targets = _relative_targets(code, address, chunk, roughly_near)
            yield from (target for target in targets if target in near)
            yield from _movabs_targets(chunk, program, near)
            if program.constants:
                yield from _absolute_targets(code, address, chunk, headers_and_ends)


def _relative_targets(code: Loaded, address: int, chunk: bytes, ranges: RangeSet) -> Iterator[int]:
    """Yield the targets of the RIP-relative operands in `chunk` that seem to point into `ranges`.

    `chunk` is the part of `code` that starts at `address`.
    """
    # A ModRM byte with mod 00 and r/m 101 is followed by a 32-bit displacement from RIP.
    is_relative_modrm = np.frombuffer(chunk, np.uint8)[:-4] & 0xC7 == 0x05
    positions = np.flatnonzero(is_relative_modrm) + 1
    targets = positions + words(chunk, "<i4", 1)[positions] + (address + 4)
    for index in ranges.select(targets):
        position = int(positions[index])
        opcode = chunk[max(0, position - 3) : position - 1]
        if opcode in _WIDE_LEA_OR_MOV:  # the usual case, which needs no disassembly
            yield int(targets[index])
            continue
        for end, operands in _instructions_around(code, address + position):
            if match := _RIP_RELATIVE.search(operands):
                sign, distance = match.groups()
                yield end + int(sign + distance, 0)


def _movabs_targets(chunk: bytes, program: Program, ranges: RangeSet) -> Iterator[int]:
    """Yield the addresses in `ranges` that `movabs` instructions load, as in the large code model.

    In position-independent code, the operand is a distance from the global offset table.
    """
    # movabs is the prefix 0x48 or 0x49, an opcode from 0xB8 to 0xBF, and a 64-bit operand.
    raw = np.frombuffer(chunk, np.uint8)
    before_opcodes = np.flatnonzero(raw[1:-8] & 0xF8 == 0xB8)
    starts = before_opcodes[raw[before_opcodes] & 0xFE == 0x48]
    values = words(chunk, "<i8", 1)[starts + 2]
    bases = [0] if program.constants else program.global_offset_tables
    for base in bases:
        targets = values + base
        yield from targets[ranges.select(targets)].tolist()


def _absolute_targets(code: Loaded, address: int, chunk: bytes, ranges: RangeSet) -> Iterator[int]:
    """Yield the addresses in `ranges` that instructions in `chunk` hold as 32-bit constants."""
    values = words(chunk, "<u4", 1)
    for position in ranges.select(values).tolist():
        value = int(values[position])
        if value in _constants_around(code, address + position):
            yield value


def _constants_around(code: Loaded, address: int) -> set[int]:
    """Return the constant operands of the instructions that may cover `address`."""
    constants: set[int] = set()
    for _, operands in _instructions_around(code, address):
        numbers = _NUMBER.findall(_RIP_RELATIVE.sub("", operands))
        constants.update(int(number, 16) for number in numbers)
    return constants


def _instructions_around(code: Loaded, address: int) -> Iterator[tuple[int, str]]:
    """Yield (end address, operands) of each instruction that may cover 4 bytes at `address`."""
    import capstone  # slow to import, and many libraries need no disassembly

    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.skipdata = True
    for look_behind in _LOOK_BEHINDS:
        first = max(code.address, address - look_behind)
        data = code.data.peek(first - code.address, address - first + _LONGEST_INSTRUCTION)
        for start, size, _, operands in decoder.disasm_lite(data, first):
            if start < address and address + 4 <= start + size:
                yield start + size, operands
