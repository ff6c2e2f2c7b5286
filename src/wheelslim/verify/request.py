"""The changes that the user's options allow in one library, in the verifier's own types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from wheelslim.gpus.archlist import ArchSpec
from wheelslim.options.model import SlimmingOptions
from wheelslim.submission import GpuList
from wheelslim.support.spans import Span


class Architecture(NamedTuple):
    """One item of a list: a GPU in --arch or --require, or a kind of code in --drop-arch."""

    vendor: str  # "nvidia" or "amd"
    number: int  # 86 for compute capability 8.6, 0x90a for gfx90a
    features: tuple[str, ...] = ()  # AMD modes such as "xnack-"; an unlisted mode may be on or off
    real: bool = True  # the item means the GPU itself, or in --drop-arch its machine code
    ptx: bool = False  # the item means PTX, as in 8.0+PTX or compute_80
    suffix: str = ""  # "a" or "f", or the name of a generic AMD target
    exact: bool = False  # in --drop-arch, sm_90 is exact, whereas 90 also matches sm_90a


@dataclass(frozen=True)
class LibraryRequest:
    """The options that apply to one library. Most fields hold the flag of the same name."""

    strip: Literal["none", "debug", "all"] = "debug"
    arch: tuple[Architecture, ...] = ()  # of a vendor named here, only these GPUs are kept
    require: tuple[Architecture, ...] = ()  # these GPUs must keep working, despite other options
    drop_arch: tuple[Architecture, ...] = ()
    allow_gpu_loss: bool = False
    keep_unreachable: bool = False
    min_driver: tuple[int, ...] = ()
    is_subset: bool = False  # only the GPUs in `arch` are kept, even if it omits a whole vendor
    excluded: bool = False  # --exclude matches the library, so no byte of it may change
    remove_signature: bool = False


@dataclass(frozen=True)
class LibraryEdit:
    """A library before and after its edit, with the options that apply to it."""

    name: str
    old: Span  # a whole file on disk, from `Span.of_file`; so is `new`
    new: Span
    request: LibraryRequest
    platform: str = "any"  # the wheel's platform tag, used for a .fatbin file, which names no CPU
    # The fatbins that moved to add-ons, by their offset in `old`. Each value starts with the fatbin
    # that the library now gets at load time. The caller has checked the pointers that lead there.
    detached: Mapping[int, Span] = field(default_factory=dict)
    joiner: str | None = None  # the soname of the library that loads those fatbins
    joiner_folders: tuple[str, ...] = ()  # where the joiner may be, relative to $ORIGIN


def library_request(
    slimming: SlimmingOptions, member: str, group: GpuList | None = None
) -> LibraryRequest:
    """Return the options that apply to one member of a wheel or folder.

    For a wheel of a split, `group` lists the wheel's GPUs. They replace the --arch items of the
    same vendor.
    """
    options = slimming.for_member(member)
    arch = options.arch
    require = options.require
    if group is not None:
        vendors = {spec.gpu.vendor for spec in group}
        other_vendors = [spec for spec in slimming.defaults.arch if spec.gpu.vendor not in vendors]
        arch = (*group, *other_vendors)
        require = _required_of_group(require, group)
    return LibraryRequest(
        strip=options.strip,
        arch=architectures(arch),
        require=architectures(require),
        drop_arch=architectures(options.drop_arch),
        allow_gpu_loss=options.allow_gpu_loss,
        keep_unreachable=options.keep_unreachable,
        min_driver=options.min_driver,
        excluded=slimming.excludes(member),
        remove_signature=options.remove_signature,
    )


def _required_of_group(require: GpuList, group: GpuList) -> GpuList:
    """Return the items of --require that apply to one wheel of a split, whose GPUs are `group`.

    An item applies if its GPU is in `group`, or if `group` has no GPU of that vendor. No item
    applies if `group` is empty.
    """
    if not group:
        return ()
    vendors = {spec.gpu.vendor for spec in group}
    gpus = {gpu for spec in group for gpu in (spec.gpu, *spec.gpus)}
    return tuple(spec for spec in require if spec.gpu in gpus or spec.gpu.vendor not in vendors)


def architectures(specs: Iterable[ArchSpec]) -> tuple[Architecture, ...]:
    """Convert the items of a list such as --arch to the verifier's own type."""
    return tuple(Architecture(*s.gpu, s.real, s.virtual, s.suffix, s.exact) for s in specs)
