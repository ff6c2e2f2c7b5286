"""The fatbins that some GPUs lack, be they gaps or specialties, with all their kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from wheelslim.coverage.verdicts import Verdicts
from wheelslim.coverage.weights import CodeGroup
from wheelslim.formats.kernels import demangle
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.reports.base import Gap, MissingFatbin


def find_gaps(verdicts: Verdicts) -> Iterator[Gap]:
    """Yield those of the libraries that work together, and then of each alternative by itself."""
    gpus = list(verdicts.standings)
    groups = [group for weighed in verdicts.codes for group in weighed.groups]
    alternatives = [library for family in verdicts.alternatives for library in family]
    yield from _gaps_among([group for group in groups if group.library not in alternatives], gpus)
    for library in alternatives:
        yield from _gaps_among([group for group in groups if group.library is library], gpus)


def _gaps_among(groups: Sequence[CodeGroup], gpus: Sequence[Gpu]) -> list[Gap]:
    """Return the fatbins that are lacked by GPUs which run others, grouped by those GPUs."""
    with_kernels = [group for group in groups if not group.is_inert]
    served = [gpu for gpu in gpus if any(group.runs_on(gpu) for group in with_kernels)]
    by_gpus = defaultdict(list)
    for group in groups:
        judged = [gpu for gpu in served if gpu in group.services]
        runs_on = tuple(gpu.id for gpu in judged if group.runs_on(gpu))
        missing_on = tuple(gpu.id for gpu in judged if not group.runs_on(gpu))
        if missing_on:
            by_gpus[runs_on, missing_on].append(group)
    gaps = [
        Gap(_targets(lacked), runs_on, missing_on, _fatbins(lacked))
        for (runs_on, missing_on), lacked in by_gpus.items()
        if not all(group.is_inert for group in lacked)
    ]
    return sorted(gaps, key=lambda gap: -len(gap.missing_on))


def _targets(groups: Sequence[CodeGroup]) -> tuple[str, ...]:
    targets: set[Target | None] = set()
    for group in groups:
        first = group.containers[0]
        for part in (first, *_objects_behind(group.library, first)):
            targets.update(slice_.target for slice_ in part.container.slices)
    return tuple(map(str, sorted(filter(None, targets))))


def _fatbins(groups: Sequence[CodeGroup]) -> tuple[MissingFatbin, ...]:
    fatbins = (_missing_fatbin(g.library, located) for g in groups for located in g.containers)
    return tuple(sorted(fatbins, key=lambda fatbin: (fatbin.member, fatbin.offset)))


def _objects_behind(library: Library, link: LocatedContainer) -> list[LocatedContainer]:
    others = library.containers if link.role == "linked" else ()
    return [other for other in others if other.role == "object"]


def _missing_fatbin(library: Library, located: LocatedContainer) -> MissingFatbin:
    objects = _objects_behind(library, located)
    names: set[str] = set()
    for part in [located] if located.container.slices else objects:
        names.update(map(demangle, library.kernels.names_in(part.container.slices)))
    return MissingFatbin(library.name, located.offset, len(objects), tuple(sorted(names)))
