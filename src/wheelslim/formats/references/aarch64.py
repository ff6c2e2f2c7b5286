"""Find the addresses that AArch64 machine code refers to.

Most addresses take two instructions. `adrp` puts the address of a 4 KiB page into a register, and a
later `add`, load or store adds the offset within the page. So the search traces that register
through the code until the register is overwritten.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from wheelslim.formats.references.model import Loaded, Program, Sought
from wheelslim.formats.references.search import Numbers, RangeSet, words

_PAGE = 4096
# Compilers reach several objects from one base address, called a section anchor. An anchor can lie
# this far after or before the start of an object that it is used for.
_ANCHOR_AFTER = 256
_ANCHOR_BEFORE = 4096
_LONGEST_TRACE = 1024  # in instructions
_WIDE_MOVE_REACH = 8  # how many instructions may separate the two halves of an address
_STACK_POINTER = 31


class _Form:
    """A class of instructions, recognised by `word & mask == value`."""

    def __init__(self, mask: int, value: int) -> None:
        self.mask = mask
        self.value = value

    def __contains__(self, word: int) -> bool:
        return word & self.mask == self.value

    def find(self, instructions: Numbers) -> Numbers:
        """Return the indices of the instructions that belong to this class."""
        return np.flatnonzero(instructions & self.mask == self.value)


_ADR = _Form(0x9F000000, 0x10000000)
_ADRP = _Form(0x9F000000, 0x90000000)
_LOAD_LITERAL = _Form(0x3B000000, 0x18000000)
_ADD = _Form(0xFFC00000, 0x91000000)
_MOVE = _Form(0xFFE0FFE0, 0xAA0003E0)
_MOVE_LOW = _Form(0x5FE00000, 0x52800000)  # movz or movk of bits 0 to 15
_MOVE_HIGH = _Form(0x5FE00000, 0x52A00000)  # movz or movk of bits 16 to 31
_ACCESS = _Form(0x3B000000, 0x39000000)  # a load or store at a register plus a scaled offset
_VECTOR_OF_16 = _Form(0x04800000, 0x04800000)  # an _ACCESS of 16 bytes
_INTEGER_ACCESS = _Form(0x0E000000, 0x08000000)  # any load or store of general registers
_PAIR = _Form(0x3E000000, 0x28000000)  # ldp or stp
_WITH_IMMEDIATE = _Form(0x1C000000, 0x10000000)  # data processing with an immediate operand
_WITH_REGISTER = _Form(0x0E000000, 0x0A000000)  # data processing with register operands
_CONDITIONAL_COMPARE = _Form(0x1FE00000, 0x1A400000)
_JUMP = _Form(0xFC000000, 0x14000000)
_CALL = _Form(0xFC000000, 0x94000000)
_JUMP_TO_REGISTER = _Form(0xFFFFFC1F, 0xD61F0000)
_CALL_REGISTER = _Form(0xFFFFFC1F, 0xD63F0000)
_RETURN = _Form(0xFFFFF000, 0xD65F0000)
_BRANCH = _Form(0xFF000000, 0x54000000)
_BRANCH_ON_ZERO = _Form(0x7E000000, 0x34000000)
_BRANCH_ON_BIT = _Form(0x7E000000, 0x36000000)


def search(program: Program, sought: Sought) -> Iterator[int]:
    """Yield the sought addresses that the program's instructions refer to.

    Compilers reach several nearby objects from one base address, called a section anchor. Any
    address in the code may be such an anchor. So for each address found, this also yields an
    address inside every nearby object.
    """
    near = RangeSet(sought.near)
    within = RangeSet(sought.within)
    pages = _relevant_pages(sought)
    starts = set(sought.starts)
    for code in program.code:
        tracer = _Tracer(code, starts)
        for address, chunk in code.chunks():
            instructions = words(chunk, "<u4", 4)
            targets = set(_direct_targets(address, instructions, near))
            for origin, page in _page_loads(address, instructions, pages):
                targets.update(tracer.addresses_from(origin, page))
            for target in targets:
                if target in within:
                    yield from _reachable_from(target, starts, near)
            if program.constants:
                yield from _wide_move_targets(instructions, near)


def _relevant_pages(sought: Sought) -> RangeSet:
    """Return the 4 KiB pages whose address code could load to reach a sought object.

    Those are the pages at each object's start and end, and the pages a short offset from its start.
    """
    ranges = list(sought.near)
    for low, high in sought.within:
        for start in sought.starts:
            if low <= start < high:
                ranges.append((max(low, start - _ANCHOR_BEFORE), min(high, start + _ANCHOR_AFTER)))
    return RangeSet((low - low % _PAGE, high) for low, high in ranges)


def _reachable_from(target: int, starts: set[int], near: RangeSet) -> list[int]:
    """Return `target`, plus an address inside each fatbin that is a small offset from `target`.

    Code may use `target` as a section anchor, and reach those fatbins from it. `starts` are the
    fatbins' addresses, and `near` has the ranges around their starts and ends. Return [] if no
    fatbin is that close and `target` is outside `near`.
    """
    # A fatbin's second byte is used, because its first would also count as its neighbour's end.
    reached = [start + 1 for start in starts if -_ANCHOR_AFTER <= start - target < _ANCHOR_BEFORE]
    if reached or target in near:
        return [target, *reached]
    return []


def _immediates(instructions: Numbers, form: _Form) -> tuple[Numbers, Numbers]:
    """Return the byte positions and the signed 21-bit immediates of the instructions of `form`."""
    indices = form.find(instructions)
    chosen = instructions[indices].astype(np.int64)
    high_bits = (chosen >> 3) & 0x1FFFFC
    low_bits = 0 if form is _LOAD_LITERAL else (chosen >> 29) & 3
    sign_bit = 2**20
    return 4 * indices, ((high_bits | low_bits) ^ sign_bit) - sign_bit


def _direct_targets(address: int, instructions: Numbers, near: RangeSet) -> Iterator[int]:
    """Yield the addresses in `near` that a single `adr` or literal load refers to."""
    for form in (_ADR, _LOAD_LITERAL):
        positions, distances = _immediates(instructions, form)
        targets = positions + distances + address
        yield from targets[near.select(targets)].tolist()


def _page_loads(address: int, instructions: Numbers, pages: RangeSet) -> Iterator[tuple[int, int]]:
    """Yield (instruction address, page) wherever a register is set to one of `pages`.

    That includes `adr`, which linkers use in place of some `adrp` to avoid a Cortex-A53 erratum.
    """
    for form in (_ADRP, _ADR):
        positions, distances = _immediates(instructions, form)
        origins = positions + address
        targets = (origins // _PAGE + distances) * _PAGE if form is _ADRP else origins + distances
        for index in pages.select(targets):
            if targets[index] % _PAGE == 0:
                yield int(origins[index]), int(targets[index])


def _wide_move_targets(instructions: Numbers, near: RangeSet) -> Iterator[int]:
    """Yield the addresses in `near` that `movz` and `movk` build from two 16-bit halves.

    The large code model does that in code that is not position-independent.
    """
    for index in _MOVE_HIGH.find(instructions):
        high = int(instructions[index])
        neighbours = instructions[max(0, index - _WIDE_MOVE_REACH) : index + _WIDE_MOVE_REACH]
        for low in neighbours.tolist():
            target = _field(high, 5, 16) << 16 | _field(low, 5, 16)
            if low in _MOVE_LOW and _rd(low) == _rd(high) and target in near:
                yield target


class _Tracer:
    """Follows a register that holds a page address through the instructions of one section."""

    def __init__(self, code: Loaded, starts: set[int]) -> None:
        self._code = code
        self._starts = starts
        self._cached_page = -1
        self._cached_words: list[int] = []

    def _word(self, address: int) -> int | None:
        """Return the instruction at `address`, or None if that lies outside the section."""
        page, position = divmod(address - self._code.address, _PAGE)
        if page != self._cached_page:
            data = self._code.data.peek(page * _PAGE, _PAGE) if page >= 0 else b""
            self._cached_page = page
            self._cached_words = words(data, "<u4", 4).tolist()
        index = position // 4
        return self._cached_words[index] if index < len(self._cached_words) else None

    def addresses_from(self, origin: int, page: int) -> Iterator[int]:
        """Yield the addresses that code builds from `page`, which is loaded at address `origin`."""
        # Each state is an instruction's address, and a register that holds the page there.
        waiting = [(origin + 4, _rd(self._word(origin) or 0))]
        seen: set[tuple[int, int]] = set()
        lost_track = False
        while waiting and len(seen) < _LONGEST_TRACE:
            state = waiting.pop()
            if state in seen:
                continue
            address, register = state
            word = self._word(address)
            if word is None:
                continue
            seen.add(state)
            if _rn(word) == register and (word in _ADD or word in _ACCESS):
                yield page + _offset(word)
            if word in _MOVE and _rm(word) == register:
                waiting.append((address + 4, _rd(word)))
            if word in _JUMP_TO_REGISTER or _stores(word, register):
                lost_track = True
            if not _overwrites(word, register):
                waiting += [(address + step, register) for step in _steps(word)]
        if lost_track or waiting:
            yield from self._possible_starts(origin, page)

    def _possible_starts(self, origin: int, page: int) -> Iterator[int]:
        """Yield the sought objects' start addresses that a later `add` could build from `page`.

        The instruction at `origin` put `page` into a register. This is the fallback if tracing that
        register had to stop early, so it assumes that any register may hold `page`.
        """
        if not any(page <= start < page + _PAGE for start in self._starts):
            return
        for address in range(origin, origin + 4 * _LONGEST_TRACE, 4):
            word = self._word(address) or 0
            is_sum = word in _ADD and _rn(word) != _STACK_POINTER
            if is_sum and page + _offset(word) in self._starts:
                yield page + _offset(word)


def _field(word: int, first_bit: int, width: int) -> int:
    return (word >> first_bit) & ((1 << width) - 1)


def _rd(word: int) -> int:
    """Return the register that an instruction writes, or that a load or store transfers."""
    return word & 31


def _rn(word: int) -> int:
    """Return an instruction's first source register, which is the base of a load or store."""
    return (word >> 5) & 31


