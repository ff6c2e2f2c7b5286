"""The one pass that `repair` and `split` take: read, plan, build, verify, publish."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.reader import read_inventory
from wheelslim.options.model import Options
from wheelslim.packages.base import Source
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import Output
from wheelslim.publish import staging
from wheelslim.reports.repair import Verification
from wheelslim.support.workspace import Workspace
from wheelslim.verify.verifier import Verifier

Unit = TypeVar("Unit")


class Published(NamedTuple):
    """An output, and what the verifier proved of it."""

    output: Output
    proof: Verification


class Job(Protocol[Unit]):
    """What a command makes of its inputs.

    A unit is a set of files that are published all or none: a wheel, the wheels of a split, or
    some installed libraries with their records.
    """

    def plan(self, inventories: Sequence[Inventory]) -> Iterable[Unit]:
        """Decide what becomes of each slice, or refuse. It writes nothing."""

    def build(self, unit: Unit, builder: Builder, earlier: Sequence[Published]) -> Sequence[Output]:
        """Carry one unit's plans out, in scratch files."""


def run_pipeline(
    sources: Sequence[Source],
    job: Job[Unit],
    verifier: Verifier,
    options: Options,
    workspace: Workspace,
) -> list[Published]:
    """Take the sources through the five stages."""
    inventories = [
        read_inventory(source, workspace, options.for_wheel(source.path).slimming, survey=True)
        for source in sources
    ]
    if len(workspace.invocation.inputs) <= len(sources):
        workspace.workers.pool.isolated.end_idle()  # no other input is going to need LIEF
    published: list[Published] = []
    for unit in job.plan(inventories):
        with (
            workspace.with_new_scratch() as space,
            staging(space, options.output.dry_run) as staged,
        ):
            outputs = job.build(unit, Builder(space), published)
            submissions = [
                output.submission([staged.write(file) for file in output.packed.files])
                for output in outputs
            ]
            verified = verifier.verify(submissions, space)
            staged.publish(verified)
        published += map(Published, outputs, verified.proofs)
    return published
