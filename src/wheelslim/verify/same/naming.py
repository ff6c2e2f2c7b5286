"""Check that a wheel's file name, folders and METADATA agree on the project and the version."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from email.parser import HeaderParser
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

from wheelslim.errors import VerificationError
from wheelslim.verify.read.zips import Zip

_DIST_INFO = ".dist-info"
_DATA = ".data"


class FileName(NamedTuple):
    """The fields of a wheel's file name."""

    project: str
    version: str
    tags: tuple[str, ...]  # the build tag if there is one, then the Python, ABI and platform tags
    label: str  # the variant label that follows the tags, or "" if there is none

    @classmethod
    def parse(cls, file_name: str) -> FileName:
        """Split a wheel's file name into its fields. Unlike `packaging`, accept a variant label."""
        project, _, rest = file_name.removesuffix(".whl").partition("-")
        version, *tags = rest.split("-")
        has_build_tag = bool(tags) and tags[0][:1].isdigit()
        count = 4 if has_build_tag else 3
        if not file_name.endswith(".whl") or len(tags) not in (count, count + 1):
            raise VerificationError(f"{file_name} is not a valid file name for a wheel")
        return cls(project, version, tuple(tags[:count]), "".join(tags[count:]))

    @property
    def release(self) -> tuple[str, str]:
        """The project name and the version, both normalized so that they can be compared."""
        return _normalized(self.project, self.version)


def _normalized(project: str, version: str) -> tuple[str, str]:
    return canonicalize_name(project), canonicalize_version(version, strip_trailing_zero=False)


@dataclass(frozen=True)
class OutputNames:
    """The names that an output wheel and its members must have."""

    file_name: FileName
    is_renamed: bool  # the project name or the version differs from the input's
    old_dist_info: str  # the input's .dist-info folder
    folders: dict[str, str]  # the new name of each renamed top-level folder, by its old name

    @property
    def dist_info(self) -> str:
        """The name of the output's .dist-info folder."""
        return self.folders.get(self.old_dist_info, self.old_dist_info)

    def path(self, name: str) -> str:
        """Return the name that a member of the input must have in the output."""
        top, slash, rest = name.partition("/")
        if slash and top in self.folders:
            return f"{self.folders[top]}/{rest}"
        return name


def expected_naming(old: Zip, old_name: str, new_name: str) -> OutputNames:
    """Return the member names to expect when the wheel `old_name` is written as `new_name`.

    If the project name or the version changes, the .dist-info and .data folders must be renamed to
    match. The tags must not change.
    """
    before = FileName.parse(old_name)
    after = FileName.parse(new_name)
    if before.tags != after.tags:
        raise VerificationError("the tags in the output's file name differ from the input's tags")
    top_folders = {name.partition("/")[0] for name in old.members if "/" in name}
    dist_info = _find_dist_info(top_folders, before.project)
    is_renamed = before.release != after.release
    folders = {}
    if is_renamed:
        new_stem = f"{after.project}-{after.version}"
        folders[dist_info] = new_stem + _DIST_INFO
        data_folder = canonicalize_name(dist_info.removesuffix(_DIST_INFO) + _DATA)
        for folder in top_folders:
            if folder.endswith(_DATA) and canonicalize_name(folder) == data_folder:
                folders[folder] = new_stem + _DATA
    return OutputNames(after, is_renamed, dist_info, folders)


def _find_dist_info(top_folders: Iterable[str], project: str) -> str:
    """Return the .dist-info folder of `project`, and raise unless there is exactly one."""
    found = []
    for folder in top_folders:
        name = folder.removesuffix(_DIST_INFO).rpartition("-")[0]
        if folder.endswith(_DIST_INFO) and canonicalize_name(name) == canonicalize_name(project):
            found.append(folder)
    if len(found) != 1:
        raise VerificationError(
            f"the input needs exactly one .dist-info folder for {project}, but has {len(found)}"
        )
    return found[0]


def label_of(
    old_name: str, project: str, new_name: str, naming: str, labels: Collection[str]
) -> str | None:
    """Return the label of the GPU group, such as sm90, that `split` put into a wheel's file name.

    `project` is the name in the input's METADATA, and `naming` is the value of --naming. If the
    user gave `labels` with --variant, the label must be among them. The result is None for the
    fallback wheel of --naming variant, which keeps the input's file name.
    """
    old = FileName.parse(old_name)
    new = FileName.parse(new_name)
    if naming == "variant" and new_name == old_name:
        return None
    for label in labels or [_guess_label(new, naming)]:
        if new == _labelled_name(old, project, naming, label):
            return label
    raise VerificationError(f"the file name {new_name} does not follow --naming {naming}")


def _guess_label(name: FileName, naming: str) -> str:
    """Return the part of a file name in which this --naming scheme puts the label."""
    if naming == "variant":
        return name.label
    labelled_field = name.version if naming == "local" else name.project
    return re.split(r"[+._]", labelled_field)[-1]


def _labelled_name(old: FileName, project: str, naming: str, label: str) -> FileName:
    """Return the file name that this --naming scheme gives to the wheel for the group `label`."""
    if naming == "variant":
        return old._replace(label=label)
    version = old.version
    if naming == "name":
        project = f"{project}-{label}"
    elif naming == "local":
        separator = "." if "+" in version else "+"
        version += separator + label
    # Indexes and installers expect both fields of a new file name to be normalized.
    project = canonicalize_name(project).replace("-", "_")
    return FileName(project, str(Version(version)), old.tags, old.label)


def check_renamed_metadata(old: bytes, new: bytes, file_name: FileName) -> None:
    """Check that METADATA changed only in Name and Version, and that these match the file name."""
    fields, _ = parse_email(new)
    name = fields.get("name", "")
    version = fields.get("version", "")
    if _normalized(name, version) != file_name.release:
        raise VerificationError(
            f"METADATA says {name} {version}, "
            f"but the wheel's file name says {file_name.project} {file_name.version}"
        )
    if _other_metadata(old) != _other_metadata(new):
        raise VerificationError("METADATA changed in more than its Name and Version fields")


def _other_metadata(metadata: bytes) -> tuple[list[tuple[str, str]], object]:
    """Return all fields of METADATA except Name and Version, and its body."""
    message = HeaderParser().parsestr(metadata.decode("latin-1"))
    fields = [
        (key, value) for key, value in message.items() if key.lower() not in ("name", "version")
    ]
    return fields, message.get_payload()
