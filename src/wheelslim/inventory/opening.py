"""Open one library: parse the file, and find its containers and any other GPU code.

Worker processes import this module when they start. To keep that fast, it imports nothing from
`packages` or `options`.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats import detect, lief_model
from wheelslim.formats.binary import Binary
from wheelslim.formats.lief_model import Model
from wheelslim.formats.pe.library import Pe
from wheelslim.inventory.host_needs import read_host_needs
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.inventory.locate import locate_containers
from wheelslim.inventory.unmanaged import Location, find_unmanaged
from wheelslim.support.processes import CrashError
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers

_WINDOWS = re.compile(r"\bwin")
_ELF_MACHINE_END = 20  # the offset just past e_machine in an ELF header


class Copies(NamedTuple):
    """The members that have identical bytes, and one file on disk that holds those bytes."""

    names: tuple[str, ...]
    path: Path


def expect_library(size: int, workers: Workers) -> None:
    """Add a library's size to a running total, and start the workers once the total is large.

    The worker processes then import their modules while the libraries are still being unzipped.
    """
    if workers.expect(size):
        workers.pool.isolated.start(1, [lief_model.__name__, "lief"])
        workers.pool.start_processes([__name__, "numpy"])


class _ModelNeededError(Exception):
    """A signal that the library holds GPU code, so LIEF must read it before it can be opened."""


def open_library(copies: Copies, platform: str | None, workers: Workers) -> Library | None:
    """Parse a file and return it as a `Library`, or return None if it is not a library after all.

    A library with GPU code is also read by the parser LIEF. LIEF runs in a process of its own. If
    that process crashes, the library is marked as malformed and wheelslim carries on.
    """
    try:
        return workers.call(_open, copies, platform, None)
    except _ModelNeededError as needed:
        (kind,) = needed.args
    try:
        model = workers.isolated(partial(lief_model.read_model, kind, copies.path))
    except CrashError:
        return _malformed(copies, "the parser LIEF crashed while reading it")
    except MalformedError as error:
        return _malformed(copies, str(error))
    return workers.call(_open, copies, platform, model)


def _open(copies: Copies, platform: str | None, model: Model | None) -> Library | None:
    """Parse a library, or return None if the file is not one.

    `model` is what the parser LIEF read from the file, or None if LIEF has not run yet. Raise
    `_ModelNeededError` if `model` is None and the library cannot be opened without LIEF.
    """

    def get_model(kind: Literal["elf", "pe"], path: Path) -> Model:
        if model is None:
            raise _ModelNeededError(kind)
        return model

    data = Span.of_file(copies.path)
    try:
        binary = detect.open_binary(copies.path, get_model)
        if not binary:
            return None
        containers = locate_containers(binary)
        reason = binary.why_left_alone or _why_foreign(binary, platform, bool(containers))
        library = Library(
            copies.names,
            data,
            binary,
            containers,
            left_alone=LeftAlone(Cause.UNSUPPORTED, reason) if reason else None,
            kernels=KernelIndex(located.container for located in containers),
            needs=read_host_needs(binary),
        )
        location: Location = "embedded" if binary.is_linked else "archive"
        unmanaged = find_unmanaged(library.name, location, library.host_parts())
        return replace(library, unmanaged=unmanaged)
    except MalformedError as error:
        return _malformed(copies, str(error))


def _malformed(copies: Copies, fault: str) -> Library:
    reason = LeftAlone(Cause.MALFORMED, fault)
    return Library(copies.names, Span.of_file(copies.path), left_alone=reason)


def _why_foreign(binary: Binary, platform: str | None, has_device_code: bool) -> str:
    """If a file is not built for the wheel's platform, return a reason not to edit it. Else "".

    Such a file is data, like firmware, and the program that reads it may need any of its bytes.
    """
    if platform is None:
        return ""
    if isinstance(binary, Pe) and platform and not _WINDOWS.search(platform):
        if binary.strippable("all") and not has_device_code:
            return "it is for Windows but the wheel is not, so wheelslim does not edit it"
        return ""
    machine = detect.machine_of(binary.data.peek(0, _ELF_MACHINE_END))
    if not machine:
        return ""
    if platform == "any":
        is_native = has_device_code or machine in ("x86_64", "aarch64")
    else:
        is_native = "linux" in platform and f"_{machine}" in platform
    if is_native:
        return ""
    return (
        f"it is built for another machine type ({machine}) than the wheel is, "
        "so wheelslim treats it as data and does not edit it"
    )
