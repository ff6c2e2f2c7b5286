"""The verifier's own search for the addresses that code forms without a relocation.

It reports only what is beyond doubt, so it finds no more than the writer's search has to.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wheelslim.verify.read.dynamic import Tag
from wheelslim.verify.read.elf import WRAPPER_SECTIONS
from wheelslim.verify.read.image import EXECUTABLE, Image, SectionView

_CHUNK, _MARGIN = 2**20, 256
_RUN_UP = 1024
_FOLLOWED_INSTRUCTIONS, _NOP = 32, 0xD503201F


def addresses_in_code(image: Image, headers: Set[int], starts: Set[int]) -> Iterator[int]:
    """Which of `headers`, the first bytes of the objects at `starts`, the host uses."""
    wanted = np.array(sorted(headers), np.int64)
    bases = [s.address for s in image.sections if s.name in (".got", ".got.plt")]
    bases += [value for tag, value in image.dynamic if tag == Tag.PLTGOT]
    for section in image.sections:
        is_code = section.loaded and section.permissions & EXECUTABLE
        is_device = (section.address, section.end) in image.device_ranges
        has_constants = image.has_plain_addresses and section.kind == "SHT_PROGBITS"
        has_constants &= section.loaded and section.name not in WRAPPER_SECTIONS
        for start in range(0, len(section.data), _CHUNK) if not is_device else ():
            if not is_code and not has_constants:
                break
            chunk, address = section.data.peek(start, _CHUNK + _MARGIN), section.address + start
            if has_constants:
                words = np.frombuffer(chunk, "<i8", len(chunk) // 8)
                yield from starts & set(words[_among(words, wanted)].tolist())
            if is_code and image.machine == "aarch64":
                yield from headers & set(_aarch64(chunk, address, wanted))
            elif is_code:
                yield from headers & set(_x86(image, section, chunk, address, wanted))
                for base in [] if image.has_plain_addresses else bases:
                    yield from _x86_offsets(chunk, base, wanted)


def _among(values: NDArray[Any], wanted: NDArray[np.int64]) -> NDArray[np.intp]:
    inside = np.flatnonzero((int(wanted[0]) <= values) & (values <= int(wanted[-1])))
    return np.extract(wanted[np.searchsorted(wanted, values[inside])] == values[inside], inside)


def _x86(
    image: Image, section: SectionView, chunk: bytes, address: int, wanted: NDArray[np.int64]
) -> Iterator[int]:
    """Disassemble around each four bytes that, as a distance or as a number, would be a match."""
    padded = chunk + bytes(4)
    numbers = np.ndarray(len(chunk) + 1, "<i4", padded, strides=1)
    modes = np.frombuffer(chunk, np.uint8)
    places = np.flatnonzero((modes < 0x40) & (modes % 8 == 5)) + 1
    ends = address + 4 + places + numbers[places]
    suspects = [places[_among(ends + immediate, wanted)] for immediate in (0, 1, 2, 4)]
    suspects += [_among(numbers, wanted)] if image.has_plain_addresses else []
    if not any(map(len, suspects)):
        return
    import capstone  # slow to import, and many libraries have no place to disassemble

    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.detail = decoder.skipdata = True
    for place in (address + np.concatenate(suspects)).tolist():
        first = max(section.address, place - _RUN_UP)
        code = section.data.peek(first - section.address, place - first + 15)
        for instruction in decoder.disasm(code, first):
            end = instruction.address + instruction.size
            if instruction.id and instruction.address < place <= end - 4:
                for operand in instruction.operands:
                    is_memory = operand.type == capstone.x86.X86_OP_MEM
                    if is_memory and operand.mem.base == capstone.x86.X86_REG_RIP:
                        yield end + operand.mem.disp
                    elif image.has_plain_addresses and operand.type != capstone.x86.X86_OP_REG:
                        yield operand.mem.disp if is_memory else operand.imm


def _x86_offsets(chunk: bytes, base: int, wanted: NDArray[np.int64]) -> Iterator[int]:
    """`movabs` of a distance from the global offset table."""
    raw = np.frombuffer(chunk, np.uint8)
    places = np.flatnonzero((raw[:-9] // 2 == 0x24) & (raw[1:-8] // 8 == 0x17))
    targets = raw[places[:, None] + np.arange(2, 10)].view("<i8").ravel() + base % 2**62
    yield from targets[_among(targets, wanted)].tolist()


def _aarch64(chunk: bytes, address: int, wanted: NDArray[np.int64]) -> Iterator[int]:
    code = np.frombuffer(chunk, "<u4", len(chunk) // 4).astype(np.int64)
    indices = np.flatnonzero(code >> 24 & 0x1F == 0x10)
    distances = (code[indices] >> 5 & 0x7FFFF) * 4 + (code[indices] >> 29 & 3)
    distances -= 2 * (distances & 2**20)
    places, is_page = address + 4 * indices, code[indices] >> 31 == 1
    yield from (places + distances)[~is_page].tolist()
    pages = (places >> 12) + distances << 12
    for hit in _among(np.where(is_page, pages, -1), np.unique(wanted >> 12 << 12)):
        index = indices[hit]
        register = int(code[index]) % 32
        for word in code[index + 1 : index + _FOLLOWED_INSTRUCTIONS].tolist():
            if word >> 5 & 31 == register and word >> 22 == 0x244:  # add
                yield int(pages[hit]) + (word >> 10 & 0xFFF)
            if word >> 5 & 31 == register and word >> 22 & 0xFF == 0xE5:  # ldr of an integer
                yield int(pages[hit]) + ((word >> 10 & 0xFFF) << (word >> 30))
            is_branch, is_pair = word >> 26 & 7 == 5 and word != _NOP, word >> 27 & 7 == 5
            if is_branch or word % 32 == register or (is_pair and word >> 10 & 31 == register):
                break
