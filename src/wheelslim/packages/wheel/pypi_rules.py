"""Tell why PyPI would refuse a wheel, from its file name and its metadata."""

from __future__ import annotations

import io
from collections.abc import Iterator

from packaging.metadata import ExceptionGroup, Metadata, parse_email
from packaging.version import Version
from trove_classifiers import classifiers, deprecated_classifiers

from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.names import escaped, platform_tags, without_variant_label

# The values of Metadata-Version from before the License-File field existed.
_WITHOUT_LICENSE_FILES = ("1.0", "1.1", "1.2", "2.1", "2.2", "2.3")
_LONGEST_SUMMARY = 512


def pypi_refusals(archive: Archive, file_name: str, metadata: bytes) -> Iterator[str]:
    """Yield each reason why PyPI would refuse `archive` under this name and with this METADATA."""
    yield from _name_refusals(file_name)
    fields, unreadable = parse_email(metadata)
    for field in unreadable:
        yield f"its METADATA is invalid: the field {field!r} is unknown or malformed"
    if fields.get("metadata_version") in _WITHOUT_LICENSE_FILES:
        # setuptools before 77 writes License-File anyway, and twine leaves it out of the upload.
        fields.pop("license_files", None)
    try:
        parsed = Metadata.from_raw(fields)
    except ExceptionGroup as errors:
        yield from (f"its METADATA is invalid: {error}" for error in errors.exceptions)
        return
    for requirement in parsed.requires_dist or ():
        if requirement.url:
            yield f"its METADATA requires {requirement.name} by a URL, which is not allowed"
    if len(parsed.summary or "") > _LONGEST_SUMMARY:
        yield f"the Summary in its METADATA is longer than {_LONGEST_SUMMARY} characters"
    yield from _classifier_refusals(parsed)
    yield from _licence_refusals(parsed, archive)
    yield from _description_refusals(parsed)


def _name_refusals(file_name: str) -> Iterator[str]:
    """Yield each reason why PyPI would refuse a wheel with this file name."""
    project, version, _ = file_name.split("-", 2)
    if project != escaped(project):
        yield f"its file name has to start with {escaped(project)}, not {project}"
    if without_variant_label(file_name) != file_name:
        yield "it is a wheel variant (PEP 825), and those are not accepted yet"
    if Version(version).local:
        yield f"{version} is a local version (it has a + part)"
    for platform in platform_tags(file_name).split("."):
        if platform.startswith("linux_") and not platform.startswith("linux_armv"):
            yield (
                f"its platform tag is {platform}, but Linux wheels need a manylinux or musllinux "
                "tag; --auditwheel gives the wheel such a tag"
            )


def _classifier_refusals(metadata: Metadata) -> Iterator[str]:
    for classifier in metadata.classifiers or ():
        if classifier.startswith("Private ::"):
            yield f"the classifier {classifier!r} marks the project as private; remove it to upload"
        elif classifier in deprecated_classifiers:
            yield f"the classifier {classifier!r} is deprecated"
        elif classifier not in classifiers:
            yield (
                f"the classifier {classifier!r} is unknown; "
                "if it is new, upgrade the package trove-classifiers"
            )


def _licence_refusals(metadata: Metadata, archive: Archive) -> Iterator[str]:
    if metadata.license and metadata.license_expression:
        yield "its METADATA has both License and License-Expression; keep only License-Expression"
    for name in metadata.license_files or ():
        member = f"{archive.dist_info}/licenses/{name}"
        if member not in archive.members:
            yield f"its METADATA lists the licence file {name}, but the wheel has no {member}"


def _description_refusals(metadata: Metadata) -> Iterator[str]:
    """Yield a reason if the description is reStructuredText that does not render.

    PyPI assumes reStructuredText when no content type is given. Markdown and plain text always
    render.
    """
    content_type = metadata.description_content_type or "text/x-rst"
    if not metadata.description or not content_type.lower().startswith("text/x-rst"):
        return
    from readme_renderer import rst  # it is slow to import, and most wheels use Markdown

    faults = io.StringIO()
    if rst.render(metadata.description, stream=faults) is None:
        first = faults.getvalue().strip().partition("\n")[0].replace("<string>:", "line ")
        yield f"its description does not render as reStructuredText: {first}"
