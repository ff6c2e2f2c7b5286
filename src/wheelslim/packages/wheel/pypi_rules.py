"""Tell why PyPI would refuse a wheel, from its file name and its metadata."""

from __future__ import annotations

import io
from collections.abc import Iterator

from packaging.metadata import ExceptionGroup, Metadata, parse_email
from packaging.version import Version
from trove_classifiers import classifiers, deprecated_classifiers

from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.names import escaped, platform_tags, without_variant_label

_WITHOUT_LICENSE_FILES = ("1.0", "1.1", "1.2", "2.1", "2.2", "2.3")  # versions of the metadata
_LONGEST_SUMMARY = 512


def pypi_refusals(archive: Archive, file_name: str, metadata: bytes) -> Iterator[str]:
    """Yield each reason why PyPI would refuse `archive` under this name and with this METADATA."""
    yield from _name_refusals(file_name)
    fields, unreadable = parse_email(metadata)
    for field in unreadable:
        yield f"its METADATA is invalid: the field {field!r} is unknown or malformed"
    if fields.get("metadata_version") in _WITHOUT_LICENSE_FILES:
        # setuptools before 77 writes the field all the same, and twine leaves it out of the upload.
        fields.pop("license_files", None)
    try:
        parsed = Metadata.from_raw(fields)
    except ExceptionGroup as errors:
        yield from (f"its METADATA is invalid: {error}" for error in errors.exceptions)
        return
    for requirement in parsed.requires_dist or ():
        if requirement.url:
            yield f"it requires {requirement.name} by a URL"
    if len(parsed.summary or "") > _LONGEST_SUMMARY:
        yield f"its Summary is longer than {_LONGEST_SUMMARY} characters"
    yield from _classifier_refusals(parsed)
    yield from _licence_refusals(parsed, archive)
    yield from _description_refusals(parsed)


def _name_refusals(file_name: str) -> Iterator[str]:
    project, version, _ = file_name.split("-", 2)
    if project != escaped(project):
        yield f"its file name has to start with {escaped(project)}, not {project}"
    if without_variant_label(file_name) != file_name:
        yield "it is a wheel variant"
    if Version(version).local:
        yield f"{version} is a local version"
    for platform in platform_tags(file_name).split("."):
        if platform.startswith("linux_") and not platform.startswith("linux_armv"):
            yield f"{platform} is no manylinux or musllinux tag; --auditwheel gives it one"


def _classifier_refusals(metadata: Metadata) -> Iterator[str]:
    for classifier in metadata.classifiers or ():
        if classifier.startswith("Private ::"):
            yield f"the classifier {classifier!r} marks it as private"
        elif classifier in deprecated_classifiers:
            yield f"the classifier {classifier!r} is deprecated"
        elif classifier not in classifiers:
            yield (
                f"the classifier {classifier!r} is unknown; "
                "if it is new, upgrade the package trove-classifiers"
            )


def _licence_refusals(metadata: Metadata, archive: Archive) -> Iterator[str]:
    if metadata.license and metadata.license_expression:
        yield "its METADATA has both License and License-Expression; keep only the second"
    for name in metadata.license_files or ():
        member = f"{archive.dist_info}/licenses/{name}"
        if member not in archive.members:
            yield f"its METADATA lists the licence file {name}, but there is no {member}"


def _description_refusals(metadata: Metadata) -> Iterator[str]:
    """Only reStructuredText can fail to render. It is PyPI's default."""
    content_type = metadata.description_content_type or "text/x-rst"
    if not metadata.description or not content_type.lower().startswith("text/x-rst"):
        return
    from readme_renderer import rst  # it is slow to import, and most wheels use Markdown

    faults = io.StringIO()
    if rst.render(metadata.description, stream=faults) is None:
        first = faults.getvalue().strip().partition("\n")[0].replace("<string>:", "line ")
        yield f"its description does not render as reStructuredText: {first}"
