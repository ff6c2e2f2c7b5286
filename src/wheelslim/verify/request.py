"""What the user's options allow to happen to one library, in the verifier's terms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from wheelslim.gpus.archlist import ArchSpec
from wheelslim.options.model import SlimmingOptions
from wheelslim.submission import GpuList
from wheelslim.support.spans import Span


class Architecture(NamedTuple):
    """One item of a list such as --arch: a GPU to keep, or targets to drop."""

    vendor: str  # "nvidia" or "amd"
    number: int  # 86 for capability 8.6, 0x90a for gfx90a
    features: tuple[str, ...] = ()  # AMD modes such as "xnack-"; one not given may be either
    real: bool = True  # it stands for the GPU, or for machine code
    ptx: bool = False  # it stands for PTX
    suffix: str = ""  # "a" or "f", or the name of a generic AMD target
    exact: bool = False  # as a target to drop, 90 does not also name 90a


@dataclass(frozen=True)
class LibraryRequest:
    """What may happen to one library."""

    strip: Literal["none", "debug", "all"] = "debug"
    arch: tuple[Architecture, ...] = ()  # a vendor named here loses its other GPUs
    require: tuple[Architecture, ...] = ()  # these have to keep running, whatever else is said
    drop_arch: tuple[Architecture, ...] = ()
    allow_gpu_loss: bool = False
    keep_unreachable: bool = False
    min_driver: tuple[int, ...] = ()
    is_subset: bool = False  # only the GPUs of `arch` count, whichever their vendor
    excluded: bool = False  # it must stay byte for byte
    remove_signature: bool = False


@dataclass(frozen=True)
class LibraryEdit:
    """A library before and after. Both spans are whole files, as `Span.of_file` gives them."""

    name: str
    old: Span
    new: Span
    request: LibraryRequest
    platform: str = "any"  # a wheel's platform tag, for a fatbin file, which has no machine
    # Containers that left the file, by their offset in `old`: the bytes that each now starts.
    # Whoever names one answers for the pointer that leads there.
    elsewhere: Mapping[int, Span] = field(default_factory=dict)
    device_library: str | None = None  # the soname through which its wrappers reach those
    device_folders: tuple[str, ...] = ()  # where it may look for that, from its own folder


def library_request(
    slimming: SlimmingOptions, member: str, group: GpuList | None = None
) -> LibraryRequest:
    """What the options say about one member. In a split, its group replaces --arch."""
    options = slimming.for_member(member)
    arch, require = options.arch, options.require
    if group is not None:
        vendors = {spec.gpu.vendor for spec in group}
        arch = (*group, *(s for s in slimming.defaults.arch if s.gpu.vendor not in vendors))
        named = {gpu for spec in group for gpu in (spec.gpu, *spec.gpus)}
        require = tuple(
            s for s in require if s.gpu in named or (group and s.gpu.vendor not in vendors)
        )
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


def architectures(specs: Iterable[ArchSpec]) -> tuple[Architecture, ...]:
    """A list as the user gave it, in the verifier's terms."""
    return tuple(Architecture(*s.gpu, s.real, s.virtual, s.suffix, s.exact) for s in specs)
