"""Which libraries a plan leaves byte for byte."""

from __future__ import annotations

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
    if library.host and library.host.signed and library.containers and not options.remove_signature:
        detail = "it is Authenticode-signed; --remove-signature edits it all the same"
        return LeftAlone(Cause.SIGNED, detail)
    if (voucher := inventory.vouchers.binding.get(name)) and not options.ignore_checksums:
        return LeftAlone(Cause.VOUCHED_FOR, f"{voucher}; --ignore-checksums edits it all the same")
    return library.left_alone
