"""Refuse wheels that are not one release, or whose metadata clashes with what is to be added."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.errors import InputError, in_wheel
from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.wheel.metadata import metadata_field, naming_faults, read_metadata
from wheelslim.packages.wheel.names import escaped, without_variant_label
from wheelslim.packages.wheel.release import DeviceProject, is_part_of, named_wheels_in
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.reports.split import Release
from wheelslim.support.wording import counted

SDIST_ENDING = ".tar.gz"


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
            version = Version(metadata_field(archive, "Version"))
            releases[canonicalize_name(project), version] = project, version
            if len(releases) > 1:
                first, second = (f"{name} {number}" for name, number in releases.values())
                raise InputError(
                    f"--naming extras takes the wheels of one release, not {first} and {second}"
                )
    (release,) = releases.values()
    return release


def refuse_split_wheel(inventory: Inventory) -> None:
    """A host or device wheel cannot be split again."""
    for library in inventory.libraries:
        if library.is_detached or library.is_device_library:
            raise InputError(
                "it was split already",
                member=library.name,
                hint="Split the wheel that it was made from.",
            )


def refuse_clashes(sources: Sequence[WheelSource], project: DeviceProject) -> None:
    """The new project and extras must not have names that are taken."""
    if canonicalize_name(project.name) == canonicalize_name(project.host_name):
        raise InputError("--device-name must differ from the project's own name")
    if project.cpu_extra in project.gpu_extras:
        hint = "Choose another with --cpu-extra NAME."
        raise InputError(f"the label {project.cpu_extra} is the extra without GPU code", hint=hint)
    for source in sources:
        for extra in map(
            canonicalize_name, read_metadata(source.archive).get("provides_extra", [])
        ):
            if extra in project.extras:
                flag = "--cpu-extra NAME" if extra == project.cpu_extra else "--variant LABEL=LIST"
                raise InputError(
                    f"it already has the extra {extra}",
                    wheel=str(source.path),
                    member=source.archive.metadata_name,
                    hint=f"Give the new one another name with {flag}.",
                )


def sdist_warnings(
    given: Sequence[Path], name: str, version: Version, required: str
) -> Iterator[str]:
    """An sdist among or beside the inputs lacks the new requirements."""
    stem = escaped(f"{name}-{version}")
    beside = {
        path for folder in {p.parent for p in given} for path in folder.glob(f"*{SDIST_ENDING}")
    }
    for path in sorted(beside):
        if path in given or escaped(path.name.removesuffix(SDIST_ENDING)) == stem:
            yield (
                f"{path.name} does not require {required}, as the wheels now do. A lock file "
                "made from its metadata installs a host that cannot load; leave the sdist out of "
                "this release"
            )


def stale_warnings(folder: Path, release: Release) -> Iterator[str]:
    """A warning if the folder holds device wheels of this release that were not written now."""
    versions = [Version(wheel.version) for wheel in release.device_wheels]
    names = {Path(path).name for path in release.upload_order}
    stale = [
        path.name
        for path, (name, version) in named_wheels_in(folder).items()
        if is_part_of(canonicalize_name(release.projects[0]), name) and path.name not in names
        if min(versions) <= version <= max(versions)
    ]
    if stale:
        wheels = counted(len(stale), "device wheel")
        yield f"do not upload {wheels} that an earlier split left in {folder}: {', '.join(stale)}"
