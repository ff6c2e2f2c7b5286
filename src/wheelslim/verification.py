"""Tell the verifier what the user asked for. It is told nothing of which slices were chosen."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.base import WheelSource
from wheelslim.packing.model import Build, Package
from wheelslim.plan.model import Plan
from wheelslim.plan.removals import removals
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import Workspace
from wheelslim.verify.libraries import STAGE
from wheelslim.verify.request import Architecture, InputWheel, LibraryRequest, WheelRequest
from wheelslim.verify.same.removals import RemovalVerifier, check_removal
from wheelslim.verify.verifier import Verifier


def verifier_for(source: WheelSource, inventory: Inventory, workspace: Workspace) -> Verifier:
    """The verifier of the wheels made from `source`, whose libraries it need not unpack again."""
    unpacked = {name: library.data for library in inventory.libraries for name in library.names}
    wheel = InputWheel(source.path.name, source.archive.data, unpacked)
    return RemovalVerifier(wheel, workspace.workers, workspace.new_path)


def wheel_request(package: Package) -> WheelRequest:
    """The request for one output. A member that it does not list has to stay as it is."""
    request = build_request(package.build, package.file_name, package.removed)
    return replace(request, written=package.written)


def build_request(build: Build, file_name: str, removed: frozenset[str]) -> WheelRequest:
    """The part of that request which is known before the output is packed."""
    libraries = {
        name: library_request(build.plan, name)
        for plan in build.plan.libraries
        if not plan.left_alone and (plan.library.containers or plan in build.rewritten)
        for name in plan.names
    }
    # What --remove does not name has to be proved a file of code that the options give up.
    libraries = {name: own for name, own in libraries.items() if name not in removed}
    libraries |= _requests_for_code(build.plan, removed)
    built = {name: new.content.data for plan, new in build.rewritten.items() for name in plan.names}
    return WheelRequest(file_name, libraries, removed=removed, built=built)


def verify_removed_files(plan: Plan, workers: Workers) -> None:
    """Raise `VerificationError` unless the options allow all that a plan removes from a folder."""
    source, requests = plan.inventory.source, _requests_for_code(plan, removals(plan).names)
    workers.map(
        STAGE,
        lambda name: check_removal(name, b"".join(source.chunks(name)), requests[name]),
        list(requests),
        lambda name: 2 * source.files[name].size,
    )


def _requests_for_code(plan: Plan, removed: Iterable[str]) -> dict[str, LibraryRequest]:
    slimming = plan.slimming
    unnamed = (name for name in removed if not slimming.removes(name) or slimming.excludes(name))
    return {name: library_request(plan, name) for name in sorted(unnamed)}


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
