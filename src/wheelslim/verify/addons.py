"""Prove each way to install a host with some of its add-ons, against the install with all."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelslim.errors import VerificationError, in_member
from wheelslim.gpus.table import AMD, CAPABILITIES, NVIDIA
from wheelslim.options.model import SplitOptions
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify import gpus
from wheelslim.verify.device_wheels import AddonIndex
from wheelslim.verify.groups import gpu_of_label
from wheelslim.verify.host_wheels import Additions, Host
from wheelslim.verify.judges.joiner import run_joiner
from wheelslim.verify.libraries import STAGE
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.joiner import check_mark, read_joiner
from wheelslim.verify.read.library import Layout, Site, follow
from wheelslim.verify.request import Architecture, LibraryRequest, architectures
from wheelslim.verify.same.content import definitions
from wheelslim.verify.same.service import Service, not_loaded

Installed = Mapping[str, Span]
_DRIVER_NODES = {"/dev/nvidiactl", "/dev/dxg", "/dev/kfd"}  # NVIDIA's, WSL's and AMD's


class AddonInstalls:
    """The ways to install one host wheel. `members` are its joiners and stand-ins, by path."""

    def __init__(
        self,
        file_name: str,
        added: Additions,
        members: Installed,
        index: AddonIndex,
        split: SplitOptions,
    ) -> None:
        self._members, self._split, self._extras = members, split, added.extras
        self._requirements = list(map(Requirement, added.requirements))
        self._prefix = f"{canonicalize_name(split.extra_prefix)}-" if split.extra_prefix else ""
        every = f"{self._prefix}all-gpus"
        if every not in added.extras:
            raise VerificationError(f"it lacks the extra {every}")
        brought = index.installs(file_name, added, needs_code=bool(members))
        if members.keys() & brought[every].keys():
            raise VerificationError("a host and an add-on would install the same file")
        self._installs = {extra: {**members, **files} for extra, files in brought.items()}
        self.whole = self._installs.pop(every)
        for label, _ in split.variants:
            if self._prefix + canonicalize_name(label) not in added.extras:
                raise VerificationError(f"it lacks an extra for the variant {label}")
        if split.default_gpus is None and self._installs[None] != self.whole:
            raise VerificationError("a plain install does not bring every add-on")
        if split.default_gpus == () and self._installs[None] != members:
            raise VerificationError("a plain install brings add-ons")

    def check(self, hosts: Sequence[tuple[Host, Layout]], workspace: Workspace) -> set[str]:
        """Raise unless each install serves its GPUs as `whole` does.

        Returns the reasons for which joiners could not be run here.
        """
        promised: dict[frozenset[str], list[Architecture]] = {frozenset(self._members): []}
        for extra, files in self._installs.items():
            promised.setdefault(frozenset(files), []).extend(self._gpus_of(extra))
        promised.pop(frozenset(self.whole), None)
        subsets = [
            ({path: self.whole[path] for path in paths}, arch) for paths, arch in promised.items()
        ]
        check, workers = partial(self._check_host, subsets=subsets), workspace.workers
        workers.map(STAGE, check, hosts, lambda pair: len(pair[1].sites), picklable=True)
        sonames = {host.device_library for host, _ in hosts}
        every = [
            _Run(path, files)
            for path in self._members
            if path.rpartition("/")[2] in sonames
            for files in (self.whole, *(files for files, _ in subsets))
        ]
        loaded = workers.map(STAGE, _with_loaded_files, every, _Run.memory, picklable=True)
        runs = list({frozenset(run.files): run for run in loaded}.values())
        for path in sorted(self.whole.keys() - {path for run in runs for path in run.files}):
            raise VerificationError("no library would load it", member=path)
        joiners = sorted({run.joiner for run in runs})
        workers.map(STAGE, self._check_knowledge, joiners, lambda path: 0, picklable=True)
        packs = [(path, self.whole[path]) for path in self.whole.keys() - self._members.keys()]
        workers.map(STAGE, check_mark, sorted(packs), lambda pack: len(pack[1]) // 1024)
        judge = partial(_run, scratch=workspace.scratch)
        return set(workers.map(STAGE, judge, runs, _Run.memory, picklable=True)) - {""}

    def _check_knowledge(self, joiner: str) -> None:
        """Raise unless what a joiner believes of the add-ons is what the host's METADATA says."""
        joined = read_joiner(joiner, self.whole)
        known = joined.knowledge
        pins = {canonicalize_name(r.name): f"{r.name}{r.specifier}" for r in self._requirements}
        projects = {group: canonicalize_name(known.addon_prefix + group) for group in known.groups}
        is_escaped = re.fullmatch(r"[a-z0-9_]+", known.addon_prefix)
        if not is_escaped or set(projects.values()) != pins.keys():
            raise VerificationError("it would seek add-ons by the wrong names", member=joiner)
        for group, cure in known.cures.items():
            if f'"{pins[projects[group]]}"' not in cure:
                raise VerificationError(f"it gives the wrong command for {group}", member=joiner)
        plain = {posixpath.basename(path) for path in joined.packs if path in self._installs[None]}
        if known.default_packs != plain:
            raise VerificationError("it is wrong about what a plain install brings", member=joiner)
        if not _DRIVER_NODES.issubset(known.gpu_nodes):
            raise VerificationError("it would not notice every GPU", member=joiner)

    def _gpus_of(self, extra: str | None) -> Iterator[Architecture]:
        """What an extra promises is told by its name, or by the --variant of that name."""
        yield from architectures(self._split.default_gpus or ())
        if extra is None:
            return
        name = extra.removeprefix(self._prefix)
        labelled = [
            arch for label, arch in self._split.variants if canonicalize_name(label) == name
        ]
        yield from (item for arch in labelled for item in architectures(arch))
        if item := gpu_of_label(name):
            yield item
        elif not labelled:
            raise VerificationError(f"nobody asked for the extra {extra}")

    def _check_host(
        self, pair: tuple[Host, Layout], subsets: Sequence[tuple[Installed, Sequence[Architecture]]]
    ) -> None:
        host, layout = pair
        whole = follow(layout, host.new, host.containers(self.whole))
        sites = {site: replace(site, container=container) for site, container in whole.items()}
        with in_member(host.member):
            self._check_every_gpu_has_an_extra(list(sites.values()), bool(layout.is_arm))
            for files, arch in subsets:
                present = follow(layout, host.new, host.containers(files))
                kept = {sites[site]: _matched(whole[site], new) for site, new in present.items()}
                # An extra may be for a Jetson, which only the release's Arm wheel has to serve.
                possible = (item for item in arch if layout.is_arm or not _is_jetson(item))
                items = tuple(item._replace(real=True, ptx=False) for item in possible)
                request = LibraryRequest(arch=items, is_subset=True)
                # With some add-ons, a GPU loads the very slice that it loads with all: no twin.
                for fallback, gpu in (
                    Service(layout, kept, request, bool(layout.is_arm)).check().items()
                ):
                    raise not_loaded(gpu, fallback.site, fallback.gone)

    def _check_every_gpu_has_an_extra(self, sites: Sequence[Site], is_arm: bool) -> None:
        containers = [site.container for site in sites if site.role != "object"]
        targets = {s.target for container in containers for s in container.slices if s.target}
        for gpu in (*gpus.all_gpus(NVIDIA, targets, is_arm), *gpus.all_gpus(AMD, targets, is_arm)):
            name = f"gfx{gpu.number:x}" if gpu.vendor == AMD else f"sm{gpu.number}"
            is_made = gpu.vendor == AMD or (gpu.number in CAPABILITIES and not gpu.is_conjectured)
            for container in (
                containers if is_made and self._prefix + name not in self._extras else ()
            ):
                offer = tuple(s.target if s.understood else None for s in container.slices)
                if not all(
                    definitions(container.slices[n]).is_empty for n in gpus.picks(offer, gpu)
                ):
                    raise VerificationError(f"{gpu} runs it, but has no extra")


