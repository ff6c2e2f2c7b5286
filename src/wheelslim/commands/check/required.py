"""The findings of `check --require`."""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.verdicts import Verdicts
from wheelslim.gpus.archlist import without_unserved
from wheelslim.gpus.targets import Gpu
from wheelslim.options.model import CheckOptions
from wheelslim.reports.check import Finding
from wheelslim.reports.phrases import why_not_run
from wheelslim.support.wording import listed


def required_gpus(coverage: Coverage, options: CheckOptions) -> list[Gpu]:
    """Return the GPUs of --require that count for this input."""
    specs = without_unserved(options.require, coverage.served_gpus())
    return list(dict.fromkeys(spec.gpu for spec in specs))


def gpu_findings(verdicts: Verdicts, gpu: Gpu, options: CheckOptions) -> Iterator[Finding]:
    """Yield why a GPU does not meet --require, for each package that keeps it from that."""
    for member, message in why_not_run(verdicts.packages, gpu, options.allow_partial):
        yield Finding("gpu", member, message)


def unsuited_alternatives(verdicts: Verdicts, gpu: Gpu) -> Iterator[str]:
    """Warn of the libraries that `gpu` cannot run, although it runs one of their family."""
    for family in verdicts.alternatives:
        unsuited = []
        for library in family:
            standing = verdicts.libraries[library][gpu]
            if standing.missing and standing.status == "cannot-run":
                unsuited.append(library.name)
        if 0 < len(unsuited) < len(family):
            yield f"{gpu} cannot run {listed(unsuited, 3)}, so it has to load an alternative"
