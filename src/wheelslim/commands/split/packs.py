"""Take apart the fatbins that leave one host wheel, and write its joiners and packs.

Each slice has a label such as sm90, which names its add-on. A pack is a file in an add-on that
holds slices from one library. A joiner is a small library that puts the fatbins together again at
load time. For each pack, the host wheel has an empty stand-in file, which is loaded if the pack is
not installed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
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

# For each label whose add-on is cut into parts: the number of each slice's part, by its digest.
_PartNumbers = Mapping[str, Mapping[bytes, int]]


class _Container(NamedTuple):
    """A finished fatbin or HIP bundle, taken apart into its header and slices."""

    separated: Separated
    labels: list[str | None]  # one for each slice; None if the slice stays in the joiner

    def slices(self) -> Iterator[tuple[str | None, bytes, Span]]:
        """Yield (label, hash, bytes) for each slice.

        The label names the slice's add-on, such as sm90. It is None if the slice goes to no add-on.
        """
        # A HIP slice has two fragments, its entry and then its code. The later one wins here.
        code = {fragment.owner: fragment for fragment in self.separated.parts}
        for number, label in enumerate(self.labels):
            if number in code:
                yield label, code[number].digest, code[number].data

    def labels_with_parts(self, part_numbers: _PartNumbers) -> list[str | None]:
        """Return the label of each slice's add-on, such as sm90.

        If the add-on is cut into parts, the label names the slice's part, such as sm90-part2.
        """
        if part_numbers.keys().isdisjoint(self.labels):
            return self.labels
        labels: list[str | None] = []
        for label, digest, _ in self.slices():
            if label and label in part_numbers:
                labels.append(part_of(label, part_numbers[label][digest]))
            else:
                labels.append(label)
        return labels


class _Pack(NamedTuple):
    """A file that holds one library's slices for one add-on, and the file's installed path."""

    label: str
    path: InstalledPath
    data: Span


class Written(NamedTuple):
    """The files that a split makes from one host wheel, both for that wheel and for add-ons."""

    members: dict[str, bytes]  # the joiners and stand-ins, which go into the host wheel itself
    packs: Mapping[str, Files]  # by label; each later part has its own, such as sm90-part2
    detachments: Mapping[str, Detach]  # for each library, the final names of its joiner and symbols


class HostCode:
    """The GPU code that leaves one host wheel, taken apart into slices."""

    def __init__(self, build: Build, labels: PackLabels, wheel: Archive, workers: Workers) -> None:
        self._build = build
        self._labels = labels
        self._wheel = wheel
        self._workers = workers
        self._codes: list[DeviceCode] = []  # one for each library of the build
        self._containers: dict[BuiltLibrary, list[_Container]] = {}
        self._zipped_sizes: dict[str, dict[bytes, int]] = {}
        for built in build.libraries:
            self._add_library(built)

    def _add_library(self, built: BuiltLibrary) -> None:
        """Assemble a library's fatbins as `repair` would, and take apart those that will move."""
        plan = built.plan
        kept = {} if plan.left_alone else plan.after.kept
        assembled = {located: assemble(plan, located, built.encoded) for located in kept}
        codecs = {s: codec for new in assembled.values() for s, codec in new.codecs.items()}
        self._codes.append(plan.after.recoded(codecs))
        if not plan.detach:
            return
        symbols = plan.detach.symbols
        leaving = [located for located in kept if located.offset in symbols]
        jobs = [(symbols[located.offset], assembled[located].pieces) for located in leaving]
        results = self._workers.map("rewrite", _separate, jobs, lambda job: 0)
        self._containers[built] = []
        for located, separated in zip(leaving, results, strict=True):
            labels = [self._labels.of_slice.get(slice_) for slice_ in kept[located]]
            self._containers[built].append(_Container(separated, labels))

    def slices_in(self, label: str) -> dict[bytes, Span]:
        """Map the hash of each slice in the add-on `label`, such as sm90, to the slice's bytes."""
        found = {}
        for container in chain.from_iterable(self._containers.values()):
            for its_label, digest, data in container.slices():
                if its_label == label:
                    found[digest] = data
        return found

    def zipped_sizes(self, label: str) -> dict[bytes, int]:
        """Map the hash of each slice in the add-on `label` to its estimated zipped size.

        The largest slice comes first.
        """
        if label not in self._zipped_sizes:
            slices = self.slices_in(label)
            sizes = self._workers.map("measure", estimate_zipped, list(slices.values()), len)
            by_digest = zip(slices, sizes, strict=True)
            self._zipped_sizes[label] = dict(sorted(by_digest, key=lambda item: -item[1]))
        return self._zipped_sizes[label]

    def write(self, projects: AddonProjects, part_counts: Mapping[str, int]) -> Written:
        """Make the new files for the host wheel and for its add-ons.

        The add-ons get packs, the files that hold the slices. The host gets joiners, the libraries
        that rebuild the fatbins at load time. It also gets an empty stand-in for each pack, to load
        if the pack is not installed. `part_counts` maps each add-on's label to its number of parts.
        """
        part_numbers = {
            label: _spread(self.zipped_sizes(label), count)
            for label, count in part_counts.items()
            if count > 1
        }
        release = _release_of(projects)
        members: dict[str, bytes] = {}
        packs: list[_Pack] = []
        detachments = {}
        for built, containers in self._containers.items():
            plan = built.plan
            assert plan.detach and plan.library.binary
            labelled = [(c.separated, c.labels_with_parts(part_numbers)) for c in containers]
            library = ":".join([release.folder, *lasting_names(plan)])
            joiner = Joiner(plan.library.binary, library, labelled, release)
            detach, data = _write_named(joiner, plan.detach)
            detachments[plan.name] = detach
            for root in dict.fromkeys(map(_scheme_root, self._build.plan.copies(plan))):
                folder = root + release.folder
                members[f"{folder}/{detach.soname}"] = data
                for label, pack in joiner.packs.items():
                    members[f"{folder}/{pack.stand_in_path}"] = joined(pack.stand_in).read()
                    path = InstalledPath.of(f"{folder}/{pack.path}", self._wheel)
                    packs.append(_Pack(label, path, joined(pack.pieces)))
        return Written(members, self._files_by_label(packs), detachments)

    def _files_by_label(self, packs: Sequence[_Pack]) -> dict[str, Files]:
        """Hash the files that hold the moved slices, and group them by add-on wheel."""
        spans = [pack.data for pack in packs]
        contents = self._workers.map("rewrite", Content.of, spans, lambda span: len(span) // 1024)
        by_label: dict[str, dict[InstalledPath, Content]] = defaultdict(dict)
        for pack, content in zip(packs, contents, strict=True):
            by_label[pack.label][pack.path] = content
        return dict(by_label)

    def coverage(self, installed: Collection[str]) -> Coverage:
        """Return what each GPU can load if only the add-ons with these labels are installed."""
        absent = {s for s, label in self._labels.of_slice.items() if label not in installed}
        codes = []
        for built, code in zip(self._build.libraries, self._codes, strict=True):
            codes.append(code.as_installed(absent) if built.plan.detach else code)
        return Coverage.of(self._build.plan.remaining.inventory, codes)

    def kept_in_joiners(self, host: str) -> Iterator[KeptInHost]:
        """Yield the report's rows for slices that go to no add-on, although their fatbin moves.

        Such slices stay in the wheel `host`, inside a joiner: the library that rebuilds fatbins at
        load time.
        """
        for built, containers in self._containers.items():
            for reason, size in _unlabelled_sizes(containers).items():
                yield KeptInHost(host, built.plan.name, size, reason)


def _separate(job: tuple[str, Sequence[Piece]]) -> Separated:
    symbol, pieces = job
    return separate(symbol, pieces)


def _release_of(projects: AddonProjects) -> ReleaseFacts:
    """Return what a host wheel needs at load time to find its add-ons and report missing ones."""
    return ReleaseFacts(
        folder=folder_of(projects.host_name),
        addon_prefix=f"{escaped(projects.stem)}_",
        cures={label: projects.reinstall_advice(label) for label in projects.labels},
        default=projects.default,
        no_addon_advice=projects.no_addon_advice,
        no_sys_path_advice=projects.no_sys_path_advice,
    )


def _write_named(joiner: Joiner, draft: Detach) -> tuple[Detach, bytes]:
    """Write a joiner, the library that rebuilds fatbins at load time. Return its names and bytes.

    The joiner is first written with the file and symbol names in `draft`. A hash of that version
    goes into the final names, so two different joiners never share a name.
    """
    detach = named_after(draft, joined(joiner.write(draft.soname)).digest())
    renamed = {draft.symbols[offset]: symbol for offset, symbol in detach.symbols.items()}
    return detach, joined(joiner.write(detach.soname, renamed)).read()


def _unlabelled_sizes(containers: Sequence[_Container]) -> dict[str, int]:
    """Map each reason why slices go to no add-on to the total size of those slices."""
    sizes: dict[str, int] = defaultdict(int)
    for separated, labels in containers:
        why_kept_whole = why_inseparable(separated.container)
        for slice_, label in zip(separated.container.slices, labels, strict=True):
            if not label and slice_.content_size:
                sizes[why_kept_whole or _why_unlabelled(slice_)] += slice_.size
    return sizes


def _why_unlabelled(slice_: Slice) -> str:
    """Return why a slice goes to no add-on, although its fatbin can be taken apart."""
    if slice_.opaque or not slice_.target:
        return f"it is not understood: {slice_.opaque}"
    return "its group of GPUs has under 1% of the device code, too little for an add-on of its own"


def _spread(sizes: Mapping[bytes, int], count: int) -> dict[bytes, int]:
    """Divide slices among `count` parts of about equal size.

    `sizes` maps each slice's hash to its size. The result maps each hash to a part number, from 1.
    """
    part_sizes = dict.fromkeys(range(1, count + 1), 0)
    parts = {}
    for digest in sorted(sizes, key=lambda digest: -sizes[digest]):
        emptiest = min(part_sizes, key=lambda part: part_sizes[part])
        parts[digest] = emptiest
        part_sizes[emptiest] += sizes[digest]
    return parts


def _scheme_root(member: str) -> str:
    """Return a member's prefix such as "demo-1.0.data/platlib/", or "" if it is not under .data."""
    top, *below = member.split("/")
    return f"{top}/{below[0]}/" if top.endswith(".data") and len(below) > 1 else ""
