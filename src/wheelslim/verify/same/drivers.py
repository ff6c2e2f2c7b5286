"""Check that recompressed GPU code does not need a newer driver than before.

A slice's minimum driver depends on its GPU, toolkit, PTX version and codec. An edit can change only
the codec, and zstd needs driver 550. So a slice may become zstd if it already needed that driver,
or if --min-driver allows it.
"""

from __future__ import annotations

import re

import zstandard

from wheelslim.errors import VerificationError
from wheelslim.gpus.table import ZSTD_DRIVER, ZSTD_DRIVER_EXACT
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.device_elf import read_device_elf
from wheelslim.verify.read.library import Layout, Site

_BLACKWELL = 100  # this compute capability needs driver 570
_PTX_OF_DRIVER_550 = (8, 4)
_CUDA_13 = 13  # this toolkit needs driver 580
_PTX_OF_CUDA_13 = (9, 0)
_CUBIN_OF_CUDA_13 = (1, 8)  # CUDA 12 writes this format version too, but only for Blackwell
_TOOLKIT_RELEASE = re.compile(rb"release (\d+)\.")
_LARGEST_WINDOW = 8 * 2**20  # no driver is known to read a larger zstd window
_MAX_ZSTD_HEADER = 18


class DriverRule:
    """Decides which slices of one library may use zstd without needing a newer driver."""

    def __init__(self, layout: Layout) -> None:
        self._objects = [site.container for site in layout.sites if site.role == "object"]
        self._built_by_cuda_13: dict[Container, bool] = {}

    def check(self, site: Site, old: Slice, new: Slice, min_driver: tuple[int, ...]) -> None:
        """Raise if the compression of `new` needs a newer driver than `old` needed.

        If --min-driver is new enough for zstd, any slice may use zstd with a window of up to 8 MiB.
        """
        if new.codec != "zstd":
            return
        problem = f"a {new.label} slice needs a newer driver than before"
        was_zstd = old.codec == "zstd"
        window = _window_size(new)
        if window > _LARGEST_WINDOW and (not was_zstd or window > _window_size(old)):
            raise VerificationError(f"{problem}, because its zstd window is over 8 MiB")
        is_allowed = min_driver == (ZSTD_DRIVER,) or min_driver >= ZSTD_DRIVER_EXACT
        if not (is_allowed or was_zstd or self._needed_550_already(site, old)):
            raise VerificationError(f"{problem}, because it is now compressed with zstd")

    def _needed_550_already(self, site: Site, slice_: Slice) -> bool:
        """Return whether an input slice needs driver 550 or newer, whatever its codec."""
        if slice_.member or slice_.is_tile_ir:
            return True  # concatenated slices and Tile IR both came with CUDA 13
        target = slice_.target
        if target and target.ptx and slice_.version >= _PTX_OF_DRIVER_550:
            return True
        if target and not target.ptx and target.number >= _BLACKWELL:
            return True
        # Linked -rdc code is no older than its objects, and may be too large to decompress again.
        has_objects = site.role == "link" and bool(self._objects)
        if has_objects and all(self._is_from_cuda_13(fatbin) for fatbin in self._objects):
            return True
        return self._is_from_cuda_13(site.container)

    def _is_from_cuda_13(self, fatbin: Container) -> bool:
        """Return whether a fatbin was built by CUDA 13 or later."""
        if fatbin not in self._built_by_cuda_13:
            found = _headers_say_cuda_13(fatbin) or _note_says_cuda_13(fatbin)
            self._built_by_cuda_13[fatbin] = found
        return self._built_by_cuda_13[fatbin]


def _window_size(slice_: Slice) -> int:
    return zstandard.get_frame_parameters(slice_.stored.peek(0, _MAX_ZSTD_HEADER)).window_size


def _headers_say_cuda_13(fatbin: Container) -> bool:
    """Return whether a slice has a format version that only CUDA 13 or later writes."""
    for slice_ in fatbin.slices:
        if not slice_.understood or not slice_.target:
            continue
        if slice_.target.ptx:
            if slice_.version >= _PTX_OF_CUDA_13:
                return True
        elif slice_.version >= _CUBIN_OF_CUDA_13 and slice_.target.number < _BLACKWELL:
            return True
    return False


def _note_says_cuda_13(fatbin: Container) -> bool:
    """Return whether the toolkit note in a fatbin's smallest cubin names CUDA 13 or later."""
    cubins = [s for s in fatbin.slices if s.understood and s.target and not s.target.ptx]
    if not cubins:
        return False
    elf = read_device_elf(min(cubins, key=lambda cubin: cubin.size).content())
    if not elf:
        return False
    for section in elf.sections:
        if section.name == b".note.nv.tkinfo":
            match = _TOOLKIT_RELEASE.search(elf.bytes_of(section))
            # Only four digits are read, since int() refuses a very long number.
            if match and int(match[1][:4]) >= _CUDA_13:
                return True
    return False
