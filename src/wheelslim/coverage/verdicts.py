"""Which GPUs can run an input. Every report takes its answer from one `Verdicts`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from wheelslim.coverage.alternatives import Family
from wheelslim.coverage.coverage import Coverage, Tally
from wheelslim.coverage.device_code import NO_SERVICE
from wheelslim.coverage.package_verdict import judge_package
from wheelslim.coverage.packages import GpuPackage, find_packages
from wheelslim.coverage.weights import CodeGroup, WeighedCode, weigh
from wheelslim.formats.kernels import demangle
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.reports.base import GpuChange, GpuStanding, Standing, Status
from wheelslim.reports.verdicts import PackageVerdicts, Verdict

WORST_FIRST: tuple[Status, ...] = ("cannot-run", "unknown", "partial", "jit", "native")
Standings = Mapping[Gpu, Standing]
_ByLibrary = Mapping[Library, Sequence[WeighedCode]]  # copies with other options count apart


@dataclass(frozen=True)
class Verdicts:
    """The answer for each GPU that was asked about. Nothing in it reads a file."""

    standings: Standings  # of the whole input, with the worst status among its packages
    packages: tuple[PackageVerdicts, ...]
    libraries: Mapping[Library, Standings]  # of each library by itself
    alternatives: tuple[Family, ...]  # the families of several libraries
    codes: tuple[WeighedCode, ...]  # what the verdicts rest on

    def changes_from(self, before: Verdicts) -> tuple[GpuChange, ...]:
        """Return each GPU's standing in `before` and here."""
        return tuple(
            GpuChange(gpu.id, gpu.names, before.standings[gpu], standing, new_stubs=())
            for gpu, standing in self.standings.items()
        )


@dataclass(frozen=True)
class BeforeAndAfter:
    """The verdicts on a repair's input, and all that those on its result need."""

    before: Verdicts
    packages: Sequence[GpuPackage]  # of the result
    codes: Sequence[WeighedCode]  # of the result's libraries, as far as they have been built

    def after(self) -> Verdicts:
        """Return the verdicts on the result."""
        return judge_weighed(self.packages, self.codes, list(self.before.standings))


def as_rows(standings: Standings) -> tuple[GpuStanding, ...]:
    """Return standings in the form that reports hold."""
    return tuple(GpuStanding(gpu.id, gpu.names, each) for gpu, each in standings.items())


def judge(
    inventory: Inventory, coverage: Coverage, gpus: Sequence[Gpu], name_kernels: bool = False
) -> Verdicts:
    """Return the verdicts on `gpus` for an input whose device code is `coverage`.

    With `name_kernels` they name stubs and missing kernels, for which every slice is decoded.
    """
    codes = weigh(inventory, coverage.codes, gpus, name_kernels)
    return judge_weighed(find_packages(inventory), codes, gpus)


def judge_weighed(
    packages: Sequence[GpuPackage], codes: Sequence[WeighedCode], gpus: Sequence[Gpu]
) -> Verdicts:
    """Return the verdicts on code that has been weighed. This reads no file."""
    by_library = defaultdict(list)
    for weighed in codes:
        by_library[weighed.code.library].append(weighed)
    families = [family for package in packages for family in package.families]
    alone = {
        library: _judge_alone(library, by_library[library], gpus)
        for library in {*by_library, *(library for family in families for library in family)}
        if library.containers or library.needs.driver
    }

    standings = {}
    rows: list[list[Verdict]] = [[] for _ in packages]
    for gpu in gpus:
        chosen = [_chosen(package, by_library, alone, gpu) for package in packages]
        verdicts = _judge_packages(packages, chosen, by_library, gpu)
        for row, verdict in zip(rows, verdicts, strict=True):
            row.append(verdict)
        # Several packages may hold copies of one library.
        distinct = {weighed.code: weighed for each in chosen for weighed in each}
        standings[gpu] = _standing(list(distinct.values()), verdicts, gpu)

    reports = (_report(p, row, by_library) for p, row in zip(packages, rows, strict=True) if row)
    return Verdicts(
        standings=standings,
        packages=tuple(reports),
        libraries=alone,
        alternatives=tuple(family for family in families if len(family) > 1),
        codes=tuple(codes),
    )


def _judge_alone(library: Library, codes: Sequence[WeighedCode], gpus: Sequence[Gpu]) -> Standings:
    package = GpuPackage(None, [[library]], library.unmanaged, None)
    return {gpu: _standing(codes, [judge_package(package, codes, gpu)], gpu) for gpu in gpus}


