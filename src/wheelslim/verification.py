"""Tell the verifier what the user asked for. It is told nothing of which slices were chosen."""

from __future__ import annotations

from collections.abc import Iterable

from wheelslim.build.model import Package
from wheelslim.gpu.archlist import ArchSpec
from wheelslim.gpu.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.sources import WheelSource
from wheelslim.plan.model import Plan
from wheelslim.support.workspace import Workspace
from wheelslim.verify.request import Architecture, InputWheel, LibraryRequest, WheelRequest
from wheelslim.verify.verifier import Verifier


def verifier_for(source: WheelSource, inventory: Inventory, workspace: Workspace) -> Verifier:
    """The verifier of the wheels made from `source`, whose libraries it need not unpack again."""
    unpacked = {name: library.data for library in inventory.libraries for name in library.names}
    wheel = InputWheel(source.path.name, source.archive.data, unpacked)
    return Verifier(wheel, workspace.workers, workspace.new_path)


def wheel_request(package: Package) -> WheelRequest:
    """The request for one output. A member that it does not list has to stay as it is."""
    libraries = {
        name: library_request(package.plan, name)
        for plan in package.plan.libraries
        if not plan.left_alone and (plan.library.containers or plan in package.build.rewritten)
        for name in plan.names
    }
    return WheelRequest(package.file_name, libraries, written=package.written)


def library_request(plan: Plan, member: str) -> LibraryRequest:
    """What the options say about one member."""
    options = plan.slimming.for_member(member)
    return LibraryRequest(
        strip=options.strip,
        arch=_architectures(options.arch),
        require=_architectures(options.require),
        drop_arch=_architectures(options.drop_arch),
        given_up=tuple(map(_exactly, sorted(plan.given_up))),
        allow_gpu_loss=options.allow_gpu_loss,
        keep_unreachable=options.keep_unreachable,
        keep_twins=options.keep_twins,
        min_driver=options.min_driver,
        excluded=plan.slimming.excludes(member),
    )


def _architectures(specs: Iterable[ArchSpec]) -> tuple[Architecture, ...]:
    return tuple(
        Architecture(*spec.gpu, spec.real, spec.virtual, spec.suffix, spec.exact) for spec in specs
    )


def _exactly(target: Target) -> Architecture:
    real, ptx = not target.virtual, target.virtual
    return Architecture(
        target.vendor, target.number, target.features, real, ptx, target.suffix, exact=True
    )
