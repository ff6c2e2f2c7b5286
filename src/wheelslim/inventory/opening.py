"""Open one library: its host, its containers, and the device code outside those.

Worker processes import this module first, so it knows nothing of packages and options.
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


class Copies(NamedTuple):
    """Members with the same bytes, and a file that holds those."""

    names: tuple[str, ...]
    path: Path


def expect_library(size: int, workers: Workers) -> None:
    """Start the processes once the input proves large, so that they load while it is inflated."""
    if workers.expect(size):
        workers.pool.isolated.start(1, [lief_model.__name__, "lief"])
        workers.pool.start_processes([__name__, "numpy"])


class _ModelNeededError(Exception):
    """Opening a library stopped, since it has device code and LIEF has yet to read it."""


def open_library(copies: Copies, platform: str | None, workers: Workers) -> Library | None:
    """Return the library, or None if the file only starts like one.

    LIEF runs in the isolated process, and only for a library that needs it.
    """
    try:
        return workers.call(_open, *copies, platform, None)
    except _ModelNeededError as needed:
        (kind,) = needed.args
    try:
        model = workers.isolated(partial(lief_model.read_model, kind, copies.path))
    except CrashError:
        fault = "LIEF crashed on it"
    except MalformedError as error:
        fault = str(error)
    else:
        return workers.call(_open, *copies, platform, model)
    reason = LeftAlone(Cause.MALFORMED, fault)
    return Library(copies.names, Span.of_file(copies.path), left_alone=reason)


def _open(
    names: tuple[str, ...], path: Path, platform: str | None, model: Model | None
) -> Library | None:
    def lief(kind: Literal["elf", "pe"], path: Path) -> Model:
        if model is None:
            raise _ModelNeededError(kind)
        return model

    data = Span.of_file(path)
    try:
        host = detect.open_host(path, lief)
        if not host:
            return None
        containers = locate_containers(host)
        reason = host.why_left_alone or _why_foreign(host, platform, bool(containers))
        library = Library(
            names,
            data,
            host,
            containers,
            LeftAlone(Cause.UNSUPPORTED, reason) if reason else None,
            kernels=KernelIndex(located.container for located in containers),
            needs=read_host_needs(host),
        )
        place: Location = "embedded" if host.is_linked else "archive"
        return replace(library, unmanaged=find_unmanaged(library.name, place, library.host_parts()))
    except MalformedError as error:
        return Library(names, data, left_alone=LeftAlone(Cause.MALFORMED, str(error)))


def _why_foreign(host: Binary, platform: str | None, has_device_code: bool) -> str:
    """A file for another machine is data, like firmware, whose readers may need any byte."""
    if isinstance(host, Pe) and platform and not _WINDOWS.search(platform):
        is_data = host.strippable("all") and not has_device_code
        return "it is for Windows, and the wheel is not" if is_data else ""
    machine = detect.machine_of(host.data.peek(0, 20))
    if not machine or platform is None:
        return ""
    if platform == "any":
        is_native = has_device_code or machine in ("x86_64", "aarch64")
    else:
        is_native = "linux" in platform and f"_{machine}" in platform
    return "" if is_native else f"it is for another machine than the wheel: {machine}"
