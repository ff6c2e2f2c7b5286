"""Prove that each GPU which the user did not give up loads what it should."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.verify import gpus
from wheelslim.verify.gpus import Gpu, Offer, Target
from wheelslim.verify.read.containers import Slice
from wheelslim.verify.read.library import Layout, Role, Site
from wheelslim.verify.request import Architecture, LibraryRequest
from wheelslim.verify.same.content import Definitions


class Move(NamedTuple):
    """A GPU that an option moved from some slices to others, or to none."""

    gpu: Gpu
    before: tuple[Slice, ...]
    after: tuple[Slice, ...]


def check_move(move: Move, defined: Mapping[Slice, Definitions]) -> None:
    """Raise if a GPU that was moved has lost its code, or a kernel of it."""
    had = [defined[slice_] for slice_ in move.before]
    if not move.after and not all(definitions.is_empty for definitions in had):
        raise VerificationError(f"{move.gpu} would not load any code for a fatbin that served it")
    if any(not slice_.understood and slice_ not in move.before for slice_ in move.after):
        raise VerificationError(f"{move.gpu} would load a slice that is not understood")
    has = [defined[slice_].kernels for slice_ in move.after]
    if None in has:
        return
    lost = {name for definitions in had for name in definitions.kernels or ()}
    lost.difference_update(*filter(None, has))
    if lost:
        name = min(lost)[:200].decode("ascii", "replace")
        raise VerificationError(f"{move.gpu} would lose the kernel {name}")


class Fallback(NamedTuple):
    """A cubin that is gone though a kept GPU loads it, and one that it must be a twin of."""

    site: Site
    gone: Slice
    instead: Slice


class _Fate(NamedTuple):
    """What became of one slice."""

    target: Target | None
    understood: bool
    kept: bool


@dataclass(frozen=True, eq=False)
class _Group:
    """Containers with the same targets and the same losses, so one verdict holds for all."""

    role: Role
    stray: bool
    fates: tuple[_Fate, ...]
    sites: list[Site]

    def offer(self, counts: Callable[[_Fate], bool]) -> Offer:
        return tuple(fate.target if counts(fate) else None for fate in self.fates)


_Offers = Mapping[_Group, Offer]


class Service:
    """What the GPUs load from one library, before and after its edit."""

    def __init__(
        self,
        layout: Layout,
        kept: Mapping[Site, Collection[Slice]],
        request: LibraryRequest,
        arm: bool,
    ) -> None:
        alike = defaultdict(list)
        for site, left in kept.items():
            slices = site.container.slices
            fates = (_Fate(s.target, s.understood, s in left) for s in slices)
            alike[site.role, site.stray, tuple(fates)].append(site)
        self._groups = [_Group(*traits, sites) for traits, sites in alike.items()]
        self._links = [group for group in self._groups if group.role == "link"]
        self._objects = [group for group in self._groups if group.role == "object"]
        self._is_linked_elsewhere = layout.is_linked_elsewhere
        self._is_linked = layout.image.is_linked
        self._request = request
        self._narrowed = {NVIDIA, AMD} if request.is_subset else {a.vendor for a in request.arch}
        targets = {fate.target for group in self._groups for fate in group.fates if fate.target}
        self._promised = _gpus_of(request.arch)
        for vendor in sorted({target.vendor for target in targets} - self._narrowed):
            self._promised += gpus.all_gpus(vendor, targets, arm)

    def check(self) -> dict[Fallback, Gpu]:
        """Raise unless only slices are gone that the user let go, or that no kept GPU loads.

        A cubin may also be gone for a twin of the same capability. Those are returned, to be
        proved by their contents.
        """
        request = self._request
        # A slice that is not understood is never trusted to stand in for another.
        allowed = self._offers(lambda f: f.understood and not _is_dropped(f, request.drop_arch))
        fallbacks: dict[Fallback, Gpu] = {}
        for gpu in self._promised:
            for fallback in self._check_gpu(gpu, allowed):
                fallbacks.setdefault(fallback, gpu)
        for architecture in request.arch:
            if architecture.ptx:
                _check_ptx(architecture, allowed)
        twins = {fallback.gone for fallback in fallbacks if not fallback.site.stray}
        for group in self._groups:
            slices = group.sites[0].container.slices
            for slice_, fate, target in zip(slices, group.fates, allowed[group], strict=True):
                is_gone = not fate.kept and slice_ not in twins
                if target and is_gone and not self._may_go_unloaded(group, target):
                    raise VerificationError(f"a {target} slice is gone, though none was to go")
        return fallbacks

    def _offers(self, counts: Callable[[_Fate], bool], only_kept: bool = False) -> _Offers:
        def is_offered(fate: _Fate) -> bool:
            return counts(fate) and (fate.kept or not only_kept)

        return {group: group.offer(is_offered) for group in self._groups}

    def _may_go_unloaded(self, group: _Group, target: Target) -> bool:
        """Generic AMD targets gain members, so no list of GPUs shows their code to be dead."""
        unreachable_go = not (self._request.keep_unreachable or group.stray)
        unreachable_go &= self._is_linked or group.role != "object"
        return target.vendor in self._narrowed or (unreachable_go and target.vendor == NVIDIA)

    def _check_gpu(self, gpu: Gpu, offers: _Offers) -> Iterator[Fallback]:
        reads_objects = self._may_read_objects(gpu, offers)
        for group, offer in offers.items():
            if group.role == "object" and not reads_objects:
                continue
            for position in gpus.picks(offer, gpu):
                if not group.fates[position].kept:
                    yield from self._fallbacks(gpu, group, position)

    def _fallbacks(self, gpu: Gpu, group: _Group, position: int) -> Iterator[Fallback]:
        instead = gpus.picks(group.offer(lambda fate: fate.kept), gpu)
        capabilities = {_capability(group.fates[each]) for each in (position, *instead)}
        if gpu.vendor != NVIDIA or not instead or len(capabilities) > 1:
            site = group.sites[0]
            raise not_loaded(gpu, site, site.container.slices[position])
        for site in group.sites:
            slices = site.container.slices
            yield from (Fallback(site, slices[position], slices[other]) for other in instead)

    def _may_read_objects(self, gpu: Gpu, offers: _Offers) -> bool:
        """The driver relinks where a link has no cubin, and any object may belong to that link."""
        cubins = (
            tuple(target if target and not target.ptx else None for target in offers[link])
            for link in self._links
        )
        all_linked = bool(self._links) and all(gpus.picks(offer, gpu) for offer in cubins)
        return self._is_linked_elsewhere or not all_linked

    def moves(self) -> list[Move]:
        """Return what changed for the GPUs that have to keep running, for `check_move`."""
        request = self._request
        must_run = [
            gpu
            for item in request.require
            for gpu in gpus.variants_of(item.vendor, item.number, item.features)
        ]
        if request.drop_arch and not request.allow_gpu_loss:
            must_run += [gpu for gpu in self._promised if not gpu.is_conjectured]
        found: dict[tuple[tuple[Slice, ...], ...], Move] = {}
        # A GPU must not come to depend on a slice that is not understood, nor come to prefer one.
        for counts in (lambda fate: fate.understood, lambda fate: True):
            before = self._offers(counts)
            after = self._offers(counts, only_kept=True)
            for gpu in must_run:
                for move in self._moves_of(gpu, before, after):
                    found.setdefault((move.before, move.after), move)
        return list(found.values())

    def _moves_of(self, gpu: Gpu, before: _Offers, after: _Offers) -> Iterator[Move]:
        for group in self._groups:
            if group.role == "object" and self._links:
                continue  # it counts as a part of its link
            old, new = (self._serving(group, gpu, offers) for offers in (before, after))
            if old and old != new:
                for site in group.sites:
                    yield Move(gpu, _slices(old, group, site), _slices(new, group, site))

    def _serving(self, group: _Group, gpu: Gpu, offers: _Offers) -> dict[_Group, frozenset[int]]:
        """What a GPU loads for a container. If a link has nothing, it is linked from objects."""
        if picked := gpus.picks(offers[group], gpu):
            return {group: picked}
        objects = self._objects if group.role == "link" else []
        relinked = {source: gpus.picks(offers[source], gpu) for source in objects}
        return relinked if all(relinked.values()) else {}


def not_loaded(gpu: Gpu, site: Site, gone: Slice) -> VerificationError:
    """The error for a slice that a GPU needs and that is gone."""
    message = f"{gpu} would not load the {gone.label} code that it should"
    return VerificationError(message, offset=site.container.span.offset)


def _gpus_of(architectures: Iterable[Architecture]) -> list[Gpu]:
    return [gpu for item in architectures if item.real for gpu in gpus.gpus_meant_by(item)]


def _is_dropped(fate: _Fate, architectures: Sequence[Architecture]) -> bool:
    target = None if fate.kept else fate.target
    return target is not None and any(gpus.names(item, target) for item in architectures)


def _check_ptx(architecture: Architecture, offers: _Offers) -> None:
    """Asking for PTX keeps what that GPU would compile, even where it has a cubin."""
    suffixes = ("", architecture.suffix)
    for group, offer in offers.items():
        ptx = tuple(t if t and t.ptx and t.suffix in suffixes else None for t in offer)
        for gpu in gpus.variants_of(architecture.vendor, architecture.number):
            for position in gpus.picks(ptx, gpu):
                if not group.fates[position].kept:
                    raise VerificationError(f"{gpu} would not load the PTX that was asked for")


def _capability(fate: _Fate) -> tuple[int, bool] | None:
    """Return what a program can learn of a loaded slice: its capability, and whether it is PTX."""
    return (fate.target.number, fate.target.ptx) if fate.target else None


def _slices(
    serving: Mapping[_Group, frozenset[int]], home: _Group, site: Site
) -> tuple[Slice, ...]:
    """The slices that serve `site`, which is in the group `home`."""
    return tuple(
        holder.container.slices[position]
        for group, picked in serving.items()
        for holder in ([site] if group is home else group.sites)
        for position in sorted(picked)
    )
