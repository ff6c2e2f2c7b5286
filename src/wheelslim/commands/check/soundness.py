"""The tests that `check` always runs: every slice decodes, and every library could be loaded."""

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
    """An input, with the results of decoding all its slices."""

    inventory: Inventory
    coverage: Coverage
    # A hash of the code of each slice that decodes. The hashes are b"" unless they were asked for.
    fingerprints: Mapping[Slice, bytes]
    findings: tuple[Finding, ...]  # about the slices that do not decode


class _DecodedSlice(NamedTuple):
    """The result of decoding one slice. A field is empty unless `decode_all` was asked for it."""

    fingerprint: bytes
    kernels: KernelSet | None
    code_size: int


def decode_all(
    inventory: Inventory, workers: Workers, with_fingerprints: bool, with_kernels: bool
) -> DecodedInput:
    """Decode every slice of the input, and record a finding for each failure to decode.

    With `with_fingerprints`, also hash each slice's code. With `with_kernels`, also record each
    slice's kernels in `library.kernels`, so that the tests of GPU support need not decode it again.
    """
    batches = inventory.batches()
    jobs = [(batch.located.container, batch.slices) for batch in batches]
    task = partial(_decode, with_fingerprints=with_fingerprints, with_kernels=with_kernels)
    results = workers.map("check", task, jobs, lambda job: working_memory(*job), picklable=True)
    fingerprints = {}
    findings = []
    for batch, result in zip(batches, results, strict=True):
        library = batch.library
        if isinstance(result, str):
            findings.append(Finding("slice", library.name, result))
            continue
        for slice_, decoded in zip(batch.slices, result, strict=True):
            fingerprints[slice_] = decoded.fingerprint
            if decoded.kernels is not None:
                library.kernels[slice_] = decoded.kernels
                library.kernels.note_code_size(slice_, decoded.code_size)
    return DecodedInput(inventory, Coverage.of(inventory), fingerprints, tuple(findings))


def _decode(
    job: tuple[Container, Sequence[Slice]], with_fingerprints: bool, with_kernels: bool
) -> list[_DecodedSlice] | str:
    """Decode some slices of a fatbin or HIP bundle. If one is malformed, return the error text."""
    container, slices = job
    try:
        return [
            _DecodedSlice(
                fingerprint=fingerprint(content) if with_fingerprints else b"",
                kernels=KernelSet.of(kernels_in(slice_, content)) if with_kernels else None,
                code_size=code_size(slice_, content) if with_kernels else 0,
            )
            for slice_, content in zip(slices, container.contents(slices), strict=True)
        ]
    except MalformedError as error:
        return str(error)


def layout_findings(inventory: Inventory) -> Iterator[Finding]:
    """Yield a finding for each fault in the headers of a library or of a file added by `split`."""
    for library in inventory.libraries:
        if library.binary and library.binary.loaded_span:
            for fault in _load_faults(library.data):
                yield Finding("layout", library.name, fault)
        elif library.fault:
            yield Finding("layout", library.name, library.fault)
    for name, data in inventory.addon_files.items():
        for fault in _load_faults(data):
            yield Finding("layout", name, fault)


def _load_faults(data: Span) -> list[str]:
    """Return the reasons why a dynamic loader would refuse this library."""
    try:
        return list(dict.fromkeys(read_image(data).faults))
    except VerificationError as error:
        return [error.message]
