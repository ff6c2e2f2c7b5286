"""The metadata by which an extra of a host wheel chooses among device wheels.

All device wheels are versions of one project. The host requires a range of them, whose highest
serves every GPU, and each extra narrows that range to one version.
"""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass

from packaging.version import Version

from wheelslim.packages.wheel.names import escaped
from wheelslim.packages.wheel.release_metadata import device_metadata, install_command, with_headers

_CPU, _FIRST_UNNUMBERED, EVERY_GPU, _NUMBERS = 1, 1000, 9999, 10_000


def folder_of(project: str) -> str:
    """The top-level folder of a project's device libraries."""
    return f"{escaped(project)}.device-code"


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
            return self._numbered(_CPU if extra else EVERY_GPU)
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
        return with_headers(metadata, lines)

    def device_metadata(self, host: bytes, extra: str | None, part: int, parts: int) -> bytes:
        """The METADATA of one part of a device wheel. The first part requires the others."""
        version = self.version(extra)
        others = (f"{self.part_name(n)}=={version}" for n in range(2, parts + 1) if part == 1)
        release, command = (
            f"{self.host_name} {self.host_version}",
            install_command(self.host_name, extra),
        )
        return device_metadata(host, self.part_name(part), version, others, release, command)
