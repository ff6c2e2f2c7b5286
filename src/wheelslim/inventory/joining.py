"""Give a host library the containers that lie in a device library, or in a joiner's packs."""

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
)
from wheelslim.inventory.locate import LINKED_WRAPPER
from wheelslim.support.spans import Span

_PACK_PREFIX, _JOINER_PREFIX = "libpack-", "libdevice-"


def is_addon_file(name: str, data: Span, is_library: bool) -> bool:
    """Return whether a member is a joiner, a pack or a pack's stand-in.

    Its content tells, whatever it is called. But a pack that is cut short has only its name left,
    and a symbolic link is followed only if it has one of our names.
    """
    base = posixpath.basename(name)
    if base.startswith(_PACK_PREFIX) and base.endswith(".so.1"):
        return True
    return (is_library or base.startswith(_JOINER_PREFIX)) and kind_of(data) is not None


class AddonFiles:
    """The joiners and packs at hand, from a mapping that gives each file by its path."""

    def __init__(self, members: Mapping[str, Span]) -> None:
        self._joiners: dict[str, tuple[str, Span]] = {}
        self._joiner_folders: set[str] = set()
        self._pack_paths: list[str] = []
        for path, data in members.items():
            kind = kind_of(data)
            if kind == "joiner":
                self._joiners[posixpath.basename(path)] = (path, data)
                self._joiner_folders.add(posixpath.dirname(path))
            elif kind != "stand-in":
                self._pack_paths.append(path)
        self._packs = PackFiles((posixpath.basename(p), members[p]) for p in self._pack_paths)

    @property
    def has_grafted_joiner(self) -> bool:
        """Whether a tool such as auditwheel has copied a joiner here, with the packs it found."""
        return any(not _folder_name(path).endswith(".device") for path, _ in self._joiners.values())

    def join(self, library: Library) -> Library:
        """Return the library with the containers that its joiner lays out, if that is at hand."""
        if not library.binary or not library.is_detached or library.packs:
            return library
        for name in library.binary.needed:
            if name in self._joiners:
                library = self._join(library, *self._joiners[name])
        return library

    def _join(self, library: Library, path: str, joiner: Span) -> Library:
        try:
            joined = read_joiner(joiner, self._packs, self._neighbours_of(path))
            containers = {symbol: scan.parse(data) for symbol, data in joined.containers.items()}
        except MalformedError as error:
            return replace(library, left_alone=LeftAlone(Cause.MALFORMED, f"its joiner: {error}"))
        exports = {
            symbol: LocatedContainer(
                container, role="object" if symbol.endswith(OBJECT_SUFFIX) else "plain"
            )
            for symbol, container in containers.items()
        }
        reason = LeftAlone(
            Cause.EXCLUDED, "its device code lies in add-ons, which can be uninstalled"
        )
        return replace(with_exports(library, exports), packs=joined.places, left_alone=reason)

    def _neighbours_of(self, joiner_path: str) -> list[str]:
        """Return the names of the packs that add-ons of the joiner's own project installed.

        Those beside other joiners do not count: an image may hold several environments.
        """
        others = self._joiner_folders - {posixpath.dirname(joiner_path)}
        ending = f"/{_folder_name(joiner_path)}/{PACK_FOLDER}"
        names = []
        for path in self._pack_paths:
            folder, name = posixpath.split(path)
            if f"/{folder}".endswith(ending) and posixpath.dirname(folder) not in others:
                names.append(name)
        return names


def _folder_name(path: str) -> str:
    return posixpath.basename(posixpath.dirname(path))


def exports_of(library: Library) -> dict[str, LocatedContainer]:
    """The containers of a device library, by the symbol that a host finds each by."""
    by_offset = {located.offset: located for located in library.containers}
    symbols = library.binary.exports if library.binary else {}
    return {symbol: by_offset[offset] for symbol, offset in symbols.items() if offset in by_offset}


def with_exports(library: Library, exports: Mapping[str, LocatedContainer]) -> Library:
    """The library with the containers that it imports, if all of them are among `exports`."""
    wrappers = library.binary.wrappers if library.binary else ()
    versions = {wrapper.symbol: wrapper.version for wrapper in wrappers if wrapper.symbol}
    if not versions or not versions.keys() <= exports.keys():
        return library
    imported = (
        replace(
            exports[symbol],
            role="linked" if version == LINKED_WRAPPER else exports[symbol].role,
            detached=True,
        )
        for symbol, version in versions.items()
    )
    containers = (*library.containers, *imported)
    return replace(
        library,
        containers=containers,
        kernels=KernelIndex(located.container for located in containers),
        unmanaged=tuple(code for code in library.unmanaged if code.place != "device_wheel"),
    )
