"""Plain-text tables and phrases that fit the terminal."""

from __future__ import annotations

import shlex
import shutil
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from typing import TypeVar

from wheelslim.cli.terminal import printable
from wheelslim.errors import SizeError, WheelslimError
from wheelslim.reports.base import GpuChange, GpuStanding, Standing
from wheelslim.support.sizes import human
from wheelslim.support.wording import and_more, counted, listed

CODECS = {"raw": "raw", "lz4": "LZ4", "zstd": "zstd", "zlib": "zlib", "concat": "concatenated"}
_NARROWEST = 40
STATUSES = {
    "native": "runs natively",
    "jit": "runs by JIT",
    "partial": "partial",
    "cannot-run": "cannot run",
    "unknown": "unknown",
}
_BRIEF_STATUSES = {"native": "native", "jit": "JIT"}
PARTS = {
    "host_code": "host code",
    "host_debug": "host debug info",
    "symbols": "symbols",
    "unreachable": "unreachable code",
    "device_debug": "device debug info",
    "other_device_code": "other device code",
    "other_files": "other files",
    "zip_headers": "zip headers",
    "architectures": "architectures",
    "reencoding": "re-encoding",
    "repacking": "repacking",
    "detached": "moved to device wheels",
    "twins": "twin cubins",
    "removed": "removed members",
}


Row = TypeVar("Row", bound=GpuChange | GpuStanding)


def line_width() -> int:
    """COLUMNS, or the terminal's width, or 80."""
    return max(_NARROWEST, shutil.get_terminal_size().columns)


def table(
    rows: Sequence[Sequence[str]],
    align: str,
    flexible: int | None = None,
    fit: Callable[[str, int], str] | None = None,
) -> list[str]:
    """`align` has < or > for each column. The `flexible` column is shortened to fit."""
    fit = fit or shortened
    rows = [[printable(text) for text in row] for row in rows]  # escapes take room too
    widths = [max(len(row[column]) for row in rows) for column in range(len(align))]
    if flexible is not None:
        excess = sum(widths) + 2 * len(widths) - line_width()
        widths[flexible] = max(12, widths[flexible] - max(0, excess))
    cells = (zip(row, align, widths, strict=True) for row in rows)
    return [
        "".join(f"  {fit(text, width):{side}{width}}" for text, side, width in row).rstrip()
        for row in cells
    ]


def gpu_table(rows: Sequence[Sequence[str]]) -> list[str]:
    return table(rows, "<<<<", 1, lambda names, width: clipped(names.split(", "), ", ", width))


def shortened(text: str, width: int) -> str:
    tail = (width - 3) // 3
    return text if len(text) <= width else f"{text[: width - 3 - tail]}...{text[-tail:]}"


def clipped(items: Sequence[str], separator: str, width: int) -> str:
    """Shorten a list by whole items, so that no GPU's name is cut in two."""
    for count in range(len(items), 0, -1):
        text = separator.join([*items[:count], *["..."] * (count < len(items))])
        if len(text) <= width:
            return text
    return shortened(separator.join(items), width)


def wrapped(text: str, indent: str = "  ", hanging: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text),
        line_width(),
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def more_rows(count: int) -> list[str]:
    """A line on the rows that were left out, if any were."""
    return [f"  {and_more(count)}, which -v shows"] if count > 0 else []


def file_names(members: Sequence[str], most: int = 2) -> str:
    """As in "a.so, b.so and 3 more". Folders are given only where names would be alike."""
    paths = list(dict.fromkeys(members))
    names = [PurePosixPath(path).name for path in paths]
    names = names if len(set(names)) == len(names) else paths
    return listed([shortened(name, line_width() - 8) for name in names], most)


def signed(size: int) -> str:
    return f"+{human(size)}" if size > 0 else human(size)


def against_limit(size: int, limit: int, name: str) -> str:
    return f"{human(abs(limit - size))} {'under' if size <= limit else 'OVER'} {name}"


def status(standing: Standing, brief: bool = False) -> str:
    """The verdict in words. A `brief` one leaves room for details beside it."""
    if standing.lost_kernels:
        return f"lacks {counted(len(standing.lost_kernels), 'kernel')}"
    return (STATUSES | _BRIEF_STATUSES if brief else STATUSES)[standing.status]


def gpu_runs(
    rows: Sequence[Row], key: Callable[[Row], tuple[str, ...]], merge: bool
) -> Iterator[tuple[str, ...]]:
    """A table row for each GPU, or with `merge`, for each run of GPUs that fare alike."""

    def run(row: Row) -> object:
        return (row.gpu.startswith("gfx"), key(row)) if merge else row.gpu

    for _, group in groupby(rows, run):
        alike = list(group)
        ids = alike[0].gpu if len(alike) == 1 else f"{alike[0].gpu}-{alike[-1].gpu}"
        names = (r.names if len(alike) == 1 else r.names.split(", ")[0] for r in alike)
        known = dict.fromkeys(name for name in names if name)
        yield ids, ", ".join(known).replace(", GPUs not made yet", ", newer"), *key(alike[0])


def sizes(before: int, after: int) -> str:
    return f"{human(before)} -> {human(after)} ({(after - before) / max(before, 1):+.0%})"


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
