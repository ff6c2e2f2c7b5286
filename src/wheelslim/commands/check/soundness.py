"""The findings of `check` about one input by itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import MalformedError, VerificationError
from wheelslim.formats.containers import Container, Slice, working_memory
from wheelslim.formats.kernels import code_size, kernels_in
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.kernel_index import KernelSet
from wheelslim.reports.check import Finding
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers
from wheelslim.verify.read.library import read_image
from wheelslim.verify.same.content import fingerprint


class DecodedInput(NamedTuple):
    """An input whose slices have all been decoded."""

    inventory: Inventory
    coverage: Coverage
    fingerprints: Mapping[Slice, bytes]  # of the slices that decode; empty unless asked for
    findings: tuple[Finding, ...]  # the slices that do not


def decode_all(
    inventory: Inventory, workers: Workers, identify: bool, judged: bool
) -> DecodedInput:
    """Decode every slice, and with `identify`, take its fingerprint.

    If GPUs are to be `judged`, its kernels are noted while it is at hand.
    """
    batches, fingerprints, findings = inventory.batches(), {}, []
    jobs = [(batch.located.container, batch.slices) for batch in batches]
    task = partial(_decode, identify=identify, judged=judged)
    results = workers.map("check", task, jobs, lambda job: working_memory(*job), picklable=True)
    for (library, _, slices), result in zip(batches, results, strict=True):
        if isinstance(result, str):
            findings.append(Finding("slice", library.name, result))
            continue
        for slice_, (digest, kernels, size) in zip(slices, result, strict=True):
            fingerprints[slice_] = digest
            if kernels is not None:
                library.kernels[slice_] = kernels
                library.kernels.note_code_size(slice_, size)
    return DecodedInput(inventory, Coverage.of(inventory), fingerprints, tuple(findings))


def _decode(
    job: tuple[Container, Sequence[Slice]], identify: bool, judged: bool
) -> list[tuple[bytes, KernelSet | None, int]] | str:
    """Return each slice's fingerprint, kernels and size of code, or why they do not decode."""
    container, slices = job
    try:
        return [
            (
                fingerprint(content) if identify else b"",
                KernelSet.of(kernels_in(slice_, content)) if judged else None,
                code_size(slice_, content) if judged else 0,
            )
            for slice_, content in zip(slices, container.contents(slices), strict=True)
        ]
    except MalformedError as error:
        return str(error)


def layout_findings(inventory: Inventory) -> Iterator[Finding]:
    """Yield the libraries, joiners and packs that a loader would refuse."""
    for library in inventory.libraries:
        faults = [library.fault] if library.fault else []
        if library.binary and library.binary.loaded_span:
            faults = _load_faults(library.data)
        yield from (Finding("layout", library.name, fault) for fault in faults)
    for name, data in inventory.addon_files.items():
        yield from (Finding("layout", name, fault) for fault in _load_faults(data))


def _load_faults(data: Span) -> list[str]:
    try:
        return list(dict.fromkeys(read_image(data).faults))
    except VerificationError as error:
        return [error.message]
