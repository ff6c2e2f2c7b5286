"""Check that every GPU still loads the same code from a library, unless the user dropped that GPU.

A slice is the code for one target, such as sm_90, in a fatbin or HIP bundle. Two cubins are twins
if they have the same compute capability and the same code, as sm_120 and sm_120a often do.

With relocatable device code (-rdc), "object" fatbins hold the unlinked code, and a "link" fatbin
holds the result of linking them. If the link fatbin has no code for a GPU, the driver links the
object fatbins again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.verify import gpus
from wheelslim.verify.gpus import Gpu, Offer, Target
from wheelslim.verify.read.containers import Slice
from wheelslim.verify.read.library import Layout, Role, Site
from wheelslim.verify.request import Architecture, LibraryRequest
from wheelslim.verify.same.definitions import Definitions

_LONGEST_KERNEL_NAME = 200  # in an error message


class Switch(NamedTuple):
    """A GPU that loads different slices from a fatbin after the edit than it did before."""

    gpu: Gpu
    before: tuple[Slice, ...]
    after: tuple[Slice, ...]  # empty if the GPU now loads nothing


def check_switch(switch: Switch, defined: Mapping[Slice, Definitions]) -> None:
    """Check that a GPU which now loads different slices still gets every kernel that it had."""
    gpu, before, after = switch
    if not after and not all(defined[slice_].is_empty for slice_ in before):
        raise VerificationError(
            f"{gpu} would not load any code from a fatbin that had code for that GPU in the input"
        )
    if any(not slice_.understood and slice_ not in before for slice_ in after):
        raise VerificationError(f"{gpu} would now load GPU code whose format is not understood")
    lost: set[bytes] = set()
    for slice_ in before:
        lost.update(defined[slice_].kernels or ())
    for slice_ in after:
        kernels = defined[slice_].kernels
        if kernels is None:
            return  # its kernels cannot be listed, so there is nothing to compare
        lost -= kernels
    if lost:
        name = min(lost)[:_LONGEST_KERNEL_NAME].decode("ascii", "replace")
        raise VerificationError(f"{gpu} would lose the kernel {name}")


class Substitution(NamedTuple):
    """A removed cubin, paired with the cubin that a GPU now loads instead."""

    site: Site
    removed: Slice
    substitute: Slice


class _SliceState(NamedTuple):
    """The target of an input slice, and whether the output kept the slice."""

    target: Target | None
    understood: bool
    kept: bool


@dataclass(frozen=True, eq=False)
class _Group:
    """Fatbins that had the same targets and lost the same slices, so one check covers them all."""

    role: Role
    stray: bool  # the fatbins lie outside the usual sections for GPU code
    states: tuple[_SliceState, ...]
    sites: list[Site]

    def offer(self, include: Callable[[_SliceState], bool]) -> Offer:
        """Return the target of each slice, with None for the slices that `include` rejects."""
        return tuple(state.target if include(state) else None for state in self.states)


# For each group, the targets that a GPU can choose from.
_Offers = Mapping[_Group, Offer]
# The positions of the slices that a GPU loads, by the group that holds them.
_Loaded = Mapping[_Group, frozenset[int]]


class GpuCoverage:
    """Compares the slices that each GPU loads from one library before and after its edit.

    `kept` gives the input slices that the output still has, for each fatbin or HIP bundle.
    """

    def __init__(
        self,
        layout: Layout,
        kept: Mapping[Site, Collection[Slice]],
        request: LibraryRequest,
        is_arm: bool,
    ) -> None:
        self._groups = _group_sites(kept)
        self._links = [group for group in self._groups if group.role == "link"]
        self._objects = [group for group in self._groups if group.role == "object"]
        self._is_linked_elsewhere = layout.is_linked_elsewhere
        self._is_linked = layout.image.is_linked
        self._request = request
        # Of these vendors, only the GPUs in --arch must keep their code.
        self._restricted_vendors = {item.vendor for item in request.arch}
        if request.is_subset:
            self._restricted_vendors = {NVIDIA, AMD}
        self._kept_gpus = self._list_kept_gpus(is_arm)

    def _list_kept_gpus(self, is_arm: bool) -> list[Gpu]:
        """Return the GPUs that must keep their code.

        Those are the GPUs in --arch. If --arch names no GPU of a vendor, all of that vendor's GPUs
        are added, unless the request has `is_subset` set.
        """
        kept_gpus: list[Gpu] = []
        for item in self._request.arch:
            if item.real:
                kept_gpus += gpus.gpus_meant_by(item)
        targets: set[Target] = set()
        for group in self._groups:
            targets.update(state.target for state in group.states if state.target)
        for vendor in sorted({target.vendor for target in targets} - self._restricted_vendors):
            kept_gpus += gpus.all_gpus(vendor, targets, is_arm)
        return kept_gpus

    def check_removed_slices(self) -> dict[Substitution, Gpu]:
        """Check that each kept GPU still has its slices, except those that --drop-arch removes.

        A cubin may also be removed if the GPU then loads an equivalent cubin. Return each such pair
        of cubins, with one affected GPU. The caller must check that the two are equivalent.
        """
        offers = self._offers(self._was_to_stay_available)
        substitutions: dict[Substitution, Gpu] = {}
        for gpu in self._kept_gpus:
            for substitution in self._substitutions_for(gpu, offers):
                substitutions.setdefault(substitution, gpu)
        for architecture in self._request.arch:
            if architecture.ptx:
                _check_requested_ptx(architecture, offers)
        substituted = {each.removed for each in substitutions if not each.site.stray}
        for group, offer in offers.items():
            self._check_unused_slices(group, offer, substituted)
        return substitutions

    def _was_to_stay_available(self, state: _SliceState) -> bool:
        """Return whether GPUs may rely on a slice.

        They may not if its format is unknown, or if it was removed as --drop-arch asked.
        """
        # A slice that is not understood is never trusted to replace another.
        if not state.understood:
            return False
        if state.kept or state.target is None:
            return True
        return not gpus.any_matches(self._request.drop_arch, state.target)

    def _offers(self, include: Callable[[_SliceState], bool], only_kept: bool = False) -> _Offers:
        """Return, for each group of fatbins, the targets of the slices that `include` accepts.

        With `only_kept`, the slices that the edit removed are left out too.
        """

        def is_offered(state: _SliceState) -> bool:
            return include(state) and (state.kept or not only_kept)

        return {group: group.offer(is_offered) for group in self._groups}

    def _check_unused_slices(self, group: _Group, offer: Offer, substituted: set[Slice]) -> None:
        """Check that the options allow each removal of a slice that no kept GPU needs."""
        slices = group.sites[0].container.slices
        for slice_, state, target in zip(slices, group.states, offer, strict=True):
            is_removed = not state.kept and slice_ not in substituted
            if target and is_removed and not self._may_remove_unused(group, target):
                raise VerificationError(
                    f"{target} code was removed from a fatbin, but no option allows that"
                )

    def _may_remove_unused(self, group: _Group, target: Target) -> bool:
        """Return whether a slice for `target` may be removed, given that no GPU needs it."""
        if target.vendor in self._restricted_vendors:
            return True
        if self._request.keep_unreachable or group.stray:
            return False
        if group.role == "object" and not self._is_linked:
            return False
        # Generic AMD targets gain new GPUs over time, so their code is never known to be unused.
        return target.vendor == NVIDIA

    def _substitutions_for(self, gpu: Gpu, offers: _Offers) -> Iterator[Substitution]:
        """Yield each removed slice that `gpu` used to load, paired with the slice it loads now."""
        reads_objects = self._may_read_objects(gpu, offers)
        for group, offer in offers.items():
            if group.role == "object" and not reads_objects:
                continue
            for position in gpus.picks(offer, gpu):
                if not group.states[position].kept:
                    yield from _substitutes(gpu, group, position)

    def _may_read_objects(self, gpu: Gpu, offers: _Offers) -> bool:
        """Return whether the driver may read the library's unlinked -rdc fatbins for this GPU.

        The driver may if any linked fatbin has no cubin for the GPU, or if the link is not in this
        library. One answer covers all unlinked fatbins, since the file does not say which of them
        went into which link.
        """
        if self._is_linked_elsewhere or not self._links:
            return True
        for link in self._links:
            cubins = tuple(target if target and not target.ptx else None for target in offers[link])
            if not gpus.picks(cubins, gpu):
                return True
        return False

    def switches(self) -> list[Switch]:
        """Return each case in which a GPU loads different slices than before the edit.

        Only the GPUs from `_gpus_that_must_run` are considered.
        """
        must_run = self._gpus_that_must_run()
        found: dict[tuple[tuple[Slice, ...], ...], Switch] = {}
        # Look both without and with the slices that are not understood. A GPU must neither come to
        # depend on such a slice, nor come to prefer one.
        for include in (_is_understood, _is_any):
            before = self._offers(include)
            after = self._offers(include, only_kept=True)
            for gpu in must_run:
                for switch in self._switches_of(gpu, before, after):
                    found.setdefault((switch.before, switch.after), switch)
        return list(found.values())

    def _gpus_that_must_run(self) -> list[Gpu]:
        """Return the GPUs that must still be able to run the library.

        Those are the GPUs in --require. With --drop-arch, they also include every real GPU that
        --arch keeps, unless --allow-gpu-loss was given.
        """
        request = self._request
        must_run = []
        for item in request.require:
            must_run += gpus.variants_of(item.vendor, item.number, item.features)
        if request.drop_arch and not request.allow_gpu_loss:
            must_run += [gpu for gpu in self._kept_gpus if not gpu.is_hypothetical]
        return must_run

    def _switches_of(self, gpu: Gpu, before: _Offers, after: _Offers) -> Iterator[Switch]:
        """Yield the old and new slices for each fatbin where the edit changed what `gpu` loads."""
        for group in self._groups:
            if group.role == "object" and self._links:
                continue  # objects are checked as part of the linked fatbins
            old = self._loaded(group, gpu, before)
            new = self._loaded(group, gpu, after)
            if old and old != new:
                for site in group.sites:
                    yield Switch(gpu, _slices(old, group, site), _slices(new, group, site))

    def _loaded(self, group: _Group, gpu: Gpu, offers: _Offers) -> _Loaded:
        """Return the positions of the slices that `gpu` loads for a fatbin in `group`.

        If a linked -rdc fatbin has no code for the GPU, return the positions in all of the
        library's unlinked -rdc fatbins instead. Return nothing if one of those lacks code too.
        """
        if picked := gpus.picks(offers[group], gpu):
            return {group: picked}
        if group.role != "link":
            return {}
        relinked = {source: gpus.picks(offers[source], gpu) for source in self._objects}
        return relinked if all(relinked.values()) else {}


def missing_code_error(gpu: Gpu, site: Site, removed: Slice) -> VerificationError:
    """Return the error to raise when a slice that `gpu` needs was removed."""
    message = f"{gpu} would not load the {removed.label} code that it needs, which was removed"
    return VerificationError(message, offset=site.container.span.offset)


def _group_sites(kept: Mapping[Site, Collection[Slice]]) -> list[_Group]:
    """Group the fatbins that had the same targets and lost the same slices."""
    alike = defaultdict(list)
    for site, kept_slices in kept.items():
        slices = site.container.slices
        states = tuple(_SliceState(s.target, s.understood, s in kept_slices) for s in slices)
        alike[site.role, site.stray, states].append(site)
    return [_Group(role, stray, states, sites) for (role, stray, states), sites in alike.items()]


def _is_understood(state: _SliceState) -> bool:
    return state.understood


def _is_any(state: _SliceState) -> bool:
    return True


def _substitutes(gpu: Gpu, group: _Group, position: int) -> Iterator[Substitution]:
    """Yield each slice that `gpu` loads in place of the removed slice at `position`.

    Raise unless the GPU is NVIDIA's and each substitute has the removed slice's compute capability.
    """
    substitutes = gpus.picks(group.offer(lambda state: state.kept), gpu)
    capabilities = {_capability(group.states[each]) for each in (position, *substitutes)}
    if gpu.vendor != NVIDIA or not substitutes or len(capabilities) > 1:
        site = group.sites[0]
        raise missing_code_error(gpu, site, site.container.slices[position])
    for site in group.sites:
        slices = site.container.slices
        for other in substitutes:
            yield Substitution(site, slices[position], slices[other])


def _capability(state: _SliceState) -> tuple[int, bool] | None:
    """Return a slice's compute capability and whether it is PTX.

    A program can ask CUDA for both, so a slice that replaces another must match it in both.
    """
    return (state.target.number, state.target.ptx) if state.target else None


def _check_requested_ptx(architecture: Architecture, offers: _Offers) -> None:
    """Check that an --arch item such as 8.0+PTX still has its PTX.

    For 8.0+PTX, that is the PTX which an 8.0 GPU would compile if it had no cubin.
    """
    suffixes = ("", architecture.suffix)
    for group, offer in offers.items():
        ptx = tuple(t if t and t.ptx and t.suffix in suffixes else None for t in offer)
        for gpu in gpus.variants_of(architecture.vendor, architecture.number):
            if not all(group.states[position].kept for position in gpus.picks(ptx, gpu)):
                raise VerificationError(
                    f"{gpu} would not load the PTX that --arch asks for, "
                    "because that PTX was removed"
                )


def _slices(loaded: _Loaded, own_group: _Group, site: Site) -> tuple[Slice, ...]:
    """Return the slices that a GPU loads for the fatbin `site`, which belongs to `own_group`."""
    slices: list[Slice] = []
    for group, positions in loaded.items():
        holders = [site] if group is own_group else group.sites
        for holder in holders:
            slices += [holder.container.slices[position] for position in sorted(positions)]
    return tuple(slices)
