"""The advice of `show`, in the words that the text and the page share."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wheelslim.cli.render.layout import clipped, file_names, line_width, more_rows, wrapped
from wheelslim.reports.show import BuildChange, ShowReport, Suggestion, UnreachableCode
from wheelslim.support.sizes import human

NEXT_STEPS = "What to do next, least harm first (estimates, which do not add up)"
NEXT_BUILD = "Or fix the build (estimates, which do not add up)"
SPARE_MEMBERS = "Members that it may not need"
_SUGGESTIONS, _ROWS = 4, 2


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


def unreachable_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """Why code is unreachable. Without `verbose`, only where that is a hundredth of the input."""
    groups = defaultdict(list)
    for code in report.unreachable:
        groups[why_unreachable(code)].append(code)
    sizes = {why: sum(code.zipped for code in codes) for why, codes in groups.items()}
    ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)
    shown = ranked if verbose else [why for why in ranked[:_ROWS] if sizes[why] * 100 > report.size]
    if shown:
        yield "Why code is unreachable"
    for why in shown:
        targets = list(dict.fromkeys(code.target for code in groups[why]))
        named = ", ".join(targets) if verbose else clipped(targets, ", ", 30)
        where = _where([code.member for code in groups[why]], report, verbose)
        yield from wrapped(f"{named}{where} (~{human(sizes[why])}): {why}")
    yield from more_rows(len(ranked) - len(shown) if shown else 0)


def advice_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """The commands to run, the members to leave out, and the changes to the build."""
    if report.suggestions:
        yield NEXT_STEPS
    for suggestion in report.suggestions[: None if verbose else _SUGGESTIONS]:
        command, outcome = command_of(suggestion, report), outcome_of(suggestion, report)
        costs = " | ".join(suggestion.costs) or "keeps every GPU and driver"
        if len(line := f"  {command}  {outcome}") <= line_width():
            yield line
        else:
            yield f"  {command}"
            costs = f"{outcome}; {costs}"
        if verbose or suggestion.harm not in ("speed", "gpu"):
            yield from wrapped(costs, "    ")
        else:
            yield f"    {clipped(costs.split('; '), '; ', line_width() - 4)}"
    yield from more_rows(0 if verbose else len(report.suggestions) - _SUGGESTIONS)
    yield from _member_lines(report, verbose)
    yield from _build_lines(report, verbose)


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


def _build_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    helpful = [change for change in report.build_changes if change.helps]
    if helpful:
        yield (
            NEXT_BUILD
            if verbose
            else "Or fix the build (-v spells each for CMake, PyTorch and nvcc)"
        )
    for change in helpful[: None if verbose else _ROWS + 1]:
        is_only = sum(other.topic == change.topic for other in helpful) == 1
        is_general = is_only and change.topic != "targets" and not verbose
        where = "" if is_general else _where(change.members, report, verbose)
        text = f"{change.change}{where}: saves ~{human(change.saving)}; {change.note}"
        yield from wrapped(text)
        for tool, spelling in spellings(change) if verbose else ():
            yield from wrapped(f"{tool:<8} {spelling}", "    ", " " * 9)
    yield from more_rows(0 if verbose else len(helpful) - _ROWS - 1)
    futile = [change for change in report.build_changes if not change.helps]
    if futile and verbose:
        yield "What would not help the next build"
        for change in futile:
            yield from wrapped(
                f"{change.change}{_where(change.members, report, True)}: {change.note}"
            )
    elif flags := [change.change for change in futile if change.topic == "compression"]:
        yield from wrapped(
            f"Flags that would not help (-v says why): {'; '.join(dict.fromkeys(flags))}", ""
        )


def _where(members: Sequence[str], report: ShowReport, verbose: bool) -> str:
    """The libraries that something concerns, unless there is only one in all."""
    if not members or len(report.libraries) < 2:
        return ""
    return f" in {file_names(members, len(members) if verbose else 1)}"
