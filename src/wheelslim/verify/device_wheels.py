"""Check the add-on wheels of a split, and find which ones pip would install with each host wheel.

An add-on holds the GPU code for one group of GPUs, and the host wheel holds everything else. An
oversized add-on is cut into parts. Each part is a project, and the first part requires the others.
"""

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
from wheelslim.submission import FileKind, Input, StagedFile, Submission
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

_ANY_MACHINE = Tag("py3", "none", "any")
_REQUIRED_FILES = {"METADATA", "WHEEL", "RECORD"}
_LICENCE_NAMES = ("LICENSE", "LICENCE", "COPYING", "NOTICE")
_LICENCE_FIELDS = ("license", "license_expression", "license_files")
# The metadata fields in which an add-on may differ from its input wheel.
_OWN_FIELDS = {"metadata_version", "name", "version", "summary", "requires_dist"}
_OWN_FIELDS |= {"description", "description_content_type", "classifiers"}
_PADDED_RELEASE_LENGTH = 5


class _InputWheel(NamedTuple):
    """The input wheel that an add-on's GPU code came from."""

    name: FileName
    wheel: Zip
    dist_info: str

    @classmethod
    def of(cls, file_name: str, wheel: Zip) -> _InputWheel:
        dist_info = expected_naming(wheel, file_name, file_name).dist_info
        return cls(FileName.parse(file_name), wheel, dist_info)


@dataclass(frozen=True, eq=False)
class _Wheel:
    """A host wheel or an add-on, with what an installer needs to choose it and install it."""

    name: str
    project: str
    build: BuildTag
    tags: frozenset[Tag]
    requirements: Sequence[str] = ()
    files: Mapping[str, Span] = field(default_factory=dict)  # their content, by installed path

    @classmethod
    def named(cls, file_name: str) -> _Wheel:
        project, _, build, tags = parse_wheel_filename(file_name)
        return cls(file_name, project, build, tags)


class _Pin(NamedTuple):
    """A host wheel's requirement on an add-on, at exactly the version of this release."""

    project: str
    extra: str | None  # the extra that it belongs to, or None if it always applies


def installed_path(member: str, wheel_file: bytes) -> str:
    """Return where an installer puts a wheel's member, such as "platlib/a.so".

    `wheel_file` is the content of that wheel's WHEEL file.
    """
    top, _, rest = member.partition("/")
    if top.endswith(".data"):
        return rest
    root_is_purelib = str(BytesHeaderParser().parsebytes(wheel_file)["Root-Is-Purelib"])
    scheme = "purelib" if root_is_purelib.strip().lower() == "true" else "platlib"
    return f"{scheme}/{member}"


class AddonIndex:
    """A simulated package index with the wheels of a split. Creating it checks each add-on."""

    def __init__(
        self, submissions: Sequence[Submission], options: Options, workspace: Workspace
    ) -> None:
        self._addons = _read_addons(submissions, options, workspace)
        names = (file.path.name for each in submissions for file in each.of_kind(FileKind.WHEEL))
        self._hosts = {name: _Wheel.named(name) for name in names}
        self._version = _addon_version(FileName.parse(submissions[0].input.location.name))
        self._first_additions: Additions | None = None
        self._installed: set[_Wheel] = set()
        self._projects: dict[str, list[_Wheel]] = defaultdict(list)
        for wheel in self._addons:
            self._projects[wheel.project].append(wheel)
        for project, wheels in self._projects.items():
            _check_project(project, wheels)

    def installs(
        self, host: str, added: Additions, needs_code: bool
    ) -> dict[str | None, dict[str, Span]]:
        """Return the add-on files that are installed with a host wheel, for each of its extras.

        The key None stands for an install without extras. `needs_code` is False if the host has no
        GPU code to load. Then the host's requirements must still resolve, but no files are
        returned.
        """
        if self._first_additions is None:
            self._first_additions = added
        if added != self._first_additions:
            # Lock files apply the requirements of any one wheel to the whole release.
            raise VerificationError(
                "the host wheels of this release differ in their added extras or requirements"
            )
        machines = machines_taking(self._hosts[host], self._hosts.values(), self._addons)
        pins = [self._read_pin(line) for line in added.requirements]
        found = {}
        for extra in (None, *added.extras):
            projects = [pin.project for pin in pins if pin.extra in (None, extra)]
            outcomes = {self._addons_with_code(projects, machine) for machine in machines}
            if needs_code and len(outcomes) > 1:
                raise VerificationError(
                    "this host wheel should be installed with the same add-ons on every machine, "
                    "but the installer's choice depends on the user's machine"
                )
            wheels = outcomes.pop() if needs_code else frozenset()
            self._installed |= wheels
            found[extra] = _files_of(wheels)
        return found

    def check_all_code_is_installed(self) -> None:
        """Raise if no host wheel would install some add-on, whose GPU code would go unchecked."""
        for wheel in self._addons:
            if wheel.files and wheel not in self._installed:
                raise VerificationError(
                    f"the add-on {wheel.name} would never be installed with any host wheel"
                )

    def _read_pin(self, line: str) -> _Pin:
        """Parse a requirement on an add-on, such as 'demo-device-sm90==1.0; extra == "sm90"'.

        Raise if it is not pinned to this release, or has a URL, extras or any other marker.
        """
        wanted = Requirement(line)
        extra = re.fullmatch(r'extra == "([\w-]+)"', str(wanted.marker))
        has_other_marker = wanted.marker and not extra
        is_exact = list(wanted.specifier) == [f"=={self._version}"]
        if wanted.url or wanted.extras or has_other_marker or not is_exact:
            raise VerificationError(
                f"the requirement '{wanted}' should be a plain pin to version {self._version}"
            )
        return _Pin(canonicalize_name(wanted.name), extra[1] if extra else None)

    def _addons_with_code(self, projects: Iterable[str], machine: Machine) -> frozenset[_Wheel]:
        """Return the non-empty add-ons that a machine gets when it installs these projects."""
        return frozenset(wheel for wheel in self._resolve(projects, machine) if wheel.files)

    def _resolve(self, projects: Iterable[str], machine: Machine) -> Iterator[_Wheel]:
        """Yield the wheel that `machine` would install for each project and its dependencies."""
        for project in projects:
            wheel = best_wheel(machine, self._projects[project])
            if not wheel:
                raise VerificationError(
                    f"some machines can install this host wheel, but not its add-on {project}"
                )
            yield wheel
            dependencies = (self._read_pin(line).project for line in wheel.requirements)
            yield from self._resolve(dependencies, machine)


