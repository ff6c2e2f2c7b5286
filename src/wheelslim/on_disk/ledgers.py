"""Bring the RECORDs of an environment, and conda's lists, into line with its files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

from wheelslim.on_disk.replacing import replacing
from wheelslim.packages.base import DiskSource
from wheelslim.packages.folder.records import GONE, FileState, ledgers_above, update_ledger

_NAMED_IN_A_WARNING = 5


def update_ledgers(
    source: DiskSource,
    before: Mapping[str, FileState],
    replaced: Mapping[str, FileState],
    may_be_gone: Callable[[str], bool],
) -> list[str]:
    """Make the entries of these libraries right, and drop those of removed files. Gives warnings.

    Every library counts, replaced or not, since a killed run may have left its entry behind.
    """
    states, prefix = {**before, **replaced}, source.root.as_posix().rstrip("/") + "/"
    real_folder = cache(lambda folder: Path(os.path.realpath(folder)).as_posix().rstrip("/"))

    def member(base: Path, listed: str) -> str:
        """Its name in the source, to which `..` or a link such as lib64 may lead."""
        folder, _, file = listed.replace("\\", "/").rpartition("/")
        path = f"{real_folder(base / folder)}/{file}"
        return path.removeprefix(prefix) if path.startswith(prefix) else ""

    def lookup(base: Path, listed: str) -> FileState | None:
        name = member(base, listed)
        if name and source.covers(name) and may_be_gone(name):
            return None if os.path.lexists(source.root / name) else GONE
        return states.get(source.final_target(name))

    warnings, mended = [], []
    for ledger in _ledgers(source):
        base = ledger.parents[1]
        try:
            status = ledger.stat()
            content, paths = update_ledger(ledger, partial(lookup, base))
        except (ValueError, PermissionError) as error:
            warnings.append(f"{ledger} cannot be read, and may be out of date: {error}")
            continue
        if paths:
            with replacing([ledger], status, [content]) as replacement:
                replacement.commit()
        names = (source.final_target(member(base, path)) for path in paths)
        mended += [name for name in names if name in before and name not in replaced]
    if mended := [name for name in dict.fromkeys(mended) if not may_be_gone(name)]:
        more = len(mended) - _NAMED_IN_A_WARNING
        named = ", ".join(mended[:_NAMED_IN_A_WARNING]) + f" and {more:,} more" * (more > 0)
        warnings.append(f"RECORD did not match these files, and is mended: {named}")
    return warnings


def _ledgers(source: DiskSource) -> Iterator[Path]:
    yield from (source.root / name for name in sorted(source.rewritten))
    yield from ledgers_above(source.path.resolve())
