"""The findings of `check` about one input by itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import MalformedError, VerificationError
from wheelslim.formats.containers import Slice
from wheelslim.formats.kernels import kernels_in
from wheelslim.inventory.inventory import Batch, Inventory
from wheelslim.inventory.kernel_index import KernelSet
from wheelslim.reports.check import Finding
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
    fingerprints = {}

    def decode(batch: Batch) -> Finding | None:
        try:
            for slice_, content in batch.decoded():
                fingerprints[slice_] = fingerprint(content) if identify else b""
                if judged:
                    batch.library.kernels[slice_] = KernelSet.of(kernels_in(slice_, content))
        except MalformedError as error:
            return Finding("slice", batch.library.name, str(error))
        return None

    findings = workers.map("check", decode, inventory.batches(), Batch.memory)
    return DecodedInput(
        inventory, Coverage.of(inventory), fingerprints, tuple(filter(None, findings))
    )


def layout_findings(inventory: Inventory) -> Iterator[Finding]:
    """The libraries that a loader would refuse."""
    for library in inventory.libraries:
        faults = [library.fault] if library.fault else []
        if library.host and library.host.loaded_span:
            try:
                faults = read_image(library.data).faults
            except VerificationError as error:
                faults = [error.message]
        yield from (Finding("layout", library.name, fault) for fault in dict.fromkeys(faults))
