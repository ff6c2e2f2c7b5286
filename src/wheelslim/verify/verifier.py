"""Run every check on a finished wheel, and count what they proved."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from wheelslim.core.coverage import DeviceCode
from wheelslim.core.library import Placed
from wheelslim.core.pack import Packed
from wheelslim.core.plan import LibraryPlan
from wheelslim.core.workspace import Workspace
from wheelslim.errors import MalformedError, VerificationError, in_member
from wheelslim.gpu.model import Container
from wheelslim.support.spans import Span
from wheelslim.verify import device
from wheelslim.verify.archive import verify_archive
from wheelslim.verify.host import verify_host
from wheelslim.verify.reader import read_image


@dataclass(frozen=True)
class Verification:
    """What was re-read from the finished wheel and found right."""

    members: int
    libraries: int
    fatbins: int
    slices: int
    compressed_slices: int  # kept slices that were compressed in the input


class Verifier:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._proved_hosts: set[tuple[bytes, bytes]] = set()

    def verify(self, path: Path, packed: Packed) -> tuple[Verification, list[DeviceCode]]:
        """Also returns each library's device code, as it was found in the output."""
        try:
            return self._verify(path, packed)
        except VerificationError as error:
            error.message = f"verification failed: {error.message}"
            error.hint = "Nothing was published. --exclude leaves a member as it is."
            raise

    def _verify(self, path: Path, packed: Packed) -> tuple[Verification, list[DeviceCode]]:
        workers, plans = self._workspace.workers, packed.plan.libraries
        digests = packed.plan.inventory.digests
        keys = {e: (digests[e.names[0]], new.content.digest) for e, new in packed.rewritten.items()}
        # Variants share their libraries without device code, and equal bytes need one proof.
        wanted = {e.names[0] for e in keys if e.library.placed or keys[e] not in self._proved_hosts}
        unpacked = verify_archive(path, packed, wanted, self._workspace)

        def examine(each: LibraryPlan) -> tuple[DeviceCode, list[device.Comparison]]:
            with in_member(each.names[0]):
                found = _containers(each, unpacked.get(each.names[0]))
                comparisons = [] if each.frozen else list(device.pair_slices(each, found))
                device.verify_gpus(each, packed.plan.inventory.gpus)
            return device.as_device_code(each, found), comparisons

        results = workers.map("verify", examine, plans, lambda each: len(each.library.data) // 64)
        comparisons = [comparison for _, own in results for comparison in own]
        workers.map(
            "verify",
            device.compare_contents,
            comparisons,
            lambda c: c.old.working_memory([before for before, _ in c.pairs]),
        )
        self._proved_hosts.update(keys.values())
        kept = [before for comparison in comparisons for before, _ in comparison.pairs]
        proof = Verification(
            members=sum(not member.is_directory for member in packed.members.values()),
            libraries=sum(len(each.names) for each in packed.rewritten),
            fatbins=sum(len(each.library.placed) for each in plans if not each.frozen),
            slices=len(kept),
            compressed_slices=sum(s.codec != "raw" and not s.opaque for s in kept),
        )
        return proof, [code for code, _ in results]


def _containers(plan: LibraryPlan, output: Span | None) -> dict[Placed, Container]:
    placed = plan.library.placed
    if output is None:  # its hash has shown it to be the input's library
        return {each: each.container for each in placed}
    old, new = read_image(plan.library.data), read_image(output)
    strays = [(e.offset, e.offset + len(e.container.span)) for e in placed if not e.region]
    try:
        verify_host(old, new, strays, plan.options.strip)
        return device.find_containers(plan, old, new)
    except MalformedError as error:
        raise VerificationError(str(error)) from error
