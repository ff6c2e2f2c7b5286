"""Join a host library to its device libraries, as the dynamic linker would."""

from __future__ import annotations

from collections.abc import Callable

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.image import Image


def join(host: Image, open_sibling: Callable[[str], Image | None]) -> dict[int, tuple[Image, int]]:
    """For each wrapper's slot that a symbol fills, the image and the address that it gets.

    `open_sibling` gives the library of that name in the host's folder, if there is one. The host
    may need libraries that are not there, such as libc. A library of data alone may not.
    """
    if not host.imports:
        return {}
    try:
        own = DynamicTables(host)
        scope, absent = _load(own, open_sibling)
        found = {}
        for relocation in own.relocations():
            if relocation.slot in host.imports:
                name = own.text(own.symbol(relocation.symbol).name_offset)
                image, address = _resolve(name, scope, absent)
                found[relocation.slot] = image, address + relocation.addend
    except MalformedError as error:
        raise VerificationError(f"its dynamic tables cannot be read: {error}") from error
    if found.keys() != host.imports:
        raise VerificationError("the loader would not fill the pointer of a wrapper")
    return found


def _load(
    host: DynamicTables, open_sibling: Callable[[str], Image | None]
) -> tuple[list[DynamicTables], list[str]]:
    """The libraries in the order in which symbols are sought, and the names not found."""
    scope, absent = [host], []
    loaded: set[str] = set()
    for library in scope:
        for name in library.texts(Tag.NEEDED):
            if name in loaded:
                continue
            sibling = open_sibling(name) if library.searches_own_folder() else None
            if sibling and sibling.machine == host.image.machine:
                if _is_data(sibling) and sibling.faults:
                    raise VerificationError(f"{name} would not load: {sibling.faults[0]}")
                scope.append(DynamicTables(sibling))
                loaded.add(name)
            elif library is not host and _is_data(library.image):
                raise VerificationError(f"the device library {name} would not be found")
            else:
                absent.append(name)
    return scope, absent


def _is_data(image: Image) -> bool:
    return not any(section.name == ".text" for section in image.sections)


def _resolve(name: str, scope: list[DynamicTables], absent: list[str]) -> tuple[Image, int]:
    for library in scope:
        if symbol := library.look_up(name):
            return library.image, symbol.value
    missing = f" (not beside it: {', '.join(dict.fromkeys(absent))})" if absent else ""
    raise VerificationError(f"no library defines its symbol {name}{missing}")
