"""Device code that the runtime does not choose among: in host data, archives or loose files.

The code of a host wheel counts as such too, while its device wheels are not at hand.
"""

from __future__ import annotations

from collections import Counter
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
_PLACES = {
    "embedded": "embedded in host data",
    "archive": "in static archives or object files",
    "file": "in files of their own",
    "device_wheel": "in device wheels",
    "pack": "in packs, which only their host wheel can read",
}


@dataclass(frozen=True)
class UnmanagedCode:
    """The code objects of one target in one member. Only the package knows which GPU needs them."""

    member: str
    place: Location
    vendor: str
    target: Target | None
    count: int
    size: int

    @property
    def label(self) -> str:
        """Its target, for a message."""
        return str(self.target) if self.target else "unknown target"

    def may_run_on(self, gpu: Gpu) -> bool:
        """Whether `gpu` could run it, were the package to pick it."""
        return self.vendor == gpu.vendor and (not self.target or bool(choose((self.target,), gpu)))


def is_bundle_file(name: str, head: bytes) -> bool:
    """Whether a member that starts so is a file of HIP bundles, as `hipcc --genco` writes."""
    return is_code_file_name(name) and head.startswith((bundle.MAGIC, bundle.COMPRESSED_MAGIC))


def find_unmanaged(
    member: str, place: Location, parts: Iterable[Span]
) -> tuple[UnmanagedCode, ...]:
    """Search these parts of a member, and total what is found by target."""
    counts, sizes = Counter[tuple[str, Target | None]](), Counter[tuple[str, Target | None]]()
    for part in parts:
        if place == "file" and is_bundle_file(member, part.peek(0, len(bundle.MAGIC))):
            found = _bundle_entries(part)
        else:
            found = _code_objects(part, with_fatbins=place != "embedded")
        for vendor, target, size in found:
            counts[vendor, target] += 1
            sizes[vendor, target] += size
    return tuple(UnmanagedCode(member, place, *key, counts[key], sizes[key]) for key in counts)


def _bundle_entries(file: Span) -> Iterator[CodeObject]:
    """Whatever is not understood counts as code of unknown target, which keeps the file."""
    unread = len(file)
    try:
        for container in scan.walk(file):
            unread -= len(container.span)
            for entry in container.slices:
                if entry.opaque != HOST_ENTRY or entry.content_size:
                    target = entry.target if container.vendor == AMD else None
                    yield CodeObject(container.vendor, target, entry.size)
    except MalformedError:
        yield CodeObject(AMD, None, unread)


def _code_objects(data: Span, with_fatbins: bool) -> Iterator[CodeObject]:
    taken = []
    for container in (*(scan.search(data) if with_fatbins else ()), *scan.search_bundles(data)):
        start = container.span.offset - data.offset
        taken.append((start, start + len(container.span)))
        for slice_ in container.slices:
            if slice_.target:
                yield CodeObject(container.vendor, slice_.target, slice_.size)
    for start, end in gaps(taken, 0, len(data)):
        yield from bare_code.search(data.part(start, end - start))


def in_device_wheels(member: str, wrappers: Iterable[Wrapper]) -> Iterator[UnmanagedCode]:
    """The containers that a host library imports, of which only the number is known."""
    counts = Counter(AMD if w.is_hip else NVIDIA for w in wrappers if w.symbol)
    return (UnmanagedCode(member, "device_wheel", v, None, n, 0) for v, n in counts.items())


def describe(found: Sequence[UnmanagedCode]) -> str:
    """As in "12 code objects (sm_100a) embedded in host data, in demo/lib.so"."""
    labels = ", ".join(sorted({code.label for code in found}))
    places = " or ".join(dict.fromkeys(_PLACES[code.place] for code in found))
    members = list(dict.fromkeys(code.member for code in found))
    count = counted(sum(code.count for code in found), "code object")
    return f"{count} ({labels}) {places}: {listed(members, 1)}"


def doubt_about(found: Sequence[UnmanagedCode], gpu: Gpu) -> str:
    """Why a verdict on `gpu` may be wrong, or nothing if no such code could change it."""
    relevant = [code for code in found if code.vendor == gpu.vendor]
    if not relevant:
        return ""
    fits = "some" if any(code.may_run_on(gpu) for code in relevant) else "none"
    return f"the verdict on {gpu} leaves out {describe(relevant)}; {fits} of them fit it"
