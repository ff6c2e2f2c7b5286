"""The metadata by which an extra of a host wheel chooses among device wheels.

All device wheels are versions of one project. The host requires a range of them, whose highest
serves every GPU, and each extra narrows that range to one version.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

_CPU, _FIRST_UNNUMBERED, _EVERY_GPU, _NUMBERS = 1, 1000, 9999, 10_000
_FIRST_WITH_EXTRAS = Version("2.1")
# What a device wheel says as its host does: it holds that project's code, under its licence.
_INHERITED = (
    "author", "author-email", "home-page", "project-url", "license", "license-expression",
    "license-file",
)  # fmt: skip


@dataclass(frozen=True)
class DeviceProject:
    """The project of device wheels that belongs to one release of a host project."""

    name: str
    host_name: str
    host_version: Version
    cpu_extra: str
    gpu_extras: tuple[str, ...]
    machines: tuple[str, ...] = ()  # of the Linux platforms that have device wheels

    @property
    def extras(self) -> tuple[str, ...]:
        """Every extra that the host gains."""
        return (*self.gpu_extras, self.cpu_extra)

    def part_name(self, part: int) -> str:
        """The project of a device wheel's first, second or later part."""
        return self.name if part == 1 else f"{self.name}-{part}"

    def version(self, extra: str | None) -> str:
        """The version that an extra pins, or without one, the version for every GPU."""
        if extra is None or extra == self.cpu_extra:
            return self._numbered(_CPU if extra else _EVERY_GPU)
        match = re.fullmatch(r"sm([1-9]\d\d?)", extra)
        return self._numbered(
            int(match[1]) if match else _FIRST_UNNUMBERED + sorted(self.gpu_extras).index(extra)
        )

    def _numbered(self, number: int) -> str:
        # Installers pass over pre-releases of a dependency, and a post-release cannot have
        # another. So such a host gets a range of its own among the posts of its final version.
        host = self.host_version
        is_final = str(host) == host.base_version
        block = 0 if is_final else 10**8 + zlib.crc32(str(host).encode()) % (9 * 10**8)
        return f"{host.base_version}.post{block * _NUMBERS + number}"

    def host_metadata(self, metadata: bytes) -> bytes:
        """A host wheel's METADATA, with the extras and the requirements added."""
        machines = " or ".join(f'platform_machine == "{machine}"' for machine in self.machines)
        where = f'sys_platform == "linux" and {f"({machines})" if self.machines[1:] else machines}'
        lowest, highest = self.version(self.cpu_extra), self.version(None)
        lines = []
        for extra in self.extras:
            pin = f'{self.name}=={self.version(extra)}; {where} and extra == "{extra}"'
            lines += [f"Provides-Extra: {extra}", f"Requires-Dist: {pin}"]
        lines.append(f"Requires-Dist: {self.name}>={lowest},<={highest}; {where}")
        return _with_headers(metadata, lines)

    def device_metadata(self, host: bytes, extra: str | None, part: int, parts: int) -> bytes:
        """The METADATA of one part of a device wheel. The first part requires the others."""
        fields = HeaderParser().parsestr(host.decode("latin-1"))
        version, command = self.version(extra), self.install_command(extra)
        lines = [
            f"Metadata-Version: {_metadata_version(host)}",
            f"Name: {self.part_name(part)}",
            f"Version: {version}",
            f"Summary: GPU code of {self.host_name} {self.host_version}",
            *(f"{key}: {value}" for key, value in fields.items() if key.lower() in _INHERITED),
            *(
                f"Requires-Dist: {self.part_name(n)}=={version}"
                for n in range(2, parts + 1)
                if part == 1
            ),
            "Description-Content-Type: text/plain",
            "",
            f"This is of no use by itself. It is installed by: {command}",
        ]
        return "".join(f"{line}\n" for line in lines).encode("latin-1")

    def install_command(self, extra: str | None) -> str:
        """What a user types to get this extra."""
        return (
            f'pip install "{self.host_name}[{extra}]"' if extra else f"pip install {self.host_name}"
        )


def is_part_of(project: str, name: str) -> bool:
    """Whether `name` is this device project, or that of a further part."""
    return bool(re.fullmatch(rf"{re.escape(project)}(-\d+)?", name))


def named_wheels_in(folder: Path) -> dict[Path, tuple[str, Version]]:
    """The project and version of each wheel in a folder that has a valid name."""
    found: dict[Path, tuple[str, Version]] = {}
    for path in sorted(folder.glob("*.whl")):
        with suppress(InvalidWheelFilename):
            found[path] = parse_wheel_filename(path.name)[:2]
    return found


def _metadata_version(metadata: bytes) -> Version:
    match = re.search(rb"(?im)^Metadata-Version:[ \t]*(\d+\.\d+)", metadata)
    return max(Version(match[1].decode() if match else "0"), _FIRST_WITH_EXTRAS)


def _with_headers(metadata: bytes, lines: Iterable[str]) -> bytes:
    """Add lines after the last header, and leave every other byte as it is."""
    newline = b"\r\n" if metadata.partition(b"\n")[0].endswith(b"\r") else b"\n"
    blank_line = re.search(rb"\n(?=\r?\n)", metadata)
    end = blank_line.end() if blank_line else len(metadata)
    version = str(_metadata_version(metadata)).encode()
    headers = re.sub(
        rb"(?im)^(Metadata-Version:[ \t]*)\S+", rb"\g<1>" + version, metadata[:end], count=1
    )
    headers += b"" if headers.endswith(b"\n") else newline
    return headers + b"".join(line.encode() + newline for line in lines) + metadata[end:]
