"""Prove device wheels, and choose among them as an installer would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from email.parser import BytesHeaderParser
from functools import partial
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.errors import VerificationError, in_member
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.libraries import STAGE
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import StagedFile
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import FileName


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

    def __init__(self, files: Sequence[StagedFile], workspace: Workspace) -> None:
        read = partial(_read_wheel, scratch=workspace.scratch)
        self._wheels = workspace.workers.map(STAGE, read, files, lambda f: len(f.data) // 1024)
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
        # A pure wheel is also installed on Linux, wherever no other wheel of the release fits.
        linux = {
            m["platform_machine"] for w in self._wheels for m in map(_platform_markers, w.tags)
        }
        anywhere = [{"sys_platform": "linux", "platform_machine": machine} for machine in linux]
        results = [
            self._install(requirements, tag, {**markers, "extra": extra or ""})
            for tag in _tags(host)
            for markers in (_platform_markers(tag), *(anywhere if tag.platform == "any" else ()))
        ]
        if any(files != results[0] for files in results):
            raise VerificationError("which device wheel it gets depends on the user's machine")
        return results[0]

    def _install(
        self, requirements: list[str], tag: Tag, environment: dict[str, str]
    ) -> dict[str, Span]:
        wanted = list(map(Requirement, requirements))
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
                and all(
                    allowed.contains(wheel.name.version, prereleases=True) for allowed in ranges
                )
            ]
            if not fitting:
                raise VerificationError(f"no wheel of {project} meets its requirements on {tag}")
            best = max(fitting, key=lambda wheel: (Version(wheel.name.version), tag in wheel.tags))
            yield best
            yield from self._resolve(list(map(Requirement, best.requirements)), tag)


def _tags(name: FileName) -> frozenset[Tag]:
    return parse_tag("-".join(name.tags[-3:]))


def _platform_markers(tag: Tag) -> dict[str, str]:
    system, *rest = tag.platform.split("_")
    if "linux" not in system:
        return {"sys_platform": system, "platform_machine": ""}
    while rest and rest[0].isdigit():  # the version of the C library
        del rest[0]
    return {"sys_platform": "linux", "platform_machine": "_".join(rest)}


def _read_wheel(file: StagedFile, scratch: Scratch) -> _Wheel:
    name, wheel = FileName.parse(file.path.name), Zip(file.data)
    with in_member(file.path.name):
        members.check_zip(wheel)
        dist_info = f"{name.project}-{name.version}.dist-info"
        if not all(
            f"{dist_info}/{base}" in wheel.members for base in ("METADATA", "WHEEL", "RECORD")
        ):
            raise VerificationError(f"its {dist_info} is incomplete")
        hashes = members.read_record(wheel, dist_info)
        wheel_file = wheel.read(f"{dist_info}/WHEEL")
        metadata = parse_email(wheel.read(f"{dist_info}/METADATA"))[0]
        stated = name._replace(
            project=metadata.get("name", ""), version=metadata.get("version", "")
        )
        listed = BytesHeaderParser().parsebytes(wheel_file).get_all("Tag", ())
        if stated.release != name.release or set(listed) != set(map(str, _tags(name))):
            raise VerificationError("its metadata does not agree with its file name")
        files = {}
        for member in wheel.members:
            copy = None if member.startswith(f"{dist_info}/") else scratch.new_path()
            members.read_member(wheel, member, hashes.get(member), copy)
            if copy:
                files[installed_path(member, wheel_file)] = Span.of_file(copy)
    return _Wheel(name, _tags(name), tuple(metadata.get("requires_dist", ())), files)
