"""The advice of `show`, in the words that the text and the page share."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wheelslim.cli.render.layout import clipped, file_names, line_width, more_rows, wrapped
from wheelslim.reports.show import BuildChange, ShowReport, Suggestion, UnreachableCode
from wheelslim.support.sizes import human
from wheelslim.support.wording import listed

NEXT_STEPS = "What to do next, least harm first (estimates, which do not add up)"
NEXT_BUILD = "Or fix the build (estimates, which do not add up)"
SPARE_MEMBERS = "Members that it may not need"
_SUGGESTIONS, _ROWS = 4, 2
_NOTABLE_SHARE = 0.25  # of a target's code that is identical to an older target's


def command_of(suggestion: Suggestion, report: ShowReport) -> str:
    """Its command, without the input's path."""
    return suggestion.command.removesuffix(f" {shlex.quote(report.wheel)}")


def outcome_of(suggestion: Suggestion, report: ShowReport) -> str:
    """The size that it leads to."""
    if suggestion.harm == "split":
        return f"one group of GPUs then needs at most {human(suggestion.size)}"
    is_plain = suggestion.size + suggestion.saving == report.size and not suggestion.costs
    saves = f"saves {human(suggestion.saving)}{' more' * (not is_plain)}"
    return f"{saves}, leaves {human(suggestion.size)}"


def why_unreachable(code: UnreachableCode) -> str:
    """Why no GPU loads it."""
    return {
        "shadowed": f"its GPUs load {', '.join(code.shadowed_by)} instead",
        "linked": "relocatable (-rdc) code, whose GPUs load the linked cubins instead",
        "no_gpu": "no GPU of this platform can run it",
    }[code.cause]


def spellings(change: BuildChange) -> list[tuple[str, str]]:
    """Each tool that can make the change, and how."""
    tools = ("CMake", change.cmake), ("PyTorch", change.pytorch), ("nvcc", change.nvcc)
    return [(tool, spelling) for tool, spelling in tools if spelling]


def unreachable_lines(report: ShowReport) -> Iterator[str]:
    """Why code is unreachable."""
    groups = defaultdict(list)
    for code in report.unreachable:
        groups[why_unreachable(code)].append(code)
    sizes = {why: sum(code.zipped for code in codes) for why, codes in groups.items()}
    if groups:
        yield "Why code is unreachable"
    for why in sorted(sizes, key=sizes.__getitem__, reverse=True):
        targets = ", ".join(dict.fromkeys(code.target for code in groups[why]))
        where = _where([code.member for code in groups[why]], report)
        yield from wrapped(f"{targets}{where} (~{human(sizes[why])}): {why}")


def advice_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """The commands to run, the members to leave out, and the changes to the build."""
    suggestions = report.suggestions if verbose else _next_steps(report)
    if suggestions:
        yield NEXT_STEPS
    for suggestion in suggestions:
        command, outcome = command_of(suggestion, report), outcome_of(suggestion, report)
        costs = " | ".join(suggestion.costs) or "keeps every GPU and driver"
        if len(line := f"  {command}  {outcome}") <= line_width():
            yield line
        else:
            yield f"  {command}"
            costs = f"{outcome}; {costs}"
        may_clip = suggestion.harm in ("speed", "gpu") and not suggestion.identical_share
        if verbose or report.on_disk or not may_clip:
            yield from wrapped(costs, "    ")
        else:
            yield f"    {clipped(costs.split('; '), '; ', line_width() - 4)}"
    yield from _member_lines(report, verbose)
    if verbose:
        yield from _build_lines(report)
    elif helpful := dict.fromkeys(c.change for c in report.build_changes if c.helps):
        yield from wrapped(f"Or fix the build: {listed(list(helpful), _ROWS + 1, '; ')}", "")


def _next_steps(report: ShowReport) -> Sequence[Suggestion]:
    """Choose the steps that lose little. Others come only if a wheel stays over its limit."""
    if report.on_disk:
        return [step for step in report.suggestions if step.harm in ("none", "gpu")]
    harmless = [step for step in report.suggestions if step.harm in ("none", "split")]
    smallest = min((step.size for step in harmless), default=report.size)
    is_stuck = report.wheel.endswith(".whl") and smallest > report.limit
    if any(step.harm == "split" for step in harmless):  # a split is offered only if it fits
        is_stuck = False
    shown = report.suggestions[:_SUGGESTIONS] if is_stuck else harmless
    return [
        step
        for step in report.suggestions
        if step in shown or (step.harm == "speed" and step.identical_share >= _NOTABLE_SHARE)
    ]


def _member_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    if report.spare_members:
        yield SPARE_MEMBERS
    for spare in report.spare_members[: None if verbose else _ROWS]:
        names = "" if verbose else f" ({file_names(spare.members)})"
        yield from wrapped(f"{spare.change}{names}: saves {human(spare.saving)}")
        if verbose:
            yield from wrapped(f"cost: {spare.cost}", "    ")
            yield from (f"    {member}" for member in spare.members)
    yield from more_rows(0 if verbose else len(report.spare_members) - _ROWS)


def _build_lines(report: ShowReport) -> Iterator[str]:
    if helpful := [change for change in report.build_changes if change.helps]:
        yield NEXT_BUILD
    for change in helpful:
        where = _where(change.members, report)
        yield from wrapped(f"{change.change}{where}: saves ~{human(change.saving)}; {change.note}")
        for tool, spelling in spellings(change):
            yield from wrapped(f"{tool:<8} {spelling}", "    ", " " * 9)
    if futile := [change for change in report.build_changes if not change.helps]:
        yield "What would not help the next build"
    for change in futile:
        yield from wrapped(f"{change.change}{_where(change.members, report)}: {change.note}")


def _where(members: Sequence[str], report: ShowReport) -> str:
    """The libraries that something concerns, unless there is only one in all."""
    if not members or len(report.libraries) < 2:
        return ""
    return f" in {file_names(members, len(members))}"
