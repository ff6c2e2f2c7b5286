"""Find the kernels that do work in one build, but only trap or return in the next build."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.kernels import demangle, without_build_namespaces
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.kernel_index import KernelSet


def new_stubs(before: Coverage, after: Coverage, gpu: Gpu) -> tuple[str, ...]:
    """Return the kernels that do work on `gpu` in `before`, but only trap or return in `after`.

    The names are demangled.
    """
    found: set[str] = set()
    for old_codes, new_codes in _counterparts(before.codes, after.codes):
        new = _loaded_kernels(new_codes, gpu)
        stubs = new.stubs - new.working
        if not stubs:
            continue  # this spares decoding the old build
        old = _loaded_kernels(old_codes, gpu)
        stubs -= old.stubs - old.working
        if stubs:
            found |= _stable_names(stubs) & _stable_names(old.working)
    return tuple(sorted(found))


def _loaded_kernels(codes: Iterable[DeviceCode], gpu: Gpu) -> KernelSet:
    """Return the kernels in all the slices that `gpu` loads from these libraries."""
    kernel_sets = []
    for code in codes:
        for alike, _ in code.services(gpu):
            slices = [s for located in alike for s in code.loaded_slices(located, gpu)]
            kernel_sets += [code.library.kernels[slice_] for slice_ in slices]
    return KernelSet.union(kernel_sets)


def _counterparts(
    old_codes: Sequence[DeviceCode], new_codes: Sequence[DeviceCode]
) -> Iterator[tuple[list[DeviceCode], list[DeviceCode]]]:
    """Yield pairs of old and new libraries to compare.

    Libraries of the same name form a pair. The last pair holds all the others, which may have
    been renamed.
    """
    old = {code.library.name: code for code in old_codes}
    new = {code.library.name: code for code in new_codes}
    for name in old.keys() & new.keys():
        yield [old[name]], [new[name]]
    only_old = [code for name, code in old.items() if name not in new]
    only_new = [code for name, code in new.items() if name not in old]
    yield only_old, only_new


def _stable_names(mangled: Iterable[str]) -> set[str]:
    """Return kernel names in a form that can be compared between two builds.

    The mangled names of static kernels and of CUB's kernels differ from build to build.
    """
    return {without_build_namespaces(demangle(name)) for name in mangled}
