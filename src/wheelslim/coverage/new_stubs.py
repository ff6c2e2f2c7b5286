"""The kernels that did work in one build, and only trap or return in the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from wheelslim.coverage.verdicts import Verdicts
from wheelslim.coverage.working_code import WorkingCode
from wheelslim.formats.kernels import demangle, without_build_namespaces
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.kernel_index import KernelSet


def new_stubs(before: Verdicts, after: Verdicts, gpu: Gpu) -> tuple[str, ...]:
    """Their names, as `gpu` loads them."""
    found: set[str] = set()
    for olds, news in _counterparts(before.codes, after.codes):
        new = KernelSet.union(code.loaded_kernels(gpu) for code in news)
        if stubs := new.stubs - new.working:
            old = KernelSet.union(code.loaded_kernels(gpu) for code in olds)
            if stubs := stubs - (old.stubs - old.working):
                found |= _plain(stubs) & _plain(old.working)
    return tuple(sorted(found))


def _counterparts(
    olds: Sequence[WorkingCode], news: Sequence[WorkingCode]
) -> Iterator[tuple[list[WorkingCode], list[WorkingCode]]]:
    """Each library with its namesake, and then all those that were renamed."""
    old, new = ({code.library.name: code for code in codes} for codes in (olds, news))
    yield from (([old[name]], [new[name]]) for name in old.keys() & new.keys())
    yield [old[name] for name in old.keys() - new], [new[name] for name in new.keys() - old]


def _plain(names: Iterable[str]) -> set[str]:
    """Mangled names of static kernels and of CUB's differ from build to build."""
    return {without_build_namespaces(demangle(name)) for name in names}
