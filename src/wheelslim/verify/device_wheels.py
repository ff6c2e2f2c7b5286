"""Prove device wheels, and choose among them as an installer would."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from email.parser import BytesHeaderParser
from typing import NamedTuple

from packaging.metadata import RawMetadata, parse_email
from packaging.requirements import Requirement
from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.errors import VerificationError, in_member
from wheelslim.options.model import Options
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.host_wheels import device_folder
from wheelslim.verify.judges.metadata import check_metadata, files_in
from wheelslim.verify.libraries import STAGE
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import FileKind, StagedFile, Submission
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import FileName, expected_naming

_WRITTEN = {"METADATA", "WHEEL", "RECORD"}
_LICENCE_NAMES = ("licenses/", "LICENSE", "LICENCE", "COPYING", "NOTICE")
_LICENCE_FIELDS = ("license", "license_expression", "license_files")
_STATED_FIELDS = {"metadata_version", "name", "version", "summary", "requires_dist"}
_STATED_FIELDS |= {"description", "description_content_type", "classifiers"}


class _Host(NamedTuple):
    """The input whose code a device wheel holds."""

    name: FileName
    wheel: Zip
    dist_info: str

    @classmethod
    def of(cls, file_name: str, wheel: Zip) -> _Host:
        dist_info = expected_naming(wheel, file_name, file_name).dist_info
        return cls(FileName.parse(file_name), wheel, dist_info)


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
        self, submissions: Sequence[Submission], options: Options, workspace: Workspace
    ) -> None:
        files = {f: s.input for s in submissions for f in s.of_kind(FileKind.DEVICE_WHEEL)}
        inputs = {source.location: source.wheel for source in files.values()}
        hosts = {path: _Host.of(path.name, Zip(data)) for path, data in inputs.items() if data}
        self._wheels = workspace.workers.map(
            STAGE,
            lambda f: _read_wheel(f, hosts[files[f].location], options, workspace.scratch),
            list(files),
            lambda f: len(f.data) // 1024,
        )
        seen: dict[tuple[str, str], tuple[str, ...]] = {}
        for wheel in self._wheels:
            if seen.setdefault(wheel.name.release, wheel.requirements) != wheel.requirements:
                raise VerificationError(
                    f"the wheels of {wheel.name.project} differ in what they require"
                )
        for wheel in self._wheels:
            self.check_bounds(wheel.requirements)

    def check_bounds(self, requirements: Iterable[str]) -> None:
        """Raise if one of these could be met by a device wheel of another release."""
        for wanted in map(Requirement, requirements):
            project = canonicalize_name(wanted.name)
            ours = {Version(w.name.version) for w in self._wheels if w.name.release[0] == project}
            operators = sorted(bound.operator for bound in wanted.specifier)
            bounds = {bound.version for bound in wanted.specifier}
            if operators != ["=="] or not bounds <= set(map(str, ours)):
                raise VerificationError(f"{wanted} is not bound to the wheels of this release")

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


def _read_wheel(file: StagedFile, host: _Host, options: Options, scratch: Scratch) -> _Wheel:
    name, wheel = FileName.parse(file.path.name), Zip(file.data)
    with in_member(file.path.name):
        members.check_zip(wheel)
        limit = options.split.device_max_size or options.slimming.max_size
        if limit and len(wheel.data) > limit:
            raise VerificationError("it is over the size limit")
        dist_info = f"{name.project}-{name.version}.dist-info"
        if not files_in(wheel, dist_info) >= _WRITTEN:
            raise VerificationError(f"its {dist_info} is incomplete")
        hashes = members.read_record(wheel, dist_info)
        wheel_file = wheel.read(f"{dist_info}/WHEEL")
        metadata = parse_email(wheel.read(f"{dist_info}/METADATA"))[0]
        _check_name(name, metadata, wheel_file)
        if Version(name.version) != Version(host.name.version):
            raise VerificationError("its version does not follow from its host's")
        check_metadata(host.wheel, host.dist_info, wheel, dist_info)
        _check_inheritance(wheel, dist_info, metadata, host)
        files, folder = {}, device_folder(host.name)
        for member in wheel.members:
            members.check_new_member(wheel, member)
            copy = None if member.startswith(f"{dist_info}/") else scratch.new_path()
            members.read_member(wheel, member, hashes.get(member), copy)
            if copy:
                path = installed_path(member, wheel_file)
                tops = (folder, f"{name.project}-{name.version}.data")
                if path.split("/")[1:2] != [folder] or member.partition("/")[0] not in tops:
                    raise VerificationError(f"{member} would be installed outside {folder}")
                files[path] = Span.of_file(copy)
        members.check_streams(wheel)
    return _Wheel(name, _tags(name), tuple(metadata.get("requires_dist", ())), files)


def _check_name(name: FileName, metadata: RawMetadata, wheel_file: bytes) -> None:
    stated = name._replace(project=metadata.get("name", ""), version=metadata.get("version", ""))
    fields = BytesHeaderParser().parsebytes(wheel_file)
    if (
        stated.release != name.release
        or name.project != name.release[0].replace("-", "_")
        or set(fields.get_all("Tag", ())) != set(map(str, _tags(name)))
        or fields.get_all("Build", []) != list(name.tags[:-3])
    ):
        raise VerificationError("its metadata does not agree with its file name")
    if fields["Wheel-Version"] != "1.0" or fields["Root-Is-Purelib"] not in ("true", "false"):
        raise VerificationError("installers would refuse its WHEEL file")


def _check_inheritance(wheel: Zip, dist_info: str, metadata: RawMetadata, host: _Host) -> None:
    """It holds its host's code under its host's licence, and demands nothing of its own."""
    inherited = parse_email(host.wheel.read(f"{host.dist_info}/METADATA"))[0]
    for field in sorted({*metadata, *_LICENCE_FIELDS} - _STATED_FIELDS):
        if metadata.get(field) != inherited.get(field):
            raise VerificationError(f"its field {field} is not its host's")
    if _private_classifiers(metadata) != _private_classifiers(inherited):
        raise VerificationError("it is not as private as its host")
    if any(r.marker or r.url for r in map(Requirement, metadata.get("requires_dist", ()))):
        raise VerificationError("it requires another part only in some places")
    theirs, ours = files_in(host.wheel, host.dist_info), files_in(wheel, dist_info)
    licences = {name for name in theirs if name.startswith(_LICENCE_NAMES)}
    licences = {name for name in licences if "/" not in name or name.startswith("licenses/")}
    for name in sorted((ours | licences) - _WRITTEN):
        is_in_both = name in ours and name in theirs
        if not is_in_both or wheel.read(f"{dist_info}/{name}") != host.wheel.read(
            f"{host.dist_info}/{name}"
        ):
            raise VerificationError(f"its {name} is not its host's")


def _private_classifiers(metadata: RawMetadata) -> list[str]:
    """The classifiers for which PyPI refuses a wheel that is not meant to be public."""
    return [text for text in metadata.get("classifiers", []) if text.lower().startswith("private")]
