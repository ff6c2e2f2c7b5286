"""Alternatives: libraries of which a program loads only one, such as a build for each CUDA."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from wheelslim.formats.kernels import template_of
from wheelslim.inventory.library import Library

Family = Sequence[Library]
_SHARED_TEMPLATES = 0.8


def families_of(libraries: Iterable[Library]) -> list[Family]:
    """Return the libraries that have device code or need a driver, with alternatives together.

    Alternatives have names that differ only in numbers, and mostly the same kernels. Most
    libraries are a family by themselves.
    """
    by_name = defaultdict(list)
    for library in libraries:
        if library.containers or library.needs.driver:
            by_name[re.sub(r"\d+", "", library.name)].append(library)
    return [family for alike in by_name.values() for family in _by_kernels(alike)]


def _by_kernels(libraries: Sequence[Library]) -> list[Family]:
    if len(libraries) == 1:
        return [libraries]
    families: dict[frozenset[str], list[Library]] = {}
    without_kernels = []
    for library in libraries:
        templates = _templates(library)
        if library.containers and not templates:
            without_kernels.append([library])
            continue
        alike = (
            o for o in families if len(templates & o) >= _SHARED_TEMPLATES * len(templates | o)
        )
        families.setdefault(next(alike, templates), []).append(library)
    return [*families.values(), *without_kernels]


def _templates(library: Library) -> frozenset[str]:
    containers = (located.container for located in library.containers)
    names = {name for each in containers for name in library.kernels.names_in(each.slices)}
    return frozenset(map(template_of, names))
