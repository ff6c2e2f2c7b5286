"""Tables, line wrapping and short phrases that the text reports share."""

from __future__ import annotations

import shlex
import shutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from typing import TypeVar

from wheelslim.cli.terminal import printable
from wheelslim.errors import SizeError, WheelslimError
from wheelslim.reports.base import GpuChange, GpuStanding, Standing
from wheelslim.support.sizes import human
from wheelslim.support.wording import and_more, counted, listed

# Even -v cuts a list short, since a wheel may have thousands of files. --json has everything.
VERBOSE_ROWS = 30  # for a list with one item in each row
VERBOSE_NAMES = 10  # for a list within a sentence, or under a row of another list
CODECS = {"raw": "raw", "lz4": "LZ4", "zstd": "zstd", "zlib": "zlib", "concat": "concatenated"}
STATUSES = {
    "native": "runs natively",
    "jit": "runs by JIT",
    "partial": "partial",
    "cannot-run": "cannot run",
    "unknown": "unknown",
}
_BRIEF_STATUSES = STATUSES | {"native": "native", "jit": "JIT"}
# The labels for the kinds of bytes in `show`, and for the steps that save bytes in `repair`.
SIZE_LABELS = {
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
    "detached": "moved to add-ons",
    "twins": "duplicate cubins",
    "removed": "removed files",
}
ELLIPSIS = "..."
COLUMN_GAP = "  "
_NARROWEST_LINE = 40
_NARROWEST_COLUMN = 12

Row = TypeVar("Row", bound=GpuChange | GpuStanding)


def line_width() -> int:
    """Return the width of reports: $COLUMNS, or else the terminal's width, or else 80."""
    return max(_NARROWEST_LINE, shutil.get_terminal_size().columns)


def shortened(text: str, width: int) -> str:
    """Return `text` in at most `width` characters, with "..." in place of its middle if needed."""
    if len(text) <= width:
        return text
    room = width - len(ELLIPSIS)
    tail = room // 3
    return text[: room - tail] + ELLIPSIS + text[-tail:]


def clipped(items: Sequence[str], separator: str, width: int) -> str:
    """Join as many whole items as fit in `width`, and end with "..." if some are left out."""
    whole = separator.join(items)
    if len(whole) <= width:
        return whole
    for count in range(len(items) - 1, 0, -1):
        text = separator.join([*items[:count], ELLIPSIS])
        if len(text) <= width:
            return text
    return shortened(whole, width)


def table(
    rows: Sequence[Sequence[str]],
    align: str,
    flexible: int | None = None,
    shorten: Callable[[str, int], str] = shortened,
) -> list[str]:
    """Return the rows as lines with aligned columns.

    `align` has "<" (left) or ">" (right) for each column. If the table is too wide, `shorten` is
    applied to the cells of the column whose index is `flexible`.
    """
    rows = [[printable(text) for text in row] for row in rows]  # escapes take room too
    widths = [max(len(row[column]) for row in rows) for column in range(len(align))]
    if flexible is not None:
        excess = sum(widths) + len(COLUMN_GAP) * len(widths) - line_width()
        widths[flexible] = max(_NARROWEST_COLUMN, widths[flexible] - max(0, excess))
    lines = []
    for row in rows:
        line = ""
        for text, side, width in zip(row, align, widths, strict=True):
            line += f"{COLUMN_GAP}{shorten(text, width):{side}{width}}"
        lines.append(line.rstrip())
    return lines


def gpu_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table whose rows have a GPU's id, its product names, and two more cells."""

    def drop_whole_names(names: str, width: int) -> str:
        return clipped(names.split(", "), ", ", width)

    return table(rows, "<<<<", flexible=1, shorten=drop_whole_names)


