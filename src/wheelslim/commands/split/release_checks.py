"""Refuse wheels that are not one release, or whose metadata clashes with what is to be added."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.errors import InputError, in_wheel
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.joining import AddonFiles
from wheelslim.packages.base import Package
from wheelslim.packages.wheel.metadata import metadata_field, naming_faults, read_metadata
from wheelslim.packages.wheel.names import escaped, without_variant_label
from wheelslim.packages.wheel.releases import ListedWheel, every_install, listed_wheels
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.reports.split import Release
from wheelslim.support.spans import Span
from wheelslim.support.wording import counted, listed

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
    if inventory.source.is_device_wheel:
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


def refuse_harm_to_earlier_run(folder: Path, new: Sequence[Package]) -> None:
    """The hosts that an earlier split left in the folder have to get what they got before.

    `new` ends with the hosts of this run.
    """
    written = {package.path.name: package for package in new}
    before = listed_wheels(folder.glob("*.whl"))
    kept = [wheel for wheel in before if wheel.path.name not in written]
    after = [*kept, *(ListedWheel(package.path, {}) for package in new)]
    for host in _other_hosts(kept, after[-1]):
        needed = every_install(host, before).wheels
        names = {wheel.path.name for wheel in needed}
        replaced = [
            wheel.path.name
            for wheel in needed
            if wheel.path.name in written
            if written[wheel.path.name].sha256() != Span.of_file(wheel.path).digest().hex()
        ]
        rivals = [
            w.path.name for w in every_install(host, after).wheels if w.path.name not in names
        ]
        if needed and (replaced or rivals):
            raise InputError(
                f"{(replaced or rivals)[0]} would take the place of a device wheel that "
                f"{host.path} needs, from an earlier split",
                hint="Split all the wheels of a release in one command, into an empty folder.",
            )


def _other_hosts(wheels: Sequence[ListedWheel], like: ListedWheel) -> list[ListedWheel]:
    release = like.project, like.version
    return [w for w in wheels if (w.project, w.version) == release and w.device_requirements]


def folder_warnings(folder: Path, release: Release, stem: str) -> Iterator[str]:
    """Warnings about the wheels of this release that lie in the folder and were not written now."""
    written = {Path(path).name for path in release.upload_order}
    others = [w for w in listed_wheels(folder.glob("*.whl")) if w.path.name not in written]
    hosts = _other_hosts(others, ListedWheel(Path(release.upload_order[-1])))
    if hosts:
        yield (
            f"{listed([host.path.name for host in hosts])} came from an earlier split. All wheels "
            f"of a release need the same requirements: run wheelslim check {folder}"
        )
    version = Version(release.device_wheels[0].version)
    stale = [
        wheel.path.name
        for wheel in others
        if wheel.project.startswith(canonicalize_name(stem)) and wheel.version == version
    ]
    if stale and not hosts:
        wheels = counted(len(stale), "device wheel")
        yield f"do not upload {wheels} that an earlier split left in {folder}: {', '.join(stale)}"


def sdist_warnings(given: Sequence[Path], name: str, version: Version) -> Iterator[str]:
    """An sdist among or beside the inputs lacks the new requirements."""
    stem = escaped(f"{name}-{version}")
    beside = {
        path for folder in {p.parent for p in given} for path in folder.glob(f"*{SDIST_ENDING}")
    }
    for path in sorted(beside):
        if path in given or escaped(path.name.removesuffix(SDIST_ENDING)) == stem:
            yield (
                f"{path.name} does not require the device wheels, as the wheels now do. Upload it "
                "last: a lock file that is made while it is the only file lacks them"
            )
