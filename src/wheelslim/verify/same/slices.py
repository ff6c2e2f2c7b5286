"""Check that each slice in an output fatbin is one of the input's slices, in the same order.

A slice is the code for one target, such as sm_90, in a fatbin or HIP bundle. It may be recompressed
or lose its debug info. A concatenated slice, new in CUDA 13, compresses several slices as one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.gpus.table import NVIDIA
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.library import Site
from wheelslim.verify.same.content import lost_only_debug_sections, lost_only_line_info

_FIRST_UNSTRIPPED = 100  # from sm_100 up, a cubin's sections share bytes in unknown ways

# Comparisons with equal keys have the same result, so only one of them has to be made.
ComparisonKey = tuple[object, ...]


class Comparison(NamedTuple):
    """An input slice and an output slice with the same header, whose content must be compared."""

    old: Slice
    new: Slice
    may_strip: bool  # the new slice is allowed to lack debug info

    @property
    def memory(self) -> int:
        """The approximate number of bytes of memory that comparing the two slices needs."""
        return 0 if self.old.packed_digest else self.old.memory + self.new.memory


def comparisons(site: Site, new: Container, may_strip: bool) -> Iterator[Comparison]:
    """Check the headers of an edited fatbin, and yield the pairs of slices to compare."""
    old = site.container
    offset = old.span.offset
    if (old.vendor, old.form) != (new.vendor, new.form):
        raise VerificationError("the format of a fatbin or HIP bundle changed", offset=offset)
    if new.entry_alignment < old.entry_alignment:
        raise VerificationError("the entries of a HIP bundle lost their alignment", offset=offset)
    for position, slice_ in enumerate(new.slices):
        candidates = _candidates(old, new, position)
        if not candidates:
            message = f"a {slice_.label} slice has a header that matches no slice of the input"
            raise VerificationError(message, offset=offset)
        for candidate in candidates:
            yield Comparison(candidate, slice_, may_strip)


def _candidates(old: Container, new: Container, position: int) -> list[Slice]:
    """Return the input slices that the output slice at `position` could have come from."""
    removed = len(old.slices) - len(new.slices)
    if removed < 0:
        return []
    # Slices keep their order, so a slice can move forward only by the number that were removed.
    in_reach = old.slices[position : position + removed + 1]
    return [slice_ for slice_ in in_reach if slice_.identity == new.slices[position].identity]


def pair_slices(
    site: Site, new: Container, equal: Mapping[Slice, set[Slice]]
) -> dict[Slice, Slice]:
    """Return a map from each kept input slice of a fatbin to its output slice.

    Raise if an output slice has no equal in the input, or is out of order. `equal` gives, for each
    output slice, the input slices that have the same content.
    """
    offset = site.container.span.offset
    pairs = {}
    remaining = iter(site.container.slices)
    for slice_ in new.slices:
        if not equal.get(slice_):
            raise VerificationError(f"the content of a {slice_.label} slice changed", offset=offset)
        old = next((other for other in remaining if other in equal[slice_]), None)
        if not old:
            raise VerificationError("the order of a fatbin's slices changed", offset=offset)
        if slice_.member and not _is_same_concatenation(old, slice_):
            message = (
                "a concatenated slice was rewritten (it holds several slices compressed as one), "
                "and no driver is known to load the result"
            )
            raise VerificationError(message, offset=offset)
        if site.stray and not old.member and not _is_stored_alike(old, slice_):
            message = (
                "a slice was re-encoded, which is not allowed outside the usual fatbin sections"
            )
            raise VerificationError(message, offset=offset)
        pairs[old] = slice_
    if any(not old.understood and old not in pairs for old in site.container.slices):
        message = "a slice was removed, although its format is not understood and a GPU may need it"
        raise VerificationError(message, offset=offset)
    return pairs


def check_concatenations_stay(site: Site, pairs: Mapping[Slice, Slice]) -> None:
    """Check that slices which were compressed together in a fatbin are still together.

    A fatbin with such slices must also keep all of its other slices. `pairs` is the result of
    `pair_slices` for the fatbin.
    """
    slices = site.container.slices
    if not any(old.member for old in slices):
        return
    if any(old not in pairs or bool(old.member) != bool(pairs[old].member) for old in slices):
        raise VerificationError(
            "a fatbin with a concatenated slice (several slices compressed as one) "
            "was taken apart without --arch or --drop-arch",
            offset=site.container.span.offset,
        )


def _is_same_concatenation(old: Slice, new: Slice) -> bool:
    """Return whether both slices lie in a jointly compressed group, with the same stored bytes."""
    if not old.member or not new.member:
        return False
    before = old.member.whole
    after = new.member.whole
    return old is new or (len(before) == len(after) and before.equals(after))


def _storage(slice_: Slice) -> tuple[object, ...]:
    """Return the codec, sizes and position that are needed to decode a slice's stored bytes."""
    position = (slice_.member.start, slice_.member.total) if slice_.member else None
    return slice_.codec, slice_.size, len(slice_.stored), position


def _is_stored_alike(old: Slice, new: Slice) -> bool:
    """Return whether two slices have the same stored bytes, to be decoded in the same way."""
    return old is new or (_storage(old) == _storage(new) and old.stored.equals(new.stored))


def compare_stored(comparison: Comparison) -> bool | ComparisonKey:
    """Return whether two slices are equal, if that can be told without decompressing them.

    Otherwise return a key under which the result of `compare_decoded` can be cached.
    """
    old, new, may_strip = comparison
    if old.packed_digest:
        return old.packed_digest == new.packed_digest
    is_untouched = _is_stored_alike(old, new)
    if is_untouched and new.codec == "raw":
        return True
    if not old.understood:
        return is_untouched
    slices = [new] if is_untouched else [old, new]
    stored = [(slice_.stored.fingerprint(), _storage(slice_)) for slice_ in slices]
    return old.target, old.is_bytecode, may_strip, *stored


def compare_decoded(comparison: Comparison) -> bool:
    """Decompress two slices, and return whether they are equal apart from allowed stripping."""
    old, new, may_strip = comparison
    after = new.content()  # even an untouched slice has to decompress without error
    if _is_stored_alike(old, new):
        return True
    before = old.content()
    return before == after or (may_strip and _is_stripped(old, before, after))


def _is_stripped(old: Slice, before: bytes, after: bytes) -> bool:
    """Return whether `after` is `before` without debug info, in a slice that may be stripped."""
    target = old.target
    if not target or target.vendor != NVIDIA or old.is_bytecode:
        return False
    if target.ptx:
        return lost_only_line_info(before, after)
    return target.number < _FIRST_UNSTRIPPED and lost_only_debug_sections(before, after)
