"""Find *unmanaged* GPU code: cubins, PTX and AMD objects outside a library's fatbins or bundles.

Such code may be embedded in a library's data, or lie in a static archive or in a file of its own.
The driver picks a slice from a fatbin by known rules. But the package picks unmanaged code by its
own logic, so wheelslim cannot tell which GPU uses which piece.

The code of a split wheel is also treated as unmanaged, unless the wheel and its add-ons are read
together.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from wheelslim.errors import MalformedError
from wheelslim.formats import bare_code, scan
from wheelslim.formats.bare_code import CodeObject, is_code_file_name
from wheelslim.formats.binary import Wrapper
from wheelslim.formats.containers import HOST_ENTRY
from wheelslim.formats.hip import bundle
from wheelslim.gpus.selection import choose
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.support.spans import Span, gaps
from wheelslim.support.wording import counted, listed

Location = Literal["embedded", "archive", "file", "device_wheel", "pack"]
_LOCATION_PHRASES = {
    "embedded": "embedded in a library's data",
    "archive": "in static archives or object files",
    "file": "in files of their own",
    "device_wheel": "in device wheels",
    "pack": "in add-on files, which can be read only together with their host wheel",
}


@dataclass(frozen=True)
class UnmanagedCode:
    """The number and total size of one member's GPU code objects for one target."""

    member: str
    place: Location
    vendor: str
    target: Target | None  # None if it is unknown
    count: int
    size: int

    @property
    def label(self) -> str:
        """The name of the target for a message, such as "sm_90" or "unknown target"."""
        return str(self.target) if self.target else "unknown target"

    def may_run_on(self, gpu: Gpu) -> bool:
        """Return whether `gpu` could run this code. Without a target, only vendors must match."""
        if self.vendor != gpu.vendor:
            return False
        return not self.target or bool(choose((self.target,), gpu))


def is_bundle_file(name: str, head: bytes) -> bool:
    """Return whether a file is a HIP bundle from `hipcc --genco`, by its name and first bytes."""
    return is_code_file_name(name) and head.startswith((bundle.MAGIC, bundle.COMPRESSED_MAGIC))


def find_unmanaged(
    member: str, location: Location, parts: Iterable[Span]
) -> tuple[UnmanagedCode, ...]:
    """Search these parts of a member for GPU code objects, and return totals by target."""
    sizes_by_target: dict[tuple[str, Target | None], list[int]] = defaultdict(list)
    for part in parts:
        if location == "file" and is_bundle_file(member, part.peek(0, len(bundle.MAGIC))):
            found = _bundle_entries(part)
        else:
            found = _code_objects(part, with_fatbins=location != "embedded")
        for vendor, target, size in found:
            sizes_by_target[vendor, target].append(size)
    return tuple(
        UnmanagedCode(member, location, vendor, target, len(sizes), sum(sizes))
        for (vendor, target), sizes in sizes_by_target.items()
    )


def _bundle_entries(file: Span) -> Iterator[CodeObject]:
    """Yield the code objects in a file of HIP bundles.

    Anything that cannot be read is yielded as code of unknown target, so that the file is kept.
    """
    unread = len(file)
    try:
        for container in scan.walk(file):
            unread -= len(container.span)
            for entry in container.slices:
                if entry.opaque == HOST_ENTRY and not entry.content_size:
                    continue
                target = entry.target if container.vendor == AMD else None
                yield CodeObject(container.vendor, target, entry.size)
    except MalformedError:
        yield CodeObject(AMD, None, unread)


def _code_objects(data: Span, with_fatbins: bool) -> Iterator[CodeObject]:
    """Yield the GPU code in `data`: loose cubins, PTX and AMD objects, and slices of HIP bundles.

    With `with_fatbins`, also yield the slices of fatbins.
    """
    containers = list(scan.search(data)) if with_fatbins else []
    containers += scan.search_bundles(data)
    taken = []
    for container in containers:
        start = container.span.offset - data.offset
        taken.append((start, start + len(container.span)))
        for slice_ in container.slices:
            if slice_.target:
                yield CodeObject(container.vendor, slice_.target, slice_.size)
    for start, end in gaps(taken, 0, len(data)):
        yield from bare_code.search(data.part(start, end - start))


def in_device_wheels(member: str, wrappers: Iterable[Wrapper]) -> Iterator[UnmanagedCode]:
    """Yield, for each GPU vendor, how many fatbins or bundles a split moved out of a library."""
    counts = Counter(AMD if wrapper.is_hip else NVIDIA for wrapper in wrappers if wrapper.symbol)
    for vendor, count in counts.items():
        yield UnmanagedCode(member, "device_wheel", vendor, target=None, count=count, size=0)


def describe(found: Sequence[UnmanagedCode]) -> str:
    """Return text like "2 code objects (sm_90) in files of their own: a.ptx and 1 more"."""
    count = counted(sum(code.count for code in found), "code object")
    labels = ", ".join(sorted({code.label for code in found}))
    locations = " or ".join(dict.fromkeys(_LOCATION_PHRASES[code.place] for code in found))
    members = list(dict.fromkeys(code.member for code in found))
    return f"{count} ({labels}) {locations}: {listed(members, 1)}"


def doubt_about(found: Sequence[UnmanagedCode], gpu: Gpu) -> str:
    """Return a warning that the verdict on `gpu` ignores `found`, the GPU code outside fatbins.

    Return "" if all of that code is for another vendor.
    """
    relevant = [code for code in found if code.vendor == gpu.vendor]
    if not relevant:
        return ""
    how_many = "some" if any(code.may_run_on(gpu) for code in relevant) else "none"
    return (
        f"the result for {gpu} may be wrong, because the package picks some GPU code by its own "
        f"rules, which wheelslim cannot check. That code consists of {describe(relevant)}. "
        f"This GPU can load {how_many} of it"
    )