def _check_project(project: str, wheels: Sequence[_Wheel]) -> None:
    """Check that an add-on's wheels all have the same requirements, and that one is empty.

    The empty wheel is tagged py3-none-any, so that every other platform can install the add-on.
    """
    if any(wheel.requirements != wheels[0].requirements for wheel in wheels):
        raise VerificationError(f"the wheels of the add-on {project} have different requirements")
    # Lock files require the add-on even on machines that build the project from its sdist.
    if not any(_ANY_MACHINE in wheel.tags and not wheel.files for wheel in wheels):
        raise VerificationError(
            f"the add-on {project} has no empty wheel (py3-none-any) for other platforms to install"
        )


def _addon_version(host: FileName) -> Version:
    """Return the version that the add-ons of a host wheel must have.

    A host with version 1.0 has add-ons with version 1.0. But a host with a local label, 1.0+cu12,
    has add-ons with version 1.0.0.0.0.1+cu12. If they had 1.0+cu12, the plain host's requirement
    "==1.0" would accept them too.
    """
    version = Version(host.version)
    if not version.local:
        return version
    padding = (0,) * (_PADDED_RELEASE_LENGTH - len(version.release))
    return version.__replace__(release=(*version.release, *padding, 1))


def _files_of(wheels: Iterable[_Wheel]) -> dict[str, Span]:
    """Return the files that these add-ons install together. Raise if two install the same path."""
    files: dict[str, Span] = {}
    for wheel in sorted(wheels, key=lambda wheel: wheel.name):
        if clash := files.keys() & wheel.files.keys():
            raise VerificationError("two add-ons would both install this file", member=min(clash))
        files |= wheel.files
    return files


