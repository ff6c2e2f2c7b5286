"""List the kernels that a cubin, a PTX text or an AMD code object defines."""

from __future__ import annotations

import re
from typing import NamedTuple

from wheelslim.gpus.table import AMD
from wheelslim.verify.read.containers import Slice
from wheelslim.verify.read.device_elf import DeviceElf, read_device_elf

_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$]+)")
_PTX_DEFINITIONS = (b".entry", b".func", b".global", b".const")
_EXTERN_REACH = 16  # how many bytes before ".entry" are searched for ".extern"
_CODE_AND_VARIABLES = (b".text", b".nv.global", b".nv.constant")
_CUDA_KERNEL_MARK = 0x10  # in a symbol's st_other
_TILE_PLACEHOLDER = b"__$dummy_kernel"  # the only kernel in the Tile IR of a file that has none
_AMD_DESCRIPTOR = b".kd"  # the suffix of the symbol through which an AMD kernel is launched


class Definitions(NamedTuple):
    """The kernels that a slice of GPU code defines, and whether it defines anything at all."""

    kernels: frozenset[bytes] | None  # their names, or None if they cannot be listed
    is_empty: bool = False  # True if the slice is known to have no function and no variable


def definitions(slice_: Slice) -> Definitions:
    """Decompress a slice of GPU code and return the kernels that it defines."""
    if not slice_.understood or not slice_.target:
        return Definitions(None)
    content = slice_.content()
    if slice_.is_bytecode:
        return Definitions(None, is_empty=_TILE_PLACEHOLDER in content)
    if slice_.target.ptx:
        return _ptx_definitions(content)
    elf = read_device_elf(content)
    if not elf:
        return Definitions(None)
    if slice_.target.vendor == AMD:
        return _amd_definitions(elf)
    return _cubin_definitions(elf)


def _ptx_definitions(ptx: bytes) -> Definitions:
    kernels = set()
    for match in _PTX_KERNEL.finditer(ptx):
        preceding = ptx[max(0, match.start() - _EXTERN_REACH) : match.start()]
        if not preceding.rstrip().endswith(b".extern"):
            kernels.add(match[1])
    is_empty = not any(word in ptx for word in _PTX_DEFINITIONS)
    return Definitions(frozenset(kernels), is_empty)


def _amd_definitions(elf: DeviceElf) -> Definitions:
    descriptors = (s.name for s in elf.symbols() if s.section and s.name.endswith(_AMD_DESCRIPTOR))
    return Definitions(frozenset(name.removesuffix(_AMD_DESCRIPTOR) for name in descriptors))


def _cubin_definitions(elf: DeviceElf) -> Definitions:
    kernels = frozenset(s.name for s in elf.symbols() if s.section and s.other & _CUDA_KERNEL_MARK)
    if kernels == {_TILE_PLACEHOLDER}:
        return Definitions(frozenset(), is_empty=True)
    has_content = any(row.size and row.name.startswith(_CODE_AND_VARIABLES) for row in elf.sections)
    return Definitions(kernels, is_empty=not has_content)
