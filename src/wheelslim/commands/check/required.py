"""The findings of `check --require`."""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.package import Package
from wheelslim.coverage.verdicts import Verdicts
from wheelslim.gpus.archlist import without_unserved
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.unmanaged import describe
from wheelslim.options.model import CheckOptions
from wheelslim.reports.check import Finding
from wheelslim.reports.phrases import describe_shortfall
from wheelslim.reports.verdicts import Verdict
from wheelslim.support.wording import listed


def required_gpus(verdicts: Verdicts, options: CheckOptions) -> list[Gpu]:
    """The GPUs of --require that count for this input."""
    specs = without_unserved(options.require, verdicts.as_loaded.served_gpus())
    return list(dict.fromkeys(spec.gpu for spec in specs))


def gpu_findings(verdicts: Verdicts, gpu: Gpu, options: CheckOptions) -> Iterator[Finding]:
    """Why a GPU does not meet --require, for each package that keeps it from that."""
    for package in verdicts.deciding(gpu):
        status = package.verdict(gpu).status
        if status in ("native", "jit") or (status == "partial" and options.allow_partial):
            continue
        verdict, identity = package.detailed_verdict(gpu), package.identity
        name = " ".join(identity[:2]).strip() if identity else "it"
        remedy = _remedy(package, verdict, gpu)
        if status == "cannot-run":
            yield Finding(
                "gpu", None, f"{gpu} cannot run {name}: {_why_not(package, verdict)}{remedy}"
            )
        elif status == "unknown":
            why = _why_unknown(package.coverage, gpu)
            yield Finding("gpu", None, f"{gpu} may not run {name}: {why}{remedy}")
        for gap in verdict.gaps if status == "partial" else ():
            lack = f"{describe_shortfall(gap)} (--allow-partial accepts that)"
            yield Finding("gpu", gap.member, f"{gpu} runs only part of {name}: {lack}{remedy}")


def unsuited_alternatives(verdicts: Verdicts, gpu: Gpu) -> Iterator[str]:
    """Warnings about the libraries that `gpu` cannot run, although it runs one of their family."""
    for family in (family for p in verdicts.packages for family in p.families if family[1:]):
        unsuited = [
            code.library.name
            for code in family
            if code.services(gpu) and not verdicts.coverage.only(code).serves(gpu)
        ]
        if 0 < len(unsuited) < len(family):
            yield f"{gpu} cannot run {listed(unsuited, 3)}, so it has to load an alternative"


def _remedy(package: Package, verdict: Verdict, gpu: Gpu) -> str:
    if verdict.install:
        return f". Run: {verdict.install}"
    target = Target(gpu.vendor, gpu.number)
    remedy = f". Install a build of it with {target} code, or do without its kernels"
    return remedy if package.identity else ""


def _why_not(package: Package, verdict: Verdict) -> str:
    if verdict.install:
        return "its code for this GPU is not installed"
    if broken := [gap for gap in verdict.gaps if gap.cause in ("traps", "not_linked")]:
        return listed(list(map(describe_shortfall, broken)), 2, "; ")
    return f"it holds {package.coverage.spell_code()}"


def _why_unknown(coverage: Coverage, gpu: Gpu) -> str:
    if any(service.level for service in coverage.services(gpu)):
        return "a Jetson and the other GPUs of its major may not load one another's cubins"
    if any(code.place == "device_wheel" for code in coverage.unmanaged):
        return "its code is in device wheels, and they do not lie beside it"
    if fitting := [code for code in coverage.unmanaged if code.may_run_on(gpu)]:
        return f"no fatbin serves it, only {describe(fitting)}"
    return "its device code is not understood"
