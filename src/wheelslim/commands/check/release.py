"""The findings of `check` about a split release as a whole."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from packaging.utils import canonicalize_name

from wheelslim.coverage.coverage import Coverage
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.device_wheels import pack_faults, with_device_code
from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.folder.source import FolderSource
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.packages.wheel.releases import ListedWheel, every_install, resolve
from wheelslim.packages.wheel.source import is_addon
from wheelslim.reports.check import Finding
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace

# Installers and PyPI read these from any one wheel, and take them for the whole release's.
_SHARED_FIELDS = ("requires_dist", "provides_extra", "requires_python")
# The end of the name of a device library or a pack: the hash of its code, and the suffix.
_BUILD_MARK = re.compile(r"[0-9a-f]+\.so\.\d+$")


def is_whole_release(host: ListedWheel, given: Sequence[ListedWheel]) -> bool:
    """Whether a host was given together with device wheels, so that all of them should be there."""
    projects = {canonicalize_name(wanted.name) for wanted in host.device_requirements}
    return any(wheel.project in projects for wheel in given)


def release_findings(
    wheel: ListedWheel, index: Sequence[ListedWheel], inventory: Inventory
) -> Iterator[Finding]:
    """What keeps this wheel of a split release from being installed, and from loading."""
    siblings = [w for w in index if (w.project, w.version) == (wheel.project, wheel.version)]
    if not (is_addon(inventory.source) or any(w.device_requirements for w in siblings)):
        return
    for field in _SHARED_FIELDS:
        if others := [w.path.name for w in siblings if _field(w, field) != _field(wheel, field)]:
            name = field.replace("_", "-").title()
            yield Finding("release", None, f"its {name} is not that of {listed(others, 2)}")
    for requirement in every_install(wheel, index).missing:
        platforms = listed(sorted({tag.platform for tag in wheel.tags}))
        message = f"it requires {requirement}, and no wheel of that installs on {platforms}"
        yield Finding("release", None, message)
    if wheel.device_requirements:
        yield from _foreign_wheels(wheel, index, inventory)


def _field(wheel: ListedWheel, field: str) -> object:
    if field == "requires_dist":
        return set(wheel.requirements)
    value = wheel.metadata.get(field)
    return set(value) if isinstance(value, list) else value


def _foreign_wheels(
    host: ListedWheel, index: Sequence[ListedWheel], inventory: Inventory
) -> Iterator[Finding]:
    """File names hold a hash of the code, so a wheel from another build has other names."""
    if host.every_gpu_extra:
        wanted = {_base(name) for name in inventory.addon_files if "/stand-ins/" in name}
    else:
        wanted = {name for library in inventory.libraries for name in library.device_libraries}
    for extra in [host.every_gpu_extra] if host.every_gpu_extra else [None, *host.device_extras]:
        wheels, missing = resolve(host, extra, index)
        held = {wheel.path.name: _file_names(wheel) for wheel in wheels}
        if not missing and (absent := wanted.difference(*held.values())):
            # A stale wheel has a file of the same stem. Failing that, any may be the one.
            stem = _BUILD_MARK.sub("", min(absent))
            stale = [name for name in held if any(f.startswith(stem) for f in held[name] - wanted)]
            message = f"it needs {min(absent)}, so {listed(stale or [*held])} is from another build"
            yield Finding("release", None, message)


def _file_names(wheel: ListedWheel) -> set[str]:
    with open_archive(wheel.path) as archive:
        return set(map(_base, archive.members))


def _base(member: str) -> str:
    return member.rpartition("/")[2]


def missing_parts(inventory: Inventory) -> Iterator[Finding]:
    """In an environment, the libraries that cannot load, or whose packs cannot be used."""
    source = inventory.source
    present = {*map(_base, source.files), *(path.name for path in inventory.device_files)}
    for library in inventory.libraries:
        needed = [*library.device_libraries, *(pack.name for pack in library.packs.values())]
        if isinstance(source, FolderSource):
            for name in (name for name in needed if name not in present):
                message = (
                    f"it cannot load, since {name} is not installed; install its package again"
                )
                yield Finding("release", library.name, message)
        for fault in pack_faults(library):
            yield Finding("release", library.name, fault)


def new_projects(
    host: ListedWheel, index: Sequence[ListedWheel], old: Sequence[ListedWheel]
) -> list[str]:
    """The device projects of a release that the earlier release, `old`, did not have."""
    required = {canonicalize_name(r.name) for wheel in old for r in wheel.device_requirements}
    known = required | {wheel.project for wheel in old}
    return sorted({wheel.project for wheel in every_install(host, index).wheels} - known)


def gpus_by_extra(
    host: ListedWheel, inventory: Inventory, workspace: Workspace
) -> dict[str, set[Gpu]]:
    """For each extra of a host, the GPUs that it serves as fully as all the device code does."""
    whole = Coverage.of(with_device_code(inventory, workspace))
    gpus = [gpu for gpu in whole.listed_gpus() if whole.tally(gpu).targets]
    found = {}
    for extra in host.device_extras:
        part = Coverage.of(with_device_code(inventory, workspace, extra))
        tallies = ((gpu, part.tally(gpu), whole.tally(gpu)) for gpu in gpus)
        found[extra] = {
            gpu for gpu, has, most in tallies if has.targets and has.missing <= most.missing
        }
    return found


def extra_findings(old: Mapping[str, set[Gpu]], new: Mapping[str, set[Gpu]]) -> Iterator[Finding]:
    """The extras that served some GPU, and are gone or serve fewer."""
    for extra, gpus in old.items():
        if lost := "; ".join(map(str, sorted(gpus - new.get(extra, set())))):
            fate = "no longer serves" if extra in new else "is gone; it served"
            yield Finding("gpu", None, f"the extra {extra} {fate} {lost}")
