"""Which members the loader needs for others."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.dynamic import DT_SONAME, Dynamic, name_at
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.pe.library import Pe
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library


def needs_among(inventory: Inventory, leaving: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each of the members `leaving` that is still needed, with the link or library needing it."""
    source = inventory.source
    for link, target in source.link_targets.items():
        if target in leaving and link not in leaving:
            yield target, link
    libraries = {name: library for library in inventory.libraries for name in library.names}
    loadable = [name for name in leaving if name in libraries or source.files[name].is_link]
    if not loadable:
        return
    users = {
        needed: name
        for name, library in libraries.items()
        if name not in leaving
        for needed in library.needs.libraries
    }
    staying = {PurePosixPath(name).name for name in source.files if name not in leaving}
    for name in loadable:
        base, library = PurePosixPath(name).name, libraries.get(name)
        known_as = [base.lower() if library and isinstance(library.binary, Pe) else base]
        # A package may load a file by its path, which then stands in for its soname.
        if library and (soname := _soname(library)) not in staying:
            known_as.append(soname)
        yield from ((name, users[alias]) for alias in known_as if alias in users)


def _soname(library: Library) -> str:
    if not isinstance(library.binary, Elf):
        return ""
    try:
        dynamic = Dynamic(library.binary.tables)
        offset = dynamic.values.get(DT_SONAME)
        return "" if offset is None else name_at(dynamic.strings(), offset)
    except MalformedError:
        return ""
