"""Addresses that AArch64 code forms.

`adrp` gives only a page. The rest comes from a later instruction, so the register is followed
through the code until it is overwritten.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from wheelslim.formats.references.model import Loaded, Program, Sought
from wheelslim.formats.references.search import Numbers, Windows, words

_PAGE = 4096
# Compilers reach several objects from one "section anchor", which lies this far around them.
_ANCHOR_AFTER, _ANCHOR_BEFORE = 256, 4096
_LONGEST_TRACE = 1024
_STACK_POINTER = 31


class _Form:
    """The instructions whose bits under a mask have one value."""

    def __init__(self, mask: int, value: int) -> None:
        self.mask, self.value = mask, value

    def __contains__(self, word: int) -> bool:
        return word & self.mask == self.value

    def find(self, code: Numbers) -> Numbers:
        return np.flatnonzero(code & self.mask == self.value)


_ADR, _ADRP = _Form(0x9F000000, 0x10000000), _Form(0x9F000000, 0x90000000)
_LOAD_LITERAL = _Form(0x3B000000, 0x18000000)
_ADD, _MOVE = _Form(0xFFC00000, 0x91000000), _Form(0xFFE0FFE0, 0xAA0003E0)
_MOVE_LOW, _MOVE_HIGH = _Form(0x5FE00000, 0x52800000), _Form(0x5FE00000, 0x52A00000)
_ACCESS = _Form(0x3B000000, 0x39000000)  # a load or store at a register plus a scaled offset
_INTEGER_ACCESS, _PAIR = _Form(0x0E000000, 0x08000000), _Form(0x3E000000, 0x28000000)
_WITH_IMMEDIATE, _WITH_REGISTER = _Form(0x1C000000, 0x10000000), _Form(0x0E000000, 0x0A000000)
_CONDITIONAL_COMPARE = _Form(0x1FE00000, 0x1A400000)
_JUMP, _CALL = _Form(0xFC000000, 0x14000000), _Form(0xFC000000, 0x94000000)
_JUMP_TO_REGISTER, _CALL_REGISTER = _Form(0xFFFFFC1F, 0xD61F0000), _Form(0xFFFFFC1F, 0xD63F0000)
_RETURN = _Form(0xFFFFF000, 0xD65F0000)
_BRANCH, _BRANCH_ON_ZERO = _Form(0xFF000000, 0x54000000), _Form(0x7E000000, 0x34000000)
_BRANCH_ON_BIT = _Form(0x7E000000, 0x36000000)


def search(program: Program, sought: Sought) -> Iterator[int]:
    """The sought addresses that the program's instructions form or can reach from an anchor."""
    near, within = Windows(sought.near), Windows(sought.within)
    reach = [
        (max(low, start - _ANCHOR_BEFORE), min(high, start + _ANCHOR_AFTER))
        for low, high in sought.within
        for start in sought.starts
        if low <= start < high
    ]
    pages = Windows((low - low % _PAGE, high) for low, high in [*reach, *sought.near])
    starts = set(sought.starts)
    for code in program.code:
        tracer = _Tracer(code, starts)
        for address, piece in code.pieces():
            instructions = words(piece, "<u4", 4)
            found = set(_direct_targets(address, instructions, near))
            for place, page in _pages(address, instructions, pages):
                found.update(tracer.uses(place, page))
            for target in (target for target in found if target in within):
                # A byte inside each, since its very start would also count as its neighbour's end.
                reached = [s + 1 for s in starts if -_ANCHOR_AFTER <= s - target < _ANCHOR_BEFORE]
                yield from [target, *reached] if reached or target in near else []
            if program.constants:
                yield from _wide_moves(instructions, near)


def _distances(instructions: Numbers, form: _Form) -> tuple[Numbers, Numbers]:
    """The byte position and the signed 21-bit immediate of each such instruction."""
    indices = form.find(instructions)
    chosen = instructions[indices].astype(np.int64)
    low_bits = 0 if form is _LOAD_LITERAL else chosen >> 29 & 3
    return 4 * indices, ((chosen >> 3 & 0x1FFFFC | low_bits) ^ 2**20) - 2**20


def _direct_targets(address: int, instructions: Numbers, near: Windows) -> Iterator[int]:
    for form in (_ADR, _LOAD_LITERAL):
        positions, distances = _distances(instructions, form)
        targets = positions + distances + address
        yield from targets[near.select(targets)].tolist()


