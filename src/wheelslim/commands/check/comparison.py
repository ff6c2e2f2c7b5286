"""The tests of `check --against`, which find what an input lost when it was slimmed.

A `Service` records what one GPU loads from one fatbin, and the driver needed to load it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from wheelslim.commands.check.soundness import DecodedInput
from wheelslim.coverage.coverage import Coverage, Tally
from wheelslim.coverage.device_code import NO_SERVICE, DeviceCode, Service
from wheelslim.coverage.new_stubs import new_stubs
from wheelslim.formats.containers import Slice
from wheelslim.gpus import drivers
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.reports.check import Finding
from wheelslim.support.wording import counted, spell_kernels

_UNKNOWN_TOOLKIT = 0


class _DriverRise(NamedTuple):
    """The minimum driver version before slimming, and the higher minimum after it."""

    old: int  # 0 if it is unknown
    new: int


def served_worse(before: Coverage, after: Coverage) -> Iterator[Finding]:
    """Yield findings for the GPUs that load worse code than before, or need a newer driver."""
    other_gpus = []
    for gpu in before.listed_gpus():
        if _is_worse(before, after, gpu):
            was, now = _describe_loaded(before.tally(gpu)), _describe_loaded(after.tally(gpu))
            message = f"{gpu} is served worse: it loaded {was}, and now loads {now}"
            yield Finding("gpu", None, message)
        else:
            other_gpus.append(gpu)
    yield from _driver_findings(before, after, other_gpus)


def _is_worse(before: Coverage, after: Coverage, gpu: Gpu) -> bool:
    """Return whether `gpu` loads worse code than before from any fatbin.

    Fatbins have no names to match them by. So the old fatbins and the new ones are each sorted from
    best code to worst, and the two lists are compared position by position.
    """
    old = _best_first(before, gpu)
    new = _best_first(after, gpu)
    new += [NO_SERVICE] * (len(old) - len(new))
    return any(now.regression_from(was) for was, now in zip(old, new, strict=False))


def _services(coverage: Coverage, gpu: Gpu) -> Iterator[Service]:
    """Yield, for each fatbin, what `gpu` loads from it and the driver needed to load that code."""
    for containers, service in coverage.services(gpu):
        yield from repeat(service, len(containers))


def _best_first(coverage: Coverage, gpu: Gpu) -> list[Service]:
    """Return what `gpu` loads from each fatbin, best code first.

    A fatbin is left out if it certainly has no code for `gpu`.
    """
    services = [service for service in _services(coverage, gpu) if service.may_run]
    services.sort(key=lambda s: (s.level, s.native_share, s.number, -s.doubt), reverse=True)
    return services


def _describe_loaded(tally: Tally) -> str:
    """Return what a GPU loads, in words such as "sm_80, compute_80 in 5 fatbins (2 by JIT)"."""
    if not tally.targets:
        return "nothing"
    fatbins = counted(tally.native + tally.jit, "fatbin")
    by_jit = f" ({tally.jit:,} by JIT)" if tally.jit else ""
    return f"{', '.join(tally.targets)} in {fatbins}{by_jit}"


def _driver_findings(before: Coverage, after: Coverage, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Yield a finding for each library that needs a newer driver than before on any of `gpus`.

    Libraries are matched by name. If the input needs a newer driver but no matched library does,
    the finding is about the whole input.
    """
    by_name = {name: code for code in after.codes for name in code.library.names}
    pairs: dict[str | None, tuple[Coverage, Coverage]] = {None: (before, after)}
    for code in before.codes:
        name = code.library.name
        if name in by_name:
            pairs[name] = before.only(code), after.only(by_name[name])
    affected: dict[str | None, dict[_DriverRise, list[Gpu]]] = defaultdict(dict)
    for gpu in gpus:
        for member, (old, new) in pairs.items():
            if rise := _driver_rise(old, new, gpu):
                affected[member].setdefault(rise, []).append(gpu)
    if len(affected) > 1:
        affected.pop(None, None)
    for member, rises in affected.items():
        for rise, its_gpus in rises.items():
            message = f"driver {rise.new} is needed, where {rise.old or 'an older one'} was enough"
            yield Finding("driver", member, f"{message}, on {'; '.join(map(str, its_gpus))}")


