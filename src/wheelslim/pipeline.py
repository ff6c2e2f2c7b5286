"""The pass that `repair` and `split` share: read, plan, build, verify, publish."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from wheelslim.commands.repair_report import RepairReporter
from wheelslim.errors import concerning, in_wheel
from wheelslim.gpus.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.inventory.reader import read_inventory
from wheelslim.options.model import Options, Slimming
from wheelslim.packages.base import WheelSource, open_wheel
from wheelslim.packages.wheel.auditwheel import prepare_wheel
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packing.builder import Builder, OnDraft
from wheelslim.packing.debug_files import stage_debug_files
from wheelslim.packing.encoder import EncodedBatches
from wheelslim.packing.model import Build, Destination, Package, SetbackError
from wheelslim.plan.detaching import Detachments, with_detachments
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.planner import make_plan
from wheelslim.plan.refusals import refuse_if_harmful
from wheelslim.plan.removals import removals
from wheelslim.publish import Staging, staging
from wheelslim.reports.repair import RepairReport
from wheelslim.support.spans import Piece, stream
from wheelslim.support.workers import Progress
from wheelslim.support.workspace import Workspace, open_workspace

if TYPE_CHECKING:
    from wheelslim.verify.request import HostRequest
    from wheelslim.verify.verifier import Verifier

Result = TypeVar("Result")


class EncodedPlan(NamedTuple):
    """A plan whose slices are encoded, and so are known to be sound."""

    plan: Plan
    encoded: Mapping[LibraryPlan, EncodedBatches]


class Slimmer:
    """Plans and builds outputs from one inventory, as many as are asked for."""

    def __init__(self, inventory: Inventory, builder: Builder) -> None:
        self.inventory = inventory
        self._builder = builder
        self._malformed: dict[str, LeftAlone] = {}

    def make(
        self,
        destination: Destination,
        slimming: Slimming,
        given_up: frozenset[Target] = frozenset(),
        detachments: Detachments | None = None,
        on_draft: OnDraft | None = None,
    ) -> Package:
        """Plan, build and pack one output."""

        def build(plan: Plan) -> Package:
            plan = with_detachments(plan, detachments or {})
            return destination.pack(self._builder.build(plan, destination, on_draft))

        return self._planned(slimming, given_up, build)

    def encode(self, slimming: Slimming, given_up: frozenset[Target] = frozenset()) -> EncodedPlan:
        """Plan, and encode the slices, but write no library."""
        return self._planned(slimming, given_up, lambda p: EncodedPlan(p, self._builder.encode(p)))

    def _planned(
        self, slimming: Slimming, given_up: frozenset[Target], build: Callable[[Plan], Result]
    ) -> Result:
        """A build never changes its plan. If libraries defeat it, a new plan leaves them alone."""
        setbacks = dict(self._malformed)
        while True:
            plan = make_plan(self.inventory, slimming, given_up, setbacks)
            refuse_if_harmful(plan)
            try:
                return build(plan)
            except SetbackError as error:
                setbacks = {**setbacks, **error.setbacks}
                self._malformed = {n: s for n, s in setbacks.items() if s.cause is Cause.MALFORMED}


@dataclass(frozen=True, eq=False)
class Input:
    """A wheel that has been read."""

    path: Path  # as the user named it; with --auditwheel, `source` is another file
    source: WheelSource
    slimmer: Slimmer
    workspace: Workspace
    deflater: Deflater
    verifier: Verifier
    head_starts: ExitStack  # work that may go on until the outputs are verified

    def destination(self, identity: Identity | None = None) -> WheelDestination:
        """A wheel like this one, under a new identity if one is given."""
        return WheelDestination(self.source, self.workspace, self.deflater, identity)

    def start_proving(self, build: Build) -> None:
        """Let the verifier work on these libraries while they are packed and written."""
        from wheelslim.verification import build_request

        request = build_request(build, self.source.path.name, removals(build.plan).names)
        prove = partial(self.verifier.prove_built, request)
        self.head_starts.enter_context(self.workspace.workers.head_start(prove))


class Output(NamedTuple):
    """A package, where it came from and where it goes."""

    origin: Input
    package: Package
    path: Path
    as_host: HostRequest | None = None  # if it requires device wheels


@dataclass(frozen=True)
class Delivery:
    """All that one run publishes: everything, or nothing."""

    outputs: Sequence[Output]
    # Files that other runs update too. Each is made last, under locks that it adds to the stack.
    shared_files: Mapping[Path, Callable[[ExitStack], bytes]] = field(default_factory=dict)
    device_wheels_by_path: Mapping[Path, Sequence[Piece]] = field(default_factory=dict)


Made = TypeVar("Made", bound=Delivery)


def run_pass(
    wheels: Sequence[Path],
    recipe: Callable[[Sequence[Input]], Made],
    options: Options,
    progress: Progress | None = None,
) -> tuple[Made, list[RepairReport]]:
    """Run the stages in order. `recipe` says which outputs to plan and build from the inputs."""
    with (
        concerning(wheels[0]),
        open_workspace(options.jobs, progress) as workspace,
        staging(workspace.folder if options.output.dry_run else None) as staged,
    ):
        head_start = workspace.workers.head_start
        with ExitStack() as head_starts:
            # The verifier is imported beside the reading, so that this starts sooner.
            with head_start(lambda: import_module("wheelslim.verification")):
                inputs = _read(wheels, options, workspace, head_starts)
            with head_start(lambda: _study(inputs)):
                delivery = recipe(inputs)
            reports = _verify(delivery, options, workspace, staged)
        if not options.output.dry_run:
            _publish(delivery, workspace, staged)
    return delivery, reports


def _read(
    wheels: Sequence[Path], options: Options, workspace: Workspace, head_starts: ExitStack
) -> list[Input]:
    builder = Builder(workspace, options.cache_dir)
    deflater = Deflater(workspace, options.cache_dir)
    inputs = []
    for wheel in wheels:
        with in_wheel(wheel):
            source = open_wheel(prepare_wheel(wheel, options.input, workspace), workspace)
            inventory = read_inventory(source, workspace, slimming=options.slimming)
        # Not before the reading, which would then wait for this import.
        from wheelslim.verification import verifier_for

        slimmer, verifier = Slimmer(inventory, builder), verifier_for(source, inventory, workspace)
        inputs.append(Input(wheel, source, slimmer, workspace, deflater, verifier, head_starts))
    return inputs


def _study(inputs: Sequence[Input]) -> None:
    for origin in inputs:
        libraries = origin.slimmer.inventory.libraries
        origin.verifier.study([library.name for library in libraries if library.containers])


def _verify(
    delivery: Delivery, options: Options, workspace: Workspace, staged: Staging
) -> list[RepairReport]:
    """Write each output under a temporary name, prove it, and report on it."""
    from wheelslim.verification import wheel_request
    from wheelslim.verify.device_wheels import DeviceIndex
    from wheelslim.verify.verifier import failing_clearly

    devices = delivery.device_wheels_by_path.items()
    staged_devices = {path.name: staged.add(path, stream(pieces)) for path, pieces in devices}
    with failing_clearly():
        index = DeviceIndex(staged_devices, workspace.workers, workspace.new_path)
    reporter, reports = RepairReporter(workspace.workers, options.output.dry_run), []
    debug_dir = None if options.output.dry_run else options.output.debug_dir
    for origin, package, path, as_host in delivery.outputs:
        with in_wheel(origin.path):
            written = staged.add(path, stream(package.pieces))
            request = replace(wheel_request(package), as_host=as_host)
            proof = origin.verifier.verify(written, request, index)
            notes = (
                stage_debug_files(package.build, debug_dir, staged, workspace) if debug_dir else []
            )
            reports.append(reporter.report(origin.path, path, package, proof, notes))
    return reports


def _publish(delivery: Delivery, workspace: Workspace, staged: Staging) -> None:
    with ExitStack() as locks:
        for path, make in delivery.shared_files.items():
            staged.add(path, [make(locks)])
        workspace.inputs.close()  # Windows cannot replace a file that is open
        workspace.workers.progress("publish", 0, 1)
        staged.commit()
