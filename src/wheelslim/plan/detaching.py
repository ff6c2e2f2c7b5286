"""Choose the containers that leave a host library for a device library, and name them."""

from __future__ import annotations

import hashlib
import re
from pathlib import PurePosixPath

from wheelslim.formats.host import Detach
from wheelslim.plan.model import LibraryPlan

_PYTHON_TAG = re.compile(r"\.(?:cpython|abi3|pypy|graalpy)[^.]*")
_OUTSIDE_PACKAGES = re.compile(r"[^/]+\.data/(?!platlib/|purelib/)([^/]+)/")


def why_it_stays(library: LibraryPlan) -> str:
    """Why none of a library's containers can leave it, as far as the plan can tell."""
    if library.left_alone:
        return str(library.left_alone)
    for name in library.names:
        if match := _OUTSIDE_PACKAGES.match(name):
            return f"it is installed under {match[1]}, away from the packages"
    if not any(located.movable for located in library.library.containers):
        return "its device code is not reached through wrappers alone"
    return ""


def name_detachment(library: LibraryPlan, project: str) -> Detach:
    """Names for the device library and for each container that only wrappers point at.

    They hold a hash of the code, so that the device library of another build does not load. The
    Python version stays out of it, so that the wheels of a release can share device wheels.
    """
    movable = [located for located in library.library.containers if located.movable]
    names = sorted(_PYTHON_TAG.sub("", name) for name in library.names)
    digest = hashlib.sha256(repr([project, names]).encode())
    for located in movable:
        for chunk in located.container.span.chunks():
            digest.update(chunk)
    mark = digest.hexdigest()[:16]
    stem = re.sub(r"[^\w]+", "_", PurePosixPath(names[0]).name.partition(".")[0], flags=re.ASCII)
    # Packages that load every *.so in a folder pass over a name with a version.
    soname = f"libdevice-{stem.removeprefix('lib')[:64]}-{mark}.so.1"
    return Detach(soname, {at.offset: f"__device_{mark}_{n}" for n, at in enumerate(movable)})


def part_soname(soname: str, part: int) -> str:
    """The name of a device library's further part. The first part has the library's own."""
    return f"{soname.removesuffix('.1')}.{part}"
