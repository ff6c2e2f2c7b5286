"""Meet a size limit without giving anything up, or say which options would."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from wheelslim.errors import InputError, Remedy, RequirementError, SizeError
from wheelslim.gpus.table import ZSTD_DRIVER
from wheelslim.gpus.targets import KNOWN_GPUS, Gpu
from wheelslim.options.model import Effort, Slimming
from wheelslim.packing.builder import Builder
from wheelslim.packing.growth import make_output
from wheelslim.packing.model import Order, Output
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.plan.regressions import describe_regressions, regressions
from wheelslim.sizing.effort import least_at_max_effort
from wheelslim.sizing.measure import Estimates, measure
from wheelslim.sizing.target_search import candidates, drop_flags, dropping, harm_of
from wheelslim.support.sizes import as_option, exact, human

_MOST_USED = frozenset(gpu for gpu in KNOWN_GPUS if gpu.chip.is_common)
# A prediction this far over the limit is still worth a real build.
_PREDICTION_SLACK = 1.04


class Tradeoff(NamedTuple):
    """A flag that saves bytes and keeps every GPU, with its cost and the option that it sets."""

    flags: tuple[str, ...]
    cost: str
    key: str
    value: Any


TRADEOFFS = (
    Tradeoff(("--strip", "all"), "backtraces lose the names of static functions", "strip", "all"),
    Tradeoff(
        ("--min-driver", str(ZSTD_DRIVER)),
        f"needs driver {ZSTD_DRIVER} or newer",
        "min_driver",
        (ZSTD_DRIVER,),
    ),
)


class _Choice(NamedTuple):
    """Some trade-offs together, and the options that they give."""

    flags: tuple[str, ...]
    costs: tuple[str, ...]
    slimming: Slimming


def fit(order: Order, builder: Builder, is_variant: bool = False) -> Output:
    """Build the output, with more effort if --max-size needs it. Raise if it is still too large."""
    slimming, limit = order.plan.slimming, order.plan.slimming.max_size
    output = make_output(order, builder)
    if limit is None:
        return output
    efforts = get_args(Effort)
    search = _Search(order, builder, limit, is_variant)
    for effort in efforts[efforts.index(slimming.effort) + 1 :]:
        if output.package.size <= limit:
            break
        if effort == "max" and least_at_max_effort(output, builder.workspace.workers) > limit:
            break
        output = search.build(replace(slimming, effort=effort))
    if output.package.size > limit:
        raise search.error(output)
    return output


class _Search:
    """Finds the flags with which an output would fit. Each is built, so its size is exact."""

    def __init__(self, order: Order, builder: Builder, limit: int, is_variant: bool) -> None:
        self._order, self._builder, self._workers = order, builder, builder.workspace.workers
        self._limit, self._is_variant = limit, is_variant
        self._estimates: Estimates | None = None

    def build(self, slimming: Slimming) -> Output:
        """Build the same input with other options."""
        plan = plan_or_refuse(self._order.plan.inventory, slimming)
        return make_output(self._order._replace(plan=plan), self._builder)

    def error(self, output: Output) -> SizeError:
        """Return the error for an output that is over the limit."""
        message = (
            f"the lossless steps leave {exact(output.package.size)}, "
            f"over the limit of {exact(self._limit)}"
        )
        if self._is_variant:
            message = f"{output.package.path.name}: {message}"
        if output.plan.slimming.effort != "max":
            message += ", and --effort max cannot close that gap"
        error = SizeError(message + self._offer_to_split(output))
        slimming = self._order.plan.slimming
        if slimming.effort == "fast":  # under a limit, it rises before anything is dropped
            slimming = replace(slimming, effort="default")
        error.remedies = tuple(self._remedies(slimming))
        error.hint = self._hint(bool(error.remedies))
        return error

    def _offer_to_split(self, output: Output) -> str:
        """Return a line that advises `split`, if the host that it leaves is likely to fit."""
        plan = output.plan
        if "linux" not in (plan.inventory.source.platform or ""):
            return ""
        estimates = self._measured(plan)
        host = output.package.size - sum(
            estimates.detachable_share(library) * output.package.stored_sizes[name]
            for library in plan.libraries
            for name in plan.copies(library)
        )
        if host > self._limit:
            return ""
        return (
            f"\n`wheelslim split --max-size {as_option(self._limit)}` keeps every "
            f"GPU: a host wheel of about {human(int(host))}, plus add-ons."
        )

    def _measured(self, plan: Plan) -> Estimates:
        self._estimates = self._estimates or measure(plan.inventory, self._workers, plan.slimming)
        return self._estimates

    def _hint(self, has_remedies: bool) -> str | None:
        if self._limit < 1024:
            return f"A size without a unit is in bytes. Did you mean {self._limit}MiB?"
        if self._is_variant:
            return "--variant LABEL=LIST sets smaller groups."
        is_required = bool(self._order.plan.slimming.defaults.require)
        if not has_remedies:
            sparing = " and spares the required GPUs" if is_required else ""
            return (
                f"No option makes it fit in one wheel{sparing}. "
                "wheelslim show says where the bytes are."
            )
        return None if is_required else "--require LIST names GPUs that these options must spare."

    def _remedies(self, slimming: Slimming) -> list[Remedy]:
        """List the flags that fit, by least harm. Those that keep every GPU come first."""
        harmless: list[Remedy] = []
        harmful: dict[Remedy, tuple[int, ...]] = {}
        for flags, costs, changed in self._choices(slimming):
            if any(set(remedy.flags) <= set(flags) for remedy in harmless):
                continue
            size = self.build(changed).package.size
            if size <= self._limit:
                harmless.append(Remedy(flags, size, costs))
            # In a split, --drop-arch would regroup the GPUs and reach into the other variants.
            elif not self._is_variant and "--strip" not in flags:
                for output in self._drops(changed):
                    harm = harm_of(regressions(output.plan), _MOST_USED)
                    all_flags = (*flags, *drop_flags(output.plan))
                    all_costs = (*costs, *describe_regressions(output.plan))
                    harmful.setdefault(Remedy(all_flags, output.package.size, all_costs), harm)
        return [*harmless, *sorted(harmful, key=harmful.__getitem__)]

    def _choices(self, slimming: Slimming) -> list[_Choice]:
        """List every combination of the trade-offs that save something, the mildest first."""
        choices = [_Choice((), (), slimming)]
        size = self.build(slimming).package.size
        for flags, cost, key, value in TRADEOFFS:
            if self.build(slimming.with_flag(key, value)).package.size >= size * 0.995:
                continue
            choices += [
                _Choice(
                    (*old.flags, *flags), (*old.costs, cost), old.slimming.with_flag(key, value)
                )
                for old in choices
            ]
        return choices

    def _drops(self, slimming: Slimming) -> Iterator[Output]:
        """Yield what fits and spares the most used GPUs, then what fits and harms the fewest."""
        for favoured in (_MOST_USED, frozenset[Gpu]()):
            output = self._least_harmful(slimming, favoured)
            if output is None:
                return
            yield output

    def _least_harmful(self, slimming: Slimming, favoured: Collection[Gpu]) -> Output | None:
        """Build the output that fits at the least cost in GPUs, if there is one."""
        baseline = self.build(slimming)
        estimates = self._measured(baseline.plan)
        scale = baseline.package.size / estimates.predict(baseline.plan)
        found = [each for each in candidates(baseline.plan, estimates, favoured) if each.targets]
        for candidate in found:
            may_fit = candidate.size * scale <= self._limit * _PREDICTION_SLACK
            if may_fit or candidate is found[-1]:
                output = self._build_dropping(dropping(slimming, candidate.targets))
                if output and output.package.size <= self._limit:
                    return output
        return None

    def _build_dropping(self, slimming: Slimming) -> Output | None:
        """Build with --allow-gpu-loss only if that is needed. None if `repair` would refuse."""
        for attempt in (slimming, slimming.with_defaults(allow_gpu_loss=True)):
            with suppress(RequirementError, InputError):
                return self.build(attempt)
        return None
