"""The joiners of one host wheel, and the packs that they read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.binary import Detach
from wheelslim.formats.containers import Slice
from wheelslim.formats.joiner.parts import Separated, separate, why_inseparable
from wheelslim.formats.joiner.writer import Joiner, ReleaseFacts
from wheelslim.formats.zipped import estimate_zipped
from wheelslim.packages.base import Content
from wheelslim.packages.wheel.addons import AddonProjects, folder_of, part_of
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.device_wheel import Files, InstalledPath
from wheelslim.packages.wheel.names import escaped
from wheelslim.packing.model import Build, BuiltLibrary
from wheelslim.packing.rewrite import assemble
from wheelslim.plan.detaching import lasting_names, named_after
from wheelslim.plan.pack_labels import PackLabels
from wheelslim.reports.split import KeptInHost
from wheelslim.support.spans import Piece, Span, joined
from wheelslim.support.workers import Workers


class _Container(NamedTuple):
    """A container as `repair` would write it."""

    separated: Separated
    places: list[str | None]  # of its slices

    def slices(self) -> Iterator[tuple[str | None, bytes, Span]]:
        """Each slice's place, digest and bytes."""
        code = {part.owner: part for part in self.separated.parts}  # a bundle's entry comes first
        for number, place in enumerate(self.places):
            if number in code:
                yield place, code[number].digest, code[number].data


class Written(NamedTuple):
    """The files for one host wheel."""

    members: dict[str, bytes]  # its joiners and their stand-ins
    packs: Mapping[str, Files]  # by place, in which each part counts as a place
    detachments: Mapping[str, Detach]  # by member, the final names of its joiner and symbols