def _read_addons(
    submissions: Sequence[Submission], options: Options, workspace: Workspace
) -> list[_Wheel]:
    """Check and unpack all the add-on wheels in parallel."""
    sources: dict[StagedFile, Input] = {}
    for submission in submissions:
        for file in submission.of_kind(FileKind.DEVICE_WHEEL):
            sources[file] = submission.input
    contents = {source.location: source.wheel for source in sources.values()}
    inputs = {path: _InputWheel.of(path.name, Zip(data)) for path, data in contents.items() if data}

    def read(file: StagedFile) -> _Wheel:
        with in_member(file.path.name):
            return _read_addon(file, inputs[sources[file].location], options, workspace.scratch)

    return workspace.workers.map(STAGE, read, list(sources), lambda file: len(file.data) // 1024)


def _read_addon(
    file: StagedFile, source: _InputWheel, options: Options, scratch: Scratch
) -> _Wheel:
    """Check an add-on wheel's zip, size and metadata, and return it with its files unpacked."""
    name = FileName.parse(file.path.name)
    wheel = Zip(file.data)
    members.check_zip(wheel)
    limit = options.split.device_max_size or options.slimming.max_size
    if limit and len(wheel.data) > limit:
        raise VerificationError("this add-on is over the size limit")
    dist_info = f"{name.project}-{name.version}.dist-info"
    if missing := _REQUIRED_FILES - files_in(wheel, dist_info):
        raise VerificationError(f"this add-on lacks {dist_info}/{min(missing)}")
    hashes = members.read_record(wheel, dist_info)
    wheel_file = wheel.read(f"{dist_info}/WHEEL")
    metadata, _ = parse_email(wheel.read(f"{dist_info}/METADATA"))
    _check_name(name, metadata, wheel_file)
    version = _addon_version(source.name)
    if Version(name.version) != version:
        raise VerificationError(
            f"this add-on has version {name.version}, but its host wheel needs {version}"
        )
    check_metadata(source.wheel, source.dist_info, wheel, dist_info)
    _check_inherited_metadata(metadata, source)
    _check_inherited_files(wheel, dist_info, source)
    files = {}
    for member in wheel.members:
        members.check_new_member(wheel, member)
        copy = None if member.startswith(f"{dist_info}/") else scratch.new_path()
        members.read_member(wheel, member, hashes.get(member), copy)
        if copy:
            path = installed_path(member, wheel_file)
            _check_destination(member, path, name, device_folder(source.name))
            files[path] = Span.of_file(copy)
    members.check_streams(wheel)
    requirements = metadata.get("requires_dist", [])
    return replace(_Wheel.named(file.path.name), requirements=requirements, files=files)


def _check_destination(member: str, path: str, addon: FileName, folder: str) -> None:
    """Check that an add-on's member, which is installed at `path`, ends up inside `folder`."""
    _, _, path_in_scheme = path.partition("/")
    installed_top, _, _ = path_in_scheme.partition("/")
    member_top, _, _ = member.partition("/")
    data_folder = f"{addon.project}-{addon.version}.data"
    if installed_top != folder or member_top not in (folder, data_folder):
        raise VerificationError(f"this add-on would install {member} outside the folder {folder}")


def _check_name(name: FileName, metadata: RawMetadata, wheel_file: bytes) -> None:
    """Check that an add-on's METADATA and WHEEL files are valid and agree with its file name."""
    stated = name._replace(project=metadata.get("name", ""), version=metadata.get("version", ""))
    fields = BytesHeaderParser().parsebytes(wheel_file)
    *build_tag, python, abi, platform = name.tags
    tags = {str(tag) for tag in parse_tag(f"{python}-{abi}-{platform}")}
    if (
        stated.release != name.release
        or name.project != canonicalize_name(name.project).replace("-", "_")
        or set(fields.get_all("Tag", ())) != tags
        or fields.get_all("Build", []) != build_tag
    ):
        raise VerificationError("this add-on's METADATA or WHEEL file does not match its file name")
    if fields["Wheel-Version"] != "1.0" or fields["Root-Is-Purelib"] not in ("true", "false"):
        raise VerificationError(
            "this add-on's WHEEL file has an invalid Wheel-Version or Root-Is-Purelib field"
        )


def _check_inherited_metadata(metadata: RawMetadata, source: _InputWheel) -> None:
    """Check the METADATA fields that an add-on copies from the input, such as the licence.

    The add-on must also have the input's "Private ::" classifiers, which block an upload to PyPI.
    None of the add-on's requirements may have a marker or a URL.
    """
    inherited, _ = parse_email(source.wheel.read(f"{source.dist_info}/METADATA"))
    for key in sorted({*metadata, *_LICENCE_FIELDS} - _OWN_FIELDS):
        if metadata.get(key) != inherited.get(key):
            raise VerificationError(f"this add-on's metadata field {key} differs from the input's")
    if _private_classifiers(metadata) != _private_classifiers(inherited):
        raise VerificationError("this add-on's 'Private ::' classifiers differ from the input's")
    for line in metadata.get("requires_dist", ()):
        requirement = Requirement(line)
        if requirement.marker or requirement.url:
            raise VerificationError(f"this add-on's requirement '{line}' has a marker or a URL")


def _check_inherited_files(wheel: Zip, dist_info: str, source: _InputWheel) -> None:
    """Check that an add-on has all the licence files of the input wheel.

    Each file in the add-on's .dist-info must equal the input's file of the same name. METADATA,
    WHEEL and RECORD are exempt.
    """
    input_files = files_in(source.wheel, source.dist_info)
    addon_files = files_in(wheel, dist_info)
    licences = {name for name in input_files if _is_licence(name)}
    for name in sorted((addon_files | licences) - _REQUIRED_FILES):
        if (
            name not in addon_files
            or name not in input_files
            or wheel.read(f"{dist_info}/{name}") != source.wheel.read(f"{source.dist_info}/{name}")
        ):
            raise VerificationError(
                f"{name} in .dist-info should be the same in this add-on and in the input, "
                "but it differs or is missing from one of them"
            )


def _is_licence(name: str) -> bool:
    """Return whether a path inside .dist-info is that of a licence file."""
    return name.startswith("licenses/") or ("/" not in name and name.startswith(_LICENCE_NAMES))


def _private_classifiers(metadata: RawMetadata) -> list[str]:
    """Return the classifiers such as "Private :: Do Not Upload", which make PyPI refuse a wheel."""
    return [text for text in metadata.get("classifiers", []) if text.lower().startswith("private")]
