"""One wheel of a release, seen as a host: what can leave it, and what each extra gets of that."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from email.parser import BytesHeaderParser
from typing import NamedTuple

from wheelslim.commands.split.device_wheels import DeviceLibrary, Folder
from wheelslim.coverage.coverage import Coverage
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import Slice
from wheelslim.formats.elf.device_library import Exported
from wheelslim.packages.wheel.names import Tags
from wheelslim.packing.model import Package
from wheelslim.packing.rewrite import assemble, lay_out
from wheelslim.pipeline import EncodedPlan, Input
from wheelslim.plan.detaching import Detachments, name_detachment, why_it_stays
from wheelslim.plan.groups import Group
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.support.spans import total_size
from wheelslim.support.wording import counted


class Choice(NamedTuple):
    """The libraries whose containers can leave a wheel, and why the others' cannot."""

    detachments: Detachments
    reasons: Mapping[str, str]  # by member


def choose_detachments(origin: Input, whole: EncodedPlan, project: str) -> Choice:
    """Try every library that holds device code."""
    is_linux = bool(Tags.of(origin.source.path.name).linux_machine)
    detachments, reasons = {}, {}
    for library in whole.plan.libraries:
        host = library.library.host
        if not host or not library.library.containers:
            continue
        reason = why_it_stays(library) if is_linux else "only Linux wheels have device wheels"
        if not reason:
            detach = name_detachment(library, project)
            layout = lay_out(replace(library, detach=detach), whole.encoded[library])
            neighbours = _neighbours(library.names, origin.source.files)
            if not (reason := host.why_not_detachable(detach, layout.edit.used, neighbours)):
                detachments[library.name] = detach
        reasons[library.name] = reason
    return Choice(detachments, reasons)


def _neighbours(names: Iterable[str], members: Iterable[str]) -> set[str]:
    folders = set(map(posixpath.dirname, names))
    return {name for folder, name in map(posixpath.split, members) if folder in folders}


def kept_in_host(package: Package, choice: Choice) -> Iterator[tuple[str, int, str]]:
    """Each library whose device code stays for all GPUs: its name, that code's size, and why."""
    for built in package.build.libraries:
        plan = built.plan
        gone = plan.detach.symbols if plan.detach else {}
        staying = [located for located in plan.library.containers if located.offset not in gone]
        if plan.left_alone:
            size = sum(located.size for located in staying)
        else:
            size = sum(total_size(assemble(plan, at, built.encoded).pieces) for at in staying)
        if staying and plan.detach:
            reason = f"something besides a wrapper may point at {counted(len(staying), 'fatbin')}"
            yield plan.name, size, reason
        elif staying:
            yield plan.name, size, str(plan.left_alone or choice.reasons[plan.name])
    sizes: Counter[tuple[str, str]] = Counter()
    for code in package.plan.inventory.unmanaged:
        sizes[code.member, code.place] += code.size
    loose = sum(size for (_, place), size in sizes.items() if place == "file")
    if loose:
        yield "(loose code files)", loose, "the package picks among them itself"
    for (member, place), size in sizes.items():
        if place != "file":
            yield member, size, "it is no fatbin that a wrapper points at"


@dataclass(frozen=True, eq=False)
class Share:
    """What one extra keeps of the containers that left one host wheel."""

    plan: Plan
    libraries: tuple[DeviceLibrary, ...]
    coverage: Coverage  # of the host and these libraries together


def share_of(origin: Input, host: Package, selection: EncodedPlan) -> Share:
    """Take the detached containers from `selection`, and the rest as `host` has it."""
    archive = origin.source.archive
    fields = BytesHeaderParser().parsebytes(archive.read(f"{archive.dist_info}/WHEEL"))
    is_purelib = str(fields.get("Root-Is-Purelib")).strip().lower() == "true"
    chosen: dict[str, LibraryPlan] = {n: lib for lib in selection.plan.libraries for n in lib.names}
    libraries, codes = [], []
    for built in host.build.libraries:
        detach, own = built.plan.detach, chosen[built.plan.name]
        if not detach or not own.library.host:
            codes.append(built.code)
            continue
        kept, containers = dict(built.plan.after.kept), []
        codecs: dict[Slice, Codec] = dict(built.rewritten.codecs if built.rewritten else {})
        for located in own.library.containers:
            if located.region and located.offset in detach.symbols:
                new = assemble(own, located, selection.encoded[own])
                symbol, alignment = detach.symbols[located.offset], located.container.alignment
                containers.append(Exported(symbol, located.region.name, alignment, new.pieces))
                kept[located] = own.after.kept[located]
                codecs |= new.codecs
        folders = tuple(dict.fromkeys(Folder.of(name, is_purelib) for name in built.plan.names))
        libraries.append(
            DeviceLibrary(own.name, own.library.host, detach.soname, folders, tuple(containers))
        )
        codes.append(own.after.narrowed(kept).recoded(codecs))
    return Share(selection.plan, tuple(libraries), Coverage.of(host.plan.inventory, codes))


# By extra. None is the plain install, which serves every GPU.
Shares = Mapping[str | None, Share]


@dataclass(frozen=True, eq=False)
class HostWheel:
    """One wheel of the release, and what each extra installs beside it."""

    origin: Input
    package: Package
    choice: Choice
    groups: Mapping[str, Group]
    shares: Shares  # empty on a platform without device wheels
