"""Read the kernels in a slice: their names, their sizes, and which of them are stubs.

A stub is a kernel that `#if __CUDA_ARCH__` has left with no body. It may print, assert or trap, but
touches no memory.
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

# No demangler has wheels for every platform. These conditions match pyproject.toml's markers.
if sys.version_info < (3, 11):
    from pydemumble import demangle as _demangle
elif sys.platform == "win32" and platform.machine() == "ARM64":
    from demangle import demangle as _demangle
else:
    from pycxxfilt import demangle as _demangle

_STT_FUNC = 2
_SYMBOL_TYPE_MASK = 0xF  # in st_info
_STO_CUDA_ENTRY = 0x10  # in st_other, marks a kernel as opposed to a device function
_PTX_ENTRY = re.compile(rb"\.entry\s+([\w$]+)")
_PTX_BODY_END = b"\n}"
_BRACKET = re.compile(r"[<>()]|[^<>()]+")
# CUB and Thrust spell the version and targets of each build into an inline namespace.
_ABI_NAMESPACE = re.compile(r"(?<=::)(?:_V|CUB|THRUST)_\d\w*::")
_LONGEST_NAME = 2**16
# From sm_70 on, each instruction has 16 bytes, and its low nine bits tell what it does.
_FIRST_WITH_WIDE_INSTRUCTIONS = 70
_INSTRUCTION_SIZE = 16
_OPCODE_MASK = 0x1FF
# The opcodes of LD, LDG, LDS, ST, STG, STS, ATOM, ATOMS, RED, ATOMG and LDGSTS.
_MEMORY_OPCODES = frozenset(
    {0x180, 0x181, 0x184, 0x185, 0x186, 0x188, 0x18A, 0x18C, 0x18E, 0x1A8, 0x1AE}
)
_TRAP_OPCODE = 0x15C  # BPT
# Texture and tensor instructions are not listed above, but a kernel that uses them is larger
# than this. So a larger kernel without a listed opcode may still do work.
_LARGEST_STUB = 1024
# For AMD and before sm_70, only size tells: a kernel up to the first size is a stub, and one
# above the second does work.
_SURELY_STUB_UP_TO = 64
_SURELY_WORKS_ABOVE = 512
# PTX instructions that access memory, or call a function other than printf and assert.
_PTX_WORK = re.compile(
    rb"\s(?:(?:ldu?|st)\.(?!param|local|const)|(?:atom|red|cp|tex|tld4|suld|sust|sured|multimem)\."
    rb"|call(?:\.uni)?\s+(?:\([^)]*\),\s*)?(?!vprintf|__assertfail)[\w%$])"
)
_PTX_TRAP = re.compile(rb"\strap;|__assertfail")


class KernelCode(NamedTuple):
    """The size of one kernel's code in one slice, and whether that code does any work."""

    size: int  # bytes of code, before compression
    works: bool | None  # True if the kernel does work, False for a stub, None if that is not known
    traps: bool = False  # the kernel is a stub that ends in an error


def kernels_in(slice_: Slice, content: bytes) -> dict[str, KernelCode]:
    """Return a slice's kernels by mangled name, given its decompressed `content`.

    The result is empty if the slice cannot be read.
    """
    try:
        return {name.decode("utf-8", "replace"): code for name, code in _kernels(slice_, content)}
    except MalformedError:
        return {}


def has_only_stubs(slice_: Slice, content: bytes) -> bool:
    """Return whether a slice, given its decompressed `content`, has kernels and all are stubs.

    A stub is a kernel that `#if __CUDA_ARCH__` has left with no body.
    """
    are_stubs = (code.works is False for _, code in _kernels(slice_, content))
    try:
        first_is_stub = next(are_stubs, False)
        return first_is_stub and all(are_stubs)
    except MalformedError:
        return False


def code_size(slice_: Slice, content: bytes) -> int:
    """Return the bytes of instructions in a slice, given its decompressed `content`.

    Stripping and compression do not change this figure. A PTX statement counts as one instruction.
    If no instructions are found, return the size of the whole content.
    """
    if slice_.opaque or slice_.is_bytecode:
        return slice_.content_size
    size = 0
    if slice_.is_ptx:
        if b".entry" in content:
            size = content.count(b";") * _INSTRUCTION_SIZE
    elif tables := cubin.read_tables(content):
        size = sum(section.size for section in tables.sections if section.flags & SHF_EXECINSTR)
    return size or slice_.content_size


def _kernels(slice_: Slice, content: bytes) -> Iterator[tuple[bytes, KernelCode]]:
    """Yield the mangled name and the description of each kernel in a slice."""
    if slice_.opaque or slice_.is_bytecode or not slice_.target:
        return
    if slice_.target.virtual:
        yield from _ptx_kernels(content)
    elif tables := cubin.read_tables(content):
        found = _elf_kernels(tables, memoryview(content), slice_.target)
        yield from ((name, code) for name, code in found if name != PLACEHOLDER_KERNEL)


