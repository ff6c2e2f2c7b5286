"""Refuse wheels that are not one release, or whose metadata clashes with what is to be added."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from packaging.metadata import parse_email
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.errors import InputError, in_wheel
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.joining import AddonFiles
from wheelslim.packages.base import PackedFiles
from wheelslim.packages.wheel.addons import AddonProjects
from wheelslim.packages.wheel.metadata import metadata_field, naming_faults, read_metadata
from wheelslim.packages.wheel.names import escaped, is_universal, without_variant_label
from wheelslim.packages.wheel.releases import (
    ListedWheel,
    device_wheels_in,
    every_install,
    listed_wheels,
)
from wheelslim.packages.wheel.source import WheelSource, is_addon
from wheelslim.reports.split import Release
from wheelslim.support.spans import Span

SDIST_ENDING = ".tar.gz"
_ONE_COMMAND = "Split all the wheels of a release in one command, into an empty folder."


def release_of(sources: Sequence[WheelSource]) -> tuple[str, Version]:
    """The project and version that all these wheels have."""
    releases = {}
    for source in sources:
        archive, name = source.archive, source.location.name
        with in_wheel(source.path):
            for fault in naming_faults(archive):
                raise InputError(fault.message, member=fault.member)
            if without_variant_label(name) != name:
                raise InputError("it is a variant", hint="Split the wheel that it was made from.")
            if sum(other.location.name == name for other in sources) > 1:
                raise InputError("another input has the same file name")
            project = metadata_field(archive, "Name")
            stated, named = Version(metadata_field(archive, "Version")), Version(name.split("-")[1])
            # Only the file name may have the local version, and installers choose by that.
            version = stated if stated == named else named
            releases[canonicalize_name(project), version] = project, version
            if len(releases) > 1:
                first, second = (f"{name} {number}" for name, number in releases.values())
                raise InputError(
                    f"split takes the wheels of one release, not {first} and {second}",
                    hint="Run it once for each release.",
                )
    (release,) = releases.values()
    return release


def refuse_split_wheel(inventory: Inventory, folder: str) -> None:
    """A host or device wheel cannot be split again, and the new `folder` has to be new."""
    hint = "Split the wheel that it was made from."
    if is_addon(inventory.source):
        raise InputError("it was split already", hint=hint)
    # A split library that auditwheel grafted from another project is no obstacle.
    has_graft = AddonFiles(inventory.addon_files).has_grafted_joiner
    for library in inventory.libraries:
        if (library.is_detached and not has_graft) or library.is_device_library:
            raise InputError("it was split already", member=library.name, hint=hint)
    for name in inventory.source.files:
        if folder in name.split("/")[:-1]:
            raise InputError(f"device code needs {folder} for itself", member=name)


def refuse_clashes(
    sources: Sequence[WheelSource], projects: Iterable[str], extras: Collection[str]
) -> None:
    """Raise `InputError` if a new project or extra would have a name that is taken."""
    new = set(map(canonicalize_name, projects))
    for source in sources:
        fields = read_metadata(source.archive)
        if canonicalize_name(fields.get("name", "")) in new:
            raise InputError("--device-name must differ from the project's own name")
        for extra in map(canonicalize_name, fields.get("provides_extra", [])):
            if extra in extras:
                raise InputError(
                    f"it already has the extra {extra}",
                    wheel=str(source.path),
                    member=source.archive.metadata_name,
                    hint="Rename ours with --extra-prefix WORD: with gpu, sm90 becomes gpu-sm90.",
                )


def refuse_mix_with_earlier_run(
    folder: Path, new: Sequence[PackedFiles], projects: AddonProjects
) -> None:
    """Raise `InputError` unless the new wheels and those in the folder make one sound release.

    `new` ends with the hosts of this run.
    """
    written = {package.path.name: package for package in new}
    before = listed_wheels(folder.glob("*.whl"))
    kept = [wheel for wheel in before if wheel.path.name not in written]
    added = parse_email(projects.host_metadata(b"Metadata-Version: 2.1\n"))[0]
    last = ListedWheel(new[-1].path, added)
    ours = [ListedWheel(package.path, {}) for package in new]
    after = [*kept, *ours]
    for host in kept:
        if (host.project, host.version) != (last.project, last.version):
            continue
        if not host.device_requirements:
            continue
        if set(host.device_requirements) != set(last.device_requirements):
            message = f"{host.path} is from an earlier split, and requires other add-ons"
            raise InputError(message, hint=_ONE_COMMAND)
        needed = {wheel.path.name: wheel for wheel in every_install(host, before).wheels}
        if not needed:
            continue
        for wheel in every_install(host, after).wheels:
            name = wheel.path.name
            if name in written and not _can_stand_for(written[name], needed.get(name)):
                raise InputError(
                    f"{name} would take the place of an add-on that {host.path} needs, "
                    "from an earlier split",
                    hint=_ONE_COMMAND,
                )
    for host in (ListedWheel(w.path, added) for w in ours if w.project == last.project):
        for wheel in every_install(host, after).wheels:
            if wheel in kept and not is_universal(host.path):
                raise InputError(
                    f"installers would give {host.path.name} the add-on {wheel.path}, "
                    "which an earlier split left there",
                    hint=_ONE_COMMAND,
                )


def _can_stand_for(new: PackedFiles, old: ListedWheel | None) -> bool:
    """Whether a new wheel is the old one again. Empty wheels differ in nothing that matters."""
    if not old:
        return False
    return is_universal(old.path) or new.sha256() == Span.of_file(old.path).digest().hex()


def leftover_warnings(folder: Path, release: Release, stem: str) -> Iterator[str]:
    """Warn of add-ons of this version that lie in the folder, and that no host there requires."""
    ours = {*map(Path, release.upload_order), *device_wheels_in(folder)}
    version = Version(release.device_wheels[0].version)
    leftovers = [
        wheel.path.name
        for wheel in listed_wheels(folder.glob("*.whl"))
        if wheel.project.startswith(canonicalize_name(stem)) and wheel.version == version
        if wheel.path not in ours
    ]
    if leftovers:
        yield (
            f"an earlier split left add-ons in {folder} that no wheel there requires, and the "
            f"upload commands leave them out: {', '.join(leftovers)}"
        )


def sdists_of(given: Sequence[Path], name: str, version: Version) -> list[Path]:
    """The release's source distributions that lie among or beside the inputs."""
    stem = escaped(f"{name}-{version}")
    folders = {path.parent for path in given}
    beside = sorted(path for folder in folders for path in folder.glob(f"*{SDIST_ENDING}"))
    return [path for path in beside if escaped(path.name.removesuffix(SDIST_ENDING)) == stem]