def _driver_rise(before: Coverage, after: Coverage, gpu: Gpu) -> _DriverRise | None:
    """Return the old and the new driver if any fatbin needs a newer one on `gpu`, or else None."""
    revealed = revealed_drivers(before, after)
    for old, new in zip(_drivers(before, gpu), _drivers(after, gpu), strict=False):
        if new > old and new not in revealed:
            return _DriverRise(old, new)
    return None


def _drivers(coverage: Coverage, gpu: Gpu) -> list[int]:
    """Return the driver that each fatbin needs to run on `gpu`, the newest first."""
    needed = (service.driver for service in _services(coverage, gpu) if service.runs)
    return sorted(needed, reverse=True)


def revealed_drivers(before: Coverage, after: Coverage) -> set[int]:
    """Return the driver versions that should not be reported as new requirements of `after`.

    These are the drivers for the CUDA toolkits of `after`, if some fatbin in `before` has an
    unknown toolkit. That fatbin may have needed any of them already. If every toolkit in `before`
    is known, the result is empty.
    """
    if _UNKNOWN_TOOLKIT not in _toolkits(before):
        return set()
    return {drivers.for_toolkit(toolkit) for toolkit in _toolkits(after)}


def _toolkits(coverage: Coverage) -> set[int]:
    return {located.container.toolkit for code in coverage.codes for located in code.kept}


def disabled_kernels(before: Coverage, after: Coverage) -> Iterator[Finding]:
    """Yield findings for the kernels that worked on a GPU before, and now only trap or return."""
    gpus_by_kernels = defaultdict(list)
    for gpu in before.listed_gpus():
        if names := new_stubs(before, after, gpu):
            gpus_by_kernels[names].append(str(gpu))
    for names, gpus in gpus_by_kernels.items():
        message = f"the {spell_kernels(names)} used to work, but can now only trap or return"
        yield Finding("gpu", None, f"{message}, on {'; '.join(gpus)}")


def lost_code(before: DecodedInput, after: DecodedInput) -> Iterator[Finding]:
    """Yield findings for the GPU code of the original that is nowhere in the slimmed input."""
    present = {(slice_.target, digest) for slice_, digest in after.fingerprints.items()}
    for code in before.coverage.codes:
        lost = _lost_slices(code, before, present)
        counts = Counter(slice_.label for slice_ in code.slices() if slice_ in lost)
        for label, count in counts.items():
            message = f"{counted(count, f'{label} slice')} of the original did not survive"
            yield Finding("survival", code.library.name, message)
    for label, count in (_count_outside_fatbins(before) - _count_outside_fatbins(after)).items():
        objects = counted(count, f"{label} code object")
        yield Finding("survival", None, f"{objects} outside fatbins did not survive")


def _lost_slices(
    code: DeviceCode, original: DecodedInput, present: Collection[tuple[Target | None, bytes]]
) -> set[Slice]:
    """Return the slices of one library that should have been kept, and are not `present`.

    A slice should be kept if some GPU loads it, or if wheelslim does not understand it. But a cubin
    may be dropped if another cubin of the same compute capability has the same code.
    """
    loaded = code.loaded_by(original.coverage.gpus)
    lost = set()
    for slice_ in code.slices():
        is_needed = slice_ in loaded or slice_.opaque
        digest = original.fingerprints.get(slice_)
        if is_needed and digest is not None and (slice_.target, digest) not in present:
            lost.add(slice_)
    if not lost:
        return lost
    (distinct,) = original.coverage.only(code).without_twins().codes
    return lost.intersection(distinct.slices())


def _count_outside_fatbins(decoded: DecodedInput) -> Counter[str]:
    """Count the cubins and other code objects that lie outside fatbins, by target."""
    counts = Counter[str]()
    for code in decoded.inventory.unmanaged:
        counts[code.label] += code.count
    return counts