def _pages(address: int, instructions: Numbers, pages: Windows) -> Iterator[tuple[int, int]]:
    """Linkers turn some `adrp` into an `adr` of the same page, to avoid a processor's erratum."""
    for form in (_ADRP, _ADR):
        positions, distances = _distances(instructions, form)
        places = positions + address
        targets = (places // _PAGE + distances) * _PAGE if form is _ADRP else places + distances
        for index in pages.select(targets):
            if not targets[index] % _PAGE:
                yield int(places[index]), int(targets[index])


def _wide_moves(instructions: Numbers, near: Windows) -> Iterator[int]:
    """Without PIC, the large code model builds an address from 16-bit halves."""
    for index in _MOVE_HIGH.find(instructions):
        high = int(instructions[index])
        for low in instructions[max(0, index - 8) : index + 8].tolist():
            target = _field(high, 5, 16) << 16 | _field(low, 5, 16)
            if low in _MOVE_LOW and low & 31 == high & 31 and target in near:
                yield target


def _field(word: int, first: int, bits: int) -> int:
    return word >> first & (1 << bits) - 1


def _branch_distance(word: int, first: int, bits: int) -> int:
    return 4 * ((_field(word, first, bits) ^ 1 << bits - 1) - (1 << bits - 1))


class _Tracer:
    def __init__(self, code: Loaded, starts: set[int]) -> None:
        self._code, self._starts = code, starts
        self._cached_page, self._cached = -1, list[int]()

    def _word(self, address: int) -> int | None:
        page, position = divmod(address - self._code.address, _PAGE)
        if page != self._cached_page:
            data = self._code.data.peek(page * _PAGE, _PAGE) if page >= 0 else b""
            self._cached_page, self._cached = page, words(data, "<u4", 4).tolist()
        return self._cached[position // 4] if position // 4 < len(self._cached) else None

    def uses(self, origin: int, page: int) -> Iterator[int]:
        """The addresses that are formed from the page that the instruction at `origin` gives."""
        waiting = [(origin + 4, (self._word(origin) or 0) & 31)]
        seen: set[tuple[int, int]] = set()
        lost = False
        while waiting and len(seen) < _LONGEST_TRACE:
            address, register = state = waiting.pop()
            if state in seen or (word := self._word(address)) is None:
                continue
            seen.add(state)
            if _field(word, 5, 5) == register and (word in _ADD or word in _ACCESS):
                yield page + _offset(word)
            if word in _MOVE and _field(word, 16, 5) == register:
                waiting.append((address + 4, word & 31))
            lost |= word in _JUMP_TO_REGISTER or _stores(word, register)
            if not _overwrites(word, register):
                waiting += [(address + step, register) for step in _steps(word)]
        if (lost or waiting) and any(page <= start < page + _PAGE for start in self._starts):
            # The page may come back in any register, so take any sum that gives an exact start.
            for address in range(origin, origin + 4 * _LONGEST_TRACE, 4):
                word = self._word(address) or 0
                is_sum = word in _ADD and _field(word, 5, 5) != _STACK_POINTER
                if is_sum and page + _offset(word) in self._starts:
                    yield page + _offset(word)


def _offset(word: int) -> int:
    if word in _ADD:
        return _field(word, 10, 12)
    is_vector_of_16 = word & 0x04800000 == 0x04800000
    return _field(word, 10, 12) << (4 if is_vector_of_16 else word >> 30)


def _steps(word: int) -> list[int]:
    """The distances to the instructions that may run next."""
    if word in _JUMP:
        return [_branch_distance(word, 0, 26)]
    if word in _BRANCH or word in _BRANCH_ON_ZERO:
        return [_branch_distance(word, 5, 19), 4]
    if word in _BRANCH_ON_BIT:
        return [_branch_distance(word, 5, 14), 4]
    return [] if word in _RETURN or word in _JUMP_TO_REGISTER else [4]


def _transfers(word: int, register: int) -> bool:
    registers = (word & 31, _field(word, 10, 5)) if word in _PAIR else (word & 31,)
    return word in _INTEGER_ACCESS and register in registers


def _is_load(word: int) -> bool:
    return word in _LOAD_LITERAL or bool(_field(word, 22, 1 if word in _PAIR else 2))


def _stores(word: int, register: int) -> bool:
    return _transfers(word, register) and not _is_load(word)


def _overwrites(word: int, register: int) -> bool:
    if word in _CALL or word in _CALL_REGISTER:
        return register == 0  # a compiler that knows the callee may count on any other
    if word in _WITH_IMMEDIATE or word in _WITH_REGISTER:
        return word & 31 == register and word not in _CONDITIONAL_COMPARE
    return _transfers(word, register) and _is_load(word)
