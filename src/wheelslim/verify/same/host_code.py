"""Check that an edit left a library's host code alone: everything that is not GPU code.

`strays` are the file ranges of edited fatbins that lie among host data, outside the usual sections
for GPU code. A wrapper is the small record through which a library hands a fatbin to the runtime.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import gaps
from wheelslim.verify.read.image import Image
from wheelslim.verify.same.blanks import refill
from wheelslim.verify.same.memory import compare_memory
from wheelslim.verify.same.objects import check_unlinked
from wheelslim.verify.same.pointers import check_pointers
from wheelslim.verify.same.sections import compare_sections
from wheelslim.verify.same.tables import check_tables


def check_host_code(
    old: Image,
    new: Image,
    strays: Sequence[tuple[int, int]],
    strip: str,
    joiner: str | None = None,
    joiner_folders: Collection[str] = (),
) -> None:
    """Check that `new` differs from `old` only in its GPU code and in other allowed ways.

    `strays` are the file ranges of edited fatbins outside the usual sections, and `strip` is the
    value of --strip. If fatbins moved to add-ons, `joiner` is the soname of the library that loads
    them. The search path may then gain `joiner_folders`, which are relative to $ORIGIN.
    """
    if old.is_linked != new.is_linked:
        raise VerificationError("the file changed its type between linked library and object file")
    if not old.is_linked:
        check_unlinked(old.data, new.data, strays)
        return
    new = refill(old, new)
    _compare_headers(old, new)
    wrappers = set(new.pointers)
    if joiner:
        wrappers |= new.imports - old.imports
    if old.pointers.keys() != wrappers:
        raise VerificationError("the number or the addresses of the fatbin wrappers changed")
    try:
        tables = check_tables(old, new, joiner, joiner_folders)
        compare_memory(old, new, strays, tables)
        compare_sections(old, new, strays, strip, tables)
        _compare_unowned_bytes(old, new, strays)
        check_pointers(old, new, tables)
    except MalformedError as error:
        raise VerificationError(f"the library's tables cannot be read: {error}") from error


def _compare_headers(old: Image, new: Image) -> None:
    """Check that the headers have no new defect, and that their fixed fields did not change."""
    for fault in new.faults:
        # An edited DLL needs a correct checksum, even if the input's was wrong.
        if fault not in old.faults or "checksum" in fault:
            raise VerificationError(fault)
    if old.has_checksum and not new.has_checksum:
        raise VerificationError("the DLL's PE checksum is gone")
    if new.is_signed:
        raise VerificationError("the edited DLL still has its signature, which is now invalid")
    for name, value in old.facts.items():
        if new.facts.get(name) != value:
            raise VerificationError(f"the library's {name} changed")


def _compare_unowned_bytes(old: Image, new: Image, strays: Sequence[tuple[int, int]]) -> None:
    """Check that data outside all sections and headers kept its bytes and its file offset."""
    for low, high in old.unowned:
        for start, end in gaps(strays, low, high):
            before = old.data.part(start, end - start)
            if end > len(new.data) or not before.equals(new.data.part(start, end - start)):
                raise VerificationError(
                    f"the data at file offset {start:,}, outside every section, moved or changed"
                )
