"""Read a joiner and its packs without running them, for `show`, `diff` and `check`.

The joiner is the library that assembles fatbins at load time, and a pack is a file of GPU code that
an add-on installs. A pack's "mark" is the hash that ends the file and is in its name.
"""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.dynamic import Dynamic
from wheelslim.formats.elf.tables import Tables
from wheelslim.formats.joiner import table
from wheelslim.formats.joiner.pack import mark_of
from wheelslim.formats.joiner.table import CONTAINER, RUN, ContainerRow, RunRow
from wheelslim.support.spans import Span, align_up

Kind = Literal["joiner", "pack", "stand-in"]
# A pack is "lost" if it is absent although its add-on is installed: a part of that add-on is
# missing, or the add-on is from another build.
State = Literal["present", "absent", "lost", "unusable"]

_KINDS: dict[str, Kind] = {
    table.TABLE_SECTION: "joiner",  # first, since a joiner has a data section too
    table.DATA_SECTION: "pack",
    table.STAND_IN_SECTION: "stand-in",
}
_LABEL_IN_NAME = re.compile(r"libpack-[0-9a-f]{12}-([\w-]+)\.")
# The advice comes from the input, so only a plain "name==version" is taken from it.
_PIN_IN_CURE = re.compile(rb'[^"\0]*"([A-Za-z0-9][\w.-]*==[\w.!+]+)"')
_LONGEST_CURE = 512
_WORD = struct.Struct("<Q")


class _Format(NamedTuple):
    """The layout of one version of the joiner's table, with only the fields that are read here.

    The joiner is the library that reassembles fatbins from add-ons, as its table directs.
    """

    head: struct.Struct  # gives the packs' offset and count, and the runs' and containers' offsets
    pack: struct.Struct  # gives a pack's size and mark
    marks_hash_data: bool  # whether a mark is a hash of the pack's data, and so shows damage


# By the table's first eight bytes. The first format, which wheelslim 0.1 wrote, has zeros there.
_FORMATS = {
    bytes(8): _Format(struct.Struct("<144x4q"), struct.Struct("<24xq40x16s"), False),
    table.MAGIC: _Format(struct.Struct("<40x3q8xq"), struct.Struct("<8xq32x16s40x"), True),
}


class PackStatus(NamedTuple):
    """Whether an add-on's file of GPU code is installed and usable, and which targets it holds."""

    name: str  # the file name in the joiner's DT_NEEDED, which the pack and its stand-in share
    targets: tuple[str, ...]
    state: State
    requirement: str | None  # of its add-on, as "demo-device-sm90==1.0"; None if unknown
    is_default: bool  # whether an install without extras brings its add-on; False if unknown


class Joined(NamedTuple):
    """The fatbins and bundles that a split library would get from the available add-on files."""

    containers: dict[str, Span]  # by symbol
    packs: dict[str, PackStatus]  # by pack label


class PackFiles:
    """The available add-on files of GPU code, indexed by the hash that each file ends with.

    File names cannot be the keys, since tools such as auditwheel rename the files.
    """

    def __init__(self, files: Iterable[tuple[str, Span]]) -> None:
        """`files` are pairs of a file name and its content. Several may have the same name."""
        self.names: set[str] = set()
        self._data: dict[bytes, list[Span]] = {}
        for name, file in files:
            self.names.add(name)
            with suppress(MalformedError):
                data = _section(file, table.DATA_SECTION)
                size = max(len(data) - table.MARK_SIZE, 0)
                self._data.setdefault(data.read(size), []).append(data.part(0, size))

    def with_mark(self, mark: bytes) -> list[Span]:
        """Return the GPU code of each add-on file that ends with the hash `mark`."""
        return self._data.get(mark, [])


def kind_of(data: Span) -> Kind | None:
    """Return whether a file is a "pack", a "stand-in" or a "joiner", or None if it is none.

    `split` adds these files. A pack holds an add-on's GPU code. A stand-in is the empty file that
    replaces an absent pack. A joiner is the library that reassembles the code at load time. An
    unreadable file gives None too.
    """
    with suppress(MalformedError):
        names = Tables(data).names
        return next((kind for name, kind in _KINDS.items() if name.encode() in names), None)
    return None


