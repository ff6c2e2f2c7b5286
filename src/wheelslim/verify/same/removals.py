"""Prove that a file of device code could go, by reading its target a second time."""

from __future__ import annotations

import re
from collections.abc import Iterable

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.gpus.table import NVIDIA
from wheelslim.support.spans import Span
from wheelslim.verify.gpus import Target, all_gpus, amd_target, gpus_meant_by, names, picks
from wheelslim.verify.read.containers import read_bundle, starts_bundle
from wheelslim.verify.read.device_elf import DeviceElf, read_device_elf
from wheelslim.verify.request import Architecture, LibraryRequest

_EM_CUDA, _EM_AMDGPU, _SHT_NOTE = 190, 224, 7
_PTX_TARGET = re.compile(rb"(?<![\w.])\.target\s+sm_(\d+)([af]?)")
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)
_AMD_ISA = re.compile(rb"amdhsa--(gfx(?:[\d-]+-generic|[0-9a-f]{3,4})(?::[a-z]+[+-])*)")


def check_removal(content: bytes, request: LibraryRequest) -> None:
    """Raise `VerificationError` unless the request gives up every GPU that could run this file."""
    for target in _targets_of(content) or [None]:
        if reason := _why_needed(target, request):
            raise VerificationError(f"it is missing, but {reason}")


def _why_needed(target: Target | None, request: LibraryRequest) -> str:
    if request.excluded:
        return "it is excluded"
    if not target:
        return "its target is unknown"
    if _serves(target, request.require):
        return f"a required GPU could run its {target} code"
    listed = [item for item in request.arch if item.vendor == target.vendor]
    if listed and not _serves(target, (a for a in listed if a.real or target.ptx)):
        return ""
    if request.allow_gpu_loss and any(names(item, target) for item in request.drop_arch):
        return ""
    if not listed and any(names(item, target) for item in request.drop_arch):
        gpus = all_gpus(target.vendor, [target], arm_host=False)
        if not any(picks((target,), gpu) for gpu in gpus if not gpu.is_conjectured):
            return ""
    return f"a GPU that is kept could run its {target} code"


def _serves(target: Target, items: Iterable[Architecture]) -> bool:
    return any(picks((target,), gpu) for item in items for gpu in gpus_meant_by(item))


def _targets_of(content: bytes) -> set[Target | None]:
    if starts_bundle(data := Span.of_bytes(content)):
        return _bundle_targets(data)
    if not content.startswith(b"\x7fELF"):
        return {
            Target(NVIDIA, int(number), True, suffix.decode())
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
    """None stands for anything but GPU code, empty host entries and zeros between bundles."""
    targets: set[Target | None] = set()
    position = 0
    while position < len(file):
        try:
            bundle = read_bundle(file.part(position))
        except MalformedError:
            return {None}
        targets |= {e.target for e in bundle.slices if e.size or not e.holds_no_gpu_code}
        position = file.skip_zeros(position + len(bundle.span))
    return targets


def _cubin_target(elf: DeviceElf, notes: bytes) -> Target | None:
    """The flags give the number. A flag or the recorded options tie it to that GPU alone."""
    flags = elf.header.flags.to_bytes(4, "little")
    has_new_flags = elf.header.ident[8] > 7
    number, marks = (flags[1], flags[0]) if has_new_flags else (flags[0], flags[1])
    recorded = re.search(rb"-arch sm_%d([af]?)\b" % number, notes)
    suffix = recorded[1].decode() if recorded else "a" if marks & 8 else ""
    return Target(NVIDIA, number, suffix=suffix) if number else None
