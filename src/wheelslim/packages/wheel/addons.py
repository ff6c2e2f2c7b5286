"""The metadata by which a host wheel asks for add-ons.

Each place has a project of its own, and a release has one version of them all. The host pins some,
and each extra pins more. No marker is used, so any extras can be installed together, anywhere.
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
# In a host's description. It tells our extras from a project's own.
ADDONS_NOTICE = "The GPU code lies in add-ons."


def part_of(place: str, part: int) -> str:
    """The place of an add-on's first, second or later part."""
    return place if part == 1 else f"{place}-part{part}"


def addon_version(host: Version) -> Version:
    """The version of a release's add-ons: the host's own, unless that is a local version.

    A pin of 1.0 admits 1.0+cu130, which is another build. So that build's add-ons get a longer
    number, 1.0.0.0.0.1+cu130. Pinning with === is no way out, since Poetry skips it.
    """
    if not host.local:
        return host
    zeros = [0] * (5 - len(host.release))
    return host.__replace__(release=(*host.release, *zeros, 1))


def folder_of(project: str) -> str:
    """The top-level folder of a project's joiners. Python cannot take it for a package."""
    return f"{escaped(project)}.device"


@dataclass(frozen=True)
class AddonProjects:
    """The add-ons that belong to one release of a host project."""

    stem: str  # how their names start
    host_name: str
    version: Version
    default: Sequence[str]  # the places that a plain install brings
    extras: Mapping[str, Sequence[str]]  # those that each extra brings; the last extra brings all
    gpu_names: Mapping[str, str]  # by extra

    @property
    def places(self) -> Sequence[str]:
        """Every place."""
        return list(self.extras.values())[-1]

    def name(self, place: str) -> str:
        """The project that holds a place."""
        return f"{self.stem}-{place}"

    def host_metadata(self, metadata: bytes) -> bytes:
        """A host wheel's METADATA, with the pins, the extras, and a table that explains them."""
        lines = [f"Requires-Dist: {self._pin(place)}" for place in self.default]
        for extra, places in self.extras.items():
            lines.append(f"Provides-Extra: {extra}")
            lines += (f'Requires-Dist: {self._pin(place)}; extra == "{extra}"' for place in places)
        description = list(self._description(release_metadata.is_markdown(metadata)))
        return release_metadata.with_paragraphs(
            release_metadata.with_headers(metadata, lines), description
        )

    def addon_metadata(self, host: bytes, place: str, part: int, parts: int) -> bytes:
        """The METADATA of one part of an add-on. The first part requires the others."""
        others = (self._pin(part_of(place, n)) for n in range(2, parts + 1) if part == 1)
        name, release = self.name(part_of(place, part)), f"{self.host_name} {self.version}"
        command = install_command(self.host_name, self.first_extra(place))
        return release_metadata.device_metadata(
            host, name, str(addon_version(self.version)), others, release, command
        )

    def first_extra(self, place: str) -> str:
        """An extra that brings a place."""
        return next(extra for extra, places in self.extras.items() if place in places)

    @property
    def no_addon_advice(self) -> str:
        """The line that a joiner prints on a machine that has a GPU and no add-on."""
        name, (*extras, every) = self.host_name, self.extras
        return (
            f'{name}: no GPU code is installed. Run pip install "{name}[{every}]'
            f'=={self.version}", or choose among the extras {", ".join(extras)}. If add-ons are '
            "installed in another folder, put it on PYTHONPATH. WHEELSLIM_QUIET=1 silences this."
        )

    @property
    def no_sys_path_advice(self) -> str:
        """The line that a joiner prints if it lacks a default add-on, and cannot ask Python."""
        return (
            f"{self.host_name}: some GPU code was not found. Its library was loaded by native "
            f"code, which cannot read sys.path. If add-ons ({self.stem}-*) are installed in "
            "another folder, put it on PYTHONPATH. If you left them out, WHEELSLIM_QUIET=1 "
            "silences this."
        )

    def cure(self, place: str) -> str:
        """Return the sentence that tells a user how to replace a stale or damaged add-on."""
        return f'Run pip install --force-reinstall "{self._pin(place)}".'

    def _pin(self, place: str) -> str:
        return f"{self.name(place)}=={addon_version(self.version)}"

    def _description(self, is_markdown: bool) -> Iterator[str]:
        rows = [("GPUs", "extras", f"add-ons, after {self.stem}-")]
        *extras, every = self.extras
        for places, alike in groupby(extras, self.extras.__getitem__):
            named = list(alike)
            gpus = ", ".join(self.gpu_names[extra] for extra in named)
            rows.append((gpus, ", ".join(named), ", ".join(places) or "none needed"))
        rows.append(("every GPU", every, "all of them"))
        brings = ", ".join(self.default) or "none of them"
        brings = "all of them" if self.default == self.places else brings
        intro = f"{ADDONS_NOTICE} A plain install brings {brings}, and extras add more"
        if is_markdown:
            head, *body = (f"| {' | '.join(row)} |" for row in rows)
            yield from ("## GPU add-ons", "", f"{intro}:", "", head, "|---|---|---|", *body)
        else:  # a literal block suits reStructuredText and plain text alike
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            yield from (f"{intro}::", "")
            yield from ("    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        yield ""
        quote = "`" if is_markdown else "``"
        native = [place for place in self.places if not place.startswith("ptx")] or self.places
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
