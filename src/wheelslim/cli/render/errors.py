"""Errors, as text."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from wheelslim.cli.render.layout import (
    wrapped,
)
from wheelslim.cli.terminal import printable
from wheelslim.errors import SizeError, WheelslimError
from wheelslim.support.sizes import human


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