def _ptx_kernels(ptx: bytes) -> Iterator[tuple[bytes, KernelCode]]:
    """Yield the mangled name and the description of each kernel that PTX text defines."""
    entries = ((match.start(), match[1]) for match in _PTX_ENTRY.finditer(ptx))
    end_of_text = (len(ptx), b"")
    for (start, name), (next_entry, _) in pairwise(chain(entries, [end_of_text])):
        next_function = ptx.find(b".func ", start, next_entry)
        next_section = ptx.find(b".section", start, next_entry)
        limit = min(offset for offset in (next_function, next_section, next_entry) if offset >= 0)
        # Inline assembly has braces of its own, so only the last brace ends the kernel.
        end = ptx.rfind(_PTX_BODY_END, start, limit)
        if end < 0 or ptx.find(b"{", start, end) < 0:
            continue  # a declaration without a body
        works = bool(_PTX_WORK.search(ptx, start, end))
        traps = not works and bool(_PTX_TRAP.search(ptx, start, end))
        yield name, KernelCode(end + len(_PTX_BODY_END) - start, works, traps)


def _elf_kernels(
    tables: Tables, content: memoryview, target: Target
) -> Iterator[tuple[bytes, KernelCode]]:
    """Yield the mangled name and the description of each kernel in a cubin or AMD code object."""
    is_amd = target.vendor == AMD
    table_type = SHT_DYNSYM if is_amd else SHT_SYMTAB
    for index, table in enumerate(tables.sections):
        if table.type != table_type:
            continue
        strings = tables.content(table.link)
        for symbol in tables.symbols(index):
            is_function = symbol.info & _SYMBOL_TYPE_MASK == _STT_FUNC
            if not is_function or not 0 < symbol.section < len(tables.sections):
                continue
            section = tables.sections[symbol.section]
            if is_amd:
                start = section.offset + symbol.value - section.address
                size = symbol.size
            elif symbol.other & _STO_CUDA_ENTRY:
                start = section.offset  # a cubin has a section for each kernel
                size = section.size
            else:
                continue
            if size:
                code = content[start : start + size]
                works = _machine_code_works(target, code)
                traps = works is False and has_known_opcodes(target) and _has_trap(code)
                yield string_at(strings, symbol.name), KernelCode(size, works, traps)


@lru_cache(maxsize=2**14)
def demangle(name: str) -> str:
    """Return a kernel's demangled C++ name, or `name` itself if it cannot be demangled."""
    # nvcc puts a prefix before the mangled name of a static kernel in relocatable code.
    mangled = name
    if name.startswith("__nv_static_") and "_Z" in name:
        mangled = name[name.index("_Z") :]
    if not mangled.startswith("_Z") or len(mangled) > _LONGEST_NAME or "\0" in mangled:
        return name
    try:
        return str(_demangle(mangled) or name)
    except ValueError:
        return name


def without_build_namespaces(demangled: str) -> str:
    """Remove from a demangled name the inline namespaces that CUB and Thrust add.

    These namespaces spell out the library's version and the targets, so they differ between builds.
    """
    return _ABI_NAMESPACE.sub("", demangled)


@lru_cache(maxsize=2**14)
def template_of(name: str) -> str:
    """Return a kernel's demangled name without template arguments, parameters or return type.

    For example, the mangled name of `void ns::scale<float>(float*)` gives "ns::scale".
    """
    demangled = demangle(name).replace("(anonymous namespace)", "{anonymous}")
    depth = 0
    outside_brackets = []
    for token in _BRACKET.findall(demangled):
        if token in ("<", "("):
            depth += 1
        elif token in (">", ")"):
            depth = max(0, depth - 1)
        elif not depth:
            outside_brackets.append(token)
    template = without_build_namespaces("".join(outside_brackets))
    return template.removeprefix("void ").strip() or name


def has_known_opcodes(target: Target) -> bool:
    """Return whether wheelslim can read a target's machine code, as it can from sm_70 up."""
    return target.vendor != AMD and target.number >= _FIRST_WITH_WIDE_INSTRUCTIONS


def _opcodes(code: memoryview) -> memoryview:
    """Return the low 16 bits of each instruction."""
    whole_instructions = code[: len(code) - len(code) % _INSTRUCTION_SIZE]
    return whole_instructions.cast("H")[:: _INSTRUCTION_SIZE // 2]


def _has_trap(code: memoryview) -> bool:
    return any(opcode & _OPCODE_MASK == _TRAP_OPCODE for opcode in _opcodes(code))


def _machine_code_works(target: Target, code: memoryview) -> bool | None:
    """Return whether a kernel's machine code does any work, or None if that is not certain.

    False means a stub, a kernel that `#if __CUDA_ARCH__` has left with no body.
    """
    if not has_known_opcodes(target):
        if len(code) <= _SURELY_STUB_UP_TO:
            return False
        return True if len(code) > _SURELY_WORKS_ABOVE else None
    if any(opcode & _OPCODE_MASK in _MEMORY_OPCODES for opcode in _opcodes(code)):
        return True
    return False if len(code) <= _LARGEST_STUB else None
