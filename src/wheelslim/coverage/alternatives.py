"""Alternatives: libraries of which a program loads only one, such as a build for each CUDA."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.kernels import template_of

Code = TypeVar("Code", bound=DeviceCode)
_SHARED_TEMPLATES = 0.8


def families_of(codes: Iterable[Code]) -> list[list[Code]]:
    """Alternatives have names that differ only in numbers, and mostly the same kernels.

    Most libraries are a family by themselves.
    """
    by_name = defaultdict(list)
    for code in codes:
        by_name[re.sub(r"\d+", "", code.library.name)].append(code)
    return [family for alike in by_name.values() for family in _by_kernels(alike)]


def _by_kernels(codes: Sequence[Code]) -> list[list[Code]]:
    if len(codes) == 1:
        return [list(codes)]
    families: dict[frozenset[str], list[Code]] = {}
    without_kernels = []
    for code in codes:
        templates = _templates(code)
        if code.kept and not templates:
            without_kernels.append([code])
            continue
        alike = (
            o for o in families if len(templates & o) >= _SHARED_TEMPLATES * len(templates | o)
        )
        families.setdefault(next(alike, templates), []).append(code)
    return [*families.values(), *without_kernels]


def _templates(code: DeviceCode) -> frozenset[str]:
    index = code.library.kernels
    names = {name for located in code.kept for name in index.names_in(located.container.slices)}
    return frozenset(map(template_of, names))
