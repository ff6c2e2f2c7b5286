"""Verdicts in the words that findings and text reports share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from wheelslim.gpus.targets import NEWEST, Gpu, Target, generation_of, parse_target
from wheelslim.reports.verdicts import PackageVerdicts, Shortfall
from wheelslim.support.wording import listed

_LONGEST_KERNEL = 48
_CAUSES = {
    "not_linked": "cannot load: its relocatable (-rdc) code never had a device link (nvcc -dlink)",
    "not_installed": "has its code for this GPU in a package that is not installed",
    "not_understood": "has slices that are not understood, and no others for this GPU",
    "removed": "loses its code for this GPU",
}


def built_for(labels: Sequence[str]) -> str:
    """As in "Blackwell only (sm_100a)"."""
    targets = [target for label in labels if (target := parse_target(label))]
    generations = list(dict.fromkeys(map(generation_of, targets)))
    if not targets:
        return "no GPU"
    if generations == list(labels):
        return f"{listed(labels, 4)} only"
    # Plain PTX also serves later generations, where there are any.
    is_open = any(t.virtual and not t.suffix and t.number < NEWEST // 10 * 10 for t in targets)
    return f"{', '.join(generations)} {'and newer' if is_open else 'only'} ({listed(labels, 4)})"


def kernel_examples(names: Sequence[str], most: int = 2) -> str:
    """A few names, each cut to a length that leaves room for a sentence."""
    return ", ".join(n[:_LONGEST_KERNEL] + "..." * (len(n) > _LONGEST_KERNEL) for n in names[:most])


def describe_shortfall(shortfall: Shortfall) -> str:
    """As in "kernels of libcore.so, such as gemm, are for Blackwell only (sm_100a)"."""
    name, is_whole = PurePosixPath(shortfall.member).name, shortfall.is_whole_library
    if shortfall.cause in _CAUSES:
        return f"{name} {_CAUSES[shortfall.cause]}"
    such_as = f", such as {kernel_examples(shortfall.kernels)}," if shortfall.kernels else ""
    if shortfall.cause == "traps":
        kernels = f"{'the ' * is_whole}kernels of {name}{such_as}"
        return f"{kernels} only trap or return, and work on {built_for(shortfall.targets)}"
    subject = f"{name} is" if is_whole else f"kernels of {name}{such_as} are"
    return f"{subject} for {built_for(shortfall.targets)}"


def share_of_code(share: float) -> str:
    """Return a share from 0 to 1 in words, such as "12% of the GPU code"."""
    if share < 0.01:
        return "under 1% of the GPU code"
    if share > 0.99:
        return "over 99% of the GPU code"
    return f"{share:.0%} of the GPU code"


def why_not_run(
    packages: Sequence[PackageVerdicts], gpu: Gpu, allow_partial: bool
) -> Iterator[tuple[str | None, str]]:
    """Yield each reason why `gpu` does not meet --require, with the member that it concerns."""
    for package in packages:
        (verdict,) = (verdict for verdict in package.gpus if verdict.gpu == gpu.id)
        if not verdict.decides:
            continue
        name = f"{package.name} {package.version or ''}".strip() if package.name else "it"
        remedy = ""
        if verdict.install:
            remedy = f". Run: {verdict.install}"
        elif package.name:
            target = Target(gpu.vendor, gpu.number)
            remedy = f". Install a build of it with {target} code, or do without its kernels"
        if verdict.status == "cannot-run":
            yield None, f"{gpu} cannot run {name}: {verdict.reason}{remedy}"
        elif verdict.status == "unknown":
            yield None, f"{gpu} may not run {name}: {verdict.reason}{remedy}"
        elif verdict.status == "partial" and not allow_partial:
            for gap in verdict.gaps:
                lack = f"it lacks {share_of_code(gap.share)}, since {describe_shortfall(gap)}"
                message = f"{gpu} runs only part of {name}: {lack} (--allow-partial accepts that)"
                yield gap.member, message + remedy
