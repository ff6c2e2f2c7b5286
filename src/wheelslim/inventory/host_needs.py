"""Read what a library's host code needs in order to load.

A library may need other libraries, and an NVIDIA driver that is new enough. A library built with
`nvcc -rdc` also needs a device link.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import Binary
from wheelslim.formats.elf.dynamic import Dynamic, name_at
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.pe.library import Pe
from wheelslim.gpus import drivers
from wheelslim.support.spans import NamedFile

# As in libcudart-1a2b3c4d.so.12, cudart64_12.dll and, for CUDA 11.0, cudart64_110.dll.
_RUNTIME = re.compile(r"libcudart(?:[-.][0-9a-f]{8})*\.so\.(?P<elf>\d+)|cudart64_(?P<pe>\d\d)")
_DEVICE_LINK = "__cudaRegisterLinkedBinary"
_STB_WEAK = 2


@dataclass(frozen=True)
class HostNeeds:
    """The libraries, driver and symbols that the dynamic loader must find for one library.

    Functions that the library looks up at run time, as with dlsym, are not included.
    """

    libraries: tuple[str, ...] = ()  # file names; in lower case on Windows
    driver: int = 0  # the oldest NVIDIA driver that it works with, or 0 if nothing sets a limit
    driver_reason: str = ""  # why it needs that driver, as in "imports cuGreenCtxCreate"
    # With -rdc, each object calls a function that the device link defines. These are the
    # functions of that kind that the library imports, and those that it defines.
    wanted_links: frozenset[str] = frozenset()
    defined_links: frozenset[str] = frozenset()


def read_host_needs(binary: Binary) -> HostNeeds:
    """Return what a library needs in order to load. An object file or a fatbin needs nothing."""
    libraries = [PurePosixPath(name).name for name in binary.needed]
    imported: list[str] = []
    defined: list[str] = []
    if isinstance(binary, Pe):
        libraries, imported = _windows_imports(binary)
    elif isinstance(binary, Elf) and binary.loaded_span:
        imported, defined = _cuda_symbols(binary)
    driver, reason = _oldest_driver(libraries, imported)
    return HostNeeds(
        tuple(libraries), driver, reason, _device_links(imported), _device_links(defined)
    )


def _oldest_driver(libraries: Iterable[str], imported: Iterable[str]) -> tuple[int, str]:
    """Return the oldest driver that supports these imports, and the import that sets the limit."""
    reasons = {drivers.for_function(name): f"imports {name}" for name in sorted(imported)}
    for name in libraries:
        if match := _RUNTIME.match(name):
            toolkit = int(match["elf"] or match["pe"])
            reasons[drivers.for_toolkit(toolkit)] = f"links {name}"
    driver = max(reasons, default=0)
    if not driver:
        return 0, ""
    return driver, reasons[driver]


def _device_links(symbols: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in symbols if name.startswith(_DEVICE_LINK))


def _cuda_symbols(elf: Elf) -> tuple[list[str], list[str]]:
    """Return two lists of a library's CUDA symbols: its non-weak imports, and its definitions."""
    prefixes = (b"cu", _DEVICE_LINK.encode())
    imported: list[str] = []
    defined: list[str] = []
    try:
        dynamic = Dynamic(elf.tables)
        strings = dynamic.strings()
        if b"cu" not in strings:
            return [], []
        for symbol in dynamic.symbols():
            if not strings.startswith(prefixes, symbol.name):
                continue
            binding = symbol.info >> 4
            if symbol.section:
                defined.append(name_at(strings, symbol.name))
            elif binding != _STB_WEAK:
                imported.append(name_at(strings, symbol.name))
    except MalformedError:
        return [], []  # the fault is reported when the library is edited or checked
    return imported, defined


def _windows_imports(pe: Pe) -> tuple[list[str], list[str]]:
    """Return the DLLs that a PE file imports, and the functions that it imports at load time.

    A delay-loaded DLL is in the first list, but its functions are not in the second.
    """
    import pefile

    assert isinstance(pe.data.source, NamedFile)
    directories = [
        pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"],
        pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_DELAY_IMPORT"],
    ]
    try:
        with pefile.PE(str(pe.data.source.path), fast_load=True) as image:
            image.parse_data_directories(directories)
            at_load = getattr(image, "DIRECTORY_ENTRY_IMPORT", ())
            delayed = getattr(image, "DIRECTORY_ENTRY_DELAY_IMPORT", ())
            dlls = [entry.dll.decode(errors="replace").lower() for entry in (*at_load, *delayed)]
            names = [function.name for entry in at_load for function in entry.imports]
            return dlls, [name.decode(errors="replace") for name in names if name]
    except pefile.PEFormatError:
        return [], []
