"""Check that an edit moved nothing that the library's code, relocations or symbols point at.

A library normally reaches a fatbin through a wrapper, a small record with a pointer. The writer
updates only the pointers in wrappers. So the target of any other pointer must keep its address.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables
from wheelslim.verify.read.image import Image
from wheelslim.verify.same.tables import ChangedTable

_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_BUNDLE_MAGICS = (b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
_LONGEST_MAGIC = 24
_HEADER_SIZE = 16
_BUNDLE_ALIGNMENT = 4096
_STT_TLS = 6
_FIRST_RESERVED_SECTION = 0xFF00
_POINTER_SIZE = 8
_READ_SIZE = 2**16


class _StaleRange(NamedTuple):
    """An address range that no longer holds in the output what it held in the input."""

    start: int
    end: int
    problem: str  # what happened to the content, as a clause for the error message


def check_pointers(old: Image, new: Image, tables: Sequence[ChangedTable]) -> None:
    """Check that no relocation, symbol or instruction points at a fatbin or table that moved."""
    stale = sorted([*_stale_containers(old, new), *_stale_tables(tables)])
    if not stale:
        return
    if old.machine == "other":
        raise VerificationError(
            f"at address {stale[0].start:#x}, {stale[0].problem}, "
            "but wheelslim cannot search this CPU architecture's code "
            "for pointers to that address"
        )
    from wheelslim.verify.read.code_references import addresses_in_code

    starts = [each.start for each in stale]
    headers: set[int] = set()
    for start, end, _ in stale:
        headers.update(range(start, min(end, start + _HEADER_SIZE)))
    sources = {
        "a relocation": _addresses_meant_by_relocations(old),
        "a dynamic symbol": _exported_addresses(old),
        "the library's code": addresses_in_code(old, headers, set(starts)),
    }
    for source, addresses in sources.items():
        for address in addresses:
            start, end, problem = stale[bisect_right(starts, address) - 1]
            if start <= address < end:
                raise VerificationError(f"{source} points at {address:#x}, but {problem}")


def _stale_containers(old: Image, new: Image) -> Iterator[_StaleRange]:
    """Yield the old range of each fatbin or HIP bundle that moved, or whose end is now unmapped."""
    if not old.machine:
        return
    moved = {target for slot, target in old.pointers.items() if new.pointers.get(slot) != target}
    for low, high in old.device_ranges:
        section = old.bytes_from(low).part(0, high - low)
        for start, end in _container_ranges(section, low):
            if start in moved or _magic_at(old, start) != _magic_at(new, start):
                yield _StaleRange(start, end, "the fatbin there moved")
            elif old.machine != "other" and not _is_mapped(new, start, end):
                yield _StaleRange(start, end, "the end of the fatbin there is no longer loaded")


def _magic_at(image: Image, address: int) -> bytes:
    return image.bytes_from(address).peek(0, len(_FATBIN_MAGIC))


def _is_mapped(image: Image, start: int, end: int) -> bool:
    mapping = image.mapping_at(start)
    return mapping is not None and end <= mapping.address + mapping.memory_size


def _stale_tables(tables: Sequence[ChangedTable]) -> Iterator[_StaleRange]:
    """Yield the old address range of each ELF note or dynamic section that moved.

    For a dynamic section, the range is only its first byte.
    """
    for before, after in tables:
        if before.address == after.address:
            continue
        problem = f"the section {before.name} moved"
        if before.kind == "SHT_NOTE":
            yield _StaleRange(before.address, before.end, problem)
        elif before.kind == "SHT_DYNAMIC":
            yield _StaleRange(before.address, before.address + 1, problem)


def _container_ranges(section: Span, address: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end address of each fatbin or HIP bundle in the section at `address`."""
    start = section.skip_zeros()
    while start < len(section):
        header = section.peek(start, _HEADER_SIZE)
        if header.startswith(_FATBIN_MAGIC):
            end = start + _HEADER_SIZE + int.from_bytes(header[8:], "little")
        else:
            end = _next_bundle(section, start)
        yield address + start, address + min(end, len(section))
        start = section.skip_zeros(end)


def _next_bundle(section: Span, start: int) -> int:
    """Return the offset of the next HIP bundle after `start`, or the section's size if none."""
    for offset in range(start + _BUNDLE_ALIGNMENT, len(section), _BUNDLE_ALIGNMENT):
        if section.peek(offset, _LONGEST_MAGIC).startswith(_BUNDLE_MAGICS):
            return offset
    return len(section)


def _addresses_meant_by_relocations(image: Image) -> list[int]:
    """Return the addresses that the relocations may be meant to refer to.

    Those are the relocations' targets. For a target inside a section of GPU code, the byte before
    it is added, because a pointer just past a fatbin may mark that fatbin's end.
    """
    targets = list(_relocation_targets(image))
    last_bytes = []
    for low, high in image.device_ranges:
        last_bytes += [target - 1 for target in targets if low < target < high]
    return targets + last_bytes


def _relocation_targets(image: Image) -> Iterator[int]:
    """Yield the address that each relocation points at, except for those in fatbin wrappers."""
    yield from image.other_pointers
    tables = DynamicTables(image)
    symbols = list(tables.all_symbols())
    for row in tables.relocations():
        if row.slot in image.pointers or row.slot in image.imports:
            continue
        if row.kind == tables.relative_kind:
            yield row.addend
        elif row.addend and 0 < row.symbol < len(symbols) and symbols[row.symbol].section:
            yield symbols[row.symbol].value + row.addend
    # REL and RELR keep the target in the slot itself. Slots lie close together, so read blocks.
    block_start = -1
    block = b""
    for slot in tables.slots_without_addends():
        if not block_start <= slot <= block_start + len(block) - _POINTER_SIZE:
            block_start = slot
            block = image.bytes_from(slot).peek(0, _READ_SIZE)
        if slot not in image.pointers:
            offset = slot - block_start
            yield int.from_bytes(block[offset : offset + _POINTER_SIZE], "little")


def _exported_addresses(image: Image) -> Iterator[int]:
    """Yield the address of each dynamic symbol that lies in a section of GPU code."""
    for symbol in DynamicTables(image).all_symbols():
        symbol_type = symbol.info & 0xF
        is_address = 0 < symbol.section < _FIRST_RESERVED_SECTION and symbol_type != _STT_TLS
        if is_address and any(low <= symbol.value < high for low, high in image.device_ranges):
            yield symbol.value
