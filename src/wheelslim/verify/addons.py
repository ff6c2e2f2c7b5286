"""Check each way to install a host wheel: with all of its add-ons, with some, and with none.

A GPU must load the same code whether only its own add-ons are installed, or all of them.

A pack is a file in an add-on that holds GPU code. A joiner is a small library in the host wheel,
which assembles a library's fatbins from the installed packs when it is loaded. A stand-in is a file
in the host wheel that the dynamic linker finds in place of a pack that is not installed.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Sequence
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
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import Workspace
from wheelslim.verify import gpus
from wheelslim.verify.device_wheels import AddonIndex
from wheelslim.verify.groups import gpu_of_label
from wheelslim.verify.host_wheels import Additions, HostLibrary
from wheelslim.verify.judges.joiner import run_joiner
from wheelslim.verify.libraries import STAGE
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.joiner import check_mark, read_joiner
from wheelslim.verify.read.library import Layout, Site, follow
from wheelslim.verify.request import Architecture, LibraryRequest, architectures
from wheelslim.verify.same.definitions import definitions
from wheelslim.verify.same.gpu_coverage import GpuCoverage, missing_code_error

_Files = Mapping[str, Span]  # the content of installed files, by path
_DRIVER_NODES = {"/dev/nvidiactl", "/dev/dxg", "/dev/kfd"}  # NVIDIA's, WSL's and AMD's


class _PartialInstall(NamedTuple):
    """An install that lacks some add-ons: its files, and the GPUs that it must still support."""

    files: _Files
    arch: Sequence[Architecture]


class _JoinerRun(NamedTuple):
    """A joiner (the library that loads add-ons), and the installed files for one test run."""

    joiner: str
    files: _Files

    def memory(self) -> int:
        return len(self.files[self.joiner])


class AddonInstalls:
    """Lists and checks the files that get installed with each extra of a host wheel.

    `host_files` are the host wheel's own files for loading add-ons, keyed by installed path.
    """

    def __init__(
        self,
        file_name: str,
        added: Additions,
        host_files: _Files,
        index: AddonIndex,
        split: SplitOptions,
    ) -> None:
        self._host_files = host_files
        self._split = split
        self._extras = added.extras
        self._requirements = [Requirement(line) for line in added.requirements]
        self._prefix = f"{canonicalize_name(split.extra_prefix)}-" if split.extra_prefix else ""
        all_gpus = f"{self._prefix}all-gpus"
        if all_gpus not in added.extras:
            raise VerificationError(f"the host wheel lacks the extra {all_gpus}")
        addon_files = index.installs(file_name, added, needs_code=bool(host_files))
        if clash := host_files.keys() & addon_files[all_gpus].keys():
            raise VerificationError(f"the host wheel and an add-on would both install {min(clash)}")
        # The installed files for each extra. The key None is an install without any extra.
        self._installs = {extra: {**host_files, **files} for extra, files in addon_files.items()}
        self.all_files = self._installs.pop(all_gpus)
        self._check_options()

    def _check_options(self) -> None:
        """Check that the host wheel's extras and requirements match --variant and --default-gpus.

        Each --variant needs an extra. Without --default-gpus, a plain install must get every
        add-on. With --default-gpus none, a plain install must get no add-on.
        """
        for label, _ in self._split.variants:
            if self._prefix + canonicalize_name(label) not in self._extras:
                raise VerificationError(f"the host wheel lacks an extra for --variant {label}")
        default_gpus = self._split.default_gpus
        if default_gpus is None and self._installs[None] != self.all_files:
            raise VerificationError(
                "a plain install, without extras, should include every add-on, but does not"
            )
        if default_gpus == () and self._installs[None] != self._host_files:
            raise VerificationError(
                "with --default-gpus none, a plain install (without extras) "
                "should include no add-on, but it includes some"
            )

    def check(self, hosts: Sequence[tuple[HostLibrary, Layout]], workspace: Workspace) -> set[str]:
        """Check that each extra gives its GPUs the same code as installing every add-on does.

        Also run the joiners, which load the add-ons. Return the reasons, if any, why a joiner
        could not be run on this machine.
        """
        workers = workspace.workers
        installs = self._partial_installs()
        check_library = partial(self._check_library, installs=installs)
        workers.map(STAGE, check_library, hosts, _fatbin_count, picklable=True)
        runs = self._distinct_runs(hosts, installs, workers)
        loaded = {path for run in runs for path in run.files}
        if unused := self.all_files.keys() - loaded:
            message = "this file would be installed, but no library would load it"
            raise VerificationError(message, member=min(unused))
        joiners = sorted({run.joiner for run in runs})
        workers.map(STAGE, self._check_joiner_settings, joiners, lambda path: 0, picklable=True)
        pack_paths = sorted(self.all_files.keys() - self._host_files.keys())
        packs = [(path, self.all_files[path]) for path in pack_paths]
        workers.map(STAGE, check_mark, packs, _pack_weight)
        try_joiner = partial(_try_joiner, scratch=workspace.scratch)
        reasons = workers.map(STAGE, try_joiner, runs, _JoinerRun.memory, picklable=True)
        return {reason for reason in reasons if reason}

    def _partial_installs(self) -> list[_PartialInstall]:
        """Return each distinct install that lacks some add-ons, including the one with none."""
        arch_by_paths: dict[frozenset[str], list[Architecture]] = {frozenset(self._host_files): []}
        for extra, files in self._installs.items():
            arch_by_paths.setdefault(frozenset(files), []).extend(self._gpus_of(extra))
        arch_by_paths.pop(frozenset(self.all_files), None)
        return [
            _PartialInstall({path: self.all_files[path] for path in paths}, arch)
            for paths, arch in arch_by_paths.items()
        ]

    def _gpus_of(self, extra: str | None) -> list[Architecture]:
        """Return the GPUs that an install with this extra must support. None means no extra.

        Every install must support the GPUs in --default-gpus. An extra such as sm90 adds that GPU,
        and the extra of a --variant adds the GPUs of that variant.
        """
        found = list(architectures(self._split.default_gpus or ()))
        if extra is None:
            return found
        name = extra.removeprefix(self._prefix)
        variants = [
            arch for label, arch in self._split.variants if canonicalize_name(label) == name
        ]
        for arch in variants:
            found += architectures(arch)
        if item := gpu_of_label(name):
            found.append(item)
        elif not variants:
            raise VerificationError(f"the added extra {extra} names neither a GPU nor a --variant")
        return found

    def _distinct_runs(
        self,
        hosts: Sequence[tuple[HostLibrary, Layout]],
        installs: Sequence[_PartialInstall],
        workers: Workers,
    ) -> list[_JoinerRun]:
        """Return the test runs needed for the joiners, the libraries that load the add-ons.

        If a joiner would load the same files in several installs, it is run only once for them.
        """
        sonames = {host.joiner for host, _ in hosts}
        joiners = [path for path in self._host_files if posixpath.basename(path) in sonames]
        file_sets = [self.all_files, *(install.files for install in installs)]
        runs = [_JoinerRun(joiner, files) for joiner in joiners for files in file_sets]
        runs = workers.map(STAGE, _with_loaded_files, runs, _JoinerRun.memory, picklable=True)
        return list({frozenset(run.files): run for run in runs}.values())

    def _check_joiner_settings(self, joiner: str) -> None:
        """Check that `joiner`, a library that loads add-ons, agrees with the host's METADATA.

        The joiner must have the right name and install command for each add-on, and must know which
        add-ons a plain install gets. It must also list the /dev files of the GPU drivers.
        """

        def error(problem: str) -> VerificationError:
            return VerificationError(f"the library that loads the add-ons {problem}", member=joiner)

        joined = read_joiner(joiner, self.all_files)
        known = joined.knowledge
        pins = {canonicalize_name(r.name): f"{r.name}{r.specifier}" for r in self._requirements}
        projects = {group: canonicalize_name(known.addon_prefix + group) for group in known.groups}
        is_escaped = re.fullmatch(r"[a-z0-9_]+", known.addon_prefix)
        if not is_escaped or set(projects.values()) != pins.keys():
            raise error("would look for the add-ons under the wrong names")
        for group, command in known.cures.items():
            if f'"{pins[projects[group]]}"' not in command:
                raise error(f"would print the wrong command to install the add-on for {group}")
        default_install = self._installs[None]
        default_packs = {posixpath.basename(p) for p in joined.packs if p in default_install}
        if known.default_packs != default_packs:
            raise error("disagrees with METADATA on the add-ons of a plain install, without extras")
        if not _DRIVER_NODES.issubset(known.gpu_nodes):
            raise error("would not detect every GPU, because its list of /dev files is incomplete")

    def _check_library(
        self, library: tuple[HostLibrary, Layout], installs: Sequence[_PartialInstall]
    ) -> None:
        """Check that each partial install gives its GPUs the same slices as the full install."""
        host, layout = library
        is_arm = bool(layout.is_arm)
        full = follow(layout, host.new, host.containers(self.all_files))
        full_sites = {site: replace(site, container=container) for site, container in full.items()}
        with in_member(host.member):
            self._check_every_gpu_has_an_extra(list(full_sites.values()), is_arm)
            for files, arch in installs:
                present = follow(layout, host.new, host.containers(files))
                kept = {
                    full_sites[site]: _matching_slices(full[site], container)
                    for site, container in present.items()
                }
                coverage = GpuCoverage(layout, kept, _request_for(arch, is_arm), is_arm)
                # Here a GPU must load the very same slice, so even an equivalent cubin is an error.
                for substitution, gpu in coverage.check_removed_slices().items():
                    raise missing_code_error(gpu, substitution.site, substitution.removed)

    def _check_every_gpu_has_an_extra(self, sites: Sequence[Site], is_arm: bool) -> None:
        """Check that each GPU with code in these fatbins has an extra, such as sm90."""
        containers = [site.container for site in sites if site.role != "object"]
        targets = {s.target for container in containers for s in container.slices if s.target}
        for gpu in (*gpus.all_gpus(NVIDIA, targets, is_arm), *gpus.all_gpus(AMD, targets, is_arm)):
            label = f"gfx{gpu.number:x}" if gpu.vendor == AMD else f"sm{gpu.number}"
            extra = self._prefix + label
            if not gpu.is_known_product or extra in self._extras:
                continue
            if any(_has_code_for(container, gpu) for container in containers):
                raise VerificationError(
                    f"{gpu} can run this library, but the host wheel has no extra {extra} "
                    "to install that GPU's code"
                )


def _fatbin_count(library: tuple[HostLibrary, Layout]) -> int:
    _, layout = library
    return len(layout.sites)


def _pack_weight(pack: tuple[str, Span]) -> int:
    _, data = pack
    return len(data) // 1024


def _request_for(arch: Sequence[Architecture], is_arm: bool) -> LibraryRequest:
    """Return a request to keep the code that the GPUs in `arch` load, and no other code."""
    # An extra may be for a Jetson, which only the release's Arm wheel has to support.
    possible = [item for item in arch if is_arm or not _is_jetson(item)]
    items = tuple(item._replace(real=True, ptx=False) for item in possible)
    return LibraryRequest(arch=items, is_subset=True)


def _is_jetson(item: Architecture) -> bool:
    chip = CAPABILITIES.get(item.number) if item.vendor == NVIDIA else None
    return bool(chip and chip.is_integrated)


def _has_code_for(container: Container, gpu: gpus.Gpu) -> bool:
    """Return whether `gpu` loads a slice of this fatbin that is not known to be empty."""
    slices = container.slices
    offer = tuple(slice_.target if slice_.understood else None for slice_ in slices)
    return any(not definitions(slices[position]).is_empty for position in gpus.picks(offer, gpu))


def _with_loaded_files(run: _JoinerRun) -> _JoinerRun:
    """Return `run` with only the files that its joiner loads, so that duplicate runs are equal."""
    joined = read_joiner(run.joiner, run.files)
    paths = (run.joiner, *joined.packs, *joined.stand_ins)
    return _JoinerRun(run.joiner, {path: run.files[path] for path in paths})


def _try_joiner(run: _JoinerRun, scratch: Scratch) -> str:
    """Run a joiner, the library that loads add-ons, and check the fatbins that it assembles.

    Return "" if the joiner ran, or else the reason why this machine cannot run it.
    """
    result = run_joiner(run.joiner, run.files, scratch.folder)
    if result.why_not:
        return result.why_not
    for symbol, container in read_joiner(run.joiner, run.files).containers.items():
        if result.digests.get(symbol) != container.data.digest().hex():
            raise VerificationError(
                "in a test run, the library that loads the add-ons "
                f"assembled the wrong bytes for the fatbin {symbol}",
                member=run.joiner,
            )
    return ""


def _matching_slices(full: Container, subset: Container) -> set[Slice]:
    """Return the slices of the fatbin `full` that the fatbin `subset` also has.

    Raise unless `subset` holds only slices of `full`, in order and byte for byte. Also raise if
    `subset` lacks a slice of `full` in a format that wheelslim does not understand.
    """
    found = set()
    remaining = iter(full.slices)
    if subset.form == full.form:
        for slice_ in subset.slices:
            match = next((other for other in remaining if _is_identical(other, slice_)), None)
            found.add(match or slice_)
    lacks_unknown_slice = any(not s.understood and s not in found for s in full.slices)
    if lacks_unknown_slice or not found <= set(full.slices):
        raise VerificationError(
            "a fatbin holds different code when only some add-ons are installed "
            "than when all of them are"
        )
    return found


def _is_identical(one: Slice, other: Slice) -> bool:
    return one.identity == other.identity and one.stored.equals(other.stored)
