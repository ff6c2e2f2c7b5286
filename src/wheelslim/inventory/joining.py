"""Give a host library the containers that lie in a device library, or in a joiner's packs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.formats import scan
from wheelslim.formats.joiner.reader import kind_of, read_joiner
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.inventory.library import (
    DEVICE_LIBRARY,
    OBJECT_SUFFIX,
    Cause,
    LeftAlone,
    Library,
    LocatedContainer,
)
from wheelslim.inventory.locate import LINKED_WRAPPER
from wheelslim.support.spans import Span

_PACK = re.compile(r"libpack-[\w.-]+\.so\.1")
# By file name, joiners and packs. A stand-in has its pack's name, and is not among them.
AddonFiles = Mapping[str, Span]


def is_addon_file(name: str, data: Span) -> bool:
    """Whether a member is a joiner, a pack or a pack's stand-in."""
    base = name.rpartition("/")[2]
    return bool(_PACK.fullmatch(base) or (DEVICE_LIBRARY.fullmatch(base) and kind_of(data)))


def by_file_name(members: Mapping[str, Span]) -> dict[str, Span]:
    """The joiners and packs among these members."""
    return {
        n.rpartition("/")[2]: data for n, data in members.items() if kind_of(data) != "stand-in"
    }


def with_packs(library: Library, files: AddonFiles) -> Library:
    """The library with the containers that its joiner lays out from these files, if it has one."""
    for joiner in filter(None, map(files.get, library.device_libraries)):
        try:
            joined = read_joiner(joiner, lambda path: files.get(path.rpartition("/")[2]))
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
        library = replace(with_exports(library, exports), packs=joined.places, left_alone=reason)
    return library


def exports_of(library: Library) -> dict[str, LocatedContainer]:
    """The containers of a device library, by the symbol that a host finds each by."""
    by_offset = {located.offset: located for located in library.containers}
    symbols = library.host.exports if library.host else {}
    return {symbol: by_offset[offset] for symbol, offset in symbols.items() if offset in by_offset}


def with_exports(library: Library, exports: Mapping[str, LocatedContainer]) -> Library:
    """The library with the containers that it imports, if all of them are among `exports`."""
    wrappers = library.host.wrappers if library.host else ()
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
