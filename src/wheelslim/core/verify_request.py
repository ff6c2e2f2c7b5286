"""Tell the verifier what the user asked for. It is told nothing of which slices were chosen."""

from __future__ import annotations

from collections.abc import Iterable

from wheelslim.core.inventory import Inventory
from wheelslim.core.options import Options
from wheelslim.core.pack import Packed
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.targets import Target
from wheelslim.verify.request import Architecture, InputWheel, LibraryRequest, WheelRequest


def input_wheel(inventory: Inventory) -> InputWheel:
    """The input, with the libraries that need not be unpacked again."""
    unpacked = {name: library.data for library in inventory.libraries for name in library.names}
    return InputWheel(inventory.path.name, inventory.wheel.data, unpacked)


def wheel_request(packed: Packed) -> WheelRequest:
    """The request for one output. A member that it does not list has to stay as it is."""
    libraries = {
        name: library_request(packed.plan.options, name)
        for plan in packed.plan.libraries
        if not plan.frozen and (plan.library.placed or plan in packed.rewritten)
        for name in plan.names
    }
    return WheelRequest(packed.identity.file_name, libraries, written=packed.identity.contents)


def library_request(options: Options, member: str) -> LibraryRequest:
    """What the options say about one member."""
    own = options.for_member(member)
    return LibraryRequest(
        strip=own.strip,
        arch=_architectures(own.arch),
        require=_architectures(own.require),
        drop_arch=_architectures(own.drop_arch),
        given_up=tuple(map(_exactly, sorted(own.given_up))),
        allow_gpu_loss=own.allow_gpu_loss,
        keep_unreachable=own.keep_unreachable,
        min_driver=own.min_driver,
        excluded=own.excludes(member),
    )


def _architectures(entries: Iterable[Entry]) -> tuple[Architecture, ...]:
    return tuple(
        Architecture(*entry.gpu, entry.real, entry.virtual, entry.suffix, entry.exact)
        for entry in entries
    )


def _exactly(target: Target) -> Architecture:
    real, ptx = not target.virtual, target.virtual
    return Architecture(
        target.vendor, target.number, target.features, real, ptx, target.suffix, exact=True
    )
