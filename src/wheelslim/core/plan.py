"""Decide which slices stay. Planning is pure: it reads no file and writes none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from wheelslim.binary.detect import machine_of
from wheelslim.core.coverage import DeviceCode
from wheelslim.core.inventory import Inventory
from wheelslim.core.library import Library, Placed
from wheelslim.core.options import Options
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import NVIDIA, Gpu
from wheelslim.wheel.names import without_variant_label

IGNORE_CHECKSUMS_HINT = "; --ignore-checksums edits it all the same"


@dataclass(frozen=True, eq=False)
class LibraryPlan:
    names: tuple[str, ...]
    options: Options
    before: DeviceCode
    after: DeviceCode
    frozen: str = ""  # why the library stays byte for byte

    @property
    def library(self) -> Library:
        return self.before.library

    def freeze(self, reason: str) -> LibraryPlan:
        return replace(self, after=self.before, frozen=reason)


@dataclass(frozen=True, eq=False)
class Plan:
    inventory: Inventory
    options: Options
    libraries: tuple[LibraryPlan, ...] = field(default=())

    @property
    def before(self) -> list[DeviceCode]:
        return [each.before for each in self.libraries]

    @property
    def after(self) -> list[DeviceCode]:
        return [each.after for each in self.libraries]


def make_plan(inventory: Inventory, options: Options) -> Plan:
    plans = []
    for library in inventory.libraries:
        code = DeviceCode(library)
        groups = defaultdict(list)
        for name in library.names:
            own = options.for_member(name)
            groups[own, _why_frozen(inventory, library, name, own)].append(name)
        for (own, frozen), names in groups.items():
            after = code if frozen else select(code, own, inventory.gpus)
            plans.append(LibraryPlan(tuple(names), own, code, after, frozen))
    return Plan(inventory, options, tuple(plans))


def _why_frozen(inventory: Inventory, library: Library, name: str, options: Options) -> str:
    if options.excludes(name):
        return "it is excluded"
    if library.malformed or not library.host:
        return f"it is malformed: {library.malformed}"
    if library.host.signed and library.placed and not options.remove_signature:
        return "it is Authenticode-signed; --remove-signature edits it all the same"
    if library.host.obstacle:
        return library.host.obstacle
    if machine := _foreign_machine(inventory, library):
        return f"it is for another machine than the wheel: {machine}"
    if (voucher := inventory.vouchers.binding.get(name)) and not options.ignore_checksums:
        return f"{voucher}{IGNORE_CHECKSUMS_HINT}"
    return ""


def _foreign_machine(inventory: Inventory, library: Library) -> str:
    """Such a file is data, like firmware, and its readers may need any of its bytes."""
    machine = machine_of(library.data.peek(0, 20))
    if not machine or not inventory.archive:
        return ""
    platforms = without_variant_label(inventory.path.name).removesuffix(".whl").rpartition("-")[2]
    if platforms == "any":
        return "" if library.placed or machine in ("x86_64", "aarch64") else machine
    return "" if "linux" in platforms and f"_{machine}" in platforms else machine


def select(code: DeviceCode, options: Options, gpus: Sequence[Gpu]) -> DeviceCode:
    original = code
    if options.drop_arch or options.given_up:
        required = loaded_by(code, options.require)
        code = _filtered(
            code,
            lambda each, s: (
                not s.target
                or (
                    not any(entry.names(s.target) for entry in options.drop_arch)
                    and (s.target not in options.given_up or s in required)
                )
            ),
        )
    named = {entry.gpu.vendor for entry in options.arch}
    if named:
        wanted = loaded_by(code, options.arch)
        code = _filtered(code, lambda each, s: each.container.vendor not in named or s in wanted)
    # AMD has no list of future GPUs to prove a slice dead, since generic targets grow.
    if NVIDIA not in named and not options.keep_unreachable:
        alive = reachable(code, gpus)
        code = _filtered(
            code, lambda each, s: each.stray or each.container.vendor != NVIDIA or s in alive
        )
    return _with_inert_remnants(original, code)


def reachable(code: DeviceCode, gpus: Iterable[Gpu]) -> set[Slice]:
    return set[Slice]().union(*map(code.loads, gpus))


def loaded_by(code: DeviceCode, entries: Iterable[Entry]) -> set[Slice]:
    wanted: set[Slice] = set()
    for entry in entries:
        if entry.real:
            wanted |= reachable(code, entry.gpus)
        if entry.virtual:
            wanted |= code.ptx_for(entry.gpu, entry.suffix)
    return wanted


def _filtered(code: DeviceCode, keep: Callable[[Placed, Slice], bool]) -> DeviceCode:
    kept = {
        each: tuple(s for s in slices if s.opaque or keep(each, s))
        for each, slices in code.kept.items()
    }
    return code.narrowed(kept)


def _with_inert_remnants(original: DeviceCode, code: DeviceCode) -> DeviceCode:
    """An emptied fatbin reads as lost kernels. One that never had any keeps a cubin as proof."""
    remnants = {
        each: tuple(s for s in original.kept[each] if s.target and not s.target.virtual)[-1:]
        for each, slices in code.kept.items()
        if each.container.inert and each.role == "plain" and not slices
    }
    return code.narrowed({**code.kept, **remnants})


def kept_gpus(each: LibraryPlan, gpus: Iterable[Gpu]) -> list[Gpu]:
    """The GPUs that --arch does not give up."""
    named = {entry.gpu.vendor for entry in each.options.arch}
    chosen = [gpu for entry in each.options.arch if entry.real for gpu in entry.gpus]
    return [*chosen, *(gpu for gpu in gpus if gpu.vendor not in named)]