def read_joiner(joiner: Span, packs: PackFiles, neighbours: Iterable[str] = ()) -> Joined:
    """Return the fatbins and bundles that the library `joiner` would assemble at load time.

    `packs` are the available add-on files of GPU code. The code of a damaged file is left out.
    `neighbours` are the file names in the folder where `joiner` looks for add-on files.
    """
    rows = _section(joiner, table.TABLE_SECTION)
    format_ = _FORMATS.get(rows.read(0, len(table.MAGIC)))
    if not format_:
        raise MalformedError(
            "the library that loads the add-ons is damaged, or a newer wheelslim wrote it; "
            "reinstall the wheel, or upgrade wheelslim"
        )
    packs_at, pack_count, runs_at, containers_at = rows.unpack(format_.head)
    pack_rows = list(format_.pack.iter_unpack(rows.read(packs_at, pack_count * format_.pack.size)))
    sources: list[Span | None] = [_section(joiner, table.DATA_SECTION)]
    needed = Dynamic(Tables(joiner)).needed()
    statuses = {}
    containers = {}
    try:
        index = json.loads(_section(joiner, table.INDEX_SECTION).read())
        for (label, name, targets), (size, mark) in zip(index["packs"], pack_rows[1:], strict=True):
            found = packs.with_mark(mark)
            data = next((d for d in found if _is_intact(d, name, size, mark, format_)), None)
            # auditwheel adds a hash to each name, and leaves the mark in it.
            needed_name = next((n for n in needed if mark.decode() in n), name)
            state: State = "present"
            if data is None:
                state = "unusable" if found or needed_name in packs.names else "absent"
            requirement, is_default = _addon_of(rows, packs_at, number=len(sources))
            statuses[label] = PackStatus(
                needed_name, tuple(targets), state, requirement, is_default
            )
            sources.append(data)
        for symbol, number in index["symbols"].items():
            row = ContainerRow(*rows.unpack(CONTAINER, containers_at + number * CONTAINER.size))
            containers[symbol] = _lay_out(row, _read_runs(rows, runs_at, row), sources)
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise MalformedError("the library that loads the add-ons has damaged tables") from error
    return Joined(containers, _with_lost_packs(statuses, neighbours))


def _addon_of(rows: Span, packs_at: int, number: int) -> tuple[str | None, bool]:
    """Return the requirement that installs add-on file `number`, and whether it is a default one.

    A requirement looks like "demo-device-sm90==1.0". It is parsed from the advice in the table
    `rows` on how to reinstall the file. Return (None, False) if that advice is unreadable, or if
    wheelslim 0.1 wrote the table, which then has no advice.
    """
    if rows.read(0, len(table.MAGIC)) != table.MAGIC:
        return None, False
    row = table.PackRow(*rows.unpack(table.PACK, packs_at + number * table.PACK.size))
    if not 0 <= row.cure < len(rows):
        return None, False
    match = _PIN_IN_CURE.match(rows.peek(row.cure, _LONGEST_CURE))
    if not match:
        return None, False
    return match[1].decode(), bool(row.is_default)


def _read_runs(rows: Span, runs_at: int, container: ContainerRow) -> list[RunRow]:
    """Return a `RunRow` for each byte range that a fatbin or bundle is assembled from.

    `runs_at` is the offset of the first `RunRow` in the table `rows`.
    """
    start = runs_at + container.first_run * RUN.size
    size = (container.end_run - container.first_run) * RUN.size
    return [RunRow(*fields) for fields in RUN.iter_unpack(rows.read(start, size))]


def _with_lost_packs(
    statuses: dict[str, PackStatus], neighbours: Iterable[str]
) -> dict[str, PackStatus]:
    """Return `statuses`, with "absent" changed to "lost" if the file's add-on seems installed.

    An add-on installs all the files of its GPU group, such as sm90. So if one file of a group is
    installed, the others should be too.
    """
    installed = [match[1] for match in map(_LABEL_IN_NAME.match, neighbours) if match]
    installed += [label for label, pack in statuses.items() if pack.state != "absent"]
    groups = {table.group_of(label) for label in installed}
    marked = dict(statuses)
    for label, pack in statuses.items():
        if pack.state == "absent" and table.group_of(label) in groups:
            marked[label] = pack._replace(state="lost")
    return marked


def _section(data: Span, name: str) -> Span:
    tables = Tables(data)
    if name.encode() not in tables.names:
        raise MalformedError(f"it has no section {name}")
    row = tables.sections[tables.names.index(name.encode())]
    return data.part(row.offset, row.size)


def _is_intact(data: Span, name: str, size: int, mark: bytes, format_: _Format) -> bool:
    """Return whether an add-on file's GPU code has the expected `size` and the hash `mark`.

    For files that wheelslim 0.1 wrote, only the size can be checked.
    """
    if len(data) != size:
        return False
    if not format_.marks_hash_data:
        return True
    return mark_of(name.partition(".")[0], [data]).encode() == mark


def _lay_out(row: ContainerRow, runs: Sequence[RunRow], sources: Sequence[Span | None]) -> Span:
    """Assemble a fatbin or bundle from the byte ranges `runs`, as happens at load time.

    `sources` has the GPU code of each file that the ranges come from, or None for a missing file.
    """
    pieces: dict[int, Span] = {}  # by the number of the run
    paddings: dict[int, Span] = {}
    size = count = 0
    for number, run in enumerate(runs, row.first_run):
        source = sources[run.pack]
        if source is None:
            continue
        start = align_up(size, run.alignment)
        paddings[number] = Span.of_zeros(start - size)
        pieces[number] = source.part(run.source, run.size)
        if run.entry:
            pieces[run.entry] = _with_word(pieces[run.entry], 0, start)
        size = start + run.size
        count += run.weight
    if count:
        pieces[row.first_run] = _with_word(pieces[row.first_run], row.counter, count)
    spans = []
    for number, piece in pieces.items():
        spans += [paddings[number], piece]
    return Span.of_parts(spans)


def _with_word(data: Span, offset: int, value: int) -> Span:
    """Return `data` with a 64-bit `value` written at `offset`."""
    word = Span.of_bytes(_WORD.pack(value))
    return Span.of_parts([data.part(0, offset), word, data.part(offset + _WORD.size)])
