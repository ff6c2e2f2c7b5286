"""The dataclasses that hold parsed options. Each stage is given only the group that it needs.

Most fields are named after a flag: `drop_arch` holds the value of --drop-arch. `table.py` says
what each flag means.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.native import resolve_native_gpus
from wheelslim.gpus.table import ZSTD_DRIVER, ZSTD_DRIVER_EXACT

Strip = Literal["debug", "all", "none"]
Effort = Literal["fast", "default", "max"]
Naming = Literal["addons", "local", "name", "variant"]


_GPU_LISTS = ("arch", "drop_arch", "require")


class Levels(NamedTuple):
    """The compression level of each codec, for one value of --effort."""

    lz4: int
    zstd: int
    deflate: int


LEVELS = {
    "fast": Levels(lz4=3, zstd=3, deflate=5),
    "default": Levels(lz4=6, zstd=9, deflate=7),
    "max": Levels(lz4=12, zstd=22, deflate=12),
}


@dataclass(frozen=True)
class LibraryOptions:
    """The options that say what to remove from one library, and what to keep."""

    strip: Strip = "debug"
    arch: tuple[ArchSpec, ...] = ()
    drop_arch: tuple[ArchSpec, ...] = ()
    require: tuple[ArchSpec, ...] = ()
    allow_partial: bool = False
    allow_gpu_loss: bool = False
    keep_unreachable: bool = False
    min_driver: tuple[int, ...] = ()
    remove_signature: bool = False
    ignore_checksums: bool = False

    @property
    def drops_targets(self) -> bool:
        """Whether --arch or --drop-arch is set. Those may remove code that some GPU loads."""
        return bool(self.arch or self.drop_arch)

    @property
    def allows_zstd(self) -> bool:
        """Whether --min-driver is new enough that any GPU code may be compressed with zstd."""
        return self.min_driver == (ZSTD_DRIVER,) or self.min_driver >= ZSTD_DRIVER_EXACT


class Override(NamedTuple):
    """Values that replace the default `LibraryOptions` for the files that match a glob."""

    members: str  # the glob
    values: tuple[tuple[str, Any], ...]  # pairs of a field's name and its value


@dataclass(frozen=True)
class SlimmingOptions:
    """The options that say how to slim one wheel, library or folder."""

    defaults: LibraryOptions = LibraryOptions()
    overrides: tuple[Override, ...] = ()
    exclude: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    effort: Effort = "default"
    max_size: int | None = None

    def with_defaults(self, **values: Any) -> SlimmingOptions:
        """Return a copy with new defaults for all libraries. Overrides still win over them."""
        return replace(self, defaults=replace(self.defaults, **values))

    def with_flag(self, key: str, value: Any) -> SlimmingOptions:
        """Return a copy in which `key` is `value` for every library, whatever the overrides say."""
        overrides = []
        for override in self.overrides:
            others = tuple((name, old) for name, old in override.values if name != key)
            overrides.append(Override(override.members, others))
        return replace(self, overrides=tuple(overrides)).with_defaults(**{key: value})

    def with_native_gpus(self) -> SlimmingOptions:
        """Return a copy with this machine's GPUs in place of `native` in each list of GPUs."""
        overrides = tuple(
            Override(override.members, _resolve_native(override.values))
            for override in self.overrides
        )
        defaults = dict(_resolve_native(vars(self.defaults).items()))
        return replace(self, overrides=overrides).with_defaults(**defaults)

    def excludes(self, member: str) -> bool:
        """Return whether the file matches a glob of --exclude, and so must stay unchanged."""
        return any(matches(member, pattern) for pattern in self.exclude)

    def removes(self, member: str) -> bool:
        """Return whether the file matches a glob of --remove, and so is to be deleted."""
        return any(matches(member, pattern) for pattern in self.remove)

    def for_member(self, member: str) -> LibraryOptions:
        """Return the options for one file: the defaults, with each matching override applied."""
        options = self.defaults
        for override in self.overrides:
            if matches(member, override.members):
                options = replace(options, **dict(override.values))
        return options


def _resolve_native(values: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """Return the (key, value) pairs with this machine's GPUs in place of `native`."""
    return tuple(
        (key, resolve_native_gpus(value) if key in _GPU_LISTS else value) for key, value in values
    )


@dataclass(frozen=True)
class InputOptions:
    """The options for running auditwheel on a wheel before wheelslim reads it."""

    auditwheel: bool = False
    auditwheel_args: tuple[str, ...] = ()


@dataclass(frozen=True)
class OutputOptions:
    """The options that say where the results are written."""

    wheel_dir: Path = Path("wheelhouse")
    in_place: bool = False
    debug_dir: Path | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class SplitOptions:
    """The options of `split`: its groups of GPUs, and the names and limits of its wheels."""

    naming: Naming = "addons"
    variants: tuple[tuple[str, tuple[ArchSpec, ...]], ...] = ()  # each group's label and GPUs
    device_name: str | None = None  # None means the project's name plus "-device"
    device_max_size: int | None = None  # None means the value of --max-size
    default_gpus: tuple[ArchSpec, ...] | None = None  # None means all GPUs
    extra_prefix: str = ""

    @property
    def takes_a_release(self) -> bool:
        """Whether all the wheels of a release are split together, into host wheels and add-ons."""
        return self.naming == "addons"

    def with_native_gpus(self) -> SplitOptions:
        """Return a copy with this machine's GPUs in place of `native` in each list of GPUs."""
        variants = tuple((label, resolve_native_gpus(arch)) for label, arch in self.variants)
        default_gpus = self.default_gpus
        if default_gpus:
            default_gpus = resolve_native_gpus(default_gpus)
        return replace(self, variants=variants, default_gpus=default_gpus)


class Growth(NamedTuple):
    """The value of --max-growth: by how much a wheel may exceed the size of an earlier build."""

    text: str  # the amount as messages show it
    size: int = 0  # in bytes; 0 if a percentage was given
    share: Fraction = Fraction(0)  # as a fraction of the earlier size; 0 if a size was given


@dataclass(frozen=True)
class CheckOptions:
    """The requirements that `check` tests, in addition to the wheel's integrity."""

    max_size: int | None = None
    require: tuple[ArchSpec, ...] = ()
    allow_partial: bool = False
    against: Path | None = None
    baseline: Path | None = None
    max_growth: Growth | None = None


@dataclass(frozen=True)
class Display:
    """The options that say how the command line prints its reports."""

    json: bool = False
    markdown: bool = False
    quiet: bool = False
    verbose: bool = False
    html: Path | None = None


@dataclass(frozen=True)
class Options:
    """All the options of all commands. Each command reads only the groups that it needs."""

    input: InputOptions
    slimming: SlimmingOptions
    output: OutputOptions
    split: SplitOptions
    check: CheckOptions
    display: Display
    kernels: bool = False
    jobs: int | None = None
    cache_dir: Path | None = None
    # `split` takes several wheels at once, and overrides may give each of them other options.
    slimming_by_wheel: Mapping[Path, SlimmingOptions] = field(default_factory=dict)

    def for_wheel(self, path: Path) -> Options:
        """Return the options for one input, with the overrides for that input applied.

        In the slimming options, this machine's GPUs replace the word `native`.
        """
        slimming = self.slimming_by_wheel.get(path, self.slimming)
        return replace(self, slimming=slimming.with_native_gpus())


def matches(path: str, pattern: str) -> bool:
    """Return whether the glob `pattern` matches the whole path or its base name."""
    return fnmatchcase(path, pattern) or fnmatchcase(path.rpartition("/")[2], pattern)
