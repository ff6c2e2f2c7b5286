"""Prove that each slice of the output is a slice of the input, and needs no newer driver.

The oldest driver that loads a slice depends on its GPU, toolkit, PTX version and codec. An edit
can change only the codec. So a slice may become zstd if no driver without zstd could load it,
whatever its neighbours use.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import zstandard

from wheelslim.errors import VerificationError
from wheelslim.gpus.table import NVIDIA, ZSTD_DRIVER, ZSTD_DRIVER_EXACT
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.device_elf import read_device_elf
from wheelslim.verify.read.library import Layout, Site
from wheelslim.verify.same.content import lost_only_debug_sections, lost_only_line_info

_FIRST_UNSTRIPPED = 100  # from sm_100 up, a cubin's sections share bytes in unknown ways
_BLACKWELL = 100  # its first driver is 570
_PTX_OF_DRIVER_550 = (8, 4)
_CUDA_13 = 13  # it needs driver 580
_PTX_OF_CUDA_13, _CUBIN_OF_CUDA_13 = (9, 0), (1, 8)  # CUDA 12 writes 1.8 too, for Blackwell
_RELEASE = re.compile(rb"release (\d+)\.")
_LARGEST_WINDOW = 8 * 2**20  # no driver is known to read more

Question = tuple[object, ...]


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
        if slice_.member and not _share_a_concatenation(old, slice_):
            message = "a concatenated slice was written anew, and no driver is known to load that"
            raise VerificationError(message, offset=offset)
        if site.stray and not old.member and not _is_stored_alike(old, slice_):
            message = "a slice was encoded anew in a fatbin outside the usual sections"
            raise VerificationError(message, offset=offset)
        pairs[old] = slice_
    if any(not old.understood and old not in pairs for old in site.container.slices):
        raise VerificationError("a slice that is not understood is gone", offset=offset)
    return pairs


def check_concatenations_stay(site: Site, pairs: Mapping[Slice, Slice]) -> None:
    """Raise unless a fatbin with concatenated slices has all its slices, and those still whole.

    This is what a repair owes to a fatbin for which no architectures were chosen.
    """
    slices = site.container.slices
    if not any(old.member for old in slices):
        return
    if any(old not in pairs or bool(old.member) != bool(pairs[old].member) for old in slices):
        message = "a fatbin with a concatenated slice was taken apart, though nobody asked for that"
        raise VerificationError(message, offset=site.container.span.offset)


def _share_a_concatenation(old: Slice, new: Slice) -> bool:
    """Return whether two slices are members of concatenated slices that have the same bytes."""
    if not old.member or not new.member:
        return False
    before, after = old.member.whole, new.member.whole
    return old is new or (len(before) == len(after) and before.equals(after))


def _storage(slice_: Slice) -> tuple[object, ...]:
    """Return what, besides its stored bytes, decides the content of a slice."""
    place = (slice_.member.start, slice_.member.total) if slice_.member else None
    return slice_.codec, slice_.size, len(slice_.stored), place


def _is_stored_alike(old: Slice, new: Slice) -> bool:
    return old is new or (_storage(old) == _storage(new) and old.stored.equals(new.stored))


def answer_or_question(comparison: Comparison) -> bool | Question:
    """The answer, if the stored bytes give it. Else a key, which those with one answer share."""
    old, new, may_strip = comparison
    if old.packed_digest:
        return old.packed_digest == new.packed_digest
    untouched = _is_stored_alike(old, new)
    if untouched and new.codec == "raw":
        return True
    if not old.understood:
        return untouched
    slices = [new] if untouched else [old, new]
    stored = ((slice_.stored.fingerprint(), _storage(slice_)) for slice_ in slices)
    return old.target, old.is_bytecode, may_strip, *stored


def have_equal_content(comparison: Comparison) -> bool:
    """Whether the new slice decodes to the old one's content, or to that stripped."""
    old, new, may_strip = comparison
    after = new.content()
    if _is_stored_alike(old, new):
        return True
    before = old.content()
    return before == after or (may_strip and _is_stripped(old, before, after))


def _is_stripped(old: Slice, before: bytes, after: bytes) -> bool:
    target = old.target
    if not target or target.vendor != NVIDIA or old.is_bytecode:
        return False
    if target.ptx:
        return lost_only_line_info(before, after)
    return target.number < _FIRST_UNSTRIPPED and lost_only_debug_sections(before, after)


class DriverRule:
    """Which slices of one library may become zstd. Remembers the toolkit of each fatbin."""

    def __init__(self, layout: Layout) -> None:
        self._objects = [site.container for site in layout.sites if site.role == "object"]
        self._by_cuda_13: dict[Container, bool] = {}

    def check(self, site: Site, old: Slice, new: Slice, min_driver: tuple[int, ...]) -> None:
        """Raise if `new`, which holds the content of `old`, locks out a driver."""
        if new.codec != "zstd":
            return
        fault = f"a {new.label} slice needs a newer driver"
        if _window(new) > _LARGEST_WINDOW and (old.codec != "zstd" or _window(new) > _window(old)):
            raise VerificationError(f"{fault}: its zstd window is over 8 MiB")
        allowed = min_driver == (ZSTD_DRIVER,) or min_driver >= ZSTD_DRIVER_EXACT
        if not (allowed or old.codec == "zstd" or self._needed_550_already(site, old)):
            raise VerificationError(f"{fault}: it has become zstd")

    def _needed_550_already(self, site: Site, slice_: Slice) -> bool:
        if slice_.member or slice_.is_tile_ir:
            return True  # both came with CUDA 13
        if slice_.target and slice_.target.ptx:
            if slice_.version >= _PTX_OF_DRIVER_550:
                return True
        elif slice_.target and slice_.target.number >= _BLACKWELL:
            return True
        # A linker is no older than its objects, and its cubin may be too large to open twice.
        inherits = site.role == "link" and bool(self._objects)
        if inherits and all(map(self._is_from_cuda_13, self._objects)):
            return True
        return self._is_from_cuda_13(site.container)

    def _is_from_cuda_13(self, fatbin: Container) -> bool:
        if fatbin not in self._by_cuda_13:
            self._by_cuda_13[fatbin] = _headers_say_cuda_13(fatbin) or _note_says_cuda_13(fatbin)
        return self._by_cuda_13[fatbin]


def _window(slice_: Slice) -> int:
    return zstandard.get_frame_parameters(slice_.stored.peek(0, 18)).window_size


def _headers_say_cuda_13(fatbin: Container) -> bool:
    return any(
        slice_.version >= _PTX_OF_CUDA_13
        if slice_.target.ptx
        else slice_.version >= _CUBIN_OF_CUDA_13 and slice_.target.number < _BLACKWELL
        for slice_ in fatbin.slices
        if slice_.understood and slice_.target
    )


def _note_says_cuda_13(fatbin: Container) -> bool:
    cubins = [s for s in fatbin.slices if s.understood and s.target and not s.target.ptx]
    elf = read_device_elf(min(cubins, key=lambda s: s.size).content()) if cubins else None
    if not elf:
        return False
    notes = (elf.bytes_of(row) for row in elf.sections if row.name == b".note.nv.tkinfo")
    return any(int(match[1][:4]) >= _CUDA_13 for note in notes if (match := _RELEASE.search(note)))
