"""The extras of a release: the groups of GPUs, made the same for all its wheels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import InputError, RequirementError
from wheelslim.gpu.archlist import ArchSpec
from wheelslim.options.model import LibraryOptions, SplitOptions
from wheelslim.splitting.groups import Group, group_of, make_groups


def release_groups(
    coverages: Sequence[Coverage], split: SplitOptions, options: LibraryOptions
) -> list[dict[str, Group]]:
    """For each wheel, a group under every extra. It is empty if the wheel serves none of it."""
    # Wheels for different platforms may serve different GPUs, so each takes what it can.
    lenient = tuple((label, _optional(arch)) for label, arch in split.variants)
    own_lists = [
        {
            group.label: group.arch
            for group in make_groups(c, replace(split, variants=lenient), options)
        }
        for c in coverages
    ]
    _refuse_unserved(coverages, dict(split.variants))
    lists: dict[str, tuple[ArchSpec, ...]] = {}
    for own in own_lists:
        for label, arch in own.items():
            lists[label] = tuple(dict.fromkeys((*lists.get(label, ()), *arch)))
    extras = {str(canonicalize_name(label)): label for label in lists}
    if len(extras) < len(lists):
        raise InputError("two labels give the same extra")
    return [
        {
            extra: group_of(
                label, own.get(label) or _optional(lists[label]), coverage.served_gpus()
            )
            for extra, label in extras.items()
        }
        for coverage, own in zip(coverages, own_lists, strict=True)
    ]


def _optional(arch: Sequence[ArchSpec]) -> tuple[ArchSpec, ...]:
    return tuple(replace(spec, optional=True) for spec in arch)


def _refuse_unserved(
    coverages: Sequence[Coverage], lists: Mapping[str, Sequence[ArchSpec]]
) -> None:
    for spec in (spec for arch in lists.values() for spec in arch if not spec.optional):
        if not any(coverage.serves(gpu) for coverage in coverages for gpu in spec.gpus):
            held = coverages[0].spell_code()
            raise RequirementError(f"{spec.gpu} cannot run this wheel, which holds {held}")
