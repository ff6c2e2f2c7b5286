"""Plan for installed files, which unlike a wheel's members may be links or belong to many."""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.options.model import Slimming
from wheelslim.packages.base import DiskSource
from wheelslim.plan.model import Setbacks

# Its symbols pin each fatbin, so an edit would cost GPUs and free no disk.
_DEVICE_LIBRARY = "it is from a device wheel; install its package with an extra, such as [sm90]"


def spared(inventory: Inventory, source: DiskSource, slimming: Slimming) -> Setbacks:
    """The libraries to leave alone, beyond those that a wheel's plan would."""
    return {
        name: LeftAlone(Cause.EXCLUDED, reason)
        for library in inventory.libraries
        for name, reason in (
            *_linked_to_other_options(library, inventory, source, slimming),
            *_for_other_gpus(library, slimming),
            *((name, _DEVICE_LIBRARY) for name in library.names if library.is_device_library),
        )
        if library.is_editable
    }


def _for_other_gpus(library: Library, slimming: Slimming) -> Iterator[tuple[str, str]]:
    """An environment's packages serve different GPUs. One is not emptied for lacking these."""
    for name in library.names if library.containers else ():
        arch = slimming.for_member(name).arch
        vendors = {spec.gpu.vendor for spec in arch}
        containers = [at.container for at in library.containers if at.container.vendor in vendors]
        working = [container for container in containers if not container.inert] or containers
        offered = {s for container in working for s in container.slices if not s.opaque}
        if offered and offered.isdisjoint(DeviceCode(library).wanted_by(arch)):
            yield name, f"it has no code for {', '.join(dict.fromkeys(s.text for s in arch))}"


def _linked_to_other_options(
    library: Library, inventory: Inventory, source: DiskSource, slimming: Slimming
) -> Iterator[tuple[str, str]]:
    """Editing only some names of a file would part them, and take more room than before."""
    staying = [n for n in library.names if slimming.excludes(n) or not slimming.removes(n)]
    for names in source.link_groups(staying):
        treatments = {
            (slimming.for_member(n), slimming.excludes(n), n in inventory.vouchers.binding)
            for n in names
        }
        for name in names if len(treatments) > 1 else ():
            other = next(other for other in names if other != name)
            yield name, f"it is a hard link to {other}, and the two cannot be edited alike"
