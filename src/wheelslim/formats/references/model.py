"""The inputs of a search for references: the sections to search, and the addresses to find."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from wheelslim.support.spans import Span

Machine = Literal["x86-64", "aarch64", "other"]
Range = tuple[int, int]  # (start, end), where the end is excluded

_CHUNK_SIZE = 2**21
_CHUNK_OVERLAP = 2**12


class Loaded(NamedTuple):
    """A section's bytes, and the address at which they are loaded."""

    address: int
    data: Span

    def chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield the section as (address, bytes) chunks of about 2 MiB.

        The chunks overlap, so that a match on a boundary is whole in one of them.
        """
        for start in range(0, len(self.data), _CHUNK_SIZE):
            yield self.address + start, self.data.peek(start, _CHUNK_SIZE + _CHUNK_OVERLAP)


class Program(NamedTuple):
    """The host code and host data of a binary, which are searched for references."""

    machine: Machine
    code: Sequence[Loaded]
    # The sections that may hold addresses as plain numbers, without a relocation. This is empty
    # for a position-independent ELF file, which has no such addresses.
    constants: Sequence[Loaded] = ()
    offset_tables: Sequence[Loaded] = ()  # the sections that may hold tables of switch statements
    global_offset_tables: Sequence[int] = ()  # the addresses that may be the base of the GOT


class Sought(NamedTuple):
    """The addresses of the objects, usually fatbins, that a search should find references to.

    The addresses are given at three levels of precision. A pattern that often matches by chance,
    such as a plain 32-bit number, must equal one of `starts`. A more reliable pattern may point
    anywhere into `near` or `within`.
    """

    starts: Sequence[int]  # the start of each object, in ascending order
    near: Sequence[Range]  # the ranges around the objects' starts and ends
    within: Sequence[Range]  # the whole ranges that hold the objects
