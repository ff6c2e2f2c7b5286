"""Which cubins of a library are twins of one another."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.cuda.fatbin import decode
from wheelslim.formats.cuda.twins import has_empty_kernel, may_be_twins, twin_digest
from wheelslim.gpus.table import NVIDIA


class CubinIdentity(NamedTuple):
    """What tells whether two cubins are twins."""

    digest: bytes | None  # None if the cubin is not understood
    guides_cub: bool


def identify(slice_: Slice, content: bytes | None = None) -> CubinIdentity:
    """The identity of a cubin, which is decoded unless its `content` is at hand."""
    try:
        content = decode(slice_) if content is None else content
    except MalformedError:
        content = b""  # whoever encodes or checks the slice reports that
    return CubinIdentity(twin_digest(content), has_empty_kernel(content))


class TwinIndex:
    """Finds twins by their digests. A cubin is decoded and hashed once, when first needed."""

    def __init__(self) -> None:
        self._identities: dict[Slice, CubinIdentity] = {}
        self._pairs: dict[Container, tuple[tuple[Slice, Slice], ...]] = {}

    def __setitem__(self, slice_: Slice, identity: CubinIdentity) -> None:
        self._identities[slice_] = identity

    def are_twins(self, one: Slice, other: Slice) -> bool:
        """Whether these are cubins for two targets, with the same instructions and data."""
        if not _are_candidates(one, other):
            return False
        digest = self._identity(one).digest
        return digest is not None and digest == self._identity(other).digest

    def pairs(self, container: Container) -> tuple[tuple[Slice, Slice], ...]:
        """The twins in a container, each pair both ways round."""
        if container not in self._pairs:
            found = [pair for pair in combinations(_cubins(container), 2) if self.are_twins(*pair)]
            self._pairs[container] = (*found, *((other, one) for one, other in found))
        return self._pairs[container]

    def guides_cub(self, slice_: Slice) -> bool:
        """Whether a cubin holds the empty kernel by whose architecture CUB picks launch shapes."""
        return self._identity(slice_).guides_cub

    def _identity(self, slice_: Slice) -> CubinIdentity:
        if slice_ not in self._identities:
            self[slice_] = identify(slice_)
        return self._identities[slice_]


def possible_twins(containers: Iterable[Container]) -> set[Slice]:
    """The cubins that their headers alone do not rule out."""
    pairs = (pair for container in containers for pair in combinations(_cubins(container), 2))
    return {slice_ for pair in pairs if _are_candidates(*pair) for slice_ in pair}


def _cubins(container: Container) -> list[Slice]:
    """Its cubins, or none if it repeats a target: nothing says which copy a GPU takes."""
    cubins = [s for s in container.slices if s.target and not s.is_ptx and not s.opaque]
    is_plain = container.vendor == NVIDIA and len({s.target for s in cubins}) == len(cubins)
    return cubins if is_plain else []


def _are_candidates(one: Slice, other: Slice) -> bool:
    if not (one.target and other.target) or one.opaque or other.opaque:
        return False
    return (
        one.target.vendor == other.target.vendor == NVIDIA
        and not (one.is_ptx or other.is_ptx)
        and one.target != other.target
        and one.target.number // 10 == other.target.number // 10
        and may_be_twins(one.content_size, other.content_size)
    )
