"""The report of `split`, as text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.cli.render.layout import status, wrapped
from wheelslim.cli.render.release import release_lines
from wheelslim.cli.render.repair import repair_lines
from wheelslim.reports.split import SplitReport
from wheelslim.support.sizes import human
from wheelslim.support.wording import counted


def split_lines(report: SplitReport, verbose: bool) -> Iterator[str]:
    """Each variant with its size and GPUs."""
    if report.release:
        yield from release_lines(report, report.release, verbose)
        return
    first = report.variants[0].report
    names = {change.gpu: change.names.split(", ")[0] for change in first.gpus}

    def named(ids: tuple[str, ...]) -> str:
        return ", ".join(f"{names[gpu]} ({gpu})" if names.get(gpu) else gpu for gpu in ids)

    verb = "Would split" if report.dry_run else "Split"
    yield f"{verb} {report.wheel} ({human(first.size_before)})"
    for variant in report.variants:
        own = variant.report
        if verbose:
            yield from repair_lines(own, verbose)
            continue
        yield f"{variant.label or 'fallback'}: {human(own.size_after)}  {own.output}"
        for text in dict.fromkeys(
            status(change.after) for change in own.gpus if change.after.targets
        ):
            ids = tuple(change.gpu for change in own.gpus if status(change.after) == text)
            if meant := tuple(gpu for gpu in ids if gpu in variant.gpus):
                yield from wrapped(f"{text}: {named(meant)}")
        whole = (c.gpu for c in own.gpus if c.after.targets and c.after.missing <= c.before.missing)
        if also := [gpu for gpu in whole if gpu not in variant.gpus]:
            yield from wrapped(f"also runs on: {', '.join(also)}")
    if report.index:
        yield f"index: {report.index}"
    left_out = f"Left out, with no variant that runs: {named(report.left_out)}"
    yield from wrapped(left_out if report.left_out else "Every GPU has a variant.", "")
    proofs = [variant.report.verified for variant in report.variants]
    slices, compressed = sum(p.slices for p in proofs), sum(p.compressed_slices for p in proofs)
    kept = counted(slices, "kept slice")
    yield f"Verified each wheel: {kept} in all, of which {compressed:,} came compressed."
    for note in dict.fromkeys(text for proof in proofs for text in proof.unjudged):
        yield from wrapped(f"Not judged here: {note}", "")
    yield from wrapped(report.note, "", "")


def split_warnings(report: SplitReport) -> tuple[str, ...]:
    """A warning names the wheel that it is about, or the whole if it holds for all."""
    whole = Path(report.wheel).name
    if report.release and report.variants[1:]:
        whole = " ".join(whole.split("-")[:2])
    found = [f"{whole}: {text}" for text in report.warnings]
    for variant in report.variants:
        one = (
            Path(variant.report.wheel).name
            if report.release
            else f"{whole}: {variant.label or 'fallback'}"
        )
        for text in variant.report.warnings:
            is_shared = all(text in other.report.warnings for other in report.variants)
            found.append(f"{whole if is_shared else one}: {text}")
    return tuple(dict.fromkeys(found))
