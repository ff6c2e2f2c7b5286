"""Text that says which GPUs can run one package, and what code the others lack.

A verdict says whether the package runs on one GPU. Code that a GPU lacks is a *specialty* if it
seems meant only for other GPUs, and otherwise a *gap*. A *stub* is a kernel that only traps or
returns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from wheelslim.cli.render.layout import (
    VERBOSE_NAMES,
    VERBOSE_ROWS,
    first_name,
    gpu_rows,
    gpu_table,
    row_limit,
    status,
    wrapped,
    wrapped_rows,
)
from wheelslim.reports.base import GpuStanding
from wheelslim.reports.phrases import describe_shortfall, kernel_examples, share_of_code
from wheelslim.reports.verdicts import Shortfall, Verdict
from wheelslim.support.wording import listed

# How many of each are printed without -v.
_GAPS = 3
_GPU_NAMES = 3
_SPECIALTIES = 2


def short_name(row: Verdict | GpuStanding) -> str:
    """Return one short name for the row's GPU, such as "H100"."""
    if row.gpu == "future":
        return "newer GPUs"
    return first_name(row.names) or row.gpu


def status_table(gpus: Sequence[GpuStanding], verbose: bool) -> list[str]:
    """Return the lines of a table with each GPU's status and the driver that it needs."""

    def cells(row: GpuStanding) -> tuple[str, str]:
        driver = f"driver {row.standing.driver}" if row.standing.driver else ""
        return status(row.standing), driver

    return gpu_table(list(gpu_rows(gpus, cells, merge=not verbose)))


def note_lines(verdicts: Sequence[Verdict], verbose: bool) -> Iterator[str]:
    """Yield notes on one package: code that GPUs lack, kernels that do nothing, and drivers."""
    yield from _gap_lines(verdicts, verbose)
    with_specialties = [verdict for verdict in verdicts if verdict.runs and verdict.specialties]
    if verbose:
        yield from _specialty_lines(with_specialties)
    elif with_specialties:
        yield from wrapped(_specialty_summary(with_specialties))
    yield from _stub_lines(verdicts, verbose)
    driver_notes = [
        f"Driver {verdict.driver} is needed because {verdict.driver_reason}"
        for verdict in verdicts
        if verdict.driver_reason
    ]
    for note in dict.fromkeys(driver_notes):
        yield from wrapped(note)


def _gap_lines(verdicts: Sequence[Verdict], verbose: bool) -> Iterator[str]:
    """Yield a note on each gap (code that a GPU needs but lacks), naming the affected GPUs."""
    gpus_by_gap = defaultdict(list)
    for verdict in verdicts:
        for gap in verdict.gaps:
            # For a GPU that cannot run the package at all, only broken code needs explaining.
            if verdict.status == "partial" or gap.cause in ("traps", "not_linked"):
                key = (share_of_code(gap.share), describe_shortfall(gap))
                gpus_by_gap[key].append(short_name(verdict))
    rows = []
    for (share, description), gpus in gpus_by_gap.items():
        names = listed(gpus, len(gpus) if verbose else _GPU_NAMES)
        rows.append(f"Gap on {names} ({share}): {description}")
    yield from wrapped_rows(rows, row_limit(verbose, _GAPS), verbose)


def _specialty_lines(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Yield a note on each piece of code that is meant only for certain GPUs.

    The note names the other GPUs, which run the package without that code.
    """
    gpus_by_specialty = defaultdict(list)
    for verdict in verdicts:
        for specialty in verdict.specialties:
            gpus_by_specialty[specialty].append(short_name(verdict))
    rows = []
    for specialty, gpus in gpus_by_specialty.items():
        share = share_of_code(specialty.share)
        description = describe_shortfall(specialty)
        rows.append(f"Runs on {', '.join(gpus)} without {share}: {description}")
    yield from wrapped_rows(rows, VERBOSE_ROWS, verbose=True)


def _specialty_summary(verdicts: Sequence[Verdict]) -> str:
    """Return one sentence on the code that only some GPUs use, and its share of all GPU code."""
    shares = [sum(each.share for each in verdict.specialties) for verdict in verdicts]
    share = share_of_code(max(shares))
    if share != share_of_code(min(shares)):
        share = f"up to {share}"
    merged = _merge_by_library(each for verdict in verdicts for each in verdict.specialties)
    examples = listed([describe_shortfall(each) for each in merged], _SPECIALTIES, "; ")
    return f"Specialties ({share}), meaning code that only some GPUs use: {examples}"


def _merge_by_library(specialties: Iterable[Shortfall]) -> list[Shortfall]:
    """Merge `specialties` (code that only some GPUs use) into one entry for each library.

    Libraries that consist entirely of such code come first.
    """
    merged: dict[str, Shortfall] = {}
    for specialty in sorted(specialties, key=lambda each: not each.is_whole_library):
        so_far = merged.get(specialty.member, specialty)
        targets = tuple(dict.fromkeys(so_far.targets + specialty.targets))
        merged[specialty.member] = replace(so_far, cause="not_built", targets=targets, kernels=())
    return list(merged.values())


def _stub_lines(verdicts: Sequence[Verdict], verbose: bool) -> list[str]:
    """Return a note on kernels that only trap or return, or [] if there are none.

    The note leaves out the GPUs that cannot run the package at all.
    """
    affected = [verdict for verdict in verdicts if verdict.stubs and verdict.status != "cannot-run"]
    if not affected:
        return []
    gpus = list(dict.fromkeys(short_name(verdict) for verdict in affected))
    stubs = list(dict.fromkeys(name for verdict in affected for name in verdict.stubs))
    examples = kernel_examples(stubs, VERBOSE_NAMES if verbose else 1)
    return wrapped(
        f"On {listed(gpus, _GPU_NAMES)}, some kernels only trap or return, such as {examples}"
    )