class HostCode:
    """The containers that leave one host wheel, taken apart."""

    def __init__(self, build: Build, places: PackLabels, wheel: Archive, workers: Workers) -> None:
        self._build, self._places, self._wheel, self._workers = build, places, wheel, workers
        self._codes: list[DeviceCode] = []
        self._containers: dict[BuiltLibrary, list[_Container]] = {}
        self._zipped = cache(self._estimate)
        for built in build.libraries:
            plan = built.plan
            kept = {} if plan.left_alone else plan.after.kept
            assembled = {located: assemble(plan, located, built.encoded) for located in kept}
            codecs = {s: codec for new in assembled.values() for s, codec in new.codecs.items()}
            self._codes.append(plan.after.recoded(codecs))
            if plan.detach:
                symbols = plan.detach.symbols
                leaving = [located for located in kept if located.offset in symbols]
                pieces = [(symbols[at.offset], assembled[at].pieces) for at in leaving]
                separated = workers.map("rewrite", _separate, pieces, lambda item: 0)
                self._containers[built] = [
                    _Container(new, [places.of_slice.get(slice_) for slice_ in kept[located]])
                    for located, new in zip(leaving, separated, strict=True)
                ]

    def slices_in(self, place: str) -> dict[bytes, Span]:
        """The distinct slices of a place, by digest."""
        containers = (c for containers in self._containers.values() for c in containers)
        return {digest: data for c in containers for at, digest, data in c.slices() if at == place}

    def zipped_sizes(self, place: str) -> dict[bytes, int]:
        """About what each slice of a place adds to a wheel, by digest, the largest first."""
        return self._zipped(place)

    def _estimate(self, place: str) -> dict[bytes, int]:
        slices = self.slices_in(place)
        sizes = self._workers.map("measure", estimate_zipped, list(slices.values()), len)
        return dict(sorted(zip(slices, sizes, strict=True), key=lambda item: -item[1]))

    def write(self, projects: AddonProjects, part_counts: Mapping[str, int]) -> Written:
        """The files, with each place cut into so many parts."""
        parts = {
            place: _spread(self.zipped_sizes(place), count)
            for place, count in part_counts.items()
            if count > 1
        }
        members: dict[str, bytes] = {}
        packs: list[tuple[str, InstalledPath, list[Piece]]] = []
        detachments = {}
        release = _release_of(projects)
        folder = release.folder
        for built, containers in self._containers.items():
            plan = built.plan
            assert plan.detach and plan.library.binary
            placed = [(c.separated, _in_parts(c, parts)) for c in containers]
            library = ":".join([folder, *lasting_names(plan)])
            joiner = Joiner(plan.library.binary, library, placed, release)
            detach, data = _write_named(joiner, plan.detach)
            detachments[plan.name] = detach
            for root in dict.fromkeys(map(_scheme_root, self._build.plan.copies(plan))):
                members[f"{root}{folder}/{detach.soname}"] = data
                for place, pack in joiner.packs.items():
                    members[f"{root}{folder}/{pack.stand_in_path}"] = joined(pack.stand_in).read()
                    path = InstalledPath.of(f"{root}{folder}/{pack.path}", self._wheel)
                    packs.append((place, path, pack.pieces))
        spans = [joined(pieces) for _, _, pieces in packs]
        contents = self._workers.map("rewrite", Content.of, spans, lambda span: len(span) // 1024)
        by_place: dict[str, dict[InstalledPath, Content]] = defaultdict(dict)
        for (place, path, _), content in zip(packs, contents, strict=True):
            by_place[place][path] = content
        return Written(members, dict(by_place), detachments)

    def coverage(self, places: Collection[str]) -> Coverage:
        """How the host serves each GPU with the add-ons of these places."""
        absent = {s for s, place in self._places.of_slice.items() if place not in places}
        codes = []
        for built, code in zip(self._build.libraries, self._codes, strict=True):
            codes.append(code.as_installed(absent) if built.plan.detach else code)
        return Coverage.of(self._build.plan.remaining.inventory, codes)

    def kept_in_joiners(self, host: str) -> Iterator[KeptInHost]:
        """The code that left its library but not the host wheel."""
        for built, containers in self._containers.items():
            sizes: dict[str, int] = defaultdict(int)
            for (_, container, _, _), places in containers:
                whole = why_inseparable(container)
                for slice_, place in zip(container.slices, places, strict=True):
                    if not place and slice_.content_size:
                        sizes[whole or _why_it_has_no_place(slice_)] += slice_.size
            yield from (KeptInHost(host, built.plan.name, sizes[why], why) for why in sizes)


def _release_of(projects: AddonProjects) -> ReleaseFacts:
    return ReleaseFacts(
        folder=folder_of(projects.host_name),
        addon_prefix=f"{escaped(projects.stem)}_",
        cures={place: projects.cure(place) for place in projects.places},
        default=projects.default,
        no_addon_advice=projects.no_addon_advice,
        no_sys_path_advice=projects.no_sys_path_advice,
    )


def _write_named(joiner: Joiner, draft: Detach) -> tuple[Detach, bytes]:
    """Return the names that a joiner takes from its own content, and its file with those names."""
    detach = named_after(draft, joined(joiner.write(draft.soname)).digest())
    renamed = {draft.symbols[offset]: symbol for offset, symbol in detach.symbols.items()}
    return detach, joined(joiner.write(detach.soname, renamed)).read()


def _why_it_has_no_place(slice_: Slice) -> str:
    if slice_.opaque or not slice_.target:
        return f"it is not understood: {slice_.opaque}"
    return "its group has under 1% of the device code, too little for a project of its own"


def _spread(sizes: Mapping[bytes, int], count: int) -> dict[bytes, int]:
    """Give each slice a part, counted from 1. The largest goes first, to the emptiest part."""
    loads = dict.fromkeys(range(1, count + 1), 0)
    parts = {}
    for digest, size in sorted(sizes.items(), key=lambda item: -item[1]):
        parts[digest] = min(loads, key=loads.__getitem__)
        loads[parts[digest]] += size
    return parts


def _separate(item: tuple[str, Sequence[Piece]]) -> Separated:
    return separate(*item)


def _in_parts(container: _Container, parts: Mapping[str, Mapping[bytes, int]]) -> list[str | None]:
    if not any(place in parts for place in container.places):
        return container.places
    return [
        part_of(place, parts[place][digest]) if place and place in parts else place
        for place, digest, _ in container.slices()
    ]


def _scheme_root(member: str) -> str:
    """The folder of the wheel whose files are installed beside this member's top-level one."""
    top, *below = member.split("/")
    return f"{top}/{below[0]}/" if top.endswith(".data") and below[1:] else ""
