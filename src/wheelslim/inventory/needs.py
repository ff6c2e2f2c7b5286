"""Find the members that cannot be removed, because a library or a symbolic link needs them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.dynamic import DT_SONAME, Dynamic, name_at
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.pe.library import Pe
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library


def still_needed(inventory: Inventory, removed: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield (member, user) for each member of `removed` that another file still needs.

    The user is a library or a symbolic link that is not in `removed`.
    """
    source = inventory.source
    for link, target in source.link_targets.items():
        if target in removed and link not in removed:
            yield target, link
    libraries = {name: library for library in inventory.libraries for name in library.names}
    loadable = [name for name in removed if name in libraries or source.files[name].is_link]
    if not loadable:
        return
    users = {}
    for name, library in libraries.items():
        if name not in removed:
            users.update(dict.fromkeys(library.needs.libraries, name))
    remaining = {PurePosixPath(name).name for name in source.files if name not in removed}
    for name in loadable:
        for loader_name in _loader_names(name, libraries.get(name), remaining):
            if loader_name in users:
                yield name, users[loader_name]


def _loader_names(member: str, library: Library | None, remaining: Collection[str]) -> list[str]:
    """Return the names by which other libraries may depend on a member: file name and soname."""
    file_name = PurePosixPath(member).name
    if library is None:
        return [file_name]
    if isinstance(library.binary, Pe):
        file_name = file_name.lower()
    # A package may preload a library by its path, which then satisfies the need for its soname.
    soname = _soname(library)
    if soname in remaining:
        return [file_name]
    return [file_name, soname]


def _soname(library: Library) -> str:
    if not isinstance(library.binary, Elf):
        return ""
    try:
        dynamic = Dynamic(library.binary.tables)
        offset = dynamic.values.get(DT_SONAME)
        return "" if offset is None else name_at(dynamic.strings(), offset)
    except MalformedError:
        return ""