def _rm(word: int) -> int:
    """Return an instruction's second source register, which is the one that `mov` copies."""
    return (word >> 16) & 31


def _offset(word: int) -> int:
    """Return the number of bytes that an `add`, load or store adds to its base register."""
    immediate = _field(word, 10, 12)
    if word in _ADD:
        return immediate
    log2_size = 4 if word in _VECTOR_OF_16 else word >> 30
    return immediate << log2_size


def _branch_distance(word: int, first_bit: int, width: int) -> int:
    """Return a branch's distance in bytes, from the signed field that counts instructions."""
    sign_bit = 1 << (width - 1)
    return 4 * ((_field(word, first_bit, width) ^ sign_bit) - sign_bit)


def _steps(word: int) -> list[int]:
    """Return the distances in bytes from this instruction to those that may run next."""
    if word in _JUMP:
        return [_branch_distance(word, 0, 26)]
    if word in _BRANCH or word in _BRANCH_ON_ZERO:
        return [_branch_distance(word, 5, 19), 4]
    if word in _BRANCH_ON_BIT:
        return [_branch_distance(word, 5, 14), 4]
    if word in _RETURN or word in _JUMP_TO_REGISTER:
        return []
    return [4]


def _transfers(word: int, register: int) -> bool:
    """Return whether an instruction loads `register` from memory, or stores it there."""
    if word not in _INTEGER_ACCESS:
        return False
    is_second_of_pair = word in _PAIR and _field(word, 10, 5) == register
    return _rd(word) == register or is_second_of_pair


def _is_load(word: int) -> bool:
    """Return whether an instruction that accesses memory is a load, and not a store."""
    if word in _LOAD_LITERAL:
        return True
    opcode_width = 1 if word in _PAIR else 2
    return _field(word, 22, opcode_width) != 0


def _stores(word: int, register: int) -> bool:
    return _transfers(word, register) and not _is_load(word)


def _overwrites(word: int, register: int) -> bool:
    if word in _CALL or word in _CALL_REGISTER:
        # A compiler that knows the callee may rely on it to preserve any register but x0.
        return register == 0
    if word in _WITH_IMMEDIATE or word in _WITH_REGISTER:
        return _rd(word) == register and word not in _CONDITIONAL_COMPARE
    return _transfers(word, register) and _is_load(word)
