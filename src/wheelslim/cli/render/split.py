"""The report of `split`, as text.

`release.py` renders the default kind of split, into add-ons. This module renders the other values
of --naming. Those give variants: a complete wheel for each group of GPUs.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.cli.render.layout import name_and_id, skipped_check_lines, status, wrapped
from wheelslim.cli.render.release import release_lines
from wheelslim.cli.render.repair import repair_lines
from wheelslim.reports.split import SplitReport, Variant
from wheelslim.support.sizes import human
from wheelslim.support.wording import counted


def split_lines(report: SplitReport, verbose: bool) -> Iterator[str]:
    """Yield the lines of the report: each wheel with its size and GPUs, and what was verified."""
    if report.release:
        yield from release_lines(report, report.release, verbose)
        return
    first = report.variants[0].report
    verb = "Would split" if report.dry_run else "Split"
    yield f"{verb} {report.wheel} ({human(first.size_before)})"
    for variant in report.variants:
        if verbose:
            yield from repair_lines(variant.report, verbose)
        else:
            yield from _variant_lines(variant)
    if report.index:
        yield f"index: {report.index}"
    if report.left_out:
        names = {change.gpu: change.names for change in first.gpus}
        gpus = ", ".join(name_and_id(names.get(gpu, ""), gpu) for gpu in report.left_out)
        yield from wrapped(f"These GPUs ran the input, but can run no variant: {gpus}", indent="")
    else:
        yield "Every GPU has a variant."
    yield from _verification_lines(report)
    yield from wrapped(report.note, indent="", hanging="")


def _label_of(variant: Variant) -> str:
    return variant.label or "fallback"


def _variant_lines(variant: Variant) -> Iterator[str]:
    """Yield one wheel's size and path, its intended GPUs, and any other GPUs that can run it."""
    report = variant.report
    yield f"{_label_of(variant)}: {human(report.size_after)}  {report.output}"
    intended = [change for change in report.gpus if change.gpu in variant.gpus]
    statuses = dict.fromkeys(status(change.after) for change in report.gpus if change.after.targets)
    for text in statuses:
        gpus = [
            name_and_id(each.names, each.gpu) for each in intended if status(each.after) == text
        ]
        if gpus:
            yield from wrapped(f"{text}: {', '.join(gpus)}")
    others = [each.gpu for each in report.gpus if each.keeps_all_code and each not in intended]
    if others:
        yield from wrapped(f"also runs on: {', '.join(others)}")


def _verification_lines(report: SplitReport) -> Iterator[str]:
    verifications = [variant.report.verified for variant in report.variants]
    kept = counted(sum(each.slices for each in verifications), "kept slice")
    compressed = sum(each.compressed_slices for each in verifications)
    text = f"Verified each wheel: {kept} in all, {compressed:,} of them compressed in the input."
    yield from wrapped(text, indent="")
    yield from skipped_check_lines(reason for each in verifications for reason in each.unjudged)


def split_warnings(report: SplitReport) -> tuple[str, ...]:
    """Return the warnings of a split, each with the name of its wheel in front.

    If every wheel has the same warning, it is given once, under the name of the input or release.
    """
    input_name = Path(report.wheel).name
    if report.release and len(report.variants) > 1:
        input_name = " ".join(input_name.split("-")[:2])  # the project and its version
    warnings = [f"{input_name}: {text}" for text in report.warnings]
    for variant in report.variants:
        if report.release:
            own_name = Path(variant.report.wheel).name
        else:
            own_name = f"{input_name}: {_label_of(variant)}"
        for text in variant.report.warnings:
            is_shared = all(text in other.report.warnings for other in report.variants)
            warnings.append(f"{input_name if is_shared else own_name}: {text}")
    return tuple(dict.fromkeys(warnings))
