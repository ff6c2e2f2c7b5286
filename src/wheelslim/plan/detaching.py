"""Choose the containers that leave a host library for a device library, and name them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from wheelslim.formats.binary import Detach
from wheelslim.inventory.library import OBJECT_SUFFIX, SYMBOL_PREFIX
from wheelslim.plan.model import LibraryPlan, Plan

_MARK_SIZE = 16
_PYTHON_TAG = re.compile(r"\.(?:cpython|abi3|pypy|graalpy)[^.]*")
_SCHEME = re.compile(r"^[^/]+\.data/[^/]+/")
_OUTSIDE_PACKAGES = re.compile(r"[^/]+\.data/(?!platlib/|purelib/)([^/]+)/")


def why_it_stays(library: LibraryPlan, removed: Collection[str] = ()) -> str:
    """Why none of a library's containers can leave it, as far as the plan can tell."""
    if library.left_alone:
        return str(library.left_alone)
    for name in (name for name in library.names if name not in removed):
        if match := _OUTSIDE_PACKAGES.match(name):
            return f"it is installed under {match[1]}, away from the packages"
    if not any(located.movable for located in library.library.containers):
        return "its device code is not reached through wrappers alone"
    return ""


def lasting_names(library: LibraryPlan) -> list[str]:
    """A library's members, without the Python version, so that a release's wheels agree on it."""
    return sorted(_PYTHON_TAG.sub("", name) for name in library.names)


def name_detachment(library: LibraryPlan, copies: Sequence[str], folder: str) -> Detach:
    """Return names for the joiner in the top-level `folder`, and for each container that leaves.

    They hold a hash of the input's code, until `named_after` puts the joiner's hash in its place.
    The search path leads to `folder` from each of `copies`.
    """
    movable = [located for located in library.library.containers if located.movable]
    names = lasting_names(library)
    digest = hashlib.sha256(repr([folder, names]).encode())
    for located in movable:
        for chunk in located.container.span.chunks():
            digest.update(chunk)
    mark = digest.hexdigest()[:_MARK_SIZE]
    stem = re.sub(r"[^\w]+", "_", PurePosixPath(names[0]).name.partition(".")[0], flags=re.ASCII)
    # Packages that load every *.so in a folder pass over a name with a version.
    soname = f"libdevice-{stem.removeprefix('lib')[:64]}-{mark}.so.1"
    symbols = {
        at.offset: f"{SYMBOL_PREFIX}{mark}_{number}{OBJECT_SUFFIX * (at.role == 'object')}"
        for number, at in enumerate(movable)
    }
    depths = (_SCHEME.sub("", name).count("/") for name in copies)
    return Detach(soname, symbols, tuple(dict.fromkeys("../" * depth + folder for depth in depths)))


def named_after(detach: Detach, joiner_digest: bytes) -> Detach:
    """Return the same detachment, with the joiner's hash in its name and in its symbols.

    A process loads only one library of each name, and may bind a symbol to any library that has
    it. So two joiners may have a name in common only if they are the same.
    """
    stem, _, ending = detach.soname.rpartition("-")
    old_mark, new_mark = ending[:_MARK_SIZE], joiner_digest.hex()[:_MARK_SIZE]
    symbols = {offset: name.replace(old_mark, new_mark) for offset, name in detach.symbols.items()}
    return Detach(f"{stem}-{ending.replace(old_mark, new_mark)}", symbols, detach.folders)


def with_detachments(plan: Plan, by_member: Mapping[str, Detach]) -> Plan:
    """Return the same plan, with other names for the joiners and symbols of these members."""
    libraries = tuple(
        replace(library, detach=by_member.get(library.name, library.detach))
        for library in plan.libraries
    )
    return replace(plan, detachments={**plan.detachments, **by_member}, libraries=libraries)
