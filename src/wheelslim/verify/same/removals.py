"""Check that the options allow removing a whole file of GPU code, such as a .cubin or .hsaco."""

from __future__ import annotations

import re
from collections.abc import Iterable

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.gpus.table import NVIDIA
from wheelslim.support.spans import Span
from wheelslim.verify.gpus import Target, all_gpus, amd_target, any_matches, gpus_meant_by, picks
from wheelslim.verify.read.containers import read_bundle, starts_bundle
from wheelslim.verify.read.device_elf import DeviceElf, read_device_elf
from wheelslim.verify.request import Architecture, LibraryRequest

_EM_CUDA = 190
_EM_AMDGPU = 224
_SHT_NOTE = 7
_EI_ABIVERSION = 8
_LAST_OLD_ABI = 7  # in later cubins, the two low bytes of e_flags are swapped
_SUFFIX_A_FLAG = 0x8
_PTX_TARGET = re.compile(rb"(?<![\w.])\.target\s+sm_(\d+)([af]?)")
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)
_AMD_ISA = re.compile(rb"amdhsa--(gfx(?:[\d-]+-generic|[0-9a-f]{3,4})(?::[a-z]+[+-])*)")


def check_removal(content: bytes, request: LibraryRequest) -> None:
    """Check that a removed file held only code for GPUs that the user gave up."""
    for target in _targets_of(content) or [None]:
        if reason := _why_needed(target, request):
            raise VerificationError(f"this file is missing from the output, although {reason}")


def _why_needed(target: Target | None, request: LibraryRequest) -> str:
    """Return the reason why a file with code for `target` must stay, or "" if it may go."""
    if request.excluded:
        return "--exclude says to leave it alone"
    if not target:
        return "it is not GPU code for a known architecture"
    if _runs_on_any(target, request.require):
        return f"a GPU in --require could run its {target} code"
    if _is_given_up(target, request):
        return ""
    return f"a GPU that is kept could run its {target} code"


def _is_given_up(target: Target, request: LibraryRequest) -> bool:
    """Return whether --arch or --drop-arch allows removing a file with code for `target`."""
    vendor_items = [item for item in request.arch if item.vendor == target.vendor]
    wanted = [item for item in vendor_items if item.real or target.ptx]
    if vendor_items and not _runs_on_any(target, wanted):
        return True
    if not any_matches(request.drop_arch, target):
        return False
    if request.allow_gpu_loss:
        return True
    if vendor_items:
        return False
    gpus = all_gpus(target.vendor, [target], is_arm=False)
    return not any(picks((target,), gpu) for gpu in gpus if not gpu.is_hypothetical)


def _runs_on_any(target: Target, items: Iterable[Architecture]) -> bool:
    """Return whether code for `target` runs on any GPU in a list such as --arch."""
    return any(picks((target,), gpu) for item in items for gpu in gpus_meant_by(item))


def _targets_of(content: bytes) -> set[Target | None]:
    """Return the targets of the GPU code in a file. None stands for an unknown target."""
    data = Span.of_bytes(content)
    if starts_bundle(data):
        return _bundle_targets(data)
    if not content.startswith(b"\x7fELF"):
        return {
            Target(NVIDIA, int(number), ptx=True, suffix=suffix.decode())
            for number, suffix in _PTX_TARGET.findall(_COMMENT.sub(b"", content))
        }
    elf = read_device_elf(content)
    if not elf or elf.header.machine not in (_EM_CUDA, _EM_AMDGPU):
        return set()
    notes = b"\0".join(elf.bytes_of(row) for row in elf.sections if row.type == _SHT_NOTE)
    if elf.header.machine == _EM_CUDA:
        return {_cubin_target(elf, notes)}
    return {amd_target(target_id.decode()) for target_id in _AMD_ISA.findall(notes)}


def _bundle_targets(file: Span) -> set[Target | None]:
    """Return the targets in a file of HIP bundles, with None if it also holds other content.

    Empty host entries and zeros between the bundles do not count as content.
    """
    targets: set[Target | None] = set()
    position = 0
    while position < len(file):
        try:
            bundle = read_bundle(file.part(position))
        except MalformedError:
            return {None}
        targets |= {s.target for s in bundle.slices if s.size or not s.holds_no_gpu_code}
        position = file.skip_zeros(position + len(bundle.span))
    return targets


def _cubin_target(elf: DeviceElf, notes: bytes) -> Target | None:
    """Return a cubin's target, or None if its ELF header names no compute capability.

    The `a` or `f` suffix comes from the compiler options in `notes`, or else from a header flag.
    """
    low, high, _, _ = elf.header.flags.to_bytes(4, "little")
    if elf.header.ident[_EI_ABIVERSION] > _LAST_OLD_ABI:
        number, flags = high, low
    else:
        number, flags = low, high
    if not number:
        return None
    if recorded := re.search(rb"-arch sm_%d([af]?)\b" % number, notes):
        return Target(NVIDIA, number, suffix=recorded[1].decode())
    return Target(NVIDIA, number, suffix="a" if flags & _SUFFIX_A_FLAG else "")
