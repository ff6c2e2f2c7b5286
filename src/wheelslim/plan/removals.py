"""The members that a plan leaves out: for --remove, or as code that no kept GPU could run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from wheelslim.gpus.archlist import ArchSpec, Intent, intent_for
from wheelslim.gpus.selection import choose
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.unmanaged import UnmanagedCode
from wheelslim.options.model import LibraryOptions, SlimmingOptions

CodeFiles = Mapping[str, Sequence[UnmanagedCode]]


class Removals(NamedTuple):
    """The members to leave out."""

    named: frozenset[str]  # by --remove
    code: CodeFiles  # for --arch and --drop-arch
    held_back: CodeFiles  # not left out: --drop-arch names them, but a kept GPU could run them

    names: frozenset[str]  # all that go


def find_removals(
    inventory: Inventory, slimming: SlimmingOptions, stuck: Collection[str]
) -> Removals:
    """What the options leave out. Members that are excluded, or are `stuck` in place, stay."""

    def stays(name: str) -> bool:
        return name in stuck or slimming.excludes(name)

    named = frozenset(n for n in inventory.digests if slimming.removes(n) and not stays(n))
    links = inventory.source.link_targets
    linked = {target for link, target in links.items() if link not in named}

    @cache
    def is_in_use(target: Target, options: LibraryOptions) -> bool:
        return not options.allow_gpu_loss and bool(kept_runners(inventory, target, options))

    code: dict[str, Sequence[UnmanagedCode]] = {}
    held_back: dict[str, Sequence[UnmanagedCode]] = {}
    for name, found in inventory.code_files.items():
        options = slimming.for_member(name)
        if name in named or name in linked or stays(name):
            continue
        wanted = [held.target for held in found if held.target and _is_wanted(held.target, options)]
        if all(any(spec.names(target) for spec in options.drop_arch) for target in wanted):
            is_held = any(is_in_use(target, options) for target in wanted)
            (held_back if is_held else code)[name] = found
    return Removals(named, code, held_back, named.union(code))


def _is_wanted(target: Target, options: LibraryOptions) -> bool:
    """Which of several files that fit a GPU the package picks is unknown, so all of them stay."""
    specs = [spec for spec in options.arch if spec.gpu.vendor == target.vendor]
    return not specs or any(_asks_for(spec, target) for spec in specs)


def _asks_for(spec: ArchSpec, target: Target) -> bool:
    fits = any(choose((target,), gpu) for gpu in spec.gpus)
    fits_newer = target.number > spec.gpu.number
    return (spec.real and fits) or (spec.virtual and target.virtual and (fits or fits_newer))


def kept_runners(inventory: Inventory, target: Target, options: LibraryOptions) -> list[Gpu]:
    """The GPUs that --arch keeps, and that could run code for `target`."""
    named = [gpu for spec in options.arch for gpu in spec.gpus]
    return [
        gpu
        for gpu in dict.fromkeys((*named, *inventory.gpus))
        if gpu.is_listed and intent_for(gpu, options.arch) is Intent.KEPT and choose((target,), gpu)
    ]
