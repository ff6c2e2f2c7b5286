"""Prove that a wheel's file name, folders and metadata state one project and version."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from email.parser import HeaderParser
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

from wheelslim.errors import VerificationError
from wheelslim.verify.read.zips import Zip

_DIST_INFO, _DATA = ".dist-info", ".data"


class FileName(NamedTuple):
    """The parts of a wheel's file name."""

    project: str
    version: str
    tags: tuple[str, ...]  # the build tag too, if there is one
    label: str  # of a variant

    @classmethod
    def parse(cls, file_name: str) -> FileName:
        """Split a file name. `packaging` does not know variant labels."""
        project, _, rest = file_name.removesuffix(".whl").partition("-")
        version, *tags = rest.split("-")
        count = 4 if tags and tags[0][:1].isdigit() else 3
        if not file_name.endswith(".whl") or len(tags) not in (count, count + 1):
            raise VerificationError(f"{file_name} is not the name of a wheel")
        return cls(project, version, tuple(tags[:count]), "".join(tags[count:]))

    @property
    def release(self) -> tuple[str, str]:
        """The project and version, in the form in which they are compared."""
        return _release(self.project, self.version)


def _release(project: str, version: str) -> tuple[str, str]:
    return canonicalize_name(project), canonicalize_version(version, strip_trailing_zero=False)


@dataclass(frozen=True)
class OutputNames:
    """Where the input's members belong in an output."""

    file_name: FileName
    is_renamed: bool
    old_dist_info: str
    folders: dict[str, str]  # top-level ones, old to new

    @property
    def dist_info(self) -> str:
        """The output's .dist-info folder."""
        return self.folders.get(self.old_dist_info, self.old_dist_info)

    def path(self, name: str) -> str:
        """The output's name for a member of the input."""
        top, slash, rest = name.partition("/")
        return f"{self.folders[top]}/{rest}" if slash and top in self.folders else name


def expected_naming(old: Zip, old_name: str, new_name: str) -> OutputNames:
    """A wheel that keeps its project and version keeps its folders. Another's follow its name."""
    before, after = FileName.parse(old_name), FileName.parse(new_name)
    if before.tags != after.tags:
        raise VerificationError("the tags in its file name are not those of its WHEEL file")
    tops = {name.partition("/")[0] for name in old.members if "/" in name}
    stems = [
        top.removesuffix(_DIST_INFO)
        for top in tops
        if top.endswith(_DIST_INFO)
        and canonicalize_name(top.removesuffix(_DIST_INFO).rpartition("-")[0])
        == canonicalize_name(before.project)
    ]
    if len(stems) != 1:
        raise VerificationError("the input has no .dist-info folder of its own")
    (stem,), is_renamed, folders = stems, before.release != after.release, {}
    if is_renamed:
        new_stem = f"{after.project}-{after.version}"
        folders[stem + _DIST_INFO] = new_stem + _DIST_INFO
        for top in tops:
            if top.endswith(_DATA) and canonicalize_name(top) == canonicalize_name(stem + _DATA):
                folders[top] = new_stem + _DATA
    return OutputNames(after, is_renamed, stem + _DIST_INFO, folders)


def label_of(
    old_name: str, stated: str, new_name: str, naming: str, labels: Iterable[str]
) -> str | None:
    """The group that a wheel of a split is named after: one of `labels`, if there are any.

    `stated` is the project in the input's METADATA. None stands for the fallback of variants.
    """
    old, new = FileName.parse(old_name), FileName.parse(new_name)
    if naming == "variant" and new_name == old_name:
        return None
    last_word = re.split(r"[+._]", new.version if naming == "local" else new.project)[-1]
    for label in [*labels] or [new.label if naming == "variant" else last_word]:
        if naming == "variant":
            is_named = new == old._replace(label=label)
        else:
            project = f"{stated}-{label}" if naming == "name" else stated
            local = f"{'.' if '+' in old.version else '+'}{label}" if naming == "local" else ""
            # Indexes and installers want both parts of a new file name in their normal form.
            normal = canonicalize_name(project).replace("-", "_"), str(Version(old.version + local))
            is_named = new == FileName(*normal, old.tags, old.label)
        if is_named:
            return label
    raise VerificationError(f"{new_name} is no name that --naming {naming} gives")


def check_renamed_metadata(old: bytes, new: bytes, file_name: FileName) -> None:
    """Raise unless `new` states the file name's project and version, and otherwise is `old`."""
    fields, _ = parse_email(new)
    name, version = fields.get("name", ""), fields.get("version", "")
    if _release(name, version) != file_name.release:
        raise VerificationError(
            f"it says {name} {version}, but the wheel is {file_name.project} {file_name.version}"
        )
    if _other_metadata(old) != _other_metadata(new):
        raise VerificationError("more than its name and version changed")


def _other_metadata(metadata: bytes) -> tuple[list[tuple[str, str]], object]:
    message = HeaderParser().parsestr(metadata.decode("latin-1"))
    fields = [
        (key, value) for key, value in message.items() if key.lower() not in ("name", "version")
    ]
    return fields, message.get_payload()
