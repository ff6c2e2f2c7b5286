"""Sum up what each GPU loads from several libraries, such as those of one wheel.

A container is a fatbin or a HIP bundle. It serves a GPU if it has a slice that the GPU can load.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wheelslim.coverage.device_code import Containers, DeviceCode, Level, Service
from wheelslim.formats.containers import Slice
from wheelslim.formats.kernels import demangle
from wheelslim.gpus.targets import Gpu, Target, spell_targets
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import LocatedContainer
from wheelslim.inventory.unmanaged import UnmanagedCode, describe

OLDEST_ALWAYS_LISTED = 60  # older NVIDIA GPUs are listed only where they are served

_KeptSlices = tuple[LocatedContainer, tuple[Slice, ...]]  # a container and the slices that it keeps


class Tally(NamedTuple):
    """How many fatbins or HIP bundles one GPU runs natively, runs by JIT, or cannot run."""

    native: int  # containers from which the GPU loads machine code
    jit: int  # containers whose code has to be compiled for the GPU at load time
    missing: int  # containers with no code that the GPU surely runs
    targets: tuple[str, ...]  # the targets of the slices that the GPU loads
    driver: int  # the oldest driver that loads all those slices, or 0 if unknown

    @classmethod
    def of(cls, services: Iterable[tuple[Containers, Service]]) -> Tally:
        """Count the fatbins and bundles in `services` by how the GPU runs them.

        Each item of `services` pairs a group of fatbins or bundles with what the GPU loads from
        them.
        """
        levels = Counter[Level]()
        targets: set[Target] = set()
        driver = 0
        for containers, service in services:
            levels[service.level] += len(containers)
            if service.runs:
                targets.update(service.targets)
                driver = max(driver, service.driver)
        missing = levels[Level.MISSING] + levels[Level.UNCERTAIN]
        labels = tuple(str(target) for target in sorted(targets))
        return cls(levels[Level.NATIVE], levels[Level.JIT], missing, labels, driver)


@dataclass(frozen=True, eq=False)
class Coverage:
    """The device code of some libraries, and the GPUs to check that code against."""

    codes: Sequence[DeviceCode]  # one for each library
    gpus: Sequence[Gpu]
    unmanaged: Sequence[UnmanagedCode] = ()  # code that the package picks itself, as loose cubins

    @classmethod
    def of(cls, inventory: Inventory, codes: Iterable[DeviceCode] | None = None) -> Coverage:
        """Return an input's coverage. Pass `codes` to use edited code in place of the original."""
        if codes is None:
            codes = [DeviceCode(library) for library in inventory.libraries]
        return cls(tuple(codes), inventory.gpus, inventory.unmanaged)

    def only(self, code: DeviceCode) -> Coverage:
        """Return a copy that has the same GPUs, but only one library's device code: `code`."""
        return replace(self, codes=(code,), unmanaged=code.library.unmanaged)

    def services(self, gpu: Gpu) -> list[tuple[Containers, Service]]:
        """Return a pair for each group of fatbins or bundles: the group, and what `gpu` loads.

        Groups without kernels are left out.
        """
        return [pair for code in self.codes for pair in code.services(gpu)]

    def tally(self, gpu: Gpu) -> Tally:
        """Count the fatbins and bundles that `gpu` runs natively, runs by JIT, or cannot run."""
        return Tally.of(self.services(gpu))

    def serves(self, gpu: Gpu) -> bool:
        """Return whether `gpu` may load code from at least one fatbin or bundle with kernels.

        There may be nothing to judge, because no fatbin or bundle both has kernels and is
        understood. Then return whether the libraries hold any fatbin or bundle for the GPU's
        vendor.
        """
        if services := self.services(gpu):
            return any(service.may_run for _, service in services)
        containers = (alike[0].container for code in self.codes for alike in code.groups)
        return any(container.vendor == gpu.vendor for container in containers)

    def may_serve(self, gpu: Gpu) -> bool:
        """Return whether `gpu` may find code to run, inside or outside fatbins and bundles."""
        return self.serves(gpu) or any(code.may_run_on(gpu) for code in self.unmanaged)

    def is_unsure(self, gpu: Gpu) -> bool:
        """Return whether `gpu` may find code to run, but no fatbin or bundle surely runs."""
        return self.may_serve(gpu) and not self.tally(gpu).targets

    def served_gpus(self) -> list[Gpu]:
        """Return the GPUs that may load code from at least one fatbin or bundle. See `serves`."""
        return [gpu for gpu in self.gpus if self.serves(gpu)]

    def _has_row(self, gpu: Gpu) -> bool:
        """Return whether a report on these libraries has a row for `gpu`."""
        if not gpu.is_listed:
            return False
        if gpu.names and gpu.number >= OLDEST_ALWAYS_LISTED:
            return True
        if self.serves(gpu):
            return True
        return any(code.target and code.may_run_on(gpu) for code in self.unmanaged)

    def listed_gpus(self) -> list[Gpu]:
        """Return the GPUs that get a row in a report.

        A known GPU model of capability 6.0 or newer always gets a row. Other GPUs get one only if
        these libraries may have code for them.
        """
        return [gpu for gpu in self.gpus if self._has_row(gpu)]

    def without_twins(self) -> Coverage:
        """Return a copy without the cubins that duplicate a more general cubin.

        For example, an sm_120a cubin is left out if the sm_120 cubin beside it has the same code.
        """
        codes = []
        for code in self.codes:
            twins = code.library.kernels.twins
            spare = {slice_ for slices in code.kept.values() for slice_ in twins.spare(slices)}
            codes.append(code.as_installed(spare))
        return replace(self, codes=codes)

    def lost_kernels(self, gpu: Gpu) -> tuple[str, ...]:
        """Return the demangled names of the kernels that `gpu` loses by loading other slices.

        After its own slice is dropped, a GPU may fall back on a slice that lacks some kernels or
        has only stubs for them.
        """
        lost: set[str] = set()
        for code in self.codes:
            lost.update(*code.lost_kernels(gpu).values())
        return tuple(sorted({demangle(name) for name in lost}))

    def oldest_driver(self) -> int | None:
        """Return the oldest driver that can run all the libraries, or None if that is unknown.

        It is enough for each library to run on one GPU with that driver.
        """
        needs = [0]
        for code in self.codes:
            tallies = (Tally.of(code.services(gpu)) for gpu in self.gpus)
            needs.append(min((tally.driver for tally in tallies if tally.targets), default=0))
            needs.append(code.library.needs.driver)
        return max(needs) or None

    def targets(self) -> list[Target]:
        """Return the distinct targets of all the kept slices, sorted."""
        return _targets_in(self._representatives())

    def spell_code(self) -> str:
        """Describe the device code for a message, as in "sm_80, sm_90" or "no device code".

        The targets of fatbins or bundles without kernels are left out, unless none has kernels.
        """
        containers = self._representatives()
        with_kernels = [(at, slices) for at, slices in containers if not at.container.inert]
        targets = _targets_in(with_kernels or containers)
        phrases = []
        if targets or not self.unmanaged:
            phrases.append(spell_targets(targets))
        if self.unmanaged:
            phrases.append(describe(self.unmanaged))
        return ", and ".join(phrases)

    def _representatives(self) -> list[_KeptSlices]:
        """Return one sample of each group of like fatbins or bundles, with the slices it keeps."""
        return [(alike[0], code.kept[alike[0]]) for code in self.codes for alike in code.groups]


def _targets_in(containers: Iterable[_KeptSlices]) -> list[Target]:
    targets: set[Target] = set()
    for _, slices in containers:
        targets.update(slice_.target for slice_ in slices if slice_.target)
    return sorted(targets)
