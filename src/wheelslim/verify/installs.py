"""Prove each way to install a host wheel of a release."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from wheelslim.errors import in_member
from wheelslim.options.model import Options
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.addons import AddonInstalls
from wheelslim.verify.device_wheels import DeviceIndex, installed_path
from wheelslim.verify.host_wheels import Host, device_folder, metadata_additions
from wheelslim.verify.libraries import LibraryProof
from wheelslim.verify.read.library import Layout, read_image
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import (
    Claims,
    library_request,
)
from wheelslim.verify.staged_wheel import Library, StagedWheel


class Installs(NamedTuple):
    """What was proved of the ways to install one wheel."""

    proofs: list[LibraryProof]  # of the install for every GPU
    device_files: Sequence[Mapping[str, Span]] = ({},)  # each set that can come with it
    hosts: Collection[str] = ()  # the installed paths of the libraries that load those
    unjudged: Collection[str] = ()


class LibraryProofs(NamedTuple):
    """What the verifier of the wheel knows and can prove of its libraries."""

    layout: Callable[[Span], Layout]  # of an original
    prove: Callable[[list[Library]], list[LibraryProof]]


def prove_host(
    old: Zip,
    output: StagedWheel,
    libraries: Sequence[Library],
    proofs: LibraryProofs,
    index: DeviceIndex,
    options: Options,
    workspace: Workspace,
) -> Installs:
    """Join the host with what it gets from `index`, with each extra and with none."""
    wheel, name, split = output.wheel, output.naming.file_name, options.split
    metadata, wheel_file = (f"{output.naming.dist_info}/{n}" for n in ("METADATA", "WHEEL"))
    with in_member(metadata):
        added = metadata_additions(old.read(metadata), wheel.read(metadata), name, split)
    path_of = partial(installed_path, wheel_file=wheel.read(wheel_file))
    hosts, layouts = {}, {}
    for library in libraries:
        if library.new and (new := read_image(library.new)).imports:
            layouts[library.name] = layout = proofs.layout(library.old)
            hosts[library.name] = Host(library.name, path_of(library.name), layout.image, new)

    def prove(installed: Mapping[str, Span], claims: Claims) -> list[LibraryProof]:
        linked = []
        for library in libraries:
            if host := hosts.get(library.name):
                copies = (other for other in hosts.values() if other.old is host.old)
                library = library._replace(
                    request=library_request(options.slimming, claims, library.name),
                    device_library=host.device_library,
                    device_folders=tuple(c.way_to(device_folder(name)) for c in copies),
                    elsewhere=host.containers(installed),
                )
            linked.append(library)
        return proofs.prove(linked)

    paths = {host.path for host in hosts.values()}
    joiners = {path_of(n): workspace.scratch.write(wheel.chunks(n)) for n in output.device_members}
    installs = AddonInstalls(name, added, joiners, index, split)
    whole = prove(installs.whole, output.claims)
    unjudged = installs.check([(hosts[n], layouts[n]) for n in hosts], workspace)
    return Installs(whole, installs.distinct, paths, unjudged)
