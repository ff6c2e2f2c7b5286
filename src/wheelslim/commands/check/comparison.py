"""The findings of `check --against`: what an input has lost beside its original."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, repeat

from wheelslim.commands.check.soundness import DecodedInput
from wheelslim.coverage.coverage import Coverage, Tally
from wheelslim.coverage.device_code import NO_SERVICE, Service
from wheelslim.coverage.new_stubs import new_stubs
from wheelslim.gpus import drivers
from wheelslim.gpus.targets import Gpu
from wheelslim.reports.check import Finding
from wheelslim.support.wording import counted, spell_kernels


def served_worse(before: Coverage, after: Coverage) -> Iterator[Finding]:
    """The GPUs that are served worse, or need a newer driver."""
    by_name = {name: code for code in after.codes for name in code.library.names}
    pairs = [(None, before, after)] + [
        (code.library.name, before.only(code), after.only(by_name[code.library.name]))
        for code in before.codes
        if code.library.name in by_name
    ]
    raised: dict[str | None, dict[tuple[int, int], list[Gpu]]] = defaultdict(dict)
    for gpu in before.listed_gpus():
        if _is_worse(before, after, gpu):
            was, now = _loads(before.tally(gpu)), _loads(after.tally(gpu))
            yield Finding(
                "gpu", None, f"{gpu} is served worse: it loaded {was}, and now loads {now}"
            )
            continue
        for member, old, new in pairs:
            if rise := _driver_rise(old, new, gpu):
                raised[member].setdefault(rise, []).append(gpu)
    for member, rises in raised.items():
        for (had, needs), gpus in rises.items() if member or len(raised) == 1 else ():
            message = f"driver {needs} is needed, where {had or 'an older one'} was enough"
            yield Finding("driver", member, f"{message}, on {'; '.join(map(str, gpus))}")


def disabled_kernels(before: Coverage, after: Coverage) -> Iterator[Finding]:
    """The kernels that worked on some GPU, and are now stubs there."""
    found = defaultdict(list)
    for gpu in before.listed_gpus():
        if names := new_stubs(before, after, gpu):
            found[names].append(str(gpu))
    for names, gpus in found.items():
        message = f"only a trap or an empty body is left of the {spell_kernels(names)}"
        yield Finding("gpu", None, f"{message}, on {'; '.join(gpus)}")


def _is_worse(before: Coverage, after: Coverage, gpu: Gpu) -> bool:
    services = zip(_ranked(before, gpu), chain(_ranked(after, gpu), repeat(NO_SERVICE)))  # noqa: B905
    return any(new.regression_from(old) for old, new in services)


def _by_container(coverage: Coverage, gpu: Gpu) -> Iterator[Service]:
    for containers, service in coverage.services(gpu):
        yield from repeat(service, len(containers))


def _ranked(coverage: Coverage, gpu: Gpu) -> list[Service]:
    """The fatbins of two wheels can't be paired by place, so they are paired by rank."""
    services = (service for service in _by_container(coverage, gpu) if service.level)
    return sorted(
        services, key=lambda s: (s.level, s.native_share, s.number, -s.doubt), reverse=True
    )


def _loads(tally: Tally) -> str:
    if not tally.targets:
        return "nothing"
    fatbins = counted(tally.native + tally.jit, "fatbin")
    by_jit = f" ({tally.jit:,} by JIT)" if tally.jit else ""
    return f"{', '.join(tally.targets)} in {fatbins}{by_jit}"


def _driver_rise(before: Coverage, after: Coverage, gpu: Gpu) -> tuple[int, int] | None:
    """The old and new driver, if any fatbin needs a newer one on `gpu`."""
    had, needs = (
        sorted(
            (service.driver for service in _by_container(side, gpu) if service.runs), reverse=True
        )
        for side in (before, after)
    )
    revealed = revealed_drivers(before, after)
    pairs = zip(had, needs, strict=False)
    return next(((old, new) for old, new in pairs if new > old and new not in revealed), None)


def revealed_drivers(before: Coverage, after: Coverage) -> set[int]:
    """The drivers of toolkits that were unknown before and can be read now: no new demand."""
    return set(map(drivers.for_toolkit, _toolkits(after))) if 0 in _toolkits(before) else set()


def _toolkits(coverage: Coverage) -> set[int]:
    return {located.container.toolkit for code in coverage.codes for located in code.kept}


def lost_code(before: DecodedInput, after: DecodedInput) -> Iterator[Finding]:
    """Each slice that a GPU could load, or that is not understood, has to be somewhere still.

    A cubin also survives in a twin of the same capability.
    """
    present = {(slice_.target, digest) for slice_, digest in after.fingerprints.items()}
    for code in before.coverage.codes:
        alive = code.loaded_by(before.coverage.gpus)
        gone = {
            slice_
            for slice_ in code.slices()
            if (slice_ in alive or slice_.opaque) and slice_ in before.fingerprints
            if (slice_.target, before.fingerprints[slice_]) not in present
        }
        if gone:
            (distinct,) = before.coverage.only(code).without_twins().codes
            gone &= set(distinct.slices())
        lost = Counter(slice_.label for slice_ in code.slices() if slice_ in gone)
        for label, count in lost.items():
            message = f"{counted(count, f'{label} slice')} of the original did not survive"
            yield Finding("survival", code.library.name, message)
    missing = Counter[str]()
    for side, sign in ((before, 1), (after, -1)):
        for unmanaged in side.inventory.unmanaged:
            missing[unmanaged.label] += sign * unmanaged.count
    for label, count in (+missing).items():
        objects = counted(count, f"{label} code object")
        yield Finding("survival", None, f"{objects} outside fatbins did not survive")
