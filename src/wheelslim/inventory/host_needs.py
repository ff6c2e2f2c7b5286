"""What a library's host code needs before it can load: other libraries, a driver, a device link."""

from __future__ import annotations

import re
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
_RUNTIME = re.compile(r"libcudart(?:[-.][0-9a-f]{8})*\.so\.(\d+)|cudart64_(\d\d)")
_DEVICE_LINK = "__cudaRegisterLinkedBinary"
_WEAK = 2


@dataclass(frozen=True)
class HostNeeds:
    """What the loader must find. Functions that are looked up at run time are not known."""

    libraries: tuple[str, ...] = ()  # by file name; in lower case on Windows
    driver: int = 0
    driver_reason: str = ""  # as in "imports cuGreenCtxCreate"
    # With -rdc, the functions that a device link defines for each of its objects.
    wanted_links: frozenset[str] = frozenset()
    defined_links: frozenset[str] = frozenset()


def read_host_needs(host: Binary) -> HostNeeds:
    """The needs of a library. An object or a fatbin has none."""
    libraries, defined = [PurePosixPath(name).name for name in host.needed], list[str]()
    imported: list[str] = []
    if isinstance(host, Pe):
        libraries, imported = _windows_imports(host)
    elif isinstance(host, Elf) and host.loaded_span:
        imported, defined = _cuda_symbols(host)
    reasons = {drivers.for_function(name): f"imports {name}" for name in sorted(imported)}
    for name in libraries:
        if match := _RUNTIME.match(name):
            reasons[drivers.for_toolkit(int(match[1] or match[2]))] = f"links {name}"
    driver = max(reasons, default=0)
    wanted_links, defined_links = (
        frozenset(name for name in names if name.startswith(_DEVICE_LINK))
        for names in (imported, defined)
    )
    reason = reasons[driver] if driver else ""
    return HostNeeds(tuple(libraries), driver, reason, wanted_links, defined_links)


def _cuda_symbols(host: Elf) -> tuple[list[str], list[str]]:
    """The symbols of CUDA that it cannot do without, and those that it defines."""
    prefixes = (b"cu", _DEVICE_LINK.encode())
    imported, defined = list[str](), list[str]()
    try:
        dynamic = Dynamic(host.tables)
        strings = dynamic.strings()
        for symbol in dynamic.symbols() if b"cu" in strings else ():
            is_optional = not symbol.section and symbol.info >> 4 == _WEAK
            if strings.startswith(prefixes, symbol.name) and not is_optional:
                (defined if symbol.section else imported).append(name_at(strings, symbol.name))
    except MalformedError:
        return [], []  # whoever edits or checks the library reports that
    return imported, defined


def _windows_imports(host: Pe) -> tuple[list[str], list[str]]:
    """The libraries that it loads, and the functions that it needs from them at once."""
    import pefile

    assert isinstance(host.data.source, NamedFile)
    kinds = ("DIRECTORY_ENTRY_IMPORT", "DIRECTORY_ENTRY_DELAY_IMPORT")
    try:
        with pefile.PE(str(host.data.source.path), fast_load=True) as image:
            image.parse_data_directories([pefile.DIRECTORY_ENTRY[f"IMAGE_{k}"] for k in kinds])
            at_once, delayed = (getattr(image, kind, ()) for kind in kinds)
            return (
                [entry.dll.decode(errors="replace").lower() for entry in (*at_once, *delayed)],
                [f.name.decode(errors="replace") for e in at_once for f in e.imports if f.name],
            )
    except pefile.PEFormatError:
        return [], []
