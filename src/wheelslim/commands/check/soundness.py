"""The findings of `check` about one input by itself: its faults, and unmet --require."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import MalformedError, VerificationError
from wheelslim.formats.containers import Slice
from wheelslim.gpus.archlist import without_unserved
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.inventory import Batch, Inventory
from wheelslim.inventory.unmanaged import describe
from wheelslim.options.model import CheckOptions
from wheelslim.packages.wheel.names import escaped
from wheelslim.reports.check import Finding
from wheelslim.support.wording import counted
from wheelslim.support.workers import Workers
from wheelslim.verify.read.library import read_image
from wheelslim.verify.same.content import fingerprint


class DecodedInput(NamedTuple):
    """An input whose slices have all been decoded."""

    inventory: Inventory
    coverage: Coverage
    fingerprints: Mapping[Slice, bytes]  # of the slices that decode; empty unless asked for
    findings: tuple[Finding, ...]  # the slices that do not


def decode_all(inventory: Inventory, workers: Workers, identify: bool) -> DecodedInput:
    """Decode every slice, and with `identify`, take its fingerprint."""
    fingerprints = {}

    def decode(batch: Batch) -> Finding | None:
        try:
            for slice_, content in batch.decoded():
                fingerprints[slice_] = fingerprint(content) if identify else b""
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


def is_device_wheel(inventory: Inventory, device_name: str | None) -> bool:
    """Whether `split --naming extras` made it to hold device code. Its host is judged for it."""
    if inventory.source.is_installed:
        return False
    if inventory.libraries:
        return all(library.is_device_library for library in inventory.libraries)
    # One that only requires its parts has no library to tell it by.
    project = escaped(inventory.source.path.name.partition("-")[0])
    return project == escaped(device_name) if device_name else project.endswith("_device")


def unmet_gpus(coverage: Coverage, options: CheckOptions) -> dict[Gpu, list[Finding]]:
    """The GPUs of --require that do not run it, with the reasons."""
    required = without_unserved(options.require, coverage.served_gpus())
    found = {spec.gpu: list(gpu_findings(coverage, spec.gpu, options)) for spec in required}
    return {gpu: findings for gpu, findings in found.items() if findings}


def gpu_findings(coverage: Coverage, gpu: Gpu, options: CheckOptions) -> Iterator[Finding]:
    """Why a GPU does not meet --require, if it does not."""
    standing = coverage.standing(gpu)
    if standing.status == "cannot-run":
        yield Finding("gpu", None, f"{gpu} cannot run it: it holds {coverage.spell_code()}")
    elif standing.status == "unknown":
        yield Finding("gpu", None, f"{gpu} may not run it: {_why_unknown(coverage, gpu)}")
    elif standing.status == "partial" and not options.allow_partial:
        for code in coverage.codes:
            if missing := coverage.only(code).standing(gpu).missing:
                message = f"{gpu} has no code in {counted(missing, 'fatbin')}"
                yield Finding("gpu", code.library.name, f"{message} (--allow-partial accepts that)")


def _why_unknown(coverage: Coverage, gpu: Gpu) -> str:
    if any(service.level for service in coverage.services(gpu)):
        return "a Jetson and the other GPUs of its major may not load one another's cubins"
    if any(code.place == "device_wheel" for code in coverage.unmanaged):
        return "its code is in device wheels, and they do not lie beside it"
    if fitting := [code for code in coverage.unmanaged if code.may_run_on(gpu)]:
        return f"no fatbin serves it, only {describe(fitting)}"
    return "its device code is not understood"
