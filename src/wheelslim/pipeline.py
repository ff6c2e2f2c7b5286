"""The stages that `repair` and `split` run, from reading an input to publishing its output.

In order: read the files, survey their GPU code, plan the edits, build, verify and publish. To
publish is to give the verified files their final names on disk. Nothing is uploaded.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.reader import read_inventory
from wheelslim.options.model import Options
from wheelslim.packages.base import Source
from wheelslim.packing.builder import Builder
from wheelslim.packing.decisions import log_decisions
from wheelslim.packing.model import Output
from wheelslim.publish import staging
from wheelslim.reports.repair import Verification
from wheelslim.support.workspace import Workspace
from wheelslim.verify.verifier import Verifier

logger = logging.getLogger(__name__)

Unit = TypeVar("Unit")


class Published(NamedTuple):
    """An output that has its final name on disk, with a summary of what the verifier checked."""

    output: Output
    proof: Verification


class Job(Protocol[Unit]):
    """The plan and build stages of one command, which `run_pipeline` calls.

    A job divides its work into *units*. A unit is a set of files that are published together or not
    at all. It may be a wheel, the wheels of a split, or some installed libraries with their RECORD
    files.
    """

    def plan(self, inventories: Sequence[Inventory]) -> Iterable[Unit]:
        """Plan the edits without writing anything, and return the units to build, in order."""

    def build(self, unit: Unit, builder: Builder, earlier: Sequence[Published]) -> Sequence[Output]:
        """Build the outputs of `unit` as scratch files. A unit is a set of files published as one.

        `earlier` lists the outputs that were published for the previous units.
        """


def run_pipeline(
    sources: Sequence[Source],
    job: Job[Unit],
    verifier: Verifier,
    options: Options,
    workspace: Workspace,
) -> list[Published]:
    """Read and plan all the sources, and then build, verify and publish their outputs.

    `job` divides the output files into sets. Each set is published before the next one is built.
    """
    inventories = []
    for source in sources:
        logger.debug("reading %s", source.path)
        slimming = options.for_wheel(source.path).slimming
        inventories.append(read_inventory(source, workspace, slimming, survey=True))
    if len(workspace.invocation.inputs) <= len(sources):
        workspace.workers.pool.isolated.end_idle()  # no other input is going to need LIEF
    published: list[Published] = []
    names = ", ".join(str(source.path) for source in sources)
    logger.debug("planning %s", names)
    for unit in job.plan(inventories):
        with (
            workspace.with_new_scratch() as unit_workspace,
            staging(unit_workspace, options.output.dry_run) as staged,
        ):
            logger.debug("building from %s", names)
            outputs = job.build(unit, Builder(unit_workspace), published)
            log_decisions(outputs)
            submissions = []
            for output in outputs:
                files = [staged.write(file) for file in output.packed.files]
                submissions.append(output.submission(files))
            logger.debug("verifying what was built from %s", names)
            verified = verifier.verify(submissions, unit_workspace)
            logger.debug("publishing what was built from %s", names)
            staged.publish(verified)
        for output, proof in zip(outputs, verified.proofs, strict=True):
            published.append(Published(output, proof))
    return published