def wrapped(text: str, indent: str = "  ", hanging: str = "  ") -> list[str]:
    """Escape `text` and wrap it into lines.

    The first line starts with `indent`, and later lines with `indent` plus `hanging`.
    """
    return textwrap.wrap(
        printable(text),
        line_width(),
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def row_limit(verbose: bool, usual: int) -> int:
    """Return how many rows of a list to print: `usual`, or more with -v."""
    return VERBOSE_ROWS if verbose else usual


def more_rows(total: int, shown: int, verbose: bool, indent: str = "  ") -> list[str]:
    """Return a line that says how many rows were left out, or [] if all `total` were shown."""
    if total <= shown:
        return []
    rest = indent + and_more(total - shown)
    if verbose:
        return [f"{rest}, which --json lists"]
    if total <= VERBOSE_ROWS:
        return [f"{rest}, which -v shows"]
    return [f"{rest} (-v shows the first {VERBOSE_ROWS}, and --json lists all)"]


def wrapped_rows(rows: Sequence[str], limit: int, verbose: bool) -> list[str]:
    """Return the first `limit` rows, each wrapped, and then a line that counts any other rows."""
    lines = []
    for row in rows[:limit]:
        lines += wrapped(row)
    return lines + more_rows(len(rows), limit, verbose)


def file_names(members: Sequence[str], most: int = 2) -> str:
    """Return a phrase such as "a.so, b.so and 3 more". Use paths if two files share a name."""
    paths = list(dict.fromkeys(members))
    names = [PurePosixPath(path).name for path in paths]
    if len(set(names)) < len(names):
        names = paths
    longest = line_width() - 8  # leaves room for an indent and punctuation
    return listed([shortened(name, longest) for name in names], most)


def signed(size: int) -> str:
    """Return a change in size with its sign, such as "+1.5 MiB"."""
    return f"+{human(size)}" if size > 0 else human(size)


def size_change(before: int, after: int) -> str:
    """Return a phrase such as "105.5 KiB -> 39.8 KiB (-62%)"."""
    return f"{human(before)} -> {human(after)} ({(after - before) / max(before, 1):+.0%})"


def against_limit(size: int, limit: int, limit_name: str) -> str:
    """Return a phrase such as "3.2 MiB OVER PyPI's limit"."""
    side = "under" if size <= limit else "OVER"
    return f"{human(abs(limit - size))} {side} {limit_name}"


def status(standing: Standing, brief: bool = False) -> str:
    """Return how well a GPU runs an input, such as "runs by JIT", or just "JIT" if `brief`."""
    if standing.lost_kernels:
        return f"lacks {counted(len(standing.lost_kernels), 'kernel')}"
    words = _BRIEF_STATUSES if brief else STATUSES
    return words[standing.status]


def first_name(names: str) -> str:
    """Return the first of a GPU's product names: "H100" for "H100, H200, GH200"."""
    return names.partition(", ")[0]


def name_and_id(names: str, gpu: str) -> str:
    """Return a label such as "H100 (9.0)", or just the id `gpu` if there are no `names`."""
    return f"{first_name(names)} ({gpu})" if names else gpu


def gpu_rows(
    gpus: Sequence[Row], cells: Callable[[Row], tuple[str, ...]], merge: bool
) -> Iterator[tuple[str, ...]]:
    """Yield a table row for each GPU: its id, its product names, and then `cells(gpu)`.

    With `merge`, consecutive GPUs of one vendor share a row if their cells are equal.
    """

    def merge_key(row: Row) -> object:
        is_amd = row.gpu.startswith("gfx")
        return (is_amd, cells(row)) if merge else row.gpu

    for _, group in groupby(gpus, merge_key):
        first, *others = group
        if not others:
            yield first.gpu, first.names, *cells(first)
            continue
        products = dict.fromkeys(first_name(row.names) for row in (first, *others) if row.names)
        names = ", ".join(products).replace(", GPUs not made yet", ", newer")
        yield f"{first.gpu}-{others[-1].gpu}", names, *cells(first)


def skipped_check_lines(reasons: Iterable[str]) -> Iterator[str]:
    """Yield a note for each check that the verifier could not run on this machine."""
    for reason in dict.fromkeys(reasons):
        yield from wrapped(f"Not checked on this machine: {reason}", indent="")


def error_lines(error: WheelslimError) -> Iterator[str]:
    """Yield the lines that report an error: its message, any ways to fit a limit, and its hint."""
    # A line break in the message starts a new line, but one in a file's name is escaped.
    location = printable(str(error).removesuffix(error.message))
    yield from f"wheelslim: error: {location}{error.message}".split("\n")
    if isinstance(error, SizeError) and error.remedies:
        yield "These options fit within the limit:"
        for remedy in error.remedies:
            yield f"  {human(remedy.size):>10}  {shlex.join(remedy.flags)}"
            for cost in remedy.costs:
                yield from wrapped(cost, indent=" " * 14)  # under the flags
    if error.hint:
        yield f"hint: {error.hint}"
