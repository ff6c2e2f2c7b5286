"""Check that an edited library loads the same bytes at the same addresses as the original."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span, gaps
from wheelslim.verify.read.image import EXECUTABLE, WRITABLE, Image, Mapping, SectionView
from wheelslim.verify.same.tables import ChangedTable

_Ranges = Sequence[tuple[int, int]]


def compare_memory(old: Image, new: Image, strays: _Ranges, tables: Sequence[ChangedTable]) -> None:
    """Check that `new` loads the same host code and data as `old`, with the same permissions.

    GPU code, headers and `tables` have their own checks, and are skipped. So are `strays`, the file
    ranges of edited fatbins outside the usual sections.
    """
    _check_new_segments(old, new, tables)
    skipped = _skipped_addresses(old, new, strays, tables)
    for mapping in old.mappings:
        for start, end in gaps(skipped, mapping.address, _end(mapping)):
            new_mapping = new.mapping_at(start)
            if not new_mapping or end > _end(new_mapping):
                raise VerificationError(f"the data at address {start:#x} is no longer loaded")
            _check_permissions(old, mapping, new, new_mapping, start)
            if not _file_bytes(old, start, end).equals(_file_bytes(new, start, end)):
                raise VerificationError(
                    f"the library's loaded bytes changed between addresses {start:#x} and {end:#x}"
                )


def _check_new_segments(old: Image, new: Image, tables: Sequence[ChangedTable]) -> None:
    """Check that `new` loads nothing at new addresses, apart from the `tables` that moved."""
    allowed = [(mapping.address, _end(mapping)) for mapping in old.mappings]
    allowed += [(table.after.address, table.after.end) for table in tables]
    for mapping in new.mappings:
        for start, _ in gaps(allowed, mapping.address, _end(mapping)):
            raise VerificationError(f"the output loads address {start:#x}, but the input did not")
        if old_mapping := old.mapping_at(mapping.address):
            _check_permissions(old, old_mapping, new, mapping, mapping.address)


def _skipped_addresses(
    old: Image, new: Image, strays: _Ranges, tables: Sequence[ChangedTable]
) -> list[tuple[int, int]]:
    """Return the address ranges whose bytes an edit may change."""
    skipped = [*old.device_ranges, *old.pointer_ranges]
    skipped += [(table.before.address, table.before.end) for table in tables]
    skipped += _as_addresses(old, [*old.headers, *strays])
    skipped += _as_addresses(new, new.headers)
    # A segment may disappear if it held nothing but tables that have moved.
    moved = [before for before, after in tables if before.address != after.address]
    for mapping in old.mappings:
        sections = list(_sections_in(old, mapping))
        is_vacated = bool(sections) and all(section in moved for section in sections)
        if is_vacated and not new.mapping_at(mapping.address):
            skipped.append((mapping.address, _end(mapping)))
    return skipped


def _as_addresses(image: Image, file_ranges: _Ranges) -> Iterator[tuple[int, int]]:
    """Yield the address range of each file range that is loaded."""
    for start, end in file_ranges:
        address = image.address_of(start)
        if address is not None:
            yield address, address + end - start


def _check_permissions(
    old: Image, before: Mapping, new: Image, after: Mapping, address: int
) -> None:
    """Check that the segment at `address` kept its permissions and its alignment.

    If the edit split a segment, a piece may lose a permission that none of its own sections needs.
    """
    changed = before.flags ^ after.flags
    for permission in (WRITABLE, EXECUTABLE):
        is_lost = changed & before.flags & permission
        if is_lost and _needs(old, before, permission) and not _needs(new, after, permission):
            changed &= ~permission
    if changed or before.alignment != after.alignment:
        raise VerificationError(
            f"the permissions or the alignment of the segment at {address:#x} changed"
        )


def _needs(image: Image, mapping: Mapping, permission: int) -> bool:
    """Return whether any section in a segment needs this permission."""
    return any(section.permissions & permission for section in _sections_in(image, mapping))


def _sections_in(image: Image, mapping: Mapping) -> Iterator[SectionView]:
    """Yield the sections that a segment loads, except empty ones."""
    for section in image.sections:
        is_inside = mapping.address <= section.address < _end(mapping)
        if section.loaded and is_inside and (len(section.data) or section.kind == "SHT_NOBITS"):
            yield section


def _file_bytes(image: Image, start: int, end: int) -> Span:
    """Return the bytes of the file that are loaded between two addresses."""
    data = image.bytes_from(start)
    return data.part(0, min(len(data), end - start))


def _end(mapping: Mapping) -> int:
    return mapping.address + mapping.memory_size