def _chosen(
    package: GpuPackage, by_library: _ByLibrary, alone: Mapping[Library, Standings], gpu: Gpu
) -> list[WeighedCode]:
    """Return from each family the library that suits `gpu` best."""

    def merit(library: Library) -> tuple[int, int]:
        standing = alone[library][gpu]
        return WORST_FIRST.index(standing.status), -max(standing.driver or 0, library.needs.driver)

    best = (max(family, key=merit) for family in package.families)
    return [weighed for library in best for weighed in by_library[library]]


def _codes_of(package: GpuPackage, by_library: _ByLibrary) -> list[WeighedCode]:
    libraries = (library for family in package.families for library in family)
    return [weighed for library in libraries for weighed in by_library[library]]


def _judge_packages(
    packages: Sequence[GpuPackage],
    chosen: Sequence[Sequence[WeighedCode]],
    by_library: _ByLibrary,
    gpu: Gpu,
) -> list[Verdict]:
    """Return each package's verdict. Those that do not decide for the input are "unknown"."""
    verdicts, deciding = [], []
    for package, codes in zip(packages, chosen, strict=True):
        verdict = judge_package(package, codes, gpu)
        verdicts.append(verdict)
        deciding.append(_decides(package, _codes_of(package, by_library), verdict, gpu))
    if not any(deciding):
        return verdicts
    return [
        verdict if decides else _not_judged(verdict)
        for verdict, decides in zip(verdicts, deciding, strict=True)
    ]


def _decides(package: GpuPackage, codes: Sequence[WeighedCode], verdict: Verdict, gpu: Gpu) -> bool:
    """Whether a package counts beside others that have kernels.

    A package picks from code outside fatbins by itself. If it has no other, it counts only where
    that is a set of files for this GPU's vendor, of which none fits.
    """
    groups = (group for weighed in codes for group in weighed.groups if not group.is_inert)
    if any(group.services or group.causes for group in groups):
        return True
    if any(code.place == "device_wheel" for code in package.unmanaged):
        return True
    has_files = any(
        code.place == "file" and code.vendor == gpu.vendor for code in package.unmanaged
    )
    return has_files and verdict.status == "cannot-run"


def _not_judged(verdict: Verdict) -> Verdict:
    reason = "it has no kernels in fatbins"
    return replace(verdict, status="unknown", reason=reason, decides=False, install=None)


def _standing(codes: Sequence[WeighedCode], verdicts: Sequence[Verdict], gpu: Gpu) -> Standing:
    """Return the worst of the verdicts, with the counts of fatbins in `codes`."""
    served = [group for weighed in codes for group in weighed.groups if gpu in group.services]
    with_kernels = [group for group in served if not group.is_inert]
    loaded = Tally.of((group.containers, group.services[gpu]) for group in with_kernels)
    counts = _counts(with_kernels, gpu)
    if loaded.targets and counts.missing:
        counts = _counts(served, gpu)  # where some are missing, those without kernels count too
    lost = {name for group in with_kernels for name in group.lost_kernels.get(gpu, ())}
    deciding = [verdict for verdict in verdicts if verdict.decides]
    return Standing(
        status=min((verdict.status for verdict in deciding), key=WORST_FIRST.index),
        native=counts.native,
        jit=counts.jit,
        missing=counts.missing,
        targets=loaded.targets,
        driver=max(verdict.driver or 0 for verdict in deciding) or None,
        lost_kernels=tuple(sorted(set(map(demangle, lost)))),
    )


def _counts(groups: Sequence[CodeGroup], gpu: Gpu) -> Tally:
    """Count the fatbins of these groups. One that has lost kernels counts as missing."""
    return Tally.of(
        (group.containers, NO_SERVICE if gpu in group.lost_kernels else group.services[gpu])
        for group in groups
    )


def _report(package: GpuPackage, row: Sequence[Verdict], by_library: _ByLibrary) -> PackageVerdicts:
    coverage = Coverage([weighed.code for weighed in _codes_of(package, by_library)], ())
    targets = tuple(map(str, coverage.targets()))
    if not package.identity:
        return PackageVerdicts(None, None, targets, tuple(row))
    name, version = package.identity.name, package.identity.version
    return PackageVerdicts(name, version or None, targets, tuple(row))
