"""Join a host library to its joiner, as the dynamic linker would."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import NamedTuple

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.image import Image
from wheelslim.verify.read.joiner import Exported, is_joiner, read_joiner
from wheelslim.verify.read.library import read_image


class _Needed(NamedTuple):
    """A library that the host needs."""

    tables: DynamicTables
    joined: Mapping[str, Exported] | None  # what it lays out, if it is a joiner


def link(host: Image, path: str, installed: Mapping[str, Span]) -> dict[int, Exported]:
    """What each wrapper that a symbol fills leads to, by its slot, if `host` lies at `path`.

    The host may need libraries that are not in `installed`, such as libc.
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
        raise VerificationError(f"its dynamic tables cannot be read: {error}") from error
    if found.keys() != host.imports:
        raise VerificationError("the loader would not fill the pointer of a wrapper")
    return found


def _load(
    host: DynamicTables, path: str, installed: Mapping[str, Span]
) -> tuple[list[_Needed], list[str]]:
    """Return the libraries in the order in which symbols are sought, and the names not found."""
    scope, absent = [_Needed(host, None)], []
    for name in dict.fromkeys(host.texts(Tag.NEEDED)):
        paths = [posixpath.join(folder, name) for folder in host.folders(path)]
        if needed := _open(paths, host.image.machine, installed):
            scope.append(needed)
        else:
            absent.append(name)
    return scope, absent


def _open(paths: list[str], machine: str, installed: Mapping[str, Span]) -> _Needed | None:
    """Open the first of `paths` that holds a library for this machine."""
    for path in paths:
        if path in installed and (image := read_image(installed[path])).machine == machine:
            joined = read_joiner(path, installed).containers if is_joiner(image) else None
            return _Needed(DynamicTables(image), joined)
    return None


def _resolve(name: str, scope: list[_Needed], absent: list[str]) -> Exported:
    for library in scope:
        if library.joined is not None:
            if name in library.joined:
                return library.joined[name]
        elif symbol := library.tables.look_up(name):
            return Exported(library.tables.image.bytes_from(symbol.value), symbol.value)
    missing = f" (not on its search path: {', '.join(dict.fromkeys(absent))})" if absent else ""
    raise VerificationError(f"no library defines its symbol {name}{missing}")
