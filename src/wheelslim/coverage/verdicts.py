"""Who can run an input, package by package. Every command takes its answer from here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.missing_extras import SplitHost
from wheelslim.coverage.package import WORST_FIRST, Package
from wheelslim.coverage.working_code import WorkingCode
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.unmanaged import UnmanagedCode
from wheelslim.packages.base import InstalledPackage
from wheelslim.reports.base import GpuChange, Standing
from wheelslim.reports.verdicts import PackageVerdicts, Verdict


class Verdicts:
    """An input's packages with GPU code, and the verdict on all of them together."""

    def __init__(
        self, inventory: Inventory, coverage: Coverage | None = None, asked: Iterable[Gpu] = ()
    ) -> None:
        """`coverage` is the input's unless it is given. `asked` adds GPUs that it does not list."""
        self.as_loaded = coverage = coverage or Coverage.of(inventory)
        self.listed_gpus = coverage.listed_gpus()
        links = {name for library in inventory.libraries for name in library.needs.defined_links}
        self.codes = [WorkingCode(c, c.library.needs.wanted_links <= links) for c in coverage.codes]
        gpus = sorted({*filter(lambda gpu: gpu.is_listed, coverage.gpus), *asked})
        self.coverage = Coverage(self.codes, gpus, coverage.unmanaged)
        self.packages = self._find_packages(inventory)

    def _find_packages(self, inventory: Inventory) -> list[Package]:
        if not (inventory.has_device_code and (owners := _owners(inventory))):
            return [Package(None, self.codes, self.coverage)]
        codes: dict[InstalledPackage, list[WorkingCode]] = defaultdict(list)
        unmanaged: dict[InstalledPackage, list[UnmanagedCode]] = defaultdict(list)
        for code in self.codes:
            for owner in {_owner_of(name, owners) for name in code.library.names}:
                codes[owner].append(code)
        for found in self.coverage.unmanaged:
            unmanaged[_owner_of(found.member, owners)].append(found)
        packages, installed = [], set(inventory.source.owners.values())
        for owner in sorted({*codes, *unmanaged}, key=lambda owner: (owner[:2], str(owner))):
            coverage = Coverage(codes[owner], self.coverage.gpus, unmanaged[owner])
            host = SplitHost.of(owner, [code.library for code in codes[owner]], installed)
            package = Package(owner, codes[owner], coverage, host)
            if unmanaged[owner] or any(
                not at.container.inert for c in codes[owner] for at in c.kept
            ):
                packages.append(package)
        return packages or [Package(None, self.codes, self.coverage)]

    def deciding(self, gpu: Gpu) -> list[Package]:
        """The packages that decide for `gpu`.

        Code outside fatbins is for its package to pick from. Beside packages with kernels, it
        decides only where it is a set of files, for this vendor, of which none fits.
        """
        found = [
            package
            for package in self.packages
            if package.has_kernels
            or (
                package.verdict(gpu).status == "cannot-run"
                and ("file", gpu.vendor)
                in {(c.place, c.vendor) for c in package.coverage.unmanaged}
            )
        ]
        return found or self.packages

    def standing(self, gpu: Gpu) -> Standing:
        """The counts over all packages, with the worst of their verdicts."""
        chosen = {code: None for package in self.packages for code in package.chosen(gpu)}
        standing = replace(self.coverage, codes=list(chosen)).standing(gpu)
        verdicts = [package.verdict(gpu) for package in self.deciding(gpu)]
        return replace(
            standing,
            driver=max(verdict.driver or 0 for verdict in verdicts) or None,
            verdict=min((verdict.status for verdict in verdicts), key=WORST_FIRST.index),
        )

    def of_library(self, code: WorkingCode) -> Verdicts:
        """The verdicts on one of its libraries by itself."""
        alone = copy(self)
        alone.codes, alone.coverage = [code], self.coverage.only(code)
        alone.as_loaded = self.as_loaded.only(code.as_loaded)
        alone.packages = [Package(None, [code], alone.coverage)]
        return alone

    def changes_from(self, before: Verdicts, gpus: Iterable[Gpu]) -> tuple[GpuChange, ...]:
        """The standings of those `gpus` that either side lists."""
        return tuple(
            GpuChange(gpu.id, gpu.names, before.standing(gpu), self.standing(gpu))
            for gpu in gpus
            if gpu in before.listed_gpus or gpu in self.listed_gpus
        )

    def by_package(self, gpus: Sequence[Gpu], detailed: bool) -> tuple[PackageVerdicts, ...]:
        """The verdicts as reports hold them. `detailed` ones name kernels."""
        deciding = {gpu: self.deciding(gpu) for gpu in gpus}
        found = []
        for package in self.packages if gpus else ():
            judge = package.detailed_verdict if detailed else package.verdict
            verdicts = (
                judge(gpu) if package in deciding[gpu] else Verdict(gpu.id, gpu.names, "unknown")
                for gpu in gpus
            )
            name, version = package.identity[:2] if package.identity else (None, None)
            targets = tuple(map(str, package.coverage.targets()))
            found.append(PackageVerdicts(name, version or None, targets, tuple(verdicts)))
        return tuple(found)


def _owners(inventory: Inventory) -> Mapping[str, InstalledPackage]:
    """By member, its package. A device library counts for the package whose host loads it."""
    owners = dict(inventory.source.owners)
    # The number at the end of a device library's name is that of its part.
    hosts = {
        soname.rpartition(".")[0]: owners[library.name]
        for library in inventory.libraries
        if library.is_detached and library.name in owners
        for soname in library.device_libraries
    }
    for library in inventory.libraries:
        if host := hosts.get(library.name.rpartition("/")[2].rpartition(".")[0]):
            owners |= dict.fromkeys(library.names, host)
    return owners


def _owner_of(member: str, owners: Mapping[str, InstalledPackage]) -> InstalledPackage:
    """A file that no package lists goes by its folder."""
    return owners.get(member) or InstalledPackage(f"{member.rpartition('/')[0] or '.'}/")
