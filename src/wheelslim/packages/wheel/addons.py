"""The names, requirements and advice that tie a host wheel to its add-ons.

`split` moves a wheel's GPU code into *add-ons*, and what remains is the *host wheel*. Each add-on
is a project of its own, identified by a *label* such as sm90. The host requires the default add-ons
at an exact version, and each of its extras requires more. No requirement depends on the platform,
so any extras can be installed together on any machine. A *joiner* is the small library in the host
that loads the code of the installed add-ons.

The texts in this module are written into wheels, so rewording one changes the output.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from packaging.version import Version

from wheelslim.packages.wheel import release_metadata
from wheelslim.packages.wheel.names import escaped
from wheelslim.packages.wheel.release_metadata import install_command

EVERY_GPU_EXTRA = "all-gpus"
# This sentence in a wheel's description shows that its GPU extras were added by `split`.
ADDONS_NOTICE = "The GPU code lies in add-ons."


def part_of(label: str, part: int) -> str:
    """Return the label of one part of an add-on that is too large for a single wheel.

    For the label sm90, part 1 is sm90 and part 2 is sm90-part2.
    """
    return label if part == 1 else f"{label}-part{part}"


def addon_version(host: Version) -> Version:
    """Return the version of the add-ons for a host wheel of version `host`.

    Usually that is `host` itself. A host with a local version is the exception: the add-ons of
    1.0+cu130 get the version 1.0.0.0.0.1+cu130.

    The reason is that a plain 1.0 host requires its add-ons as ==1.0, and ==1.0 also matches
    1.0+cu130. That host could thus get the add-ons of the wrong build. Requiring ===1.0 would not
    help, because Poetry skips such requirements.
    """
    if not host.local:
        return host
    zeros = [0] * (5 - len(host.release))
    return host.__replace__(release=(*host.release, *zeros, 1))


def folder_of(project: str) -> str:
    """Return the top-level folder that holds a split project's GPU code and its loader libraries.

    The name has a dot, as in demo.device, so that Python cannot import the folder as a package.
    """
    return f"{escaped(project)}.device"


@dataclass(frozen=True)
class AddonProjects:
    """The add-ons that belong to one release of a host project."""

    stem: str  # each add-on's project name is this prefix, a hyphen and the add-on's label
    host_name: str
    version: Version  # the host's version
    default: Sequence[str]  # the labels of the add-ons that are installed without any extra
    extras: Mapping[str, Sequence[str]]  # the labels that each extra installs; the last has all
    gpu_names: Mapping[str, str]  # for each extra, the names of the GPUs that it is for

    @property
    def labels(self) -> Sequence[str]:
        """The labels of all the add-ons, such as sm80 and sm90."""
        return list(self.extras.values())[-1]

    def name(self, label: str) -> str:
        """Return the project name of the add-on with this label."""
        return f"{self.stem}-{label}"

    def host_metadata(self, metadata: bytes) -> bytes:
        """Return a host's METADATA with requirements, extras and a description for the add-ons."""
        headers = [f"Requires-Dist: {self._pin(label)}" for label in self.default]
        for extra, labels in self.extras.items():
            headers.append(f"Provides-Extra: {extra}")
            for label in labels:
                headers.append(f'Requires-Dist: {self._pin(label)}; extra == "{extra}"')
        description = self._description(release_metadata.is_markdown(metadata))
        metadata = release_metadata.with_headers(metadata, headers)
        return release_metadata.with_paragraphs(metadata, description)

    def addon_metadata(self, host: bytes, label: str, part: int, parts: int) -> bytes:
        """Return the METADATA of one wheel of an add-on, given the host's METADATA.

        The add-on consists of `parts` wheels, and this wheel is number `part`, counting from 1.
        Wheel 1 requires all the others.
        """
        requirements = []
        if part == 1:
            requirements = [self._pin(part_of(label, number)) for number in range(2, parts + 1)]
        return release_metadata.device_metadata(
            host,
            name=self.name(part_of(label, part)),
            version=str(addon_version(self.version)),
            requirements=requirements,
            release=f"{self.host_name} {self.version}",
            command=install_command(self.host_name, self.first_extra(label)),
        )

    def first_extra(self, label: str) -> str:
        """Return the first of the host's extras that installs the add-on with this label."""
        return next(extra for extra, labels in self.extras.items() if label in labels)

    @property
    def no_addon_advice(self) -> str:
        """The message that the host prints at load time if it finds a GPU but no add-on."""
        name = self.host_name
        *extras, every = self.extras
        return (
            f'{name}: no GPU code is installed. Run pip install "{name}[{every}]'
            f'=={self.version}", or choose among the extras {", ".join(extras)}. If add-ons are '
            "installed in another folder, put it on PYTHONPATH. WHEELSLIM_QUIET=1 silences this."
        )

    @property
    def no_sys_path_advice(self) -> str:
        """The message that the host prints at load time if it cannot find a default add-on.

        It is used only when native code, rather than Python, loaded the host's library. The library
        then cannot search sys.path for add-ons.
        """
        return (
            f"{self.host_name}: some GPU code was not found. Its library was loaded by native "
            f"code, which cannot read sys.path. If add-ons ({self.stem}-*) are installed in "
            "another folder, put it on PYTHONPATH. If you left them out, WHEELSLIM_QUIET=1 "
            "silences this."
        )

    def reinstall_advice(self, label: str) -> str:
        """Return the sentence that tells a user how to replace a stale or damaged add-on."""
        return f'Run pip install --force-reinstall "{self._pin(label)}".'

    def _pin(self, label: str) -> str:
        """Return the requirement for exactly this release of an add-on, as NAME==VERSION."""
        return f"{self.name(label)}=={addon_version(self.version)}"

    def _description(self, is_markdown: bool) -> list[str]:
        """Return the lines about add-ons that are appended to the host's description."""
        if self.default == self.labels:
            brings = "all of them"
        else:
            brings = ", ".join(self.default) or "none of them"
        intro = f"{ADDONS_NOTICE} A plain install brings {brings}, and extras add more"
        rows = self._table_rows()
        if is_markdown:
            lines = ["## GPU add-ons", "", f"{intro}:", "", *_markdown_table(rows)]
        else:  # a literal block suits reStructuredText and plain text alike
            lines = [f"{intro}::", "", *_indented_table(rows)]
        quote = "`" if is_markdown else "``"
        return [*lines, "", *self._install_advice(quote)]

    def _table_rows(self) -> list[tuple[str, str, str]]:
        """Return the table of GPUs, their extras and their add-ons, starting with its heading."""
        rows = [("GPUs", "extras", f"add-ons, after {self.stem}-")]
        *gpu_extras, every_gpu_extra = self.extras
        for labels, group in groupby(gpu_extras, lambda extra: self.extras[extra]):
            extras = list(group)
            gpus = ", ".join(self.gpu_names[extra] for extra in extras)
            rows.append((gpus, ", ".join(extras), ", ".join(labels) or "none needed"))
        rows.append(("every GPU", every_gpu_extra, "all of them"))
        return rows

    def _install_advice(self, quote: str) -> Iterator[str]:
        """Yield the lines that explain how to install add-ons. `quote` is the markup for code."""
        native = [label for label in self.labels if not label.startswith("ptx")] or self.labels
        example = install_command(self.host_name, self.first_extra(native[-1]))
        yield f"For example: {quote}{example}{quote}."
        if self.default:
            pip = f"{quote}pip uninstall {self.name(self.default[0])}{quote}"
            uv = f"{quote}uv pip install {self.host_name} --excludes FILE{quote}"
            yield f"To take fewer, run {pip}, or name add-ons in a file for {uv}. The rest works."
        yield ""
        yield (
            "The add-ons have to be on an index that your installer searches. uv does not search "
            f"an {quote}explicit{quote} index for them: remove that setting, or make them "
            "dependencies with that source."
        )
        yield (
            f"{quote}cuobjdump{quote} finds no GPU code in this package's libraries. "
            f"{quote}wheelslim show{quote} lists it."
        )


def _markdown_table(rows: Sequence[Sequence[str]]) -> list[str]:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [heading, "|---|---|---|", *body]


def _indented_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield "    " + "  ".join(cells).rstrip()
