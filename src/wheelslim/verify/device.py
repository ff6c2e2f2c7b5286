"""Prove that a library's device code is what the plan kept, where its wrappers look for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from wheelslim.core.coverage import DeviceCode, Harm, worst_harm
from wheelslim.core.library import Placed
from wheelslim.core.plan import LibraryPlan, kept_gpus
from wheelslim.errors import MalformedError, VerificationError
from wheelslim.gpu import scan
from wheelslim.gpu.cubin import FIRST_UNTESTED
from wheelslim.gpu.drivers import ZSTD_DRIVER
from wheelslim.gpu.model import Container, Slice
from wheelslim.gpu.targets import Gpu
from wheelslim.support.spans import Span, gaps
from wheelslim.verify.content import fingerprint
from wheelslim.verify.image import Image


class Comparison(NamedTuple):
    """Slices whose contents have yet to be compared."""

    member: str
    old: Container
    new: Container
    pairs: tuple[tuple[Slice, Slice], ...]
    may_strip: bool


def find_containers(plan: LibraryPlan, old: Image, new: Image) -> dict[Placed, Container]:
    """Follow each wrapper in the new file. A container without one must lie where it lay."""
    slots = defaultdict(list)
    for slot, pointer in old.pointers.items():
        slots[pointer].append(slot)
    found, taken = {}, []
    for placed in plan.library.placed:
        address = old.address_of(placed.offset)
        if address is None:
            data = _unloaded(old, new, placed.offset)
        else:
            targets = {new.pointers[slot] for slot in slots.pop(address, ())} or {address}
            original, address = address, targets.pop()
            misaligned = address % placed.container.alignment and address != original
            if targets or misaligned:
                raise VerificationError("a wrapper points at the wrong place", offset=placed.offset)
            data = new.bytes_from(address)
        try:
            found[placed] = container = scan.parse(data)
        except MalformedError as error:
            raise VerificationError(
                f"a wrapper points at no well-formed fatbin: {error}"
            ) from error
        if address is not None:
            taken.append((address, address + len(container.span)))
            if placed.region and not any(
                a <= address and taken[-1][1] <= b for a, b in new.device_ranges
            ):
                raise VerificationError("a fatbin lies outside its section", offset=placed.offset)
    if any(new.pointers[slot] != address for address in slots for slot in slots[address]):
        raise VerificationError("a wrapper that pointed at no fatbin changed")
    for section_start, section_end in new.device_ranges:
        for start, end in gaps(taken, section_start, section_end):
            leftover = new.bytes_from(start)
            if len(leftover) < end - start or not leftover.part(0, end - start).is_zero():
                raise VerificationError(f"stray bytes lie between its fatbins at {start:#x}")
    return found


def _unloaded(old: Image, new: Image, offset: int) -> Span:
    """Where a fatbin that no segment loads now lies, by its place in its section."""
    for before in old.sections:
        if 0 <= offset - before.data.offset < len(before.data):
            after = next(s for s in new.sections if s.name == before.name)
            return after.data.part(offset - before.data.offset)
    raise VerificationError("a fatbin that no section holds cannot be followed", offset=offset)


def pair_slices(plan: LibraryPlan, found: dict[Placed, Container]) -> Iterator[Comparison]:
    for placed, new in found.items():
        old, kept = placed.container, plan.after.kept[placed]
        if [old.identity(s) for s in kept] != [new.identity(s) for s in new.slices]:
            raise VerificationError(
                f"a fatbin should hold {_labels(kept)} with their headers, "
                f"but holds {_labels(new.slices)}",
                offset=placed.offset,
            )
        partners = dict(zip(kept, new.slices, strict=True))
        allowed = ZSTD_DRIVER if plan.options.allows_zstd else 0
        known = replace(new, toolkit=old.toolkit)
        if any(
            known.driver(partners[s], partners[s].codec) > max(old.driver(s, s.codec), allowed)
            for s in kept
        ):
            raise VerificationError("a fatbin needs a newer driver", offset=placed.offset)
        for batch in old.batches(kept):
            pairs = tuple((s, partners[s]) for s in batch)
            yield Comparison(plan.names[0], old, new, pairs, plan.options.strip != "none")


def _labels(slices: Sequence[Slice]) -> str:
    return ", ".join(s.label for s in slices) or "nothing"


def compare_contents(comparison: Comparison) -> None:
    member, old, new, pairs, may_strip = comparison
    befores = old.contents(before for before, _ in pairs)
    afters = befores if old is new else new.contents(after for _, after in pairs)
    try:
        for before, after in pairs:
            content = next(befores)
            same = old is new or content == (now := next(afters))
            target = before.target
            if before.opaque:
                same &= before.header == after.header
            elif not same and may_strip and target and target.number < FIRST_UNTESTED:
                same = not target.virtual and fingerprint(content) == fingerprint(now)
            if not same:
                raise VerificationError(
                    f"the content of a {before.label} slice changed", member=member
                )
    except MalformedError as error:
        raise VerificationError(str(error), member=member) from error


def verify_gpus(plan: LibraryPlan, gpus: Sequence[Gpu]) -> None:
    """`pair_slices` shows that the output holds the planned slices. This checks the plan."""
    options = plan.options
    required = [gpu for entry in options.require if entry.real for gpu in entry.gpus]
    promised = {*required, *([] if options.given_up else kept_gpus(plan, gpus))}

    def dropped(slices: set[Slice]) -> bool:
        return any(e.names(s.target) for e in options.drop_arch for s in slices if s.target)

    for entry in (*options.require, *(() if options.given_up else options.arch)):
        before, after = (
            code.ptx_for(entry.gpu, entry.suffix) for code in (plan.before, plan.after)
        )
        if entry.virtual and after != before and not dropped(before):
            raise VerificationError(f"{entry.text} would not load the PTX that it loaded before")
    for gpu in promised:
        loaded = plan.before.loads(gpu)
        if dropped(loaded) or plan.after is plan.before:
            continue
        worse = worst_harm(plan.before, plan.after, gpu) != Harm.NONE
        if worse or plan.after.loads(gpu) != loaded:
            raise VerificationError(f"{gpu} would not load the code that it loaded before")


def as_device_code(plan: LibraryPlan, found: dict[Placed, Container]) -> DeviceCode:
    """The output's device code, for the report."""
    placed = tuple(
        replace(
            each, container=replace(new, toolkit=each.container.toolkit, inert=each.container.inert)
        )
        for each, new in found.items()
    )
    return DeviceCode(replace(plan.library, placed=placed))
