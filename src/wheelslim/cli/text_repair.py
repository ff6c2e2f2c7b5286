"""The reports of repair, split and check, as text."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from wheelslim.cli.layout import PARTS, against_limit, gpu_runs, gpu_table, status, table, wrapped
from wheelslim.cli.terminal import printable
from wheelslim.core.coverage import spell_kernels
from wheelslim.core.report import RepairReport
from wheelslim.core.standing import GpuChange
from wheelslim.errors import SizeError, WheelslimError
from wheelslim.operations.check import CheckReport
from wheelslim.operations.split import SplitReport
from wheelslim.support.sizes import MIB, PYPI_LIMIT, counted, exact, human

_SHOWN = 5


def sizes(before: int, after: int) -> str:
    return f"{human(before)} -> {human(after)} ({(after - before) / max(before, 1):+.0%})"


def room(report: RepairReport) -> str:
    limit = "PyPI's limit" if report.limit == PYPI_LIMIT else "the limit"
    return f"{against_limit(report.size_after, report.limit, limit)} of {exact(report.limit)}"


def proof(report: RepairReport) -> str:
    verified = report.verified
    text = f"RECORD and {counted(verified.members, 'member')}"
    if verified.libraries:
        text += f"; host code of {counted(verified.libraries, 'library', 'libraries')} unchanged"
    if verified.slices:
        text += (
            f"; {counted(verified.slices, 'kept slice')} in {counted(verified.fatbins, 'fatbin')}"
            " with the same content"
        )
        compressed = verified.compressed_slices
        text += (
            f"; {compressed:,} of {compressed:,} that were compressed are there and decompress"
            if compressed
            else "; none of them was compressed"
        )
    return text


def standings(change: GpuChange) -> tuple[str, str]:
    after = status(change.after)
    if change.after.targets and change.after.targets != change.before.targets:
        target = change.after.targets[0]
        after = f"{after[:-1]}, {target})" if after.endswith(")") else f"{after} ({target})"
    return status(change.before), after


def _drivers(report: RepairReport) -> str:
    needs = [(each.driver_before, each.driver_after) for each in report.libraries]
    before, after = (sorted({pair[side] or 0 for pair in needs} - {0}) for side in (0, 1))
    spelt = [
        f"{own[0]} to {own[-1]} by library" if own[1:] else "".join(map(str, own)) or "any"
        for own in (before, after)
    ]
    if before != after:
        return " -> ".join(spelt)
    raised = any((gpu.after.driver or 0) > (gpu.before.driver or 0) > 0 for gpu in report.gpus)
    return f"{spelt[0]}, but newer for some GPUs" if raised else f"{spelt[0]}, as before"


def repair_lines(report: RepairReport, verbose: bool) -> Iterator[str]:
    yield f"{'Would write' if report.dry_run else 'Wrote'} {report.output}"
    if not report.changed:
        yield "  nothing to slim: passed through"
    yield f"  size       {sizes(report.size_before, report.size_after)}"
    yield f"  installed  {sizes(report.installed_before, report.installed_after)}"
    yield f"  room       {room(report)}"
    if report.driver_before or report.driver_after:
        yield f"  driver     {_drivers(report)}"
    if report.given_up:
        given_up = f"given up   {', '.join(report.given_up)}, to meet the limit"
        yield from wrapped(given_up, hanging=" " * 11)
    if report.zstd_saving > max(MIB, report.size_after // 20):
        yield f"  tip        --min-driver 550 would save about {human(report.zstd_saving)} more"
    if steps := [(PARTS[step], human(size)) for step, size in report.savings.items() if size > 0]:
        yield "Saved by (estimated shares)"
        yield from table(steps, "<>")
    if report.gpus:
        yield "GPUs"
        rows = [("", "", "before", "after"), *gpu_runs(report.gpus, standings, not verbose)]
        yield from gpu_table(rows)
    if verbose and report.libraries:
        yield "Libraries"
        libraries = [
            (each.member, sizes(each.size_before, each.size_after) if each.changed else "unchanged")
            for each in report.libraries
        ]
        yield from table(libraries, "<<", flexible=0)
    notes = [f"{name} is left alone: {reason}" for name, reason in report.left_alone.items()]
    notes += [
        f"{change.names} ({change.gpu}) loses the {spell_kernels(change.after.lost_kernels)}"
        for change in report.gpus
        if change.after.lost_kernels
    ]
    for each in report.libraries:
        if each.duplicates:
            notes.append(f"{each.member} has identical duplicates: {', '.join(each.duplicates)}")
    notes += [f"{each.member}: {note}" for each in report.libraries for note in each.notes]
    if notes:
        yield "Notes"
        for note in notes if verbose else notes[:_SHOWN]:
            yield from wrapped(printable(note))
        if len(notes) > _SHOWN and not verbose:
            yield f"  and {len(notes) - _SHOWN} more, which -v shows"
    yield from wrapped(f"Verified: {proof(report)}", "")


def split_lines(report: SplitReport, verbose: bool) -> Iterator[str]:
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
    yield from wrapped(report.note, "", "")


def split_warnings(report: SplitReport) -> tuple[str, ...]:
    """A warning names its variant, unless it holds for all."""
    found = list(report.warnings)
    for variant in report.variants:
        for text in variant.report.warnings:
            shared = all(text in other.report.warnings for other in report.variants)
            found.append(text if shared else f"{variant.label or 'fallback'}: {text}")
    return tuple(dict.fromkeys(found))


def check_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    verdict = "ok" if report.ok else counted(len(report.findings), "finding")
    verdict += f", with {counted(len(report.warnings), 'warning')}" if report.warnings else ""
    yield f"{Path(report.wheel).name}: {verdict}"
    for finding in report.findings:
        member = f"{finding.member}: " if finding.member else ""
        yield from wrapped(printable(f"[{finding.check}] {member}{finding.message}"))
    if report.ok:
        limit = f", within {exact(report.limit)}" if report.limit else ""
        yield f"  {exact(report.size)}{limit}"
        yield (
            f"  {counted(report.members, 'member')}, "
            f"{counted(report.libraries, 'library', 'libraries')}, "
            f"{counted(report.compressed_slices, 'compressed slice')}"
        )


def error_lines(error: WheelslimError) -> Iterator[str]:
    # Only the message's own line breaks count; one in a name is escaped.
    place = printable(str(error).removesuffix(error.message))
    yield from f"wheelslim: error: {place}{error.message}".split("\n")
    if isinstance(error, SizeError) and error.remedies:
        yield "These options fit:"
        for remedy in error.remedies:
            yield f"  {human(remedy.size):>10}  {shlex.join(remedy.flags)}"
            for cost in remedy.costs:
                yield from wrapped(cost, " " * 14)
    if error.hint:
        yield f"hint: {error.hint}"
