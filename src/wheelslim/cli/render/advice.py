"""The advice of `show` as text: commands to run, files to remove, and changes to the build.

The HTML page uses the same headings and phrases.
"""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wheelslim.cli.render.layout import (
    VERBOSE_NAMES,
    clipped,
    file_names,
    line_width,
    more_rows,
    row_limit,
    wrapped,
)
from wheelslim.reports.show import BuildChange, ShowReport, Suggestion, UnreachableCode
from wheelslim.support.sizes import human
from wheelslim.support.wording import listed

NEXT_STEPS = "What to do next, least harmful first (savings are estimates, and may overlap)"
NEXT_BUILD = "Or fix the build (savings are estimates, and may overlap)"
NO_HELP = "What would not make the next build smaller"
SPARE_MEMBERS = "Files that may not be needed"
UNREACHABLE = "Unreachable code, and why no GPU loads it"
# How many of each are printed without -v.
_SUGGESTIONS = 4
_SPARE_ROWS = 2
_BUILD_CHANGES = 3
# Dropping a target is always suggested if this share of its code is identical to an older target's.
_NOTABLE_SHARE = 0.25


def command_of(suggestion: Suggestion, report: ShowReport) -> str:
    """Return the suggested command line, without the input's path at its end."""
    return suggestion.command.removesuffix(f" {shlex.quote(report.wheel)}")


def outcome_of(suggestion: Suggestion, report: ShowReport) -> str:
    """Return what a suggestion achieves, such as "saves 8.0 KiB more, leaves 36.5 KiB".

    The word "more" marks a saving on top of what a repair without flags saves.
    """
    size = human(suggestion.size)
    if suggestion.harm == "split":
        return f"one family of GPUs then needs at most {size}"
    is_default_repair = suggestion.size + suggestion.saving == report.size and not suggestion.costs
    more = "" if is_default_repair else " more"
    return f"saves {human(suggestion.saving)}{more}, leaves {size}"


def why_unreachable(code: UnreachableCode) -> str:
    """Return the reason why no GPU would load this code."""
    if code.cause == "shadowed":
        return f"its GPUs load {', '.join(code.shadowed_by)} instead"
    if code.cause == "linked":
        return "this is relocatable (-rdc) code, and GPUs load the linked cubins instead"
    return "no GPU of this platform can run it"


def unreachable_lines(report: ShowReport) -> Iterator[str]:
    """Yield a section on the code that no GPU would load, grouped by reason, largest first."""
    by_reason = defaultdict(list)
    for code in report.unreachable:
        by_reason[why_unreachable(code)].append(code)
    sizes = {reason: sum(code.zipped for code in codes) for reason, codes in by_reason.items()}
    if by_reason:
        yield UNREACHABLE
    for reason in sorted(sizes, key=lambda reason: -sizes[reason]):
        codes = by_reason[reason]
        targets = ", ".join(dict.fromkeys(code.target for code in codes))
        where = _in_libraries([code.member for code in codes], report)
        yield from wrapped(f"{targets}{where} (~{human(sizes[reason])}): {reason}")


def advice_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """Yield the sections on commands to run, files to remove, and changes to the build."""
    suggestions = report.suggestions if verbose else _main_suggestions(report)
    if suggestions:
        yield NEXT_STEPS
    for suggestion in suggestions:
        yield from _suggestion_lines(suggestion, report, verbose)
    yield from _spare_member_lines(report, verbose)
    if verbose:
        yield from _build_lines(report)
        return
    helpful = dict.fromkeys(change.change for change in report.build_changes if change.helps)
    if helpful:
        changes = listed(list(helpful), _BUILD_CHANGES, "; ")
        yield from wrapped(f"Or fix the build: {changes}", indent="")


