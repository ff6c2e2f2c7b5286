"""Decide which GPUs can run an input. Every report takes its answer from one `Verdicts`.

A *verdict* says whether one package runs on one GPU. A *standing* is the summary for one GPU, of
either a whole input or one library. It holds a status, and counts of the fatbins that the GPU
loads. An input's status is the worst status of its packages.
"""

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
# A library has several entries if its identical copies are repaired with different options.
_ByLibrary = Mapping[Library, Sequence[WeighedCode]]


@dataclass(frozen=True)
class Verdicts:
    """Which GPUs run an input as a whole, each of its packages, and each of its libraries.

    All answers are computed in advance, so they stay valid after a repair has replaced the files.
    """

    standings: Standings  # of the whole input, with the worst status among its packages
    packages: tuple[PackageVerdicts, ...]
    libraries: Mapping[Library, Standings]  # of each library by itself
    alternatives: tuple[Family, ...]  # each set of libraries of which a program loads only one
    codes: tuple[WeighedCode, ...]  # the measured code from which the verdicts were made

    def changes_from(self, before: Verdicts) -> tuple[GpuChange, ...]:
        """Return each GPU's result in `before`, paired with its result in these verdicts."""
        return tuple(
            GpuChange(gpu.id, gpu.names, before.standings[gpu], standing, new_stubs=())
            for gpu, standing in self.standings.items()
        )


@dataclass(frozen=True)
class BeforeAndAfter:
    """The verdicts on a repair's input, and the data needed to judge the repair's output."""

    before: Verdicts
    packages: Sequence[GpuPackage]  # of the result
    codes: Sequence[WeighedCode]  # of those libraries of the result that are built so far

    def after(self) -> Verdicts:
        """Judge the repair's result, for the same GPUs as its input."""
        return judge_weighed(self.packages, self.codes, list(self.before.standings))


def as_rows(standings: Standings) -> tuple[GpuStanding, ...]:
    """Convert each GPU's status and fatbin counts to a row of a report."""
    return tuple(GpuStanding(gpu.id, gpu.names, each) for gpu, each in standings.items())


def judge(
    inventory: Inventory, coverage: Coverage, gpus: Sequence[Gpu], name_kernels: bool = False
) -> Verdicts:
    """Return whether each of `gpus` runs an input. `coverage` holds the input's device code.

    With `name_kernels`, the verdicts also name missing kernels and stubs (kernels that do no work).
    That is slower, since every slice has to be decoded.
    """
    codes = weigh(inventory, coverage.codes, gpus, name_kernels)
    return judge_weighed(find_packages(inventory), codes, gpus)


def judge_weighed(
    packages: Sequence[GpuPackage], codes: Sequence[WeighedCode], gpus: Sequence[Gpu]
) -> Verdicts:
    """Return whether each of `gpus` runs `packages`, given the `codes` that `weigh` measured.

    Unlike `judge`, this reads no file.
    """
    by_library = defaultdict(list)
    for weighed in codes:
        by_library[weighed.code.library].append(weighed)
    families = [family for package in packages for family in package.families]
    libraries = set(by_library).union(*families)
    alone = {
        library: _judge_alone(library, by_library[library], gpus)
        for library in libraries
        if library.containers or library.needs.driver
    }

    standings = {}
    rows: list[list[Verdict]] = [[] for _ in packages]  # for each package, a verdict for each GPU
    for gpu in gpus:
        chosen = [_chosen(package, by_library, alone, gpu) for package in packages]
        verdicts = _judge_packages(packages, chosen, by_library, gpu)
        for row, verdict in zip(rows, verdicts, strict=True):
            row.append(verdict)
        # Several packages may hold copies of one library.
        distinct = {weighed.code: weighed for each in chosen for weighed in each}
        standings[gpu] = _standing(list(distinct.values()), verdicts, gpu)

    reports = (
        _report(package, row, by_library)
        for package, row in zip(packages, rows, strict=True)
        if row
    )
    return Verdicts(
        standings=standings,
        packages=tuple(reports),
        libraries=alone,
        alternatives=tuple(family for family in families if len(family) > 1),
        codes=tuple(codes),
    )


def _judge_alone(library: Library, codes: Sequence[WeighedCode], gpus: Sequence[Gpu]) -> Standings:
    """Return each GPU's status and fatbin counts for one library, as if it were a whole package."""
    package = GpuPackage(None, [[library]], library.unmanaged, None)
    return {gpu: _standing(codes, [judge_package(package, codes, gpu)], gpu) for gpu in gpus}


