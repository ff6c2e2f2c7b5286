"""Decide which containers a split moves out of a library, and name the symbols that replace them.

A container is a fatbin or a HIP bundle, and to *detach* it is to move it to the add-ons. The
library then imports the container by a symbol. That symbol is defined by a *joiner*: a small
library that assembles containers from the installed add-ons at load time.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from wheelslim.formats.binary import Detach
from wheelslim.inventory.library import OBJECT_SUFFIX, SYMBOL_PREFIX
from wheelslim.plan.model import LibraryPlan, Plan

_HASH_DIGITS = 16
_LONGEST_STEM = 64
_PYTHON_TAG = re.compile(r"\.(?:cpython|abi3|pypy|graalpy)[^.]*")
_SCHEME = re.compile(r"^[^/]+\.data/[^/]+/")
_OUTSIDE_PACKAGES = re.compile(r"[^/]+\.data/(?!platlib/|purelib/)(?P<scheme>[^/]+)/")


def why_it_stays(library: LibraryPlan, removed: Collection[str] = ()) -> str:
    """Return why a library's GPU code cannot move to add-ons, or "" if the plan sees no obstacle.

    Copies of the library that are in `removed` are ignored.
    """
    if library.left_alone:
        return str(library.left_alone)
    for name in library.names:
        match = _OUTSIDE_PACKAGES.match(name)
        if match and name not in removed:
            return (
                f"it is installed under {match['scheme']}, outside site-packages, "
                "where it could not find the add-ons"
            )
    if not any(located.movable for located in library.library.containers):
        return (
            "its GPU code cannot be moved: a split can redirect only the compiler's usual "
            "registration code, and this library may reach its GPU code in another way"
        )
    return ""


def lasting_names(library: LibraryPlan) -> list[str]:
    """Return a library's member names without Python tags such as ".cpython-312-x86_64-linux-gnu".

    These names are the same for every Python version, so the wheels for all versions can share
    add-ons.
    """
    return sorted(_PYTHON_TAG.sub("", name) for name in library.names)


def name_detachment(library: LibraryPlan, copies: Sequence[str], folder: str) -> Detach:
    """Return the provisional names that a split library uses to import its GPU code.

    The result has three parts:

    - a symbol for each fatbin that moves out;
    - the file name of the joiner, the small library that defines those symbols;
    - the relative path from each of the library's `copies` to `folder`, the top-level folder that
      will hold the joiner.

    The names contain a hash of the library's GPU code. `named_after` later replaces that hash.
    """
    movable = [located for located in library.library.containers if located.movable]
    names = lasting_names(library)
    digest = hashlib.sha256(repr([folder, names]).encode())
    for located in movable:
        for chunk in located.container.span.chunks():
            digest.update(chunk)
    code_hash = digest.hexdigest()[:_HASH_DIGITS]

    stem = PurePosixPath(names[0]).name.partition(".")[0]
    stem = re.sub(r"[^\w]+", "_", stem, flags=re.ASCII).removeprefix("lib")[:_LONGEST_STEM]
    # The name ends in a version, so that packages which load every *.so in a folder skip it.
    soname = f"libdevice-{stem}-{code_hash}.so.1"
    symbols = {}
    for number, located in enumerate(movable):
        suffix = OBJECT_SUFFIX if located.role == "object" else ""
        symbols[located.offset] = f"{SYMBOL_PREFIX}{code_hash}_{number}{suffix}"
    depths = (_SCHEME.sub("", name).count("/") for name in copies)
    search_paths = dict.fromkeys("../" * depth + folder for depth in depths)
    return Detach(soname, symbols, tuple(search_paths))


def named_after(detach: Detach, joiner_digest: bytes) -> Detach:
    """Return a copy of `detach` whose names contain `joiner_digest`, not the provisional hash.

    That digest is the hash of the joiner, the library that loads the add-ons. Only identical
    joiners may share a name. A process loads just one library of each name, and may bind a symbol
    to any library that defines the symbol.
    """
    stem, _, ending = detach.soname.rpartition("-")
    old_hash = ending[:_HASH_DIGITS]
    new_hash = joiner_digest.hex()[:_HASH_DIGITS]
    symbols = {offset: name.replace(old_hash, new_hash) for offset, name in detach.symbols.items()}
    return Detach(f"{stem}-{ending.replace(old_hash, new_hash)}", symbols, detach.folders)


def with_detachments(plan: Plan, by_member: Mapping[str, Detach]) -> Plan:
    """Return a copy of the plan that moves the GPU code out of the libraries in `by_member`.

    `by_member` maps each library's member name to the symbols that will replace its fatbins.
    """
    libraries = tuple(
        replace(library, detach=by_member.get(library.name, library.detach))
        for library in plan.libraries
    )
    return replace(plan, detachments={**plan.detachments, **by_member}, libraries=libraries)
