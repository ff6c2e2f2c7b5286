"""Find alternatives: builds of one library, of which a program loads only one.

For example, a package may have one build for CUDA 12 and another for CUDA 13. A GPU runs such a
package if it runs either build.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from wheelslim.formats.kernels import template_of
from wheelslim.inventory.library import Library

Family = Sequence[Library]  # libraries that are alternatives, or one library that has none
_MIN_SHARED_TEMPLATES = 0.8  # the fraction of kernel templates that alternatives have in common


def families_of(libraries: Iterable[Library]) -> list[Family]:
    """Group libraries into families. A family is the alternative builds of one library.

    Two libraries are alternatives if their names differ only in numbers and most of their kernels
    are the same. A library without alternatives is a family of one. A library is left out if it has
    no device code and needs no GPU driver.
    """
    by_name = defaultdict(list)
    for library in libraries:
        if library.containers or library.needs.driver:
            name_without_numbers = re.sub(r"\d+", "", library.name)
            by_name[name_without_numbers].append(library)
    return [family for alike in by_name.values() for family in _by_kernels(alike)]


def _by_kernels(libraries: Sequence[Library]) -> list[Family]:
    """Group similarly named libraries, so that those in a group have mostly the same kernels."""
    if len(libraries) == 1:
        return [libraries]
    families: dict[frozenset[str], list[Library]] = {}
    without_kernels = []
    for library in libraries:
        templates = _templates(library)
        if library.containers and not templates:
            without_kernels.append([library])
            continue
        similar = (known for known in families if _mostly_overlap(templates, known))
        key = next(similar, templates)
        families.setdefault(key, []).append(library)
    return [*families.values(), *without_kernels]


def _mostly_overlap(left: frozenset[str], right: frozenset[str]) -> bool:
    return len(left & right) >= _MIN_SHARED_TEMPLATES * len(left | right)


def _templates(library: Library) -> frozenset[str]:
    """Return the names of a library's kernels, without their template arguments."""
    names: set[str] = set()
    for located in library.containers:
        names |= library.kernels.names_in(located.container.slices)
    return frozenset(template_of(name) for name in names)
