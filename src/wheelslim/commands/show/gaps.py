"""List the fatbins that some GPUs cannot run, with the names of their kernels.

A fatbin is listed even if it is meant only for other GPUs, and so does not lower a GPU's status. A
`CodeGroup` is a set of one library's fatbins that are all built for the same targets.
"""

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
    """Yield each gap: a set of fatbins, with the GPUs that cannot run them.

    A GPU that can run no fatbin at all is left out. A package may have several builds of one
    library and load only one, so each such build is examined separately.
    """
    gpus = list(verdicts.standings)
    groups = [group for weighed in verdicts.codes for group in weighed.groups]
    alternatives = [library for family in verdicts.alternatives for library in family]
    yield from _gaps_among([group for group in groups if group.library not in alternatives], gpus)
    for library in alternatives:
        yield from _gaps_among([group for group in groups if group.library is library], gpus)


def _gaps_among(groups: Sequence[CodeGroup], gpus: Sequence[Gpu]) -> list[Gap]:
    """Group together the fatbins that the same GPUs cannot run.

    The group that affects the most GPUs comes first. A GPU that can run none of `groups` is left
    out.
    """
    with_kernels = [group for group in groups if not group.is_inert]
    served = [gpu for gpu in gpus if any(group.runs_on(gpu) for group in with_kernels)]
    by_gpus = defaultdict(list)
    for group in groups:
        judged = [gpu for gpu in served if gpu in group.services]
        runs_on = tuple(gpu.id for gpu in judged if group.runs_on(gpu))
        missing_on = tuple(gpu.id for gpu in judged if not group.runs_on(gpu))
        if missing_on:
            by_gpus[runs_on, missing_on].append(group)
    gaps = []
    for (runs_on, missing_on), lacked in by_gpus.items():
        if any(not group.is_inert for group in lacked):
            gaps.append(Gap(_targets(lacked), runs_on, missing_on, _missing_fatbins(lacked)))
    return sorted(gaps, key=lambda gap: -len(gap.missing_on))


def _targets(groups: Sequence[CodeGroup]) -> tuple[str, ...]:
    """Return the names of the targets that these fatbins are built for."""
    targets: set[Target | None] = set()
    for group in groups:
        first = group.containers[0]
        for located in (first, *_linked_objects(group.library, first)):
            targets.update(slice_.target for slice_ in located.container.slices)
    return tuple(map(str, sorted(filter(None, targets))))


def _missing_fatbins(groups: Sequence[CodeGroup]) -> tuple[MissingFatbin, ...]:
    """Return a row of the report for each fatbin in `groups`, sorted by library and offset."""
    rows: list[MissingFatbin] = []
    for group in groups:
        rows += (_missing_fatbin(group.library, located) for located in group.containers)
    return tuple(sorted(rows, key=lambda row: (row.member, row.offset)))


def _missing_fatbin(library: Library, fatbin: LocatedContainer) -> MissingFatbin:
    """Return the report's row for one fatbin, with the names of its kernels.

    A fatbin from a device link (nvcc -dlink) may be empty. The names then come from all of the
    library's -rdc object fatbins.
    """
    objects = _linked_objects(library, fatbin)
    holders = [fatbin] if fatbin.container.slices else objects
    names: set[str] = set()
    for holder in holders:
        names.update(map(demangle, library.kernels.names_in(holder.container.slices)))
    return MissingFatbin(library.name, fatbin.offset, len(objects), tuple(sorted(names)))


def _linked_objects(library: Library, fatbin: LocatedContainer) -> list[LocatedContainer]:
    """Return all of the library's -rdc object fatbins if a device link made `fatbin`, or else [].

    The file does not say which of the objects were linked.
    """
    if fatbin.role != "linked":
        return []
    return [other for other in library.containers if other.role == "object"]
