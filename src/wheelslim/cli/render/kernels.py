"""The tables of `show --kernels`, as text."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wheelslim.cli.render.layout import (
    COLUMN_GAP,
    ELLIPSIS,
    line_width,
    more_rows,
    row_limit,
    shortened,
    table,
)
from wheelslim.cli.terminal import printable
from wheelslim.reports.show import Duplicate, KernelTable
from wheelslim.support.sizes import human
from wheelslim.support.wording import counted

_ROWS = 10  # in each table, without -v
_QUALIFIER = re.compile(r"^void |(?:\w+|\(anonymous namespace\))::")
_TOKEN = re.compile(r"\w+|\W")
_CONTEXT = 12  # the most characters to show on each side of the point where two names differ
_SHORTEST_START = 4  # an abbreviated name keeps at least this many of its first characters


def kernel_lines(kernels: KernelTable, verbose: bool) -> Iterator[str]:
    """Yield the tables of the largest templates, kernels and duplicated kernels."""
    if not kernels.kernels:
        yield "No kernels"
        return
    limit = row_limit(verbose, _ROWS)
    yield f"Largest of {counted(len(kernels.templates), 'template')} (sizes cover all targets)"
    rows: list[tuple[str, ...]] = [
        (
            human(template.size),
            f"~{human(template.zipped)}",
            str(template.instantiations),
            template.name,
        )
        for template in kernels.templates[:limit]
    ]
    yield from _name_table(("uncompressed", "zipped", "count", "template"), rows, verbose)
    yield f"Largest of {counted(len(kernels.kernels), 'kernel')}"
    rows = [
        (human(kernel.size), f"~{human(kernel.zipped)}", kernel.name)
        for kernel in kernels.kernels[:limit]
    ]
    yield from _name_table(("uncompressed", "zipped", "kernel"), rows, verbose)
    if verbose:
        yield from more_rows(len(kernels.kernels), limit, verbose)
    if kernels.duplicates:
        yield from _duplicate_lines(kernels.duplicates, verbose)


def _duplicate_lines(duplicates: Sequence[Duplicate], verbose: bool) -> Iterator[str]:
    """Yield the total size of the extra copies of kernels, and tables of the largest ones.

    Each library gets a table of its own.
    """
    wasted = human(sum(duplicate.wasted for duplicate in duplicates))
    zipped = human(sum(duplicate.wasted_zipped for duplicate in duplicates))
    repeated = counted(len(duplicates), "kernel")
    yield f"Extra copies of {repeated} take {wasted} uncompressed, ~{zipped} zipped"
    rows_by_member = defaultdict(list)
    for each in duplicates[: row_limit(verbose, _ROWS)]:
        row = (human(each.wasted), f"~{human(each.wasted_zipped)}", str(each.copies), each.name)
        rows_by_member[each.member].append(row)
    for member, rows in rows_by_member.items():
        heading = ("uncompressed", "zipped", "copies", f"kernel in {member}")
        yield from _name_table(heading, rows, verbose)


def _name_table(heading: Sequence[str], rows: Sequence[Sequence[str]], verbose: bool) -> list[str]:
    """Return a table whose last column has C++ names, which are abbreviated unless `verbose`."""
    *figure_columns, names = zip(heading, *rows, strict=True)
    if not verbose:
        room = line_width() - len(COLUMN_GAP)
        for column in figure_columns:
            room -= len(COLUMN_GAP) + max(len(cell) for cell in column)
        names = (shortened(names[0], room), *abbreviated(names[1:], room))
    align = ">" * len(figure_columns) + "<"
    return table(list(zip(*figure_columns, names, strict=True)), align)


def abbreviated(names: Sequence[str], width: int) -> list[str]:
    """Shorten C++ names to `width` characters, keeping the parts that tell them apart.

    First the namespaces are removed from a long name. If it is still too long, "..." replaces the
    parts that it has in common with similar names.
    """
    names = [printable(name) for name in names]
    unqualified = {name: _QUALIFIER.sub("", name) for name in names}
    if len(set(unqualified.values())) < len(unqualified):  # some differ only in their namespaces
        unqualified = {name: name.removeprefix("void ") for name in names}
    by_function = defaultdict(list)
    for text in dict.fromkeys(unqualified.values()):
        function = text.partition("<")[0].partition("(")[0]
        by_function[function[:width]].append(text)
    short = {}
    for similar in by_function.values():
        for text in similar:
            others = [other for other in similar if other != text]
            short[text] = _distinctive_parts(text, others, width)
    return [name if len(name) <= width else short[unqualified[name]] for name in names]


def _distinctive_parts(name: str, others: Sequence[str], width: int) -> str:
    """Shorten `name` to `width` characters, so that it can still be told from the `others`.

    Keep the start of `name`. For each other name, also keep the first word that differs.
    """
    if len(name) <= width:
        return name
    differences = set()
    for other in others:
        common_length = len(os.path.commonprefix([name, other]))  # noqa: RUF071
        differences.add(min(common_length, len(name) - 1))
    words = {index: _word_at(name, index) for index in sorted(differences)}
    text = ""
    for start_length in reversed(range(_SHORTEST_START, width - len(ELLIPSIS) + 1)):
        later_words = [word for index, word in words.items() if index >= start_length]
        text = ELLIPSIS.join([name[:start_length], *later_words]) + ELLIPSIS
        if len(text) <= width:
            break
    return shortened(text, width)


def _word_at(name: str, index: int) -> str:
    """Return the word or symbol at position `index` of `name`.

    Of a long word, return at most _CONTEXT characters on each side of that position.
    """
    token = next(token for token in _TOKEN.finditer(name) if token.end() > index)
    start = max(token.start(), index - _CONTEXT)
    end = min(token.end(), index + _CONTEXT)
    return name[start:end]
