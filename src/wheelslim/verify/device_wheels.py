"""Prove device wheels, and choose among them as an installer would."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.errors import VerificationError, in_member
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers
from wheelslim.verify.libraries import STAGE
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import FileName
from wheelslim.verify.zip_rules import check_zip, is_bomb

if TYPE_CHECKING:
    from packaging.requirements import Requirement


class _Wheel(NamedTuple):
    name: FileName
    tags: frozenset[Tag]
    requirements: tuple[str, ...]
    files: Mapping[str, Span]  # unpacked, by where they are installed


def installed_path(member: str, wheel_file: bytes) -> str:
    """Where an installer puts a member of the wheel with this WHEEL file, as in "platlib/a.so"."""
    top, _, rest = member.partition("/")
    if top.endswith(".data"):
        return rest
    is_pure = str(BytesHeaderParser().parsebytes(wheel_file)["Root-Is-Purelib"]).strip().lower()
    return f"{'purelib' if is_pure == 'true' else 'platlib'}/{member}"


class DeviceIndex:
    """The device wheels of a release, as if they were on a package index."""

    def __init__(
        self, paths: Mapping[str, Path], workers: Workers, new_path: Callable[[], Path]
    ) -> None:
        """Read the finished files, given by the names that they are to have."""
        self._wheels = workers.map(
            STAGE,
            lambda name: _read_wheel(name, Span.of_file(paths[name]), new_path),
            list(paths),
            lambda name: paths[name].stat().st_size // 1024,
        )
        seen: dict[tuple[str, str], tuple[str, ...]] = {}
        for wheel in self._wheels:
            if seen.setdefault(wheel.name.release, wheel.requirements) != wheel.requirements:
                raise VerificationError(
                    f"the wheels of {wheel.name.project} differ in what they require"
                )

    def install(
        self, requirements: list[str], host: FileName, extra: str | None
    ) -> dict[str, Span]:
        """The files that come with a host wheel which has these requirements on device wheels."""
        results = [self._install(requirements, tag, extra) for tag in _tags(host)]
        if any(files != results[0] for files in results):
            raise VerificationError("which device wheel it gets depends on the user's machine")
        return results[0]

    def _install(self, requirements: list[str], tag: Tag, extra: str | None) -> dict[str, Span]:
        environment = {**_platform_markers(tag), "extra": extra or ""}
        wanted = _parsed(requirements)
        wanted = [r for r in wanted if not r.marker or r.marker.evaluate(environment)]
        files: dict[str, Span] = {}
        for wheel in self._resolve(wanted, tag):
            if clash := files.keys() & wheel.files.keys():
                raise VerificationError("two device wheels would install it", member=min(clash))
            files |= wheel.files
        return files

    def _resolve(self, wanted: list[Requirement], tag: Tag) -> Iterator[_Wheel]:
        generic = Tag("py3", "none", tag.platform)
        for project in dict.fromkeys(canonicalize_name(r.name) for r in wanted):
            ranges = [r.specifier for r in wanted if canonicalize_name(r.name) == project]
            fitting = [
                wheel
                for wheel in self._wheels
                if canonicalize_name(wheel.name.project) == project
                and wheel.tags & {tag, generic}
                and all(wheel.name.version in allowed for allowed in ranges)
            ]
            if not fitting:
                raise VerificationError(f"no wheel of {project} meets its requirements on {tag}")
            best = max(fitting, key=lambda wheel: (Version(wheel.name.version), tag in wheel.tags))
            yield best
            yield from self._resolve(_parsed(best.requirements), tag)


def _parsed(requirements: Iterable[str]) -> list[Requirement]:
    from packaging.requirements import Requirement

    return list(map(Requirement, requirements))


def _tags(name: FileName) -> frozenset[Tag]:
    return parse_tag("-".join(name.tags[-3:]))


def _platform_markers(tag: Tag) -> dict[str, str]:
    system, *rest = tag.platform.split("_")
    if "linux" not in system:
        return {"sys_platform": system, "platform_machine": ""}
    while rest and rest[0].isdigit():  # the version of the C library
        del rest[0]
    return {"sys_platform": "linux", "platform_machine": "_".join(rest)}


def _read_wheel(file_name: str, data: Span, new_path: Callable[[], Path]) -> _Wheel:
    name, wheel = FileName.parse(file_name), Zip(data)
    with in_member(file_name):
        check_zip(wheel)
        if is_bomb(wheel):
            raise VerificationError("PyPI would take it for a zip bomb")
        dist_info = f"{name.project}-{name.version}.dist-info"
        if not all(
            f"{dist_info}/{base}" in wheel.members for base in ("METADATA", "WHEEL", "RECORD")
        ):
            raise VerificationError(f"its {dist_info} is incomplete")
        hashes = members.read_record(wheel, dist_info)
        wheel_file = wheel.read(f"{dist_info}/WHEEL")
        metadata = BytesHeaderParser().parsebytes(wheel.read(f"{dist_info}/METADATA"))
        stated = name._replace(project=metadata["Name"] or "", version=metadata["Version"] or "")
        listed = BytesHeaderParser().parsebytes(wheel_file).get_all("Tag", ())
        if stated.release != name.release or set(listed) != set(map(str, _tags(name))):
            raise VerificationError("its metadata does not agree with its file name")
        files = {}
        for member in wheel.members:
            copy = None if member.startswith(f"{dist_info}/") else new_path()
            members.read_member(wheel, member, hashes.get(member), copy)
            if copy:
                files[installed_path(member, wheel_file)] = Span.of_file(copy)
    return _Wheel(name, _tags(name), tuple(metadata.get_all("Requires-Dist", ())), files)
