"""The wheelslim commands that `show` suggests, each with the estimated size of its result."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, get_args

from wheelslim.commands.show.build_flags import build_changes
from wheelslim.commands.show.same_code import repetitions_by_target
from wheelslim.coverage.device_code import Regression
from wheelslim.errors import InputError
from wheelslim.gpus.archlist import ArchSpec, parse_list
from wheelslim.gpus.native import resolve_native_gpus
from wheelslim.gpus.targets import KNOWN_GPUS, Gpu, Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.folder.source import FileSource, FolderSource
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.plan.groups import default_lists
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import make_plan
from wheelslim.plan.regressions import describe_regressions, regressions
from wheelslim.reports.show import Harm, ShowReport, Suggestion
from wheelslim.sizing.fit import TRADEOFFS
from wheelslim.sizing.host_size import predict_host
from wheelslim.sizing.measure import Estimates
from wheelslim.sizing.target_search import drop_flags, dropping, harms_required
from wheelslim.support.sizes import PYPI_LIMIT, as_option, human

WORTH_SUGGESTING = 0.01  # the least share of the input's size that a suggestion has to save
_HARMS: dict[Regression, Harm] = {
    Regression.NONE: "none",
    Regression.OLDER: "speed",
    Regression.JIT: "speed",
    Regression.LOST: "gpu",
}


def with_advice(
    report: ShowReport, inventory: Inventory, estimates: Estimates, configured: SlimmingOptions
) -> ShowReport:
    """Return `report` with two kinds of advice added: wheelslim commands, and build changes.

    `configured` holds the user's own options, which give the size limit and the GPUs to keep.
    """
    advisor = _Advisor(inventory, estimates, report.size)
    least_saving = report.size * WORTH_SUGGESTING
    others: list[Suggestion] = []
    limit = configured.max_size or PYPI_LIMIT
    if report.size > limit and isinstance(inventory.source, WheelSource):
        others += advisor.split(limit)
    others += advisor.tradeoffs()

    savings = {}
    changes = []
    if isinstance(inventory.source, FolderSource):
        # Whoever has a folder has installed it, so can choose GPUs but cannot change the build.
        if gpus := _gpus_to_keep(report, configured):
            others.append(advisor.keeping_only(gpus))
    else:
        required = {gpu for spec in _configured_gpus(configured) for gpu in spec.gpus}
        for drop in advisor.target_drops(required):
            savings[str(drop.target)] = drop.suggestion.saving
            if drop.is_acceptable:
                others.append(drop.suggestion)
        changes = build_changes(advisor.default_plan.before, estimates, least_saving)

    others.sort(key=lambda each: (get_args(Harm).index(each.harm), -each.saving))
    # The default repair comes first, because the other savings are measured from it.
    suggestions = [advisor.default_repair(), *others]
    return replace(
        report,
        targets=tuple(replace(cost, saving=savings.get(cost.target)) for cost in report.targets),
        suggestions=tuple(s for s in suggestions if s.saving > least_saving or s.harm == "split"),
        build_changes=tuple(changes),
    )


class _TargetDrop(NamedTuple):
    """What would happen if one target were dropped with --drop-arch."""

    target: Target
    suggestion: Suggestion
    is_acceptable: bool  # False if it would harm a required GPU, or leave no GPU with code


class _Advisor:
    """Makes the suggestions for one input, by planning each command and estimating its result."""

    def __init__(self, inventory: Inventory, estimates: Estimates, size: int) -> None:
        self._inventory = inventory
        self._estimates = estimates
        self._size = size
        self.default_plan = make_plan(inventory, SlimmingOptions())
        self._default_options = self.default_plan.slimming
        predicted = estimates.predict(self.default_plan)
        # A repair never grows a wheel, but for a small wheel the estimate may be above its size.
        self._overestimate = max(0, predicted - size)
        self._repaired_size = predicted - self._overestimate

    def default_repair(self) -> Suggestion:
        """Return the suggestion to run `repair` without flags."""
        suggestion = self._repair((), self.default_plan, (), "none")
        return replace(suggestion, saving=self._size - suggestion.size)

    def tradeoffs(self) -> Iterator[Suggestion]:
        """Yield a suggestion for each flag that saves space and keeps every GPU.

        Each has a drawback: it needs a newer driver, or it removes symbols.
        """
        for tradeoff in TRADEOFFS:
            options = self._default_options.with_flag(tradeoff.key, tradeoff.value)
            plan = make_plan(self._inventory, options)
            harm: Harm = "driver" if plan.slimming.defaults.min_driver else "debugging"
            yield self._repair(tradeoff.flags, plan, [tradeoff.cost], harm)

    def keeping_only(self, gpus: str) -> Suggestion:
        """Return the suggestion to run `repair --arch` with this list of GPUs."""
        options = self._default_options.with_defaults(arch=parse_list(gpus))
        cost = "other GPUs lose their code, so give --arch all the GPUs that you use"
        return self._repair(["--arch", gpus], make_plan(self._inventory, options), [cost], "gpu")

    def target_drops(self, required: set[Gpu]) -> Iterator[_TargetDrop]:
        """Yield, for each target, the bytes saved and the GPUs harmed by dropping that target."""
        before = self.default_plan.before
        repetitions = repetitions_by_target(self.default_plan.after.codes)
        for target in before.targets():
            plan = make_plan(self._inventory, dropping(self._default_options, [target]))
            worse = regressions(plan)
            harm = _HARMS[max(worse.values(), default=Regression.NONE)]
            costs = describe_regressions(plan)
            older, share = repetitions.get(target, (None, 0.0))
            if share:
                costs.insert(0, f"{int(share * 100)}% of the {target} code is identical to {older}")
            suggestion = self._repair(drop_flags(plan), plan, costs, harm)
            # A GPU that falls back to identical code loses nothing.
            has_same_code = share >= 1 and harm != "gpu"
            spares_required = has_same_code or not harms_required(worse, required)
            is_acceptable = spares_required and any(map(plan.after.serves, before.listed_gpus()))
            yield _TargetDrop(target, replace(suggestion, identical_share=share), is_acceptable)

    def split(self, limit: int) -> Iterator[Suggestion]:
        """Yield a suggestion to run `split`, unless that is unlikely to meet `limit`.

        A split into add-ons is suggested if the host wheel would fit. If no code can move to
        add-ons, a wheel for each GPU family is suggested, provided that each would fit. The
        suggestion's size is the largest download that any one family would need.
        """
        largest = self._largest_group_size()
        if not largest:
            return
        host = predict_host(self.default_plan, self._estimates)
        if host is not None and host <= limit:
            flags = ["--max-size", as_option(limit)]
            cost = (
                f"your wheel shrinks to about {human(host)}, because its GPU code moves to "
                "add-on wheels; no GPU is lost"
            )
        elif host is None and largest <= limit:
            flags = ["--naming", "name"]
            cost = "each family of GPUs gets its own project, and users have to pick the right one"
        else:
            return
        saving = self._estimates.predict(self.default_plan) - largest
        command = self._command("split", *flags)
        yield Suggestion(command, saving, largest, (cost,), "split", identical_share=0.0)

    def _largest_group_size(self) -> int:
        """Estimate the size of the largest wheel, if each GPU family got a wheel of its own.

        Return 0 if the code cannot be divided by family, as when it is all PTX.
        """
        plan = self.default_plan
        try:
            groups = default_lists(plan.after.targets(), plan.before.served_gpus(), ())
        except InputError:
            return 0  # it has only PTX, which is the same for every GPU
        largest = 0
        for arch in groups.values():
            for_group = make_plan(self._inventory, self._default_options.with_defaults(arch=arch))
            largest = max(largest, self._estimates.predict(for_group))
        return largest

    def _repair(
        self, flags: Sequence[str], plan: Plan, costs: Sequence[str], harm: Harm
    ) -> Suggestion:
        """Return the suggestion to run `repair` with `flags`, and its saving over no flags."""
        size = self._estimates.predict(plan) - self._overestimate
        saving = self._repaired_size - size
        command = self._command("repair", *flags)
        return Suggestion(command, saving, size, tuple(costs), harm, identical_share=0.0)

    def _command(self, *words: str) -> str:
        """Return the command line that runs wheelslim with these words on the input."""
        source = self._inventory.source
        command = ["wheelslim", *words]
        if isinstance(source, FolderSource):
            command.append("--in-place")
        elif isinstance(source, FileSource):
            command += ["-w", "slim"]
        return shlex.join([*command, str(source.path)])


def _configured_gpus(configured: SlimmingOptions) -> Iterator[ArchSpec]:
    """Yield the GPUs that the user's `require` and `arch` options name."""
    for specs in (configured.defaults.require, configured.defaults.arch):
        with suppress(InputError):  # the list names `native`, and this machine has no GPU
            yield from resolve_native_gpus(specs)


def _gpus_to_keep(report: ShowReport, configured: SlimmingOptions) -> str | None:
    """Return the value of --arch to suggest, or None if the input has code for no known GPU.

    If the user has set `require` or `arch`, the value lists those GPUs. Otherwise it names the one
    GPU that the input supports best. In a tie, a common GPU is preferred, and then a newer one.
    """
    if specs := list(_configured_gpus(configured)):
        return ",".join(dict.fromkeys(spec.text for spec in specs))
    standings = {row.gpu: row.standing for row in report.gpus if row.standing.targets}

    def merit(gpu: Gpu) -> tuple[bool, bool, bool, int]:
        standing = standings[gpu.id]
        runs = standing.status in ("native", "jit")
        is_mostly_native = standing.native > standing.jit
        return runs, is_mostly_native, gpu.chip.is_common, gpu.number

    best = max((gpu for gpu in KNOWN_GPUS if gpu.id in standings), key=merit, default=None)
    if not best:
        return None
    return best.names.split(", ")[0] or best.id
