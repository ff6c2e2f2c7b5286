"""The tests of `check` for a split release: a host wheel and the add-ons that hold its GPU code.

A pack is the file in an add-on that holds the code of one library. Releases that were split with
the former --naming extras have "device libraries" instead of packs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from posixpath import basename

from packaging.utils import canonicalize_name

from wheelslim.coverage.coverage import Coverage
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.device_wheels import pack_faults, read_input, with_device_code
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.packages.folder.source import FolderSource
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.packages.wheel.releases import ListedWheel, every_install, listed_wheels, resolve
from wheelslim.packages.wheel.source import is_addon
from wheelslim.reports.check import Finding
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace

# Installers and PyPI read these fields from any one wheel, and apply them to the whole release.
_SHARED_FIELDS = ("requires_dist", "provides_extra", "requires_python")
# How the name of a pack or a device library ends: with a hash of its code, and the suffix.
_HASH_AND_SUFFIX = re.compile(r"[0-9a-f]+\.so\.\d+$")


def is_given_with_addons(host: ListedWheel, given: Sequence[ListedWheel]) -> bool:
    """Return whether any of the `given` wheels is an add-on named in the requirements of `host`."""
    projects = {canonicalize_name(wanted.name) for wanted in host.device_requirements}
    return any(wheel.project in projects for wheel in given)


def release_findings(
    wheel: ListedWheel, beside: Sequence[ListedWheel], inventory: Inventory
) -> Iterator[Finding]:
    """Yield the reasons why a wheel of a split release would fail to install or to find its code.

    `beside` lists all the wheels in the folder of `wheel`. A wheel that is not from a split has no
    findings.
    """
    siblings = [w for w in beside if (w.project, w.version) == (wheel.project, wheel.version)]
    is_split = is_addon(inventory.source) or any(w.device_requirements for w in siblings)
    if not is_split:
        return
    for field in _SHARED_FIELDS:
        differing = [w.path.name for w in siblings if _field(w, field) != _field(wheel, field)]
        if differing:
            header = field.replace("_", "-").title()
            message = (
                f"its {header} differs from that of {listed(differing, 2)}, "
                "but installers expect the same in every wheel of a release"
            )
            yield Finding("release", None, message)
    for requirement in every_install(wheel, beside).missing:
        platforms = listed(sorted({tag.platform for tag in wheel.tags}))
        message = (
            f"it requires {requirement}, but the folder that it is in "
            f"has no such wheel for {platforms}"
        )
        yield Finding("release", None, message)
    if wheel.device_requirements:
        yield from _stale_addon_findings(wheel, beside, inventory)


def _field(wheel: ListedWheel, field: str) -> object:
    """Return the value of a METADATA field. A field with many lines is a set, to ignore order."""
    if field == "requires_dist":
        return set(wheel.requirements)
    value = wheel.metadata.get(field)
    return set(value) if isinstance(value, list) else value


def _stale_addon_findings(
    host: ListedWheel, beside: Sequence[ListedWheel], inventory: Inventory
) -> Iterator[Finding]:
    """Yield a finding if the add-ons in a host wheel's folder lack a GPU code file that it needs.

    Each such file has a hash of its code in its name. So an add-on from another build has files
    with other names than the host wheel expects.
    """
    extras: list[str | None]
    if host.every_gpu_extra:
        # The host wheel has an empty stand-in for each pack, under the pack's name.
        needed = {basename(name) for name in inventory.addon_files if "/stand-ins/" in name}
        extras = [host.every_gpu_extra]
    else:
        needed = {name for library in inventory.libraries for name in library.device_libraries}
        extras = [None, *host.device_extras]
    for extra in extras:
        addons, unmet_requirements = resolve(host, extra, beside)
        files = {addon.path.name: _file_names(addon) for addon in addons}
        absent = needed.difference(*files.values())
        if absent and not unmet_requirements:
            first = min(absent)
            suspects = _holding_another_build(first, files, needed) or list(files)
            message = (
                f"it needs the file {first}, which none of its add-ons has, "
                f"so {listed(suspects)} is from another build; "
                "use the host wheel and the add-ons of a single split"
            )
            yield Finding("release", None, message)


def _holding_another_build(
    absent: str, files: Mapping[str, set[str]], needed: set[str]
) -> list[str]:
    """Return the add-ons that have another build's version of the missing file `absent`.

    `files` maps each add-on to the names of its files. A file is from another build if its name
    differs from `absent` only in the hash, and is not in `needed`.
    """
    stem = _HASH_AND_SUFFIX.sub("", absent)
    return [addon for addon in files if any(f.startswith(stem) for f in files[addon] - needed)]


def _file_names(wheel: ListedWheel) -> set[str]:
    with open_archive(wheel.path) as archive:
        return set(map(basename, archive.members))


def missing_file_findings(inventory: Inventory) -> Iterator[Finding]:
    """Yield a finding for each missing or damaged file that holds a split library's GPU code."""
    source = inventory.source
    present = {basename(name) for name in source.files}
    present.update(path.name for path in inventory.device_files)
    for library in inventory.libraries:
        if isinstance(source, FolderSource):
            yield from _unloadable_findings(library, present)
        for fault in pack_faults(library):
            yield Finding("release", library.name, fault)


