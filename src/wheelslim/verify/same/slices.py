"""Prove that each slice of the output is a slice of the input, in the same order."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.gpus.table import NVIDIA
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.layout import Site
from wheelslim.verify.same.content import lost_only_debug_sections, lost_only_line_info

_FIRST_UNSTRIPPED = 100  # from sm_100 up, a cubin's sections share bytes in unknown ways


class Comparison(NamedTuple):
    """A slice of the output, and one of the input that has the same header."""

    old: Slice
    new: Slice
    may_strip: bool

    @property
    def memory(self) -> int:
        """About how many bytes it takes to compare them."""
        return 0 if self.old.packed_digest else self.old.memory + self.new.memory


def comparisons(site: Site, new: Container, may_strip: bool) -> Iterator[Comparison]:
    """Check a container's headers, and list the contents that have to be compared."""
    old = site.container
    offset = old.span.offset
    if (old.vendor, old.form) != (new.vendor, new.form):
        raise VerificationError("a container changed its format", offset=offset)
    if new.entry_alignment < old.entry_alignment:
        raise VerificationError("a bundle's entries lost their alignment", offset=offset)
    for slice_, candidates in _candidates(old, new):
        if not candidates:
            message = f"a {slice_.label} slice has a header that none in the input had"
            raise VerificationError(message, offset=offset)
        yield from (Comparison(candidate, slice_, may_strip) for candidate in candidates)


def _candidates(old: Container, new: Container) -> Iterator[tuple[Slice, list[Slice]]]:
    """For each new slice, the old ones that it could be. Nearly always there is one."""
    lost = len(old.slices) - len(new.slices)
    for position, slice_ in enumerate(new.slices):
        # In order, it can only have moved up, and by no more places than slices were lost.
        in_reach = old.slices[position : position + lost + 1] if lost >= 0 else ()
        yield slice_, [other for other in in_reach if other.identity == slice_.identity]


def pair_slices(
    site: Site, new: Container, equal: Mapping[Slice, set[Slice]]
) -> dict[Slice, Slice]:
    """Each old slice that was kept, with its new one. `equal` gives a new one's old equals."""
    offset, pairs = site.container.span.offset, {}
    remaining = iter(site.container.slices)
    for slice_ in new.slices:
        if not equal.get(slice_):
            raise VerificationError(f"the content of a {slice_.label} slice changed", offset=offset)
        old = next((other for other in remaining if other in equal[slice_]), None)
        if not old:
            raise VerificationError("the order of a fatbin's slices changed", offset=offset)
        if site.stray and old is not slice_ and not _is_stored_alike(old, slice_):
            message = "a slice was encoded anew in a fatbin outside the usual sections"
            raise VerificationError(message, offset=offset)
        pairs[old] = slice_
    if any(not old.understood and old not in pairs for old in site.container.slices):
        raise VerificationError("a slice that is not understood is gone", offset=offset)
    return pairs


def _is_stored_alike(old: Slice, new: Slice) -> bool:
    same_sizes = (old.codec, old.size, len(old.stored)) == (new.codec, new.size, len(new.stored))
    return same_sizes and old.stored.equals(new.stored)


class Contents:
    """Compares contents, and remembers its answers by its own hashes of the stored bytes."""

    def __init__(self) -> None:
        self._decoded: set[tuple[object, ...]] = set()
        self._answers: dict[tuple[object, ...], bool] = {}

    def are_equal(self, comparison: Comparison) -> bool:
        """Whether the new slice decodes to the old one's content, or to that stripped."""
        old, new, may_strip = comparison
        if old.packed_digest:
            return old.packed_digest == new.packed_digest
        untouched = old is new or _is_stored_alike(old, new)
        if untouched and new.codec == "raw":
            return True
        if not old.understood:
            return False
        stored = new.stored.read()
        key = (hashlib.sha256(stored).digest(), new.codec, new.size)
        if untouched:
            if key not in self._decoded:
                new.decode(stored)
                self._decoded.add(key)
            return True
        question = (old, may_strip, *key)
        if question not in self._answers:
            after = new.decode(stored)
            del stored
            before = old.content()
            self._answers[question] = before == after or (
                may_strip and _is_stripped(old, before, after)
            )
        return self._answers[question]


def _is_stripped(old: Slice, before: bytes, after: bytes) -> bool:
    target = old.target
    if not target or target.vendor != NVIDIA:
        return False
    if target.ptx:
        return lost_only_line_info(before, after)
    return target.number < _FIRST_UNSTRIPPED and lost_only_debug_sections(before, after)
