"""The table of `show --kernels`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """One kernel, over all its targets."""

    name: str
    mangled: str
    template: str
    size: int  # of its code for all targets, before compression
    zipped: int  # its share of the slices that hold it
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Template:
    """The kernels that one template gave."""

    name: str
    instantiations: int
    size: int
    zipped: int


@dataclass(frozen=True)
class Duplicate:
    """A kernel that several objects of a library repeat."""

    name: str
    member: str
    copies: int
    wasted: int  # bytes of code, before compression, in all copies but one
    wasted_zipped: int


@dataclass(frozen=True)
class KernelTable:
    """Kernels by size, by template, and by how often they are repeated."""

    kernels: tuple[Kernel, ...]
    templates: tuple[Template, ...]
    duplicates: tuple[Duplicate, ...]
