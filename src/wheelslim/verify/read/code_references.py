"""Find addresses that a library's own code or constants refer to without a relocation.

A fatbin at such an address must not move. The writer has its own, broader search. The verifier
reports only the references that it is sure of, so that it never rejects a correct edit.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wheelslim.verify.read.dynamic import Tag
from wheelslim.verify.read.elf import WRAPPER_SECTIONS
from wheelslim.verify.read.image import EXECUTABLE, Image, SectionView

_CHUNK = 2**20
_MARGIN = 256  # bytes by which chunks overlap, so that no instruction sequence is cut in two
_RUN_UP = 1024  # x86 disassembly starts this early, to fall into step with the real instructions
_LONGEST_X86_INSTRUCTION = 15
_IMMEDIATE_SIZES = (0, 1, 2, 4)  # of the operand that may follow an x86 displacement
_FOLLOWED_INSTRUCTIONS = 32  # how far after an aarch64 `adrp` its register is followed
_NOP, _ADD, _LDR = 0xD503201F, 0x244, 0xE5  # aarch64: a whole instruction, and two opcodes


def addresses_in_code(image: Image, headers: Set[int], starts: Set[int]) -> Iterator[int]:
    """Yield each address in `headers` that the library's code or constants refer to.

    `starts` holds the first address of each object of interest, such as a fatbin. `headers` holds
    the address of every byte in those objects' headers. An instruction may refer to any header
    byte, but a constant is reported only if it equals one of `starts`.
    """
    wanted = np.array(sorted(headers), np.int64)
    got_addresses = [s.address for s in image.sections if s.name in (".got", ".got.plt")]
    got_addresses += [value for tag, value in image.dynamic if tag == Tag.PLTGOT]
    for section in image.sections:
        if not section.loaded or (section.address, section.end) in image.device_ranges:
            continue
        may_hold_addresses = section.kind == "SHT_PROGBITS" and section.name not in WRAPPER_SECTIONS
        if image.has_plain_addresses and may_hold_addresses:
            yield from starts & set(_constants(section, wanted))
        if not section.permissions & EXECUTABLE:
            continue
        for address, chunk in _chunks(section):
            if image.machine == "aarch64":
                yield from headers & set(_aarch64(chunk, address, wanted))
                continue
            yield from headers & set(_x86(image, section, chunk, address, wanted))
            if not image.has_plain_addresses:
                yield from _x86_got_offsets(chunk, got_addresses, wanted)


def _chunks(section: SectionView) -> Iterator[tuple[int, bytes]]:
    """Yield a section's bytes in overlapping chunks, each with its address."""
    for start in range(0, len(section.data), _CHUNK):
        yield section.address + start, section.data.peek(start, _CHUNK + _MARGIN)