def _is_jetson(item: Architecture) -> bool:
    chip = CAPABILITIES.get(item.number) if item.vendor == NVIDIA else None
    return bool(chip and chip.is_integrated)


class _Run(NamedTuple):
    """A joiner, and the files that are installed with it."""

    joiner: str
    files: Installed

    def memory(self) -> int:
        return len(self.files[self.joiner])


def _with_loaded_files(run: _Run) -> _Run:
    """The same run with only the files that the joiner loads, so that equal runs show."""
    joined = read_joiner(*run)
    paths = (run.joiner, *joined.packs, *joined.stand_ins)
    return _Run(run.joiner, {path: run.files[path] for path in paths})


def _run(run: _Run, scratch: Scratch) -> str:
    """Raise unless the joiner really lays out what its tables say. Says why if it cannot be run."""
    ran = run_joiner(*run, scratch.folder)
    for symbol, container in () if ran.why_not else read_joiner(*run).containers.items():
        if ran.digests.get(symbol) != container.data.digest().hex():
            raise VerificationError(f"it lays out other bytes for {symbol}", member=run.joiner)
    return ran.why_not


def _matched(whole: Container, part: Container) -> set[Slice]:
    """The slices of `whole` that `part` consists of, in order and byte for byte."""
    found, remaining = set(), iter(whole.slices)
    for slice_ in part.slices if part.form == whole.form else ():
        alike = (
            s for s in remaining if s.identity == slice_.identity and s.stored.equals(slice_.stored)
        )
        found.add(next(alike, slice_))
    if not found <= set(whole.slices) or any(
        not s.understood and s not in found for s in whole.slices
    ):
        raise VerificationError("with some add-ons, a fatbin is no part of what it is with all")
    return found
