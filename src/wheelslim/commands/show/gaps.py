"""Which fatbins and kernels a partly served GPU is missing."""

from __future__ import annotations

from collections import defaultdict

from wheelslim.coverage.coverage import Coverage
from wheelslim.formats.kernels import demangle
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.reports.base import Gap, MissingFatbin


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
