"""Prove a host wheel together with the add-ons that are installed with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from wheelslim.errors import in_member
from wheelslim.options.model import SplitOptions
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.addons import AddonInstalls
from wheelslim.verify.device_wheels import AddonIndex, installed_path
from wheelslim.verify.host_wheels import Host, device_folder, metadata_additions
from wheelslim.verify.read.library import Layout, read_image
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.staged_wheel import Library, StagedWheel


class HostWheel:
    """A host wheel that was made from `old`, and the ways to install it from `index`."""

    def __init__(
        self,
        old: Zip,
        output: StagedWheel,
        index: AddonIndex,
        split: SplitOptions,
        workspace: Workspace,
    ) -> None:
        wheel, name, dist_info = output.wheel, output.naming.file_name, output.naming.dist_info
        metadata = f"{dist_info}/METADATA"
        with in_member(metadata):
            added = metadata_additions(old.read(metadata), wheel.read(metadata), name, split)
        self._path_of = partial(installed_path, wheel_file=wheel.read(f"{dist_info}/WHEEL"))
        joiners = {
            self._path_of(member): workspace.scratch.write(wheel.chunks(member))
            for member in output.device_members
        }
        self._installs = AddonInstalls(output.file_name, added, joiners, index, split)
        self._folder, self._workspace = device_folder(name), workspace
        self._hosts: dict[str, tuple[Host, Layout]] = {}

    def linked(
        self, libraries: Sequence[Library], layout_of: Callable[[Span], Layout]
    ) -> list[Library]:
        """Return the libraries, each with the containers that it gets from all the add-ons."""
        for library in libraries:
            if library.new and (new := read_image(library.new)).imports:
                layout = layout_of(library.old)
                host = Host(library.name, self._path_of(library.name), layout.image, new)
                self._hosts[library.name] = host, layout
        return [self._link(each) if each.name in self._hosts else each for each in libraries]

    def _link(self, library: Library) -> Library:
        host, _ = self._hosts[library.name]
        copies = (other for other, _ in self._hosts.values() if other.old is host.old)
        return library._replace(
            device_library=host.device_library,
            device_folders=tuple(copy.way_to(self._folder) for copy in copies),
            elsewhere=host.containers(self._installs.whole),
        )

    def check_installs(self) -> list[str]:
        """Prove the linked libraries with fewer add-ons. Returns why joiners could not be run."""
        return sorted(self._installs.check(list(self._hosts.values()), self._workspace))
