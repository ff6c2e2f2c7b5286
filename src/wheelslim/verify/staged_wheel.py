"""A finished wheel and its libraries, as the proofs read them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from wheelslim.submission import GpuList
from wheelslim.support.spans import Span
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import LibraryRequest
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import OutputNames


class Library(NamedTuple):
    """A member that may be an edited library, unpacked from both wheels."""

    name: str
    old: Span
    new: Span | None  # None if it is the same as the old
    listed: members.Listed | None  # the hash that RECORD gives for the new, if there is one
    request: LibraryRequest
    device_library: str | None = None
    device_folders: tuple[str, ...] = ()
    elsewhere: Mapping[int, Span] = MappingProxyType({})  # as in `LibraryEdit`


class StagedWheel(NamedTuple):
    """An output wheel whose listing has been checked."""

    file_name: str
    wheel: Zip
    naming: OutputNames
    names: Mapping[str, str]  # of its members, old to new
    hashes: Mapping[str, members.Listed]
    examined: Collection[str]  # as in `Submission`
    edited: Mapping[str, Span]  # what each member with a new size or CRC has to hold, by old name
    group: GpuList | None
    is_host: bool
    device_members: Collection[str]  # the joiners and stand-ins that a host of add-ons gains
