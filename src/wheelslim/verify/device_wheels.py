"""Prove the wheels of add-ons, and look up those that each host is installed with."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from email.parser import BytesHeaderParser
from typing import NamedTuple

from packaging.metadata import RawMetadata, parse_email
from packaging.requirements import Requirement
from packaging.tags import Tag, parse_tag
from packaging.utils import BuildTag, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from wheelslim.errors import VerificationError, in_member
from wheelslim.options.model import Options
from wheelslim.submission import FileKind, StagedFile, Submission
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.wheel_tags import Machine, best_wheel, machines_taking
from wheelslim.support.workspace import Workspace
from wheelslim.verify.host_wheels import Additions, device_folder
from wheelslim.verify.judges.metadata import check_metadata, files_in
from wheelslim.verify.libraries import STAGE
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import FileName, expected_naming

_ANYWHERE = Tag("py3", "none", "any")
_WRITTEN = {"METADATA", "WHEEL", "RECORD"}
_LICENCE_NAMES = ("licenses/", "LICENSE", "LICENCE", "COPYING", "NOTICE")
_LICENCE_FIELDS = ("license", "license_expression", "license_files")
_STATED_FIELDS = {"metadata_version", "name", "version", "summary", "requires_dist"}
_STATED_FIELDS |= {"description", "description_content_type", "classifiers"}


class _Host(NamedTuple):
    """The input whose code an add-on holds."""

    name: FileName
    wheel: Zip
    dist_info: str

    @classmethod
    def of(cls, file_name: str, wheel: Zip) -> _Host:
        dist_info = expected_naming(wheel, file_name, file_name).dist_info
        return cls(FileName.parse(file_name), wheel, dist_info)


@dataclass(frozen=True, eq=False)
class _Wheel:
    """A host or an add-on, as an installer sees it."""

    name: str
    project: str
    build: BuildTag
    tags: frozenset[Tag]
    requirements: Sequence[str] = ()
    files: Mapping[str, Span] = field(default_factory=dict)  # unpacked, by where they are installed

    @classmethod
    def named(cls, file_name: str) -> _Wheel:
        project, _, build, tags = parse_wheel_filename(file_name)
        return cls(file_name, project, build, tags)


def installed_path(member: str, wheel_file: bytes) -> str:
    """Where an installer puts a member of the wheel with this WHEEL file, as in "platlib/a.so"."""
    top, _, rest = member.partition("/")
    if top.endswith(".data"):
        return rest
    is_pure = str(BytesHeaderParser().parsebytes(wheel_file)["Root-Is-Purelib"]).strip().lower()
    return f"{'purelib' if is_pure == 'true' else 'platlib'}/{member}"


class AddonIndex:
    """The wheels of a release, as if they were on a package index."""

    def __init__(
        self, submissions: Sequence[Submission], options: Options, workspace: Workspace
    ) -> None:
        files = {f: s.input for s in submissions for f in s.of_kind(FileKind.DEVICE_WHEEL)}
        inputs = {source.location: source.wheel for source in files.values()}
        hosts = {path: _Host.of(path.name, Zip(data)) for path, data in inputs.items() if data}
        self._addons = workspace.workers.map(
            STAGE,
            lambda f: _read_wheel(f, hosts[files[f].location], options, workspace.scratch),
            list(files),
            lambda f: len(f.data) // 1024,
        )
        names = (file.path.name for each in submissions for file in each.of_kind(FileKind.WHEEL))
        self._hosts = {name: _Wheel.named(name) for name in names}
        self._version = _addon_version(FileName.parse(submissions[0].input.location.name))
        self._added: Additions | None = None
        self._installed: set[_Wheel] = set()
        self._projects: dict[str, list[_Wheel]] = defaultdict(list)
        for wheel in self._addons:
            self._projects[wheel.project].append(wheel)
            if wheel.requirements != self._projects[wheel.project][0].requirements:
                raise VerificationError(f"the wheels of {wheel.project} require different parts")
        for project, wheels in self._projects.items():
            # Lock files require it on machines that build the sdist too.
            if not any(_ANYWHERE in wheel.tags and not wheel.files for wheel in wheels):
                raise VerificationError(f"{project} has no empty wheel for other machines")

    def installs(
        self, host: str, added: Additions, needs_code: bool
    ) -> dict[str | None, dict[str, Span]]:
        """Return the files that come with a host wheel, by extra. None is the plain install.

        A host that needs no code only has to be installable. It gets no files here, since it
        loads none of those that a machine may pick for it.
        """
        self._added = self._added or added
        if added != self._added:
            # Lock files apply the requirements of any one wheel to the whole release.
            raise VerificationError("the host wheels do not all gain the same requirements")
        machines = machines_taking(self._hosts[host], self._hosts.values(), self._addons)
        pins = [self._read_pin(line) for line in added.requirements]
        found = {}
        for extra in (None, *added.extras):
            projects = [project for project, only_with in pins if only_with in (None, extra)]
            picks = {
                frozenset(wheel for wheel in self._look_up(projects, machine) if wheel.files)
                for machine in machines
            }
            if needs_code and len(picks) > 1:
                raise VerificationError("which add-ons it gets depends on the user's machine")
            wheels = picks.pop() if needs_code else frozenset()
            self._installed |= wheels
            found[extra] = _files_of(wheels)
        return found

    def check_all_code_is_installed(self) -> None:
        """Raise if an add-on holds files that were not proved with any host."""
        for wheel in self._addons:
            if wheel.files and wheel not in self._installed:
                raise VerificationError(f"no host wheel would be installed with {wheel.name}")

    def _read_pin(self, line: str) -> tuple[str, str | None]:
        """Return the project that a requirement pins, and the extra that it belongs to, if any."""
        wanted = Requirement(line)
        extra = re.fullmatch(r'extra == "([\w-]+)"', str(wanted.marker))
        is_plain = not (wanted.url or wanted.extras) and (extra or not wanted.marker)
        if not is_plain or [*wanted.specifier] != [f"=={self._version}"]:
            raise VerificationError(f"{wanted} is no plain pin of this release")
        return canonicalize_name(wanted.name), extra[1] if extra else None

    def _look_up(self, projects: Iterable[str], machine: Machine) -> Iterator[_Wheel]:
        """Yield the wheel that the machine takes of each project, and of the parts it requires."""
        for project in projects:
            if not (wheel := best_wheel(machine, self._projects[project])):
                raise VerificationError(f"some machine that takes it has no wheel of {project}")
            yield wheel
            yield from self._look_up((self._read_pin(r)[0] for r in wheel.requirements), machine)


def _addon_version(host: FileName) -> Version:
    """The version that a host's add-ons must have, so that no other build's pin admits them."""
    version = Version(host.version)
    if not version.local:
        return version
    padded = version.release + (0,) * (5 - len(version.release))
    return version.__replace__(release=(*padded, 1))


def _files_of(wheels: Iterable[_Wheel]) -> dict[str, Span]:
    files: dict[str, Span] = {}
    for wheel in sorted(wheels, key=lambda wheel: wheel.name):
        if clash := files.keys() & wheel.files.keys():
            raise VerificationError("two add-ons would install it", member=min(clash))
        files |= wheel.files
    return files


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
        if Version(name.version) != _addon_version(host.name):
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
    requirements = metadata.get("requires_dist", [])
    return replace(_Wheel.named(file.path.name), requirements=requirements, files=files)


def _check_name(name: FileName, metadata: RawMetadata, wheel_file: bytes) -> None:
    stated = name._replace(project=metadata.get("name", ""), version=metadata.get("version", ""))
    fields = BytesHeaderParser().parsebytes(wheel_file)
    if (
        stated.release != name.release
        or name.project != name.release[0].replace("-", "_")
        or set(fields.get_all("Tag", ())) != set(map(str, parse_tag("-".join(name.tags[-3:]))))
        or fields.get_all("Build", []) != list(name.tags[:-3])
    ):
        raise VerificationError("its metadata does not agree with its file name")
    if fields["Wheel-Version"] != "1.0" or fields["Root-Is-Purelib"] not in ("true", "false"):
        raise VerificationError("installers would refuse its WHEEL file")


def _check_inheritance(wheel: Zip, dist_info: str, metadata: RawMetadata, host: _Host) -> None:
    """It holds its host's code under its host's licence, and demands nothing of its own."""
    inherited = parse_email(host.wheel.read(f"{host.dist_info}/METADATA"))[0]
    for key in sorted({*metadata, *_LICENCE_FIELDS} - _STATED_FIELDS):
        if metadata.get(key) != inherited.get(key):
            raise VerificationError(f"its field {key} is not its host's")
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
