"""A library's device code, less what a GPU would load in vain.

Reports judge by this. The planner does not: to it, a slice that is loaded has to stay.
"""

from __future__ import annotations

from wheelslim.coverage.device_code import NO_SERVICE, DeviceCode, Regression, Service
from wheelslim.formats.containers import Slice
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.kernel_index import KernelSet
from wheelslim.inventory.library import LocatedContainer


class WorkingCode(DeviceCode):
    """Neither a slice of nothing but stubs nor a library that cannot load serves any GPU."""

    def __init__(self, code: DeviceCode, has_device_links: bool) -> None:
        super().__init__(code.library, code.kept)
        self.as_loaded, self.has_device_links = code, has_device_links

    def services(self, gpu: Gpu) -> dict[LocatedContainer, Service]:
        if gpu not in self._services:
            self._services[gpu] = {
                located: service
                if not service.level or self._works(located, service)
                else NO_SERVICE
                for located, service in self.as_loaded.services(gpu).items()
            }
        return self._services[gpu]

    def regressions(self, gpu: Gpu) -> dict[LocatedContainer, Regression]:
        return self.as_loaded.regressions(gpu)

    def working_targets(self, located: LocatedContainer) -> frozenset[Target]:
        """The targets for which a container has more than stubs. A link's include its objects'."""
        parts = [located, *(self._objects if located.role == "linked" else ())]
        slices = ((part, s) for part in parts for s in self.kept[part])
        return frozenset(s.target for part, s in slices if s.target and not self._is_idle(part, s))

    def loaded_slices(self, gpu: Gpu) -> list[Slice]:
        """The slices that `gpu` loads, whether they work or not."""
        return [s for service in self.as_loaded.services(gpu).values() for s in service.slices]

    def loaded_kernels(self, gpu: Gpu) -> KernelSet:
        """The kernels in those slices."""
        return KernelSet.union(self.library.kernels[s] for s in self.loaded_slices(gpu))

    def _works(self, located: LocatedContainer, service: Service) -> bool:
        if service.lost_kernels or not service.slices:
            return self.has_device_links
        return self.has_device_links and not all(self._is_idle(located, s) for s in service.slices)

    def _is_idle(self, located: LocatedContainer, slice_: Slice) -> bool:
        # A library may have thousands of fatbins in its host data.
        return not located.is_host_data and self.library.kernels.is_idle(slice_)