def _chosen(
    package: GpuPackage, by_library: _ByLibrary, alone: Mapping[Library, Standings], gpu: Gpu
) -> list[WeighedCode]:
    """Return the code of the libraries to judge `package` by on `gpu`.

    A package may have several builds of one library, but a program loads only one. So only the
    build with the best status on `gpu` is included. In a tie, the build that needs the oldest
    driver wins.
    """

    def merit(library: Library) -> tuple[int, int]:
        standing = alone[library][gpu]
        driver = max(standing.driver or 0, library.needs.driver)
        return WORST_FIRST.index(standing.status), -driver

    best = (max(family, key=merit) for family in package.families)
    return [weighed for library in best for weighed in by_library[library]]


def _codes_of(package: GpuPackage, by_library: _ByLibrary) -> list[WeighedCode]:
    """Return the code of all of a package's libraries, with every alternative build of each."""
    libraries = (library for family in package.families for library in family)
    return [weighed for library in libraries for weighed in by_library[library]]


def _judge_packages(
    packages: Sequence[GpuPackage],
    chosen: Sequence[Sequence[WeighedCode]],
    by_library: _ByLibrary,
    gpu: Gpu,
) -> list[Verdict]:
    """Return the verdict on each package for `gpu`.

    A package without kernels to judge gets the status "unknown", and does not affect the status of
    the whole input. But if no package has kernels to judge, all the verdicts stay as they are.
    """
    verdicts = []
    deciding = []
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
    """Return whether a package's verdict affects the status of the whole input.

    The verdict does so if any of these holds:

    - The package has kernels in fatbins or bundles for the vendor of `gpu`.
    - The package's GPU code is in add-ons that were not found.
    - The verdict is "cannot-run", and the package has files such as .cubin files for that vendor.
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
    """Return a copy of `verdict` that is "unknown" and does not count for the whole input."""
    reason = "it has no kernels in fatbins, and wheelslim cannot judge other GPU code"
    return replace(verdict, status="unknown", reason=reason, decides=False, install=None)


def _standing(codes: Sequence[WeighedCode], verdicts: Sequence[Verdict], gpu: Gpu) -> Standing:
    """Return the summary for `gpu`: the worst status in `verdicts`, and its fatbin counts.

    The counts say how many fatbins of `codes` the GPU runs natively, by JIT, or not at all.
    """
    served = [group for weighed in codes for group in weighed.groups if gpu in group.services]
    with_kernels = [group for group in served if not group.is_inert]
    loaded = Tally.of((group.containers, group.services[gpu]) for group in with_kernels)
    counts = _counts(with_kernels, gpu)
    if loaded.targets and counts.missing:
        counts = _counts(served, gpu)  # a partly served GPU also counts fatbins without kernels
    lost = {name for group in with_kernels for name in group.lost_kernels.get(gpu, ())}
    deciding = [verdict for verdict in verdicts if verdict.decides]
    return Standing(
        status=min((verdict.status for verdict in deciding), key=WORST_FIRST.index),
        native=counts.native,
        jit=counts.jit,
        missing=counts.missing,
        targets=loaded.targets,
        driver=max(verdict.driver or 0 for verdict in deciding) or None,
        lost_kernels=tuple(sorted({demangle(name) for name in lost})),
    )


def _counts(groups: Sequence[CodeGroup], gpu: Gpu) -> Tally:
    """Count the fatbins of `groups` that `gpu` runs natively, by JIT, or not at all.

    If an edit made `gpu` lose some of a fatbin's kernels, that fatbin is counted as not running.
    """
    return Tally.of(
        (group.containers, NO_SERVICE if gpu in group.lost_kernels else group.services[gpu])
        for group in groups
    )


def _report(package: GpuPackage, row: Sequence[Verdict], by_library: _ByLibrary) -> PackageVerdicts:
    """Return a package's entry in a report, given its verdict for each GPU."""
    coverage = Coverage([weighed.code for weighed in _codes_of(package, by_library)], ())
    targets = tuple(str(target) for target in coverage.targets())
    if not package.identity:
        return PackageVerdicts(None, None, targets, tuple(row))
    version = package.identity.version or None
    return PackageVerdicts(package.identity.name, version, targets, tuple(row))
