"""What the user asked for, as plain data. It is all that the verifier is told."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from wheelslim.support.spans import Span


class Architecture(NamedTuple):
    """One item of a list such as --arch: a GPU to keep, or targets to drop."""

    vendor: str  # "nvidia" or "amd"
    number: int  # 86 for capability 8.6, 0x90a for gfx90a
    features: tuple[str, ...] = ()  # AMD modes such as "xnack-"; one not given may be either
    real: bool = True  # it stands for the GPU, or for machine code
    ptx: bool = False  # it stands for PTX
    suffix: str = ""  # "a" or "f", or the name of a generic AMD target
    exact: bool = False  # as a target to drop, 90 does not also name 90a


@dataclass(frozen=True)
class LibraryRequest:
    """What may happen to one library."""

    strip: Literal["none", "debug", "all"] = "debug"
    arch: tuple[Architecture, ...] = ()  # a vendor named here loses its other GPUs
    require: tuple[Architecture, ...] = ()  # these keep their code, whatever else is said
    drop_arch: tuple[Architecture, ...] = ()
    given_up: tuple[Architecture, ...] = ()  # by the size search, which may lose GPUs
    allow_gpu_loss: bool = False
    keep_unreachable: bool = False
    keep_twins: bool = False
    min_driver: tuple[int, ...] = ()
    excluded: bool = False  # it must stay byte for byte


@dataclass(frozen=True)
class LibraryEdit:
    """A library before and after. Both spans are whole files, as `Span.of_file` gives them."""

    name: str
    old: Span
    new: Span
    request: LibraryRequest
    platform: str = "any"  # a wheel's platform tag, for a fatbin file, which has no machine
    # Containers that left the file, by their offset in `old`: the bytes that each now starts.
    # Whoever names one answers for the pointer that leads there.
    elsewhere: Mapping[int, Span] = field(default_factory=dict)
    device_library: str | None = None  # the soname through which its wrappers reach those


@dataclass(frozen=True)
class InputWheel:
    """The wheel that the outputs were made from."""

    file_name: str
    data: Span
    # Members that lie unpacked already. Each is held against the zip's CRC before it is used.
    unpacked: Mapping[str, Span] = field(default_factory=dict)


@dataclass(frozen=True)
class HostRequest:
    """How a host wheel may hand device code to the wheels of another project."""

    device_project: str
    sonames: Mapping[str, str]  # by member, the device library that it may come to need
    extras: Mapping[str, Mapping[str, LibraryRequest]]  # what each new extra asks of those members


@dataclass(frozen=True)
class WheelRequest:
    """How an output may differ from the input. Members go by their names in the input."""

    file_name: str  # its project and version are those that the folders and METADATA must state
    libraries: Mapping[str, LibraryRequest] = field(default_factory=dict)  # no others may change
    written: Mapping[str, bytes] = field(default_factory=dict)  # added or replaced, as a whole
    removed: frozenset[str] = frozenset()
    as_host: HostRequest | None = None
    # Edited libraries as they lie outside the zip. A proof of one counts only for a member that
    # the verifier finds to have the same SHA-256.
    built: Mapping[str, Span] = field(default_factory=dict)
