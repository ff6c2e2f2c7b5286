"""Phrases that say why a GPU cannot run some code, for errors, findings and text reports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from wheelslim.gpus.targets import NEWEST, Gpu, Target, generation_of, parse_target
from wheelslim.reports.verdicts import PackageVerdicts, Shortfall, Verdict
from wheelslim.support.wording import listed

_LONGEST_KERNEL = 48
_TARGETS_NAMED = 4
# Each follows the name of a library.
_CAUSES = {
    "not_linked": "cannot load: its relocatable (-rdc) code never had a device link (nvcc -dlink)",
    "not_installed": "needs GPU code from another package, which is not installed",
    "not_understood": "has code that wheelslim does not understand, and no other code for this GPU",
    "removed": "loses its code for this GPU",
}


def _built_for(labels: Sequence[str]) -> str:
    """Return the GPUs that can run these targets, such as "Blackwell only (sm_100a)"."""
    parsed = [parse_target(label) for label in labels]
    targets = [target for target in parsed if target]
    if not targets:
        return "no GPU"
    generations = list(dict.fromkeys(generation_of(target) for target in targets))
    names = listed(labels, _TARGETS_NAMED)
    if generations == list(labels):  # the generations have no names of their own
        return f"{names} only"
    reach = "and newer" if any(_serves_later_generations(target) for target in targets) else "only"
    return f"{', '.join(generations)} {reach} ({names})"


def _serves_later_generations(target: Target) -> bool:
    """Return whether a newer GPU generation is known that can run `target`.

    Only PTX can run on newer generations, and only if its target has no a or f suffix.
    """
    first_of_newest_major = NEWEST // 10 * 10
    return target.virtual and not target.suffix and target.number < first_of_newest_major


def kernel_examples(names: Sequence[str], most: int = 2) -> str:
    """Join the first `most` kernel names with commas, and shorten any long ones."""
    examples = []
    for name in names[:most]:
        is_long = len(name) > _LONGEST_KERNEL
        examples.append(f"{name[:_LONGEST_KERNEL]}..." if is_long else name)
    return ", ".join(examples)


def describe_shortfall(shortfall: Shortfall) -> str:
    """Return a clause that says what code a GPU cannot run, and why.

    For example: "kernels of libcore.so, such as gemm, are for Blackwell only (sm_100a)".
    """
    library = PurePosixPath(shortfall.member).name
    if shortfall.cause in _CAUSES:
        return f"{library} {_CAUSES[shortfall.cause]}"
    gpus = _built_for(shortfall.targets)
    kernels = f"kernels of {library}"
    if shortfall.kernels:
        kernels += f", such as {kernel_examples(shortfall.kernels)},"
    if shortfall.cause == "traps":
        article = "the " if shortfall.is_whole_library else ""
        return f"{article}{kernels} only trap or return, although they work on {gpus}"
    if shortfall.is_whole_library:
        return f"{library} is for {gpus}"
    return f"{kernels} are for {gpus}"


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
    """Yield (member, message) for each reason why `gpu` does not meet --require.

    The member is None if the reason is about a whole package.
    """
    for package in packages:
        (verdict,) = (verdict for verdict in package.gpus if verdict.gpu == gpu.id)
        if not verdict.decides:
            continue
        name = f"{package.name} {package.version or ''}".strip() if package.name else "it"
        advice = _advice(package, verdict, gpu)
        if verdict.status == "cannot-run":
            yield None, f"{gpu} cannot run {name}: {verdict.reason}{advice}"
        elif verdict.status == "unknown":
            yield None, f"{gpu} may not run {name}: {verdict.reason}{advice}"
        elif verdict.status == "partial" and not allow_partial:
            for gap in verdict.gaps:
                lack = f"it lacks {share_of_code(gap.share)}, since {describe_shortfall(gap)}"
                message = f"{gpu} runs only part of {name}: {lack} (--allow-partial accepts that)"
                yield gap.member, message + advice


def _advice(package: PackageVerdicts, verdict: Verdict, gpu: Gpu) -> str:
    """Return advice on how to get code for `gpu`, to append to a message, or else ""."""
    if verdict.install:
        return f". Run: {verdict.install}"
    if package.name:
        target = Target(gpu.vendor, gpu.number)
        return f". Install a build of the package with {target} code, or avoid its GPU kernels"
    return ""
