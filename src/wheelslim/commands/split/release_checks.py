"""The checks that stop `split` from writing host wheels and add-ons that would install wrongly.

They look at the given wheels, at the new names, and at what is already in the output folder.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from wheelslim.packages.wheel.names import is_universal, without_variant_label
from wheelslim.packages.wheel.releases import (
    ListedWheel,
    addons_in,
    every_install,
    listed_wheels,
)
from wheelslim.packages.wheel.source import WheelSource, is_addon
from wheelslim.reports.split import Release
from wheelslim.support.spans import Span

SDIST_ENDING = ".tar.gz"
_ONE_COMMAND = "Split all the wheels of a release in one command, into an empty folder."
_SPLIT_THE_ORIGINAL = "Run split on the original wheel instead."


def release_of(sources: Sequence[WheelSource]) -> tuple[str, Version]:
    """Return the project and version of the wheels. Raise `InputError` unless they all agree."""
    releases = {}
    for source in sources:
        with in_wheel(source.path):
            _refuse_bad_file_name(source, sources)
            project = metadata_field(source.archive, "Name")
            version = _version_of(source)
            releases[canonicalize_name(project), version] = project, version
            if len(releases) > 1:
                first, second = (f"{name} {number}" for name, number in releases.values())
                raise InputError(
                    f"split takes the wheels of one release, not {first} and {second}",
                    hint="Run it once for each release.",
                )
    (release,) = releases.values()
    return release


def _refuse_bad_file_name(source: WheelSource, sources: Sequence[WheelSource]) -> None:
    """Raise `InputError` if a wheel's file name cannot be used in a split.

    The name must agree with the wheel's metadata, have no PEP 825 variant label, and differ from
    the name of every other input.
    """
    name = source.location.name
    for fault in naming_faults(source.archive):
        raise InputError(fault.message, member=fault.member)
    if without_variant_label(name) != name:
        raise InputError(
            "it is a variant wheel (PEP 825), which cannot have add-ons", hint=_SPLIT_THE_ORIGINAL
        )
    if [other.location.name for other in sources].count(name) > 1:
        raise InputError("another input has the same file name")


def _version_of(source: WheelSource) -> Version:
    """Return the version in a wheel's file name, which is the one that installers use.

    If METADATA has an equal version, return that spelling of it.
    """
    in_metadata = Version(metadata_field(source.archive, "Version"))
    # Sometimes only the file name has the local part, such as +cu130. Installers go by the name.
    in_file_name = Version(source.location.name.split("-")[1])
    return in_metadata if in_metadata == in_file_name else in_file_name


def refuse_split_wheel(inventory: Inventory, folder: str) -> None:
    """Raise `InputError` if a wheel comes from a split, or already has a folder named `folder`."""
    if is_addon(inventory.source):
        raise InputError("it was split already", hint=_SPLIT_THE_ORIGINAL)
    # A split library that auditwheel copied in from another project is no obstacle.
    has_graft = AddonFiles(inventory.addon_files).has_grafted_joiner
    for library in inventory.libraries:
        if (library.is_detached and not has_graft) or library.is_device_library:
            raise InputError("it was split already", member=library.name, hint=_SPLIT_THE_ORIGINAL)
    for name in inventory.source.files:
        if folder in name.split("/")[:-1]:
            raise InputError(
                f"it lies in a folder called {folder}, but a split needs that name for itself",
                member=name,
                hint="Rename the folder.",
            )


def refuse_clashes(
    sources: Sequence[WheelSource], projects: Iterable[str], extras: Collection[str]
) -> None:
    """Raise `InputError` if a new project or extra has a name that the wheels already use."""
    new_projects = set(map(canonicalize_name, projects))
    for source in sources:
        fields = read_metadata(source.archive)
        if canonicalize_name(fields.get("name", "")) in new_projects:
            raise InputError("--device-name must differ from the project's own name")
        for extra in map(canonicalize_name, fields.get("provides_extra", [])):
            if extra in extras:
                raise InputError(
                    f"it already has the extra {extra}, which the split would add",
                    wheel=str(source.path),
                    member=source.archive.metadata_name,
                    hint="Rename the new extras with --extra-prefix WORD: "
                    "for example, --extra-prefix gpu turns sm90 into gpu-sm90.",
                )


def refuse_mix_with_earlier_run(
    folder: Path, new: Sequence[PackedFiles], projects: AddonProjects
) -> None:
    """Raise `InputError` if the new wheels conflict with those of an earlier split in `folder`.

    They conflict if an installer would give any host wheel, old or new, add-ons from the other
    split. The caller must put a host wheel last in `new`.
    """
    written = {wheel.path.name: wheel for wheel in new}
    before = listed_wheels(folder.glob("*.whl"))
    staying = [wheel for wheel in before if wheel.path.name not in written]
    # The new wheels are not on disk yet, so they are described by what the split adds to METADATA.
    host_fields, _ = parse_email(projects.host_metadata(b"Metadata-Version: 2.1\n"))
    new_host = ListedWheel(new[-1].path, host_fields)
    new_wheels = [ListedWheel(wheel.path, {}) for wheel in new]
    after = [*staying, *new_wheels]
    for old in staying:
        is_same_release = old.project == new_host.project and old.version == new_host.version
        if not is_same_release or not old.device_requirements:
            continue
        if set(old.device_requirements) != set(new_host.device_requirements):
            message = f"{old.path} is from an earlier split, and requires other add-ons"
            raise InputError(message, hint=_ONE_COMMAND)
        _refuse_displaced_addons(old, before, after, written)
    for wheel in new_wheels:
        if wheel.project == new_host.project and not is_universal(wheel.path):
            _refuse_old_addons(ListedWheel(wheel.path, host_fields), after, staying)


def _refuse_displaced_addons(
    old_host: ListedWheel,
    before: Sequence[ListedWheel],
    after: Sequence[ListedWheel],
    written: Mapping[str, PackedFiles],
) -> None:
    """Raise `InputError` if installers would give `old_host` a new add-on in place of its own.

    `before` lists the wheels that are in the output folder now. `after` lists them as they will be
    once the new wheels, `written`, are there.
    """
    its_addons = {wheel.path.name: wheel for wheel in every_install(old_host, before).wheels}
    if not its_addons:
        return
    for wheel in every_install(old_host, after).wheels:
        name = wheel.path.name
        if name in written and not _is_equivalent(written[name], its_addons.get(name)):
            raise InputError(
                f"{name} would take the place of an add-on from an earlier split, "
                f"and {old_host.path} still needs that earlier add-on",
                hint=_ONE_COMMAND,
            )


def _refuse_old_addons(
    new_host: ListedWheel, available: Sequence[ListedWheel], old: Sequence[ListedWheel]
) -> None:
    """Raise `InputError` if an installer would pick any of the `old` wheels for a new host."""
    for wheel in every_install(new_host, available).wheels:
        if wheel in old:
            raise InputError(
                f"installers would give {new_host.path.name} the add-on {wheel.path}, "
                "which an earlier split left in the output folder",
                hint=_ONE_COMMAND,
            )


def _is_equivalent(new: PackedFiles, old: ListedWheel | None) -> bool:
    """Return whether `new` may replace the add-on wheel `old`.

    It may if the two are identical, or if `old` is an empty add-on. It may not if `old` is None.
    """
    if not old:
        return False
    return is_universal(old.path) or new.sha256() == Span.of_file(old.path).digest().hex()


def leftover_warnings(folder: Path, release: Release, stem: str) -> Iterator[str]:
    """Yield a warning if `folder` has unused add-ons of this release's version.

    An add-on is unused if no host wheel in `folder` requires it. `stem` is the common start of the
    add-on projects' names, such as demo-device.
    """
    in_use = {*map(Path, release.upload_order), *addons_in(folder)}
    version = Version(release.device_wheels[0].version)
    leftovers = []
    for wheel in listed_wheels(folder.glob("*.whl")):
        is_of_project = wheel.project.startswith(canonicalize_name(stem))
        if is_of_project and wheel.version == version and wheel.path not in in_use:
            leftovers.append(wheel.path.name)
    if leftovers:
        yield (
            f"an earlier split left add-ons in {folder} that no wheel there requires. The "
            f"upload commands skip these add-ons: {', '.join(leftovers)}"
        )
