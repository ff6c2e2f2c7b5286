"""Addresses that x86-64 code forms.

Instructions have no fixed length, so every byte is tried as the start of an operand. The few that
give a sought address are then disassembled, since most of them are parts of other instructions.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from wheelslim.formats.references.model import Loaded, Program, Sought
from wheelslim.formats.references.search import Windows, words

_LONGEST_IMMEDIATE, _LONGEST_INSTRUCTION = 4, 15
_HEADER_SIZE = 16
# A disassembler falls into step with the real instructions soon, but in repetitive code it can
# take dozens of them.
_RUN_UPS = (1024, 1023)
_WIDE_LEA_OR_MOV = (b"\x48\x8d", b"\x4c\x8d", b"\x48\x8b", b"\x4c\x8b")
_RELATIVE = re.compile(r"\[rip ([+-]) (\w+)\]")
_NUMBER = re.compile(r"0x[0-9a-f]+")


def search(program: Program, sought: Sought) -> Iterator[int]:
    """The sought addresses that the program's instructions hold."""
    near = Windows(sought.near)
    # An immediate may follow the displacement, which counts from the instruction's end.
    roughly_near = Windows((low - _LONGEST_IMMEDIATE, high) for low, high in sought.near)
    headers = Windows(
        [(start, start + _HEADER_SIZE) for start in sought.starts]
        + [(high - 1, high) for _, high in sought.within]
    )
    for code in program.code:
        for address, piece in code.pieces():
            for place, target, is_certain in _displacements(address, piece, roughly_near):
                found = [target] if is_certain else _relative_targets(code, place)
                yield from (target for target in found if target in near)
            yield from _wide_constants(piece, program, near)
            if program.constants:
                values = words(piece, "<u4", 1)
                for position in headers.select(values).tolist():
                    if int(values[position]) in _constants(code, address + position):
                        yield int(values[position])


def _displacements(address: int, piece: bytes, near: Windows) -> Iterator[tuple[int, int, bool]]:
    """Each possible RIP-relative operand: its address, its target, and whether it is certain."""
    is_relative_mode = np.frombuffer(piece, np.uint8)[:-4] & 0xC7 == 0x05
    positions = np.flatnonzero(is_relative_mode) + 1
    targets = positions + words(piece, "<i4", 1)[positions] + (address + 4)
    for index in near.select(targets):
        position = int(positions[index])
        opcode = piece[max(0, position - 3) : position - 1]
        yield address + position, int(targets[index]), opcode in _WIDE_LEA_OR_MOV


def _wide_constants(piece: bytes, program: Program, near: Windows) -> Iterator[int]:
    """The large code model loads a 64-bit address, or a distance from the global offset table."""
    raw = np.frombuffer(piece, np.uint8)
    opcodes = np.flatnonzero(raw[1:-8] & 0xF8 == 0xB8)
    values = words(piece, "<i8", 1)[opcodes[raw[opcodes] & 0xFE == 0x48] + 2]
    for base in [0] if program.constants else program.global_offset_tables:
        yield from (values[near.select(values + base)] + base).tolist()


def _instructions(code: Loaded, place: int) -> Iterator[tuple[int, str]]:
    """The end and the operands of each instruction that may hold the four bytes at `place`."""
    import capstone  # slow to import, and many libraries have no place to disassemble

    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.skipdata = True
    for run_up in _RUN_UPS:
        start = max(code.address, place - run_up)
        data = code.data.peek(start - code.address, place - start + _LONGEST_INSTRUCTION)
        for address, size, _, operands in decoder.disasm_lite(data, start):
            if address < place and place + 4 <= address + size:
                yield address + size, operands


def _relative_targets(code: Loaded, place: int) -> list[int]:
    return [
        end + int(match[1] + match[2], 0)
        for end, operands in _instructions(code, place)
        if (match := _RELATIVE.search(operands))
    ]


def _constants(code: Loaded, place: int) -> set[int]:
    return {
        int(number, 16)
        for _, operands in _instructions(code, place)
        for number in _NUMBER.findall(_RELATIVE.sub("", operands))
    }
