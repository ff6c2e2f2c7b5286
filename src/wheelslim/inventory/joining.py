"""Put the GPU code that a split moved out of a library back into that library's inventory.

After a split, the library imports each fatbin by a symbol. A *joiner* is the small library that
defines those symbols. At load time, the joiner assembles the fatbins from *packs*, the files of GPU
code that add-ons install. If a pack is not installed, the loader finds an empty library in its
place, which is called a *stand-in*.

wheelslim 0.1 wrote none of these. It wrote a *device library*, which exports whole fatbins.
"""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.formats import scan
from wheelslim.formats.joiner.reader import PackFiles, kind_of, read_joiner
from wheelslim.formats.joiner.table import PACK_FOLDER
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.inventory.library import (
    OBJECT_SUFFIX,
    Cause,
    LeftAlone,
    Library,
    LocatedContainer,
    Role,
)
from wheelslim.inventory.locate import LINKED_WRAPPER
from wheelslim.support.spans import Span

_PACK_PREFIX = "libpack-"
_JOINER_PREFIX = "libdevice-"


def is_addon_file(name: str, data: Span, is_library: bool) -> bool:
    """Return whether a member is one of the files that a split adds.

    There are three kinds:

    - A pack holds GPU code that was moved out.
    - A joiner is a library that puts that code back together at load time.
    - A stand-in is an empty library that loads when a pack is not installed.

    All three are recognised by their content. A pack is also recognised by its name, since the file
    may be cut short. A symbolic link is recognised only if it is named like a joiner or a pack.
    """
    file_name = posixpath.basename(name)
    if file_name.startswith(_PACK_PREFIX) and file_name.endswith(".so.1"):
        return True
    return (is_library or file_name.startswith(_JOINER_PREFIX)) and kind_of(data) is not None


class AddonFiles:
    """The files from which a split library's GPU code is rebuilt.

    These are packs, which hold the code, and joiners, the libraries that assemble it at load time.
    """

    def __init__(self, members: Mapping[str, Span]) -> None:
        self._members = members
        self._joiner_paths: dict[str, str] = {}  # by file name
        self._joiner_folders: set[str] = set()
        self._pack_paths: list[str] = []
        for path, data in members.items():
            kind = kind_of(data)
            if kind == "joiner":
                self._joiner_paths[posixpath.basename(path)] = path
                self._joiner_folders.add(posixpath.dirname(path))
            elif kind != "stand-in":
                self._pack_paths.append(path)
        packs = ((posixpath.basename(path), members[path]) for path in self._pack_paths)
        self._packs = PackFiles(packs)

    @property
    def has_grafted_joiner(self) -> bool:
        """Whether a joiner, the library that loads add-ons, lies outside its `*.device` folder.

        That happens when a tool such as auditwheel copies the joiner.
        """
        folders = (_folder_name(path) for path in self._joiner_paths.values())
        return any(not folder.endswith(".device") for folder in folders)

    def join(self, library: Library) -> Library:
        """Return a split library with its fatbins and bundles put back together from the add-ons.

        The library is returned unchanged if it was not split, or if its joiner (the library that
        loads its add-ons) was not found.
        """
        if not library.binary or not library.is_detached or library.packs:
            return library
        for name in library.binary.needed:
            if name in self._joiner_paths:
                library = self._join(library, self._joiner_paths[name])
        return library

    def _join(self, library: Library, joiner_path: str) -> Library:
        joiner = self._members[joiner_path]
        try:
            joined = read_joiner(joiner, self._packs, self._own_pack_names(joiner_path))
            containers = {symbol: scan.parse(data) for symbol, data in joined.containers.items()}
        except MalformedError as error:
            fault = f"the library that loads its add-ons cannot be read: {error}"
            return replace(library, left_alone=LeftAlone(Cause.MALFORMED, fault))
        exports = {}
        for symbol, container in containers.items():
            role: Role = "object" if symbol.endswith(OBJECT_SUFFIX) else "plain"
            exports[symbol] = LocatedContainer(container, role=role)
        reason = LeftAlone(
            Cause.EXCLUDED,
            "its GPU code is in add-ons; to save space, uninstall the add-ons that you do not need",
        )
        return replace(with_exports(library, exports), packs=joined.packs, left_alone=reason)

    def _own_pack_names(self, joiner_path: str) -> list[str]:
        """Return the names of the GPU code files that one project's add-ons have installed.

        `joiner_path` is that project's joiner, the library that loads those files. A container
        image may hold several environments, each with its own joiner. Files that lie under another
        joiner's folder are skipped.
        """
        other_folders = self._joiner_folders - {posixpath.dirname(joiner_path)}
        ending = f"/{_folder_name(joiner_path)}/{PACK_FOLDER}"
        names = []
        for path in self._pack_paths:
            folder, name = posixpath.split(path)
            if f"/{folder}".endswith(ending) and posixpath.dirname(folder) not in other_folders:
                names.append(name)
        return names


def _folder_name(path: str) -> str:
    return posixpath.basename(posixpath.dirname(path))


def exports_of(library: Library) -> dict[str, LocatedContainer]:
    """Map each symbol that a library exports for a fatbin or bundle to that fatbin or bundle."""
    by_offset = {located.offset: located for located in library.containers}
    symbols = library.binary.exports if library.binary else {}
    return {symbol: by_offset[offset] for symbol, offset in symbols.items() if offset in by_offset}


def with_exports(library: Library, exports: Mapping[str, LocatedContainer]) -> Library:
    """Return a copy of `library` that also holds the fatbins and bundles which it imports.

    `exports` maps symbols to fatbins and bundles. If an imported symbol is not in `exports`, the
    library is returned unchanged.
    """
    wrappers = library.binary.wrappers if library.binary else ()
    wrapper_versions = {wrapper.symbol: wrapper.version for wrapper in wrappers if wrapper.symbol}
    if not wrapper_versions or not wrapper_versions.keys() <= exports.keys():
        return library
    containers = list(library.containers)
    for symbol, version in wrapper_versions.items():
        role = "linked" if version == LINKED_WRAPPER else exports[symbol].role
        containers.append(replace(exports[symbol], role=role, detached=True))
    return replace(
        library,
        containers=tuple(containers),
        kernels=KernelIndex(located.container for located in containers),
        unmanaged=tuple(code for code in library.unmanaged if code.place != "device_wheel"),
    )
