"""The types that the verifier's checks share: an output wheel, and a library in it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from wheelslim.submission import GpuList
from wheelslim.support.spans import Span
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import LibraryRequest
from wheelslim.verify.same.members import RecordHash
from wheelslim.verify.same.naming import OutputNames


class Library(NamedTuple):
    """A wheel member to verify as a library, with its content in the input and in the output."""

    name: str
    old: Span
    new: Span | None  # None if the member is unchanged
    record_hash: RecordHash | None  # the hash of `new` in the output's RECORD
    request: LibraryRequest
    # These three are set if fatbins moved to add-ons. `LibraryEdit` describes them.
    joiner: str | None = None
    joiner_folders: tuple[str, ...] = ()
    detached: Mapping[int, Span] = MappingProxyType({})


class StagedWheel(NamedTuple):
    """An output wheel whose zip structure and member names have been checked."""

    file_name: str
    wheel: Zip
    naming: OutputNames
    names: Mapping[str, str]  # each member's name in the output, by its name in the input
    hashes: Mapping[str, RecordHash]  # the hashes in the output's RECORD, by new name
    examined: Collection[str]  # the libraries to verify even if they are unchanged
    edited: Mapping[str, Span]  # the expected content of each changed member, by old name
    group: GpuList | None  # the GPUs that the wheel is for, if it is one complete wheel of a split
    is_host: bool  # the wheel's GPU code has moved to add-ons
    joiner_members: Collection[str]  # the members that a host wheel gains to load its add-ons
