"""The options, in groups. Each stage is given only the group that concerns it."""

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
    """The compression levels of one --effort."""

    lz4: int
    zstd: int
    deflate: int


LEVELS = {"fast": Levels(3, 3, 5), "default": Levels(6, 9, 7), "max": Levels(12, 22, 12)}


@dataclass(frozen=True)
class LibraryOptions:
    """What may be done to one library."""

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
    def narrows(self) -> bool:
        """Whether they ask to drop code that some GPU would load."""
        return bool(self.arch or self.drop_arch)

    @property
    def allows_zstd(self) -> bool:
        """Whether --min-driver gives up the drivers that cannot read zstd."""
        return self.min_driver == (ZSTD_DRIVER,) or self.min_driver >= ZSTD_DRIVER_EXACT


class Override(NamedTuple):
    """Other values of `LibraryOptions` for the members that match a glob."""

    members: str
    values: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class SlimmingOptions:
    """How to slim one input."""

    defaults: LibraryOptions = LibraryOptions()
    overrides: tuple[Override, ...] = ()
    exclude: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()
    effort: Effort = "default"
    max_size: int | None = None

    def with_defaults(self, **values: Any) -> SlimmingOptions:
        """The same, with these values for the libraries that no override speaks for."""
        return replace(self, defaults=replace(self.defaults, **values))

    def with_flag(self, key: str, value: Any) -> SlimmingOptions:
        """Return these options as a flag would change them. A flag also wins over overrides."""
        overrides = tuple(
            Override(members, tuple(pair for pair in values if pair[0] != key))
            for members, values in self.overrides
        )
        return replace(self, overrides=overrides).with_defaults(**{key: value})

    def with_native_gpus(self) -> SlimmingOptions:
        """The same, with this machine's GPUs wherever a list says `native`."""

        def resolved(values: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
            return tuple((k, resolve_native_gpus(v) if k in _GPU_LISTS else v) for k, v in values)

        overrides = tuple(Override(members, resolved(values)) for members, values in self.overrides)
        defaults = dict(resolved(vars(self.defaults).items()))
        return replace(self, overrides=overrides).with_defaults(**defaults)

    def excludes(self, member: str) -> bool:
        """Whether --exclude names this member."""
        return any(matches(member, pattern) for pattern in self.exclude)

    def removes(self, member: str) -> bool:
        """Whether --remove names this member."""
        return any(matches(member, pattern) for pattern in self.remove)

    def for_member(self, member: str) -> LibraryOptions:
        """The defaults, with every override that matches this member."""
        options = self.defaults
        for override in self.overrides:
            if matches(member, override.members):
                options = replace(options, **dict(override.values))
        return options


@dataclass(frozen=True)
class InputOptions:
    """What happens to a wheel before it is read."""

    auditwheel: bool = False
    auditwheel_args: tuple[str, ...] = ()


@dataclass(frozen=True)
class OutputOptions:
    """Where the results go."""

    wheel_dir: Path = Path("wheelhouse")
    in_place: bool = False
    debug_dir: Path | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class SplitOptions:
    """The groups of `split`, and how their wheels are named."""

    naming: Naming = "addons"
    variants: tuple[tuple[str, tuple[ArchSpec, ...]], ...] = ()
    device_name: str | None = None  # by default, the project's name with "-device"
    device_max_size: int | None = None  # by default, --max-size
    default_gpus: tuple[ArchSpec, ...] | None = None  # None stands for all
    extra_prefix: str = ""

    @property
    def takes_a_release(self) -> bool:
        """Whether all the wheels of a release are split together, into hosts and add-ons."""
        return self.naming == "addons"

    def with_native_gpus(self) -> SplitOptions:
        """The same, with this machine's GPUs wherever a list says `native`."""
        variants = tuple((label, resolve_native_gpus(arch)) for label, arch in self.variants)
        default = self.default_gpus and resolve_native_gpus(self.default_gpus)
        return replace(self, variants=variants, default_gpus=default)


class Growth(NamedTuple):
    """How much larger than its baseline a wheel may be."""

    text: str
    size: int = 0
    share: Fraction = Fraction(0)


@dataclass(frozen=True)
class CheckOptions:
    """What `check` demands, beyond a sound wheel."""

    max_size: int | None = None
    require: tuple[ArchSpec, ...] = ()
    allow_partial: bool = False
    against: Path | None = None
    baseline: Path | None = None
    max_growth: Growth | None = None


@dataclass(frozen=True)
class Display:
    """How the command line gives its reports."""

    json: bool = False
    markdown: bool = False
    quiet: bool = False
    verbose: bool = False
    html: Path | None = None


@dataclass(frozen=True)
class Options:
    """Every group. One table of the configuration file serves all commands."""

    input: InputOptions
    slimming: SlimmingOptions
    output: OutputOptions
    split: SplitOptions
    check: CheckOptions
    display: Display
    kernels: bool = False
    jobs: int | None = None
    cache_dir: Path | None = None
    # `split` takes the wheels of a release at once, and overrides may treat them differently.
    slimming_by_wheel: Mapping[Path, SlimmingOptions] = field(default_factory=dict)

    def for_wheel(self, path: Path) -> Options:
        """Return the options for one of the inputs."""
        slimming = self.slimming_by_wheel.get(path, self.slimming)
        return replace(self, slimming=slimming.with_native_gpus())


def matches(path: str, pattern: str) -> bool:
    """Whether a glob matches a member's path or its base name."""
    return fnmatchcase(path, pattern) or fnmatchcase(path.rpartition("/")[2], pattern)
