"""Choose the members that a plan leaves out of the output.

A member is left out if --remove matches it. A *code file*, such as a .cubin or .ptx file, is also
left out if --arch or --drop-arch gives up its targets.
"""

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
    """The members that a plan leaves out of the output."""

    named: frozenset[str]  # the members that --remove matches
    code: CodeFiles  # the code files that go because of --arch or --drop-arch
    held_back: CodeFiles  # code files that --drop-arch names, but that stay for a GPU that is kept
    names: frozenset[str]  # all the members that go: `named` and `code` together


def find_removals(
    inventory: Inventory, slimming: SlimmingOptions, irreplaceable: Collection[str]
) -> Removals:
    """Return the members that the options remove.

    A member stays if --exclude matches it, or if it is in `irreplaceable`. That collection holds
    the installed files that cannot be changed, such as those in a read-only folder.
    """

    def must_stay(name: str) -> bool:
        return name in irreplaceable or slimming.excludes(name)

    @cache
    def is_still_needed(target: Target, options: LibraryOptions) -> bool:
        return not options.allow_gpu_loss and bool(kept_gpus_that_run(inventory, target, options))

    named = frozenset(
        name for name in inventory.digests if slimming.removes(name) and not must_stay(name)
    )
    links = inventory.source.link_targets
    link_targets = {target for link, target in links.items() if link not in named}
    removed_code = {}
    held_back = {}
    for name, codes in inventory.code_files.items():
        if name in named or name in link_targets or must_stay(name):
            continue
        options = slimming.for_member(name)
        wanted = [code.target for code in codes if code.target and _is_wanted(code.target, options)]
        if not all(is_dropped_by_name(target, options) for target in wanted):
            continue
        if any(is_still_needed(target, options) for target in wanted):
            held_back[name] = codes
        else:
            removed_code[name] = codes
    return Removals(named, removed_code, held_back, named.union(removed_code))


def is_dropped_by_name(target: Target | None, options: LibraryOptions) -> bool:
    """Return whether --drop-arch names this target."""
    return target is not None and any(spec.names(target) for spec in options.drop_arch)


def _is_wanted(target: Target, options: LibraryOptions) -> bool:
    """Return whether --arch keeps files of GPU code, such as .cubin files, for `target`.

    --arch keeps every file that a listed GPU can run, since the package might pick any of them. If
    --arch lists no GPU of the target's vendor, all of that vendor's files are kept.
    """
    specs = [spec for spec in options.arch if spec.gpu.vendor == target.vendor]
    return not specs or any(_asks_for(spec, target) for spec in specs)


def _asks_for(spec: ArchSpec, target: Target) -> bool:
    """Return whether one entry of --arch asks for code of this target."""
    fits = any(choose((target,), gpu) for gpu in spec.gpus)
    if spec.real and fits:
        return True
    # An entry that asks for PTX also asks for the PTX of newer GPUs.
    return spec.virtual and target.virtual and (fits or target.number > spec.gpu.number)


def kept_gpus(inventory: Inventory, options: LibraryOptions) -> list[Gpu]:
    """Return the GPUs that must keep working: those that --arch lists, or all without --arch."""
    named = [gpu for spec in options.arch for gpu in spec.gpus]
    return [
        gpu
        for gpu in dict.fromkeys((*named, *inventory.gpus))
        if gpu.is_listed and intent_for(gpu, options.arch) is Intent.KEPT
    ]


def kept_gpus_that_run(inventory: Inventory, target: Target, options: LibraryOptions) -> list[Gpu]:
    """Return the GPUs that must keep working, and that can run code for `target`."""
    return [gpu for gpu in kept_gpus(inventory, options) if choose((target,), gpu)]
