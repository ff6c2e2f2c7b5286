"""Check a host wheel together with its add-ons, the wheels that hold its GPU code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wheelslim.errors import in_member
from wheelslim.options.model import SplitOptions
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.addons import AddonInstalls
from wheelslim.verify.device_wheels import AddonIndex, installed_path
from wheelslim.verify.host_wheels import HostLibrary, device_folder, metadata_additions
from wheelslim.verify.read.library import Layout, read_image
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.staged_wheel import Library, StagedWheel


class HostWheel:
    """Checks the host wheel `output` together with its add-ons from `index`.

    `old` is the input wheel. Call `linked` first, and then `check_installs`.
    """

    def __init__(
        self,
        old: Zip,
        output: StagedWheel,
        index: AddonIndex,
        split: SplitOptions,
        workspace: Workspace,
    ) -> None:
        wheel = output.wheel
        name = output.naming.file_name
        dist_info = output.naming.dist_info
        metadata = f"{dist_info}/METADATA"
        with in_member(metadata):
            added = metadata_additions(old.read(metadata), wheel.read(metadata), name, split)
        self._wheel_file = wheel.read(f"{dist_info}/WHEEL")
        joiners = {
            installed_path(member, self._wheel_file): workspace.scratch.write(wheel.chunks(member))
            for member in output.joiner_members
        }
        self._installs = AddonInstalls(output.file_name, added, joiners, index, split)
        self._device_folder = device_folder(name)
        self._workspace = workspace
        self._hosts: dict[str, tuple[HostLibrary, Layout]] = {}

    def linked(
        self, libraries: Sequence[Library], layout_of: Callable[[Span], Layout]
    ) -> list[Library]:
        """Return the libraries, each with the fatbins that it gets if all add-ons are installed."""
        for library in libraries:
            if not library.new:
                continue
            new = read_image(library.new)
            if new.imports:
                layout = layout_of(library.old)
                path = installed_path(library.name, self._wheel_file)
                host = HostLibrary(library.name, path, layout.image, new)
                self._hosts[library.name] = (host, layout)
        return [self._link(each) if each.name in self._hosts else each for each in libraries]

    def _link(self, library: Library) -> Library:
        host, _ = self._hosts[library.name]
        # Copies of a library get the same edit, so each may have the search paths of all of them.
        copies = [other for other, _ in self._hosts.values() if other.old is host.old]
        return library._replace(
            joiner=host.joiner,
            joiner_folders=tuple(copy.relative_path(self._device_folder) for copy in copies),
            detached=host.containers(self._installs.all_files),
        )

    def check_installs(self) -> list[str]:
        """Check the libraries with only some add-ons installed, and test-run the add-on loaders.

        Return the reasons, if any, why a loader could not be run on this machine.
        """
        return sorted(self._installs.check(list(self._hosts.values()), self._workspace))
