"""Resolve a host library's references to its fatbins, as the dynamic linker would.

After a split, the host's fatbin wrappers point at symbols of its joiner, the small library that
assembles the fatbins from the installed add-ons. The files are only read, and no code runs.
"""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import NamedTuple

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.generated_libraries import is_joiner
from wheelslim.verify.read.image import Image
from wheelslim.verify.read.joiner import Exported, read_joiner
from wheelslim.verify.read.library import read_image


class _Needed(NamedTuple):
    """A library that the dynamic linker searches for the symbols that a host library imports."""

    tables: DynamicTables
    joined: Mapping[str, Exported] | None  # if it is a joiner, its containers by symbol


def link(host: Image, path: str, installed: Mapping[str, Span]) -> dict[int, Exported]:
    """Return the fatbins that the library `host` would import from the `installed` files.

    Each key is the address of a pointer to the fatbin, which the dynamic linker would fill in.
    `path` is where `host` is installed. `installed` need not include system libraries such as libc.
    """
    if not host.imports:
        return {}
    try:
        tables = DynamicTables(host)
        scope, absent = _load(tables, path, installed)
        found = {}
        for relocation in tables.relocations():
            if relocation.slot in host.imports:
                name = tables.text(tables.symbol(relocation.symbol).name_offset)
                data, address = _resolve(name, scope, absent)
                addend = relocation.addend
                found[relocation.slot] = Exported(data.part(addend), address + addend)
    except MalformedError as error:
        raise VerificationError(f"a library's dynamic tables cannot be read: {error}") from error
    if found.keys() != host.imports:
        raise VerificationError(
            "the dynamic linker would not fill in the pointer of a fatbin wrapper"
        )
    return found


def _load(
    host: DynamicTables, path: str, installed: Mapping[str, Span]
) -> tuple[list[_Needed], list[str]]:
    """Return the libraries to search for symbols, and the DT_NEEDED names that were not found.

    The search order is `host` itself, and then its DT_NEEDED libraries.
    """
    scope = [_Needed(host, None)]
    absent = []
    for name in dict.fromkeys(host.texts(Tag.NEEDED)):
        paths = [posixpath.join(folder, name) for folder in host.folders(path)]
        if needed := _open(paths, host.image.machine, installed):
            scope.append(needed)
        else:
            absent.append(name)
    return scope, absent


def _open(paths: list[str], machine: str, installed: Mapping[str, Span]) -> _Needed | None:
    """Open the first of `paths` that holds a library for `machine`. Returns None if none does."""
    for path in paths:
        if path not in installed:
            continue
        image = read_image(installed[path])
        if image.machine == machine:
            joined = read_joiner(path, installed).containers if is_joiner(image) else None
            return _Needed(DynamicTables(image), joined)
    return None


def _resolve(name: str, scope: list[_Needed], absent: list[str]) -> Exported:
    """Return what the first library in `scope` exports as `name`, or raise VerificationError."""
    for library in scope:
        if library.joined is not None:
            if name in library.joined:
                return library.joined[name]
        elif symbol := library.tables.look_up(name):
            return Exported(library.tables.image.bytes_from(symbol.value), symbol.value)
    missing = f" (not on its search path: {', '.join(dict.fromkeys(absent))})" if absent else ""
    raise VerificationError(f"no library defines its symbol {name}{missing}")
