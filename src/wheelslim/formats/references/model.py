"""What a search for references is given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from wheelslim.support.spans import Span

Machine = Literal["x86-64", "aarch64", "other"]
Range = tuple[int, int]

_STEP = 2**21
_OVERLAP = 2**12


class Loaded(NamedTuple):
    """A section's bytes, and the address at which they are loaded."""

    address: int
    data: Span

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        """Pieces of bounded size with their addresses. They overlap, so that none cuts a match."""
        for start in range(0, len(self.data), _STEP):
            yield self.address + start, self.data.peek(start, _STEP + _OVERLAP)


class Program(NamedTuple):
    """The host's side of a library."""

    machine: Machine
    code: Sequence[Loaded]
    # Where the linker may have written addresses as plain numbers. Empty if it cannot have.
    constants: Sequence[Loaded] = ()
    offset_tables: Sequence[Loaded] = ()  # where a compiler puts the tables of switch statements
    global_offset_tables: Sequence[int] = ()


class Sought(NamedTuple):
    """The addresses to look for. The weaker a kind of match, the closer it has to fall."""

    starts: Sequence[int]  # of the objects, ascending
    near: Sequence[Range]  # around their starts and ends
    within: Sequence[Range]  # all that they cover
