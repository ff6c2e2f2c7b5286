"""Prove that no slice was encoded in a way that needs a newer driver.

What a GPU needs is the newest of its own first driver and of what each slice that it loads
needs: by its toolkit, its PTX version and its codec. An edit can change only the codec. So
zstd is free for a slice that no earlier driver could have loaded, whatever its neighbours use.
"""

from __future__ import annotations

import re

import zstandard

from wheelslim.errors import VerificationError
from wheelslim.gpus.table import ZSTD_DRIVER, ZSTD_DRIVER_EXACT
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.device_elf import read_device_elf
from wheelslim.verify.read.layout import Layout, Site

_BLACKWELL = 100  # its first driver is 570
_PTX_OF_DRIVER_550 = (8, 4)
_CUDA_13 = 13  # it needs driver 580
_PTX_OF_CUDA_13, _CUBIN_OF_CUDA_13 = (9, 0), (1, 8)  # CUDA 12 writes 1.8 too, for Blackwell
_RELEASE = re.compile(rb"release (\d+)\.")
_LARGEST_WINDOW = 8 * 2**20  # no driver is known to read more


class DriverRule:
    """The rule for one input library. It remembers which toolkit built each fatbin."""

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
