"""Checksum lists, such as SHA256SUMS, and the files that they name."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from wheelslim.inventory.sources import Source

_LIST = re.compile(
    r"(?:.*[-_.])?(?:(?:md5|sha\d*|b[23]|ck|check)[-_]?sums?|hashes|digests)(?:\.\w+)?",
    re.IGNORECASE,
)
_WORD = re.compile(rb"[^\s/\\*\"',:=()]+")
_LARGEST_LIST = 64 * 2**20


def checksum_lists(source: Source) -> Iterator[tuple[str, set[bytes]]]:
    """Each member that is a checksum list, with its words: the file names are among them."""
    for member, file in source.files.items():
        path = PurePosixPath(member)
        if _LIST.fullmatch(path.name) and path.suffix != ".py" and file.size <= _LARGEST_LIST:
            yield member, set(_WORD.findall(b"".join(source.chunks(member))))


def lists_naming(source: Source, removed: Collection[str]) -> dict[str, list[str]]:
    """By each list that stays, the removed members whose file names it holds."""
    by_base = {PurePosixPath(name).name.encode(): name for name in sorted(removed)}
    return {
        member: sorted(by_base[word] for word in named)
        for member, words in (checksum_lists(source) if removed else ())
        if member not in removed and (named := by_base.keys() & words)
    }
