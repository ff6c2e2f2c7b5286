"""The findings of `check --require`."""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.coverage.coverage import Coverage
from wheelslim.gpus.archlist import without_unserved
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.unmanaged import describe
from wheelslim.options.model import CheckOptions
from wheelslim.reports.check import Finding
from wheelslim.support.wording import counted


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
