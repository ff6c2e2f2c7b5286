"""The kernels in a slice: their sizes, their names as people wrote them, and which are stubs.

A stub is a kernel that `#if __CUDA_ARCH__` has left with no body. It may print, assert or trap,
but touches no memory.
"""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Slice
from wheelslim.formats.cuda import cubin
from wheelslim.formats.cuda.tile import PLACEHOLDER_KERNEL
from wheelslim.formats.elf.tables import SHF_EXECINSTR, SHT_DYNSYM, SHT_SYMTAB, Tables, string_at
from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import Target

# No demangler has wheels for every platform. These are the markers of our dependencies.
if sys.version_info < (3, 11):
    from pydemumble import demangle as _demangle
elif sys.platform == "win32" and platform.machine() == "ARM64":
    from demangle import demangle as _demangle
else:
    from pycxxfilt import demangle as _demangle

_FUNCTION, _CUDA_ENTRY = 2, 0x10
_PTX_ENTRY = re.compile(rb"\.entry\s+([\w$]+)")
_BRACKET = re.compile(r"[<>()]|[^<>()]+")
# CUB and Thrust spell the version and targets of each build into an inline namespace.
_ABI_NAMESPACE = re.compile(r"(?<=::)(?:_V|CUB|THRUST)_\d\w*::")
_LONGEST_NAME = 2**16
_FIRST_WITH_WIDE_INSTRUCTIONS = 70
_INSTRUCTION_SIZE = 16
# The low nine bits of LD, LDG, LDS, ST, STG, STS, ATOM, ATOMS, RED, ATOMG and LDGSTS.
_MEMORY_OPCODES = frozenset(
    {0x180, 0x181, 0x184, 0x185, 0x186, 0x188, 0x18A, 0x18C, 0x18E, 0x1A8, 0x1AE}
)
_TRAP_OPCODE = 0x15C  # BPT
# Textures and tensor copies have opcodes of their own, but never fit in this many bytes.
_LARGEST_STUB = 1024
_SIZE_OF_EMPTY, _SIZE_OF_WORKING = 64, 512  # for instruction sets that are not decoded
_PTX_WORK = re.compile(
    rb"\s(?:(?:ldu?|st)\.(?!param|local|const)|(?:atom|red|cp|tex|tld4|suld|sust|sured|multimem)\."
    rb"|call(?:\.uni)?\s+(?:\([^)]*\),\s*)?(?!vprintf|__assertfail)[\w%$])"
)
_PTX_TRAP = re.compile(rb"\strap;|__assertfail")


class KernelCode(NamedTuple):
    """One kernel in one slice."""

    size: int  # of its code, before compression
    works: bool | None  # False for a stub, None where that is not known
    traps: bool = False  # it is a stub that ends in an error


def kernels_in(slice_: Slice, content: bytes) -> dict[str, KernelCode]:
    """The kernels of a decoded slice, by mangled name."""
    try:
        return {name.decode("utf-8", "replace"): code for name, code in _kernels(slice_, content)}
    except MalformedError:
        return {}


def has_only_stubs(slice_: Slice, content: bytes) -> bool:
    """Whether a decoded slice has kernels, all of them stubs. It stops at the first that is not."""
    are_stubs = (code.works is False for _, code in _kernels(slice_, content))
    try:
        return next(are_stubs, False) and all(are_stubs)
    except MalformedError:
        return False


def code_size(slice_: Slice, content: bytes) -> int:
    """Return the bytes of instructions in a decoded slice, which no strip or codec changes.

    A statement of PTX counts as one instruction. A slice that cannot be read counts whole.
    """
    size = 0
    if slice_.is_ptx:
        if not (slice_.opaque or slice_.is_bytecode) and b".entry" in content:
            size = content.count(b";") * _INSTRUCTION_SIZE
    elif not slice_.opaque and (tables := cubin.read_tables(content)):
        size = sum(section.size for section in tables.sections if section.flags & SHF_EXECINSTR)
    return size or slice_.content_size


def _kernels(slice_: Slice, content: bytes) -> Iterator[tuple[bytes, KernelCode]]:
    if slice_.opaque or slice_.is_bytecode or not slice_.target:
        return
    if slice_.target.virtual:
        yield from _ptx_kernels(content)
    elif tables := cubin.read_tables(content):
        found = _elf_kernels(tables, memoryview(content), slice_.target)
        yield from ((name, code) for name, code in found if name != PLACEHOLDER_KERNEL)


