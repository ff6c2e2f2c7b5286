"""Which checksum lists name members that are to be removed."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import PurePosixPath

from wheelslim.inventory.sources import Source
from wheelslim.inventory.vouchers import _LARGEST_LIST, _LIST, _WORD


def lists_naming(source: Source, removed: Collection[str]) -> dict[str, list[str]]:
    """By each list that stays, the removed members whose file names it holds."""
    by_base = {PurePosixPath(name).name.encode(): name for name in sorted(removed)}
    found = {}
    for member, file in source.files.items() if removed else ():
        path = PurePosixPath(member)
        is_list = _LIST.fullmatch(path.name) and path.suffix != ".py" and file.size <= _LARGEST_LIST
        if is_list and member not in removed:
            words = by_base.keys() & _WORD.findall(b"".join(source.chunks(member)))
            found[member] = sorted(by_base[word] for word in words)
    return {member: names for member, names in found.items() if names}
