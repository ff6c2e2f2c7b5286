"""The fatbins that some GPUs lack, be they gaps or specialties, with all their kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.verdicts import Verdicts
from wheelslim.formats.kernels import demangle
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.reports.base import Gap, MissingFatbin


def find_gaps(verdicts: Verdicts) -> Iterator[Gap]:
    """Those of the libraries that work together, and then of each alternative by itself."""
    families = [codes for package in verdicts.packages for codes in package.families]
    together = dict.fromkeys(codes[0] for codes in families if not codes[1:])
    yield from _gaps_among(replace(verdicts.coverage, codes=list(together)))
    for code in (code for codes in families if codes[1:] for code in codes):
        yield from _gaps_among(verdicts.coverage.only(code))


def _gaps_among(coverage: Coverage) -> list[Gap]:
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
    others = library.containers if link.role == "linked" else ()
    return [other for other in others if other.role == "object"]


def _missing_fatbin(library: Library, located: LocatedContainer) -> MissingFatbin:
    objects = _objects_behind(library, located)
    names: set[str] = set()
    for part in [located] if located.container.slices else objects:
        names.update(map(demangle, library.kernels.names_in(part.container.slices)))
    return MissingFatbin(library.name, located.offset, len(objects), tuple(sorted(names)))
