"""Prove that nothing has moved which something besides a wrapper points at."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables
from wheelslim.verify.read.image import Image
from wheelslim.verify.same.tables import Table

_FATBIN, _BUNDLES = b"\x50\xed\x55\xba", (b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
_HEADER_SIZE, _BUNDLE_ALIGNMENT = 16, 4096
_STT_TLS, _FIRST_RESERVED_SECTION = 6, 0xFF00


class _Extent(NamedTuple):
    start: int
    end: int
    problem: str  # what has happened to it, if anything has


def verify_pointers(old: Image, new: Image, tables: Sequence[Table]) -> None:
    """`tables` are the loader's tables that have moved or changed."""
    moved = {target for slot, target in old.pointers.items() if new.pointers.get(slot) != target}
    containers = [
        _Extent(start, end, _fate(old, new, start, end, start in moved))
        for low, high in (old.device_ranges if old.machine else ())
        for start, end in _containers(old.bytes_from(low).part(0, high - low), low)
    ]
    vacated = [
        _Extent(t.address, t.end if t.kind == "SHT_NOTE" else t.address + 1, f"{t.name} moved")
        for t, after in tables
        if t.address != after.address and t.kind in ("SHT_NOTE", "SHT_DYNAMIC")
    ]
    extents = sorted(extent for extent in containers + vacated if extent.problem)
    if not extents:
        return
    if old.machine == "other":
        raise VerificationError(f"{extents[0].problem}, though its code cannot be searched")
    from wheelslim.verify.read.code_references import addresses_in_code

    headers = {a for start, end, _ in extents for a in range(start, min(end, start + _HEADER_SIZE))}
    relocated = list(_relocated(old))
    # A pointer just past a container may be meant for that container.
    ends = [p - 1 for low, high in old.device_ranges for p in relocated if low < p < high]
    sources = {
        "a relocation": relocated + ends,
        "a dynamic symbol": _exported(old),
        "its code": addresses_in_code(old, headers, {extent.start for extent in extents}),
    }
    starts = [extent.start for extent in extents]
    for source, addresses in sources.items():
        for address in addresses:
            extent = extents[bisect_right(starts, address) - 1]
            if extent.start <= address < extent.end:
                raise VerificationError(f"{source} points at {address:#x}, but {extent.problem}")


def _containers(section: Span, address: int) -> Iterator[tuple[int, int]]:
    """Where each container starts and ends. A HIP bundle is taken to reach up to the next."""
    start = section.skip_zeros()
    while start < len(section):
        header = section.peek(start, _HEADER_SIZE)
        if header.startswith(_FATBIN):
            end = start + _HEADER_SIZE + int.from_bytes(header[8:], "little")
        else:
            places = range(start + _BUNDLE_ALIGNMENT, len(section), _BUNDLE_ALIGNMENT)
            found = (place for place in places if section.peek(place, 24).startswith(_BUNDLES))
            end = next(found, len(section))
        yield address + start, address + min(end, len(section))
        start = section.skip_zeros(end)


def _fate(old: Image, new: Image, start: int, end: int, has_moved: bool) -> str:
    if has_moved or old.bytes_from(start).peek(0, 4) != new.bytes_from(start).peek(0, 4):
        return "the fatbin there moved"
    mapping = new.mapping_at(start)
    is_whole = mapping and end <= mapping.address + mapping.memory_size
    return "" if is_whole or old.machine == "other" else "the end of the fatbin there is not loaded"


def _relocated(image: Image) -> Iterator[int]:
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
    page, content = -1, b""
    for slot in tables.slots_without_addends():
        if not page <= slot <= page + len(content) - 8:
            page, content = slot, image.bytes_from(slot).peek(0, 2**16)
        if slot not in image.pointers:
            yield int.from_bytes(content[slot - page : slot - page + 8], "little")


def _exported(image: Image) -> Iterator[int]:
    for symbol in DynamicTables(image).all_symbols():
        is_address = 0 < symbol.section < _FIRST_RESERVED_SECTION and symbol.info % 16 != _STT_TLS
        if is_address and any(low <= symbol.value < high for low, high in image.device_ranges):
            yield symbol.value
