"""The kernels in a slice, and their names as people wrote them."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache
from itertools import pairwise

import pydemumble

from wheelslim.errors import MalformedError
from wheelslim.gpu import cubin
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import AMD
from wheelslim.support.elf_tables import SHT_SYMTAB, Tables, string_at

_FUNCTION, _CUDA_ENTRY, _DYNSYM = 2, 0x10, 11
_PTX_ENTRY = re.compile(rb"\.entry\s+([\w$]+)")
_BRACKET = re.compile(r"[<>()]|[^<>()]+")
# CUB and Thrust spell the version and targets of each build into an inline namespace.
_ABI_NAMESPACE = re.compile(r"(?<=::)(?:_V_\d\w*|(?:CUB|THRUST)_\d\w*_NS)::")
_LONGEST_NAME = 2**16


def kernels_in(slice_: Slice, content: bytes) -> dict[str, int]:
    """Each kernel's mangled name, with the bytes of its code before compression."""
    if slice_.opaque or not slice_.target:
        return {}
    if slice_.target.virtual:
        starts = [(m.start(), m[1]) for m in _PTX_ENTRY.finditer(content)] + [(len(content), b"")]
        found: dict[bytes, int] = Counter()
        for (start, name), (following, _) in pairwise(starts):
            end = content.find(b"\n}", start, following)
            found[name] += end + 2 - start if end >= 0 else 0
    else:
        tables = cubin.read_tables(content)
        try:
            found = _elf_kernels(tables, slice_.target.vendor == AMD) if tables else {}
        except MalformedError:
            found = {}
    return {name.decode("utf-8", "replace"): size for name, size in found.items() if size}


def _elf_kernels(tables: Tables, amd: bool) -> dict[bytes, int]:
    found = {}
    for index, section in enumerate(tables.sections):
        if section.type != (_DYNSYM if amd else SHT_SYMTAB):
            continue
        strings = tables.content(section.link)
        for symbol in tables.symbols(index):
            if symbol.info & 0xF != _FUNCTION or not 0 < symbol.section < len(tables.sections):
                continue
            if amd:
                found[string_at(strings, symbol.name)] = symbol.size
            elif symbol.other & _CUDA_ENTRY:
                found[string_at(strings, symbol.name)] = tables.sections[symbol.section].size
    return found


@lru_cache(maxsize=2**14)
def demangle(name: str) -> str:
    # nvcc puts a prefix before the mangled name of a static kernel in relocatable code.
    start = name.find("_Z") if name.startswith("__nv_static_") else 0
    mangled = name[max(start, 0) :]
    if not mangled.startswith("_Z") or len(mangled) > _LONGEST_NAME:
        return name
    return str(pydemumble.demangle(mangled)) or name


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
    return _ABI_NAMESPACE.sub("", "".join(outside)).removeprefix("void ").strip() or name
