"""Join a host library to its device libraries, as the dynamic linker would."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import NamedTuple

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.elf import DEVICE_SECTIONS
from wheelslim.verify.read.image import Image
from wheelslim.verify.read.joiner import Exported, check_form, is_joiner, read_joiner
from wheelslim.verify.read.library import read_image

_DEVICE_LIBRARY_SECTIONS = {
    ".note.gnu.property",
    ".gnu.hash",
    ".dynsym",
    ".dynstr",
    ".dynamic",
    ".shstrtab",
}


class _Loaded(NamedTuple):
    path: str
    tables: DynamicTables
    inherited: list[str]  # the folders in the DT_RPATH of the libraries that led to it
    joined: Mapping[str, Exported] | None = None  # if it is a joiner


def link(host: Image, path: str, installed: Mapping[str, Span]) -> dict[int, Exported]:
    """What each wrapper that a symbol fills leads to, by its slot, if `host` lies at `path`.

    The host may need libraries that are not in `installed`, such as libc. A device library may not.
    """
    if not host.imports:
        return {}
    try:
        tables = DynamicTables(host)
        scope, absent = _load(_Loaded(path, tables, []), installed)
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


def _load(host: _Loaded, installed: Mapping[str, Span]) -> tuple[list[_Loaded], list[str]]:
    """The libraries in the order in which symbols are sought, and the names not found."""
    scope, absent = [host], []
    loaded: set[str] = set()
    for library in scope:
        tables = library.tables
        if library is not host and not _is_device_library(tables.image):
            continue  # a joiner's packs are read with it, and other code holds none of ours
        folders = tables.folders(library.path)
        has_runpath = Tag.RUNPATH in tables.values
        inherited = library.inherited if has_runpath else folders + library.inherited
        for name in tables.texts(Tag.NEEDED):
            if name in loaded:
                continue
            paths = [posixpath.join(f, name) for f in (folders if has_runpath else inherited)]
            if needed := _open(paths, inherited, tables.image.machine, installed):
                scope.append(needed)
                loaded.add(name)
            elif library is host:
                absent.append(name)
            else:
                raise VerificationError(f"the device library {name} would not be found")
    return scope, absent


def _open(
    paths: list[str], inherited: list[str], machine: str, installed: Mapping[str, Span]
) -> _Loaded | None:
    for path in paths:
        if path in installed and (image := read_image(installed[path])).machine == machine:
            if _is_device_library(image):
                check_form(posixpath.basename(path), image)
            joined = read_joiner(path, installed).containers if is_joiner(image) else None
            return _Loaded(path, DynamicTables(image), inherited, joined)
    return None


def _is_device_library(image: Image) -> bool:
    """Whether it is a device library. A wheel may bundle other libraries without code."""
    names = {section.name for section in image.sections}
    return names - {*DEVICE_SECTIONS} == _DEVICE_LIBRARY_SECTIONS


def _resolve(name: str, scope: list[_Loaded], absent: list[str]) -> Exported:
    for library in scope:
        if library.joined is not None:
            if name in library.joined:
                return library.joined[name]
        elif symbol := library.tables.look_up(name):
            return Exported(library.tables.image.bytes_from(symbol.value), symbol.value)
    missing = f" (not on its search path: {', '.join(dict.fromkeys(absent))})" if absent else ""
    raise VerificationError(f"no library defines its symbol {name}{missing}")
