"""Which fatbins and kernels a partly served GPU is missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from wheelslim.core.coverage import DeviceCode, is_served
from wheelslim.core.library import Placed
from wheelslim.errors import MalformedError
from wheelslim.gpu.kernels import demangle, kernels_in
from wheelslim.gpu.targets import Gpu


@dataclass(frozen=True)
class MissingFatbin:
    member: str
    offset: int
    objects: int  # for a device link, how many relocatable objects stand behind it
    kernels: tuple[str, ...]


@dataclass(frozen=True)
class Gap:
    """Fatbins that the same GPUs lack, although those GPUs run other parts of the wheel."""

    targets: tuple[str, ...]
    runs_on: tuple[str, ...]
    missing_on: tuple[str, ...]
    fatbins: tuple[MissingFatbin, ...]


def find_gaps(codes: Sequence[DeviceCode], gpus: Sequence[Gpu]) -> list[Gap]:
    served = [gpu for gpu in gpus if is_served(codes, gpu)]
    groups = defaultdict(list)
    for code in codes:
        services = {gpu: code.services(gpu) | code.inert_services(gpu) for gpu in served}
        for each in code.kept:
            judged = {gpu: own[each] for gpu, own in services.items() if each in own}
            missing = tuple(gpu.id for gpu, service in judged.items() if not service.runs)
            if missing:
                runs = tuple(gpu.id for gpu, service in judged.items() if service.runs)
                groups[runs, missing].append((code, each))
    gaps = []
    for (runs, missing), found in groups.items():
        if not any(each in code.services(gpu) for code, each in found for gpu in served):
            continue  # none of them holds a kernel
        targets = {
            s.target
            for code, each in found
            for p in _with_objects(code, each)
            for s in p.container.slices
        }
        fatbins = tuple(
            MissingFatbin(
                code.library.name,
                each.offset,
                len(_with_objects(code, each)) - 1,
                _kernels(code, each),
            )
            for code, each in found
        )
        gaps.append(Gap(tuple(map(str, sorted(filter(None, targets)))), runs, missing, fatbins))
    return sorted(gaps, key=lambda gap: -len(gap.missing_on))


def _with_objects(code: DeviceCode, placed: Placed) -> list[Placed]:
    return [
        placed,
        *(each for each in code.kept if placed.role == "linked" and each.role == "object"),
    ]


def _kernels(code: DeviceCode, placed: Placed) -> tuple[str, ...]:
    names: set[str] = set()
    for each in [placed] if placed.container.slices else _with_objects(code, placed):
        known = [s for s in each.container.slices if not s.opaque]
        smallest = sorted(known, key=lambda s: s.content_size)[:1]
        try:
            for slice_, content in zip(smallest, each.container.contents(smallest), strict=True):
                names.update(map(demangle, kernels_in(slice_, content)))
        except MalformedError:
            continue  # the survey reports it
    return tuple(sorted(names))