def _main_suggestions(report: ShowReport) -> list[Suggestion]:
    """Return the suggestions to print without -v.

    For a wheel, show the suggestions that have no drawback, and any suggestion to split. If the
    wheel would still be too large after those, show the first few suggestions of any kind instead.
    In both cases, also suggest dropping a target if much of its code is identical to an older
    target's.

    For installed files, show the suggestions that have no drawback, and those that give up GPUs.
    """
    if report.on_disk:
        return [step for step in report.suggestions if step.harm in ("none", "gpu")]
    harmless = [step for step in report.suggestions if step.harm in ("none", "split")]
    smallest = min((step.size for step in harmless), default=report.size)
    can_split = any(step.harm == "split" for step in harmless)  # it is offered only if it fits
    stays_too_large = report.wheel.endswith(".whl") and smallest > report.limit and not can_split
    shown = report.suggestions[:_SUGGESTIONS] if stays_too_large else harmless
    return [
        step
        for step in report.suggestions
        if step in shown or (step.harm == "speed" and step.identical_share >= _NOTABLE_SHARE)
    ]


def _suggestion_lines(suggestion: Suggestion, report: ShowReport, verbose: bool) -> Iterator[str]:
    """Yield one suggested command, followed by its saving and its drawbacks."""
    command = command_of(suggestion, report)
    outcome = outcome_of(suggestion, report)
    details = " | ".join(suggestion.costs) or "keeps every GPU and driver"
    first_line = f"  {command}  {outcome}"
    if len(first_line) > line_width():
        first_line = f"  {command}"
        details = f"{outcome}; {details}"
    yield first_line
    indent = "    "
    lists_only_gpus = suggestion.harm in ("speed", "gpu") and not suggestion.identical_share
    if lists_only_gpus and not verbose and not report.on_disk:
        yield indent + clipped(details.split("; "), "; ", line_width() - len(indent))
    else:
        yield from wrapped(details, indent)


def _spare_member_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """Yield the section on files that the input may not need."""
    if report.spare_members:
        yield SPARE_MEMBERS
    limit = row_limit(verbose, _SPARE_ROWS)
    for spare in report.spare_members[:limit]:
        saves = f"saves {human(spare.saving)}"
        if not verbose:
            yield from wrapped(f"{spare.change} ({file_names(spare.members)}): {saves}")
            continue
        yield from wrapped(f"{spare.change}: {saves}")
        yield from wrapped(f"cost: {spare.cost}", indent="    ")
        for member in spare.members[:VERBOSE_NAMES]:
            yield f"    {member}"
        yield from more_rows(len(spare.members), VERBOSE_NAMES, verbose, indent="    ")
    yield from more_rows(len(report.spare_members), limit, verbose)


def _build_lines(report: ShowReport) -> Iterator[str]:
    """Yield the changes that would make the next build smaller, and then those that would not."""
    helpful = [change for change in report.build_changes if change.helps]
    if helpful:
        yield NEXT_BUILD
    for change in helpful:
        where = _in_libraries(change.members, report)
        yield from wrapped(f"{change.change}{where}: saves ~{human(change.saving)}; {change.note}")
        yield from _instruction_lines(change)
    useless = [change for change in report.build_changes if not change.helps]
    if useless:
        yield NO_HELP
    for change in useless:
        where = _in_libraries(change.members, report)
        yield from wrapped(f"{change.change}{where}: {change.note}")


def _instruction_lines(change: BuildChange) -> Iterator[str]:
    """Yield the instructions for a change to the build: for CMake, for PyTorch and for nvcc."""
    by_tool = {"CMake": change.cmake, "PyTorch": change.pytorch, "nvcc": change.nvcc}
    for tool, instruction in by_tool.items():
        if instruction:
            label = f"{tool:<9}"
            yield from wrapped(label + instruction, indent="    ", hanging=" " * len(label))


def _in_libraries(members: Sequence[str], report: ShowReport) -> str:
    """Return a phrase such as " in a.so, b.so", or "" if the input has only one library."""
    if not members or len(report.libraries) < 2:
        return ""
    return f" in {file_names(members, VERBOSE_NAMES)}"
