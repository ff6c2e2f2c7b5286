"""The tables of `show --kernels`, as text."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wheelslim.cli.render.layout import line_width, shortened, table
from wheelslim.cli.terminal import printable
from wheelslim.reports.show import KernelTable
from wheelslim.support.sizes import human
from wheelslim.support.wording import counted

_QUALIFIER = re.compile(r"^void |(?:\w+|\(anonymous namespace\))::")
_TOKEN = re.compile(r"\w+|\W")
_GAP = "..."


def kernel_lines(kernels: KernelTable, most: int | None) -> Iterator[str]:
    """The largest templates, kernels and duplicates: `most` of each, or all with whole names."""

    def rows_of(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
        *figures, names = zip(head, *rows, strict=True)
        room = line_width() - sum(2 + max(map(len, column)) for column in figures) - 2
        brief = (shortened(names[0], room), *told_apart(names[1:], room)) if most else names
        return table(list(zip(*figures, brief, strict=True)), ">" * len(figures) + "<")

    if not kernels.kernels:
        yield "No kernels"
        return
    yield f"Largest of {counted(len(kernels.templates), 'template')} (code for all targets)"
    yield from rows_of(
        ("uncompressed", "zipped", "count", "template"),
        [
            (human(t.size), f"~{human(t.zipped)}", str(t.instantiations), t.name)
            for t in kernels.templates[:most]
        ],
    )
    yield f"Largest of {counted(len(kernels.kernels), 'kernel')}"
    yield from rows_of(
        ("uncompressed", "zipped", "kernel"),
        [(human(k.size), f"~{human(k.zipped)}", k.name) for k in kernels.kernels[:most]],
    )
    if not kernels.duplicates:
        return
    wasted = human(sum(duplicate.wasted for duplicate in kernels.duplicates))
    zipped = human(sum(duplicate.wasted_zipped for duplicate in kernels.duplicates))
    repeated = counted(len(kernels.duplicates), "kernel")
    yield f"Extra copies of {repeated} take {wasted} uncompressed, ~{zipped} zipped"
    shown = kernels.duplicates[:most]
    for member in dict.fromkeys(duplicate.member for duplicate in shown):
        yield from rows_of(
            ("uncompressed", "zipped", "copies", f"kernel in {member}"),
            [
                (human(d.wasted), f"~{human(d.wasted_zipped)}", str(d.copies), d.name)
                for d in shown
                if d.member == member
            ],
        )


def told_apart(names: Sequence[str], width: int) -> list[str]:
    """Names that fit `width`. A long one loses its namespaces, then what others have too."""
    names = list(map(printable, names))
    bare = {name: _QUALIFIER.sub("", name) for name in names}
    if len(set(bare.values())) < len(bare):  # some differ only in their namespaces
        bare = {name: name.removeprefix("void ") for name in names}
    alike = defaultdict(list)
    for text in dict.fromkeys(bare.values()):
        alike[text.partition("<")[0].partition("(")[0][:width]].append(text)
    brief = {
        text: _fitted(text, [other for other in texts if other != text], width)
        for texts in alike.values()
        for text in texts
    }
    return [name if len(name) <= width else brief[bare[name]] for name in names]


def _fitted(name: str, others: Sequence[str], width: int) -> str:
    """Its start, and the words at which it first departs from each of the others."""
    if len(name) <= width:
        return name
    starts = [token.start() for token in _TOKEN.finditer(name)]
    forks = {len(os.path.commonprefix([name, other])) for other in others}  # noqa: RUF071
    forks = {min(fork, len(name) - 1) for fork in forks}
    text = ""
    for head in range(width - len(_GAP), 3, -1):
        pieces = [name[:head]]
        for fork in sorted(fork for fork in forks if fork >= head):
            start = max(fork - 12, *(start for start in starts if start <= fork))
            word = _TOKEN.match(name, fork)
            pieces.append(name[start : min(word.end() if word else fork + 1, fork + 12)])
        if len(text := _GAP.join(pieces) + _GAP) <= width:
            break
    return shortened(text, width)