def _unloadable_findings(library: Library, present: set[str]) -> Iterator[Finding]:
    """Yield a finding for each of a split library's GPU code files that is not in `present`."""
    needed = [*library.device_libraries, *(pack.name for pack in library.packs.values())]
    for name in needed:
        if name not in present:
            message = (
                f"it cannot load, because the file {name} is missing; "
                "reinstall the package that provides that file"
            )
            yield Finding("release", library.name, message)


def new_projects(
    host: ListedWheel, beside: Sequence[ListedWheel], earlier: Sequence[ListedWheel]
) -> list[str]:
    """Return the add-on projects of `host` that the `earlier` release neither had nor required."""
    known = {wheel.project for wheel in earlier}
    for wheel in earlier:
        known.update(canonicalize_name(wanted.name) for wanted in wheel.device_requirements)
    return sorted({addon.project for addon in every_install(host, beside).wheels} - known)


def gpus_by_extra(path: Path, workspace: Workspace) -> dict[str, set[Gpu]]:
    """Map each GPU extra of a host wheel, such as sm90, to the GPUs for which it is enough.

    An extra is enough for a GPU if installing all the add-ons would give that GPU code in no
    further fatbin. The result is empty if `path` is not a host wheel.
    """
    host = next(iter(listed_wheels([path])), None)
    if not host or not host.device_extras:
        return {}
    inventory = read_input(path, workspace)
    with_all = Coverage.of(with_device_code(inventory, workspace))
    gpus = [gpu for gpu in with_all.listed_gpus() if with_all.tally(gpu).targets]
    served: dict[str, set[Gpu]] = {}
    for extra in host.device_extras:
        with_extra = Coverage.of(with_device_code(inventory, workspace, extra))
        served[extra] = set()
        for gpu in gpus:
            tally = with_extra.tally(gpu)
            if tally.targets and tally.missing <= with_all.tally(gpu).missing:
                served[extra].add(gpu)
    return served


def extra_findings(old: Mapping[str, set[Gpu]], new: Mapping[str, set[Gpu]]) -> Iterator[Finding]:
    """Yield a finding for each extra that used to install all of a GPU's code, and no longer does.

    `old` and `new` are the results of `gpus_by_extra` for the two releases.
    """
    for extra, gpus in old.items():
        lost = "; ".join(map(str, sorted(gpus - new.get(extra, set()))))
        if lost and extra in new:
            yield Finding("gpu", None, f"the extra {extra} no longer serves {lost}")
        elif lost:
            yield Finding("gpu", None, f"the extra {extra} is gone; it served {lost}")