def _constants(section: SectionView, wanted: NDArray[np.int64]) -> Iterator[int]:
    """Yield the section's 64-bit words that are among `wanted`."""
    for _, chunk in _chunks(section):
        words = np.frombuffer(chunk, "<i8", len(chunk) // 8)
        yield from words[_among(words, wanted)].tolist()


def _among(values: NDArray[Any], wanted: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the indices of the `values` that occur in `wanted`, which must be sorted."""
    inside = np.flatnonzero((int(wanted[0]) <= values) & (values <= int(wanted[-1])))
    return np.extract(wanted[np.searchsorted(wanted, values[inside])] == values[inside], inside)


def _x86(
    image: Image, section: SectionView, chunk: bytes, address: int, wanted: NDArray[np.int64]
) -> Iterator[int]:
    """Disassemble x86 code wherever its bytes look like a reference to an address in `wanted`.

    Yield the addresses that those instructions really refer to.
    """
    suspects = _x86_suspects(chunk, address, wanted, image.has_plain_addresses)
    if not suspects:
        return
    import capstone  # slow to import, and many libraries have nothing to disassemble

    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.detail = decoder.skipdata = True
    for suspect in suspects:
        first = max(section.address, suspect - _RUN_UP)
        size = suspect - first + _LONGEST_X86_INSTRUCTION
        for instruction in decoder.disasm(section.data.peek(first - section.address, size), first):
            end = instruction.address + instruction.size
            if instruction.id and instruction.address < suspect <= end - 4:
                yield from _x86_operands(instruction, image.has_plain_addresses)


def _x86_suspects(
    chunk: bytes, address: int, wanted: NDArray[np.int64], has_plain_addresses: bool
) -> list[int]:
    """Return each address in `chunk` whose 4 bytes could be an operand that refers to `wanted`."""
    numbers = np.ndarray(len(chunk) + 1, "<i4", chunk + bytes(4), strides=1)  # one at every byte
    raw = np.frombuffer(chunk, np.uint8)
    # A ModRM byte of the form 00xxx101 is followed by a displacement from the instruction's end.
    offsets = np.flatnonzero((raw < 0x40) & (raw % 8 == 5)) + 1
    targets = address + 4 + offsets + numbers[offsets]
    suspects = [offsets[_among(targets + size, wanted)] for size in _IMMEDIATE_SIZES]
    if has_plain_addresses:
        suspects.append(_among(numbers, wanted))
    return [address + offset for offset in np.concatenate(suspects).tolist()]


def _x86_operands(instruction: Any, has_plain_addresses: bool) -> Iterator[int]:
    """Yield the addresses that the operands of a capstone instruction refer to."""
    from capstone import x86

    for operand in instruction.operands:
        is_memory = operand.type == x86.X86_OP_MEM
        if is_memory and operand.mem.base == x86.X86_REG_RIP:
            yield instruction.address + instruction.size + operand.mem.disp
        elif has_plain_addresses and operand.type != x86.X86_OP_REG:
            yield operand.mem.disp if is_memory else operand.imm


def _x86_got_offsets(
    chunk: bytes, got_addresses: list[int], wanted: NDArray[np.int64]
) -> Iterator[int]:
    """Yield the addresses in `wanted` that x86 code reaches from the global offset table (GOT).

    Such code loads the distance between the GOT and the address with a `movabs` instruction.
    """
    if not got_addresses:
        return
    raw = np.frombuffer(chunk, np.uint8)
    # `movabs` is 0x48 or 0x49, then one of 0xB8 to 0xBF, then a 64-bit operand.
    starts = np.flatnonzero((raw[:-9] // 2 == 0x24) & (raw[1:-8] // 8 == 0x17))
    operands = raw[starts[:, None] + np.arange(2, 10)].view("<i8").ravel()
    for got in got_addresses:
        targets = operands + got % 2**62  # a malformed address must not overflow an int64
        yield from targets[_among(targets, wanted)].tolist()


def _aarch64(chunk: bytes, address: int, wanted: NDArray[np.int64]) -> Iterator[int]:
    """Yield the addresses that aarch64 code computes with `adr`, or with `adrp` and an offset.

    An `adrp` is skipped unless its page contains an address in `wanted`.
    """
    code = np.frombuffer(chunk, "<u4", len(chunk) // 4).astype(np.int64)
    indices = np.flatnonzero(code >> 24 & 0x1F == 0x10)  # of each `adr` and `adrp`
    distances = (code[indices] >> 5 & 0x7FFFF) * 4 + (code[indices] >> 29 & 3)
    distances -= 2 * (distances & 2**20)  # extend the sign of 21 bits
    addresses = address + 4 * indices
    is_adrp = code[indices] >> 31 == 1
    yield from (addresses + distances)[~is_adrp].tolist()
    pages = ((addresses >> 12) + distances) << 12
    wanted_pages = np.unique(wanted >> 12 << 12)
    for hit in _among(np.where(is_adrp, pages, -1), wanted_pages):
        index = indices[hit]
        following = code[index + 1 : index + _FOLLOWED_INSTRUCTIONS].tolist()
        for offset in _offsets_added_to(int(code[index]) & 31, following):
            yield int(pages[hit]) + offset


def _offsets_added_to(register: int, instructions: list[int]) -> Iterator[int]:
    """Yield the offset that each aarch64 `add` or integer `ldr` adds to `register`.

    The search stops at a branch, or at an instruction that may overwrite the register.
    """
    for word in instructions:
        if word >> 5 & 31 == register:
            immediate = word >> 10 & 0xFFF
            if word >> 22 == _ADD:
                yield immediate
            if word >> 22 & 0xFF == _LDR:
                yield immediate << (word >> 30)  # scaled by the size of the load
        is_branch = word >> 26 & 7 == 5 and word != _NOP
        is_pair = word >> 27 & 7 == 5  # such as `ldp`, which writes a second register
        if is_branch or word & 31 == register or (is_pair and word >> 10 & 31 == register):
            return
