"""Which libraries a plan leaves byte for byte."""

from __future__ import annotations

from pathlib import PurePosixPath

from wheelslim.binary.pe import Pe
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.left_alone import Cause, LeftAlone
from wheelslim.inventory.library import Library
from wheelslim.options.model import Slimming


def why_left_alone(
    inventory: Inventory, library: Library, name: str, slimming: Slimming
) -> LeftAlone | None:
    """Why the copy of `library` called `name` may not be edited. None if it may."""
    options = slimming.for_member(name)
    if slimming.excludes(name):
        return LeftAlone(Cause.EXCLUDED, "it is excluded")
    stripped = library.strippable(options.strip)
    is_signed = library.host and library.host.signed
    if is_signed and (library.containers or stripped) and not options.remove_signature:
        detail = "it is Authenticode-signed; --remove-signature edits it all the same"
        return LeftAlone(Cause.SIGNED, detail)
    voucher = inventory.vouchers.binding.get(name) or (stripped and _debug_link(inventory, library))
    if voucher and not options.ignore_checksums:
        return LeftAlone(Cause.VOUCHED_FOR, f"{voucher}; --ignore-checksums edits it all the same")
    return library.left_alone


def _debug_link(inventory: Inventory, library: Library) -> str:
    """Says which PE file finds its debug info in this one, if any does."""
    names = {PurePosixPath(name).name for name in library.names}
    for other in inventory.libraries if isinstance(library.host, Pe) else ():
        if other is not library and other.host and other.host.debug_link in names:
            return f"the debug link of {other.name} names it, with a checksum"
    return ""