def _ptx_kernels(ptx: bytes) -> Iterator[tuple[bytes, KernelCode]]:
    starts = ((match.start(), match[1]) for match in _PTX_ENTRY.finditer(ptx))
    for (start, name), (following, _) in pairwise(chain(starts, [(len(ptx), b"")])):
        function = ptx.find(b".func ", start, following)
        sections = ptx.find(b".section", start, following)
        limit = min(offset for offset in (function, sections, following) if offset >= 0)
        # Inline assembly has braces of its own, so the last one ends the kernel.
        end = ptx.rfind(b"\n}", start, limit)
        if end >= 0 and ptx.find(b"{", start, end) >= 0:
            works = bool(_PTX_WORK.search(ptx, start, end))
            traps = not works and bool(_PTX_TRAP.search(ptx, start, end))
            yield name, KernelCode(end + 2 - start, works, traps)


def _elf_kernels(
    tables: Tables, content: memoryview, target: Target
) -> Iterator[tuple[bytes, KernelCode]]:
    amd = target.vendor == AMD
    for index, table in enumerate(tables.sections):
        if table.type != (SHT_DYNSYM if amd else SHT_SYMTAB):
            continue
        strings = tables.content(table.link)
        for symbol in tables.symbols(index):
            if symbol.info & 0xF != _FUNCTION or not 0 < symbol.section < len(tables.sections):
                continue
            section = tables.sections[symbol.section]
            size = symbol.size if amd else section.size
            if size and (amd or symbol.other & _CUDA_ENTRY):
                start = section.offset + (symbol.value - section.address if amd else 0)
                code = content[start : start + size]
                works = _machine_code_works(target, code)
                traps = works is False and has_known_opcodes(target) and _has_trap(code)
                yield string_at(strings, symbol.name), KernelCode(size, works, traps)


@lru_cache(maxsize=2**14)
def demangle(name: str) -> str:
    """A kernel's name as it was written. One that is not understood comes back as it is."""
    # nvcc puts a prefix before the mangled name of a static kernel in relocatable code.
    start = name.find("_Z") if name.startswith("__nv_static_") else 0
    mangled = name[max(start, 0) :]
    if not mangled.startswith("_Z") or len(mangled) > _LONGEST_NAME or "\0" in mangled:
        return name
    try:
        return str(_demangle(mangled) or name)
    except ValueError:
        return name


def without_build_namespaces(demangled: str) -> str:
    """A name that stays the same when the list of targets, or the version of CUB, changes."""
    return _ABI_NAMESPACE.sub("", demangled)


@lru_cache(maxsize=2**14)
def template_of(name: str) -> str:
    """`void ns::scale<float>(float*)` belongs to the template `ns::scale`."""
    depth, outside = 0, []
    for token in _BRACKET.findall(demangle(name).replace("(anonymous namespace)", "{anonymous}")):
        if token in ("<", "("):
            depth += 1
        elif token in (">", ")"):
            depth = max(0, depth - 1)
        elif not depth:
            outside.append(token)
    return without_build_namespaces("".join(outside)).removeprefix("void ").strip() or name


def has_known_opcodes(target: Target) -> bool:
    """Whether a target's machine code is read. In any other, only size tells a stub."""
    return target.vendor != AMD and target.number >= _FIRST_WITH_WIDE_INSTRUCTIONS


def _opcodes(code: memoryview) -> memoryview:
    return code[: len(code) // 16 * 16].cast("H")[::8]


def _has_trap(code: memoryview) -> bool:
    return any(opcode & 0x1FF == _TRAP_OPCODE for opcode in _opcodes(code))


def _machine_code_works(target: Target, code: memoryview) -> bool | None:
    """Whether a kernel's machine code does any work, or None if that is not known."""
    if not has_known_opcodes(target):
        known = not _SIZE_OF_EMPTY < len(code) <= _SIZE_OF_WORKING
        return len(code) > _SIZE_OF_EMPTY if known else None
    if any(opcode & 0x1FF in _MEMORY_OPCODES for opcode in _opcodes(code)):
        return True
    return False if len(code) <= _LARGEST_STUB else None
