"""Who can run an input whose libraries may be alternatives, and what those GPUs lack.

Alternatives are libraries of which a program loads only one, such as a build for each CUDA.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.kernels import demangle, template_of
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.reports.base import Gap, MissingFatbin, Standing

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


def find_gaps(coverage: Coverage) -> list[Gap]:
    """The fatbins that some served GPUs lack, grouped by those GPUs."""
    served = list(filter(coverage.serves, coverage.listed_gpus()))
    groups = defaultdict(list)
    for code in coverage.codes:
        services = {gpu: code.services(gpu) | code.inert_services(gpu) for gpu in served}
        for located in code.kept:
            runs = {
                gpu.id: by_fatbin[located].runs
                for gpu, by_fatbin in services.items()
                if located in by_fatbin
            }
            if missing_on := tuple(gpu for gpu in runs if not runs[gpu]):
                groups[tuple(gpu for gpu in runs if runs[gpu]), missing_on].append((code, located))
    gaps = []
    for (runs_on, missing_on), found in groups.items():
        if not any(located in code.services(gpu) for code, located in found for gpu in served):
            continue  # none of them holds a kernel
        targets = {
            slice_.target
            for code, located in found
            for part in (located, *_objects_behind(code.library, located))
            for slice_ in part.container.slices
        }
        fatbins = tuple(_missing_fatbin(code.library, located) for code, located in found)
        gaps.append(
            Gap(tuple(map(str, sorted(filter(None, targets)))), runs_on, missing_on, fatbins)
        )
    return sorted(gaps, key=lambda gap: -len(gap.missing_on))


def _objects_behind(library: Library, link: LocatedContainer) -> list[LocatedContainer]:
    return [
        other for other in library.containers if (link.role, other.role) == ("linked", "object")
    ]


def _missing_fatbin(library: Library, located: LocatedContainer) -> MissingFatbin:
    objects = _objects_behind(library, located)
    names: set[str] = set()
    for part in [located] if located.container.slices else objects:
        names.update(map(demangle, library.kernels.names_in(part.container.slices)))
    return MissingFatbin(library.name, located.offset, len(objects), tuple(sorted(names)))
