"""The kernels that did work in one build, and only trap or return in the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.kernels import demangle, without_build_namespaces
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.kernel_index import KernelSet


def new_stubs(before: Coverage, after: Coverage, gpu: Gpu) -> tuple[str, ...]:
    """Return the kernels that worked on `gpu` before, and are stubs there now."""
    found: set[str] = set()
    for olds, news in _counterparts(before.codes, after.codes):
        new = _loaded_kernels(news, gpu)
        if stubs := new.stubs - new.working:
            old = _loaded_kernels(olds, gpu)
            if stubs := stubs - (old.stubs - old.working):
                found |= _plain(stubs) & _plain(old.working)
    return tuple(sorted(found))


def _loaded_kernels(codes: Iterable[DeviceCode], gpu: Gpu) -> KernelSet:
    return KernelSet.union(
        code.library.kernels[slice_]
        for code in codes
        for alike, _ in code.services(gpu)
        for located in alike
        for slice_ in code.loaded_slices(located, gpu)
    )


def _counterparts(
    olds: Sequence[DeviceCode], news: Sequence[DeviceCode]
) -> Iterator[tuple[list[DeviceCode], list[DeviceCode]]]:
    """Each library with its namesake, and then all those that were renamed."""
    old, new = ({code.library.name: code for code in codes} for codes in (olds, news))
    yield from (([old[name]], [new[name]]) for name in old.keys() & new.keys())
    yield [old[name] for name in old.keys() - new], [new[name] for name in new.keys() - old]


def _plain(names: Iterable[str]) -> set[str]:
    """Mangled names of static kernels and of CUB's differ from build to build."""
    return {without_build_namespaces(demangle(name)) for name in names}
