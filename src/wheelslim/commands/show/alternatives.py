"""Libraries of which a program loads only one, such as a build for each version of CUDA."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.kernels import template_of
from wheelslim.gpus.targets import Gpu
from wheelslim.reports.base import Standing

_WORST_FIRST = ("cannot-run", "unknown", "partial", "jit", "native")
_SHARED_TEMPLATES = 0.8


def rank(standing: Standing) -> int:
    """The better a standing, the higher."""
    return _WORST_FIRST.index(standing.status)


class Alternatives:
    """The libraries with device code, in families. Most are a family by themselves."""

    def __init__(self, coverage: Coverage) -> None:
        self.coverage = coverage

    @cached_property
    def families(self) -> list[list[DeviceCode]]:
        """Alternatives have names that differ only in numbers, and mostly the same kernels."""
        by_name = defaultdict(list)
        for code in self.coverage.codes:
            if code.kept:
                by_name[re.sub(r"\d+", "", code.library.name)].append(code)
        return [family for codes in by_name.values() for family in _by_kernels(codes)]

    def standing(self, gpu: Gpu) -> Standing:
        """The verdict on a GPU, if from each family it loads the library that suits it best."""

        def merit(code: DeviceCode) -> tuple[int, int]:
            alone = self.coverage.only(code).standing(gpu)
            return rank(alone), -(alone.driver or 0)

        best = [max(codes, key=merit) if codes[1:] else codes[0] for codes in self.families]
        return replace(self.coverage, codes=best).standing(gpu)

    def apart(self) -> Iterator[Coverage]:
        """The libraries that work together, and then each alternative by itself."""
        yield replace(self.coverage, codes=[codes[0] for codes in self.families if not codes[1:]])
        for codes in self.families:
            yield from map(self.coverage.only, codes if codes[1:] else ())

    def of(self, code: DeviceCode) -> tuple[str, ...]:
        """The names of the libraries that may be loaded in its place."""
        family = next((codes for codes in self.families if code in codes), [])
        return tuple(other.library.name for other in family if other is not code)


def _by_kernels(codes: Sequence[DeviceCode]) -> list[list[DeviceCode]]:
    if len(codes) == 1:
        return [list(codes)]
    families: dict[frozenset[str], list[DeviceCode]] = {}
    without_kernels = []
    for code in codes:
        if templates := _templates(code):
            alike = (
                o for o in families if len(templates & o) >= _SHARED_TEMPLATES * len(templates | o)
            )
            families.setdefault(next(alike, templates), []).append(code)
        else:
            without_kernels.append([code])
    return [*families.values(), *without_kernels]


def _templates(code: DeviceCode) -> frozenset[str]:
    names = {name for kept in code.kept.values() for name in code.library.kernels.names_in(kept)}
    return frozenset(map(template_of, names))
