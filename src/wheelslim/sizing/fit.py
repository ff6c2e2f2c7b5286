"""Meet a size limit without giving anything up, or say which options would."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from wheelslim.errors import InputError, Remedy, RequirementError, SizeError
from wheelslim.gpus.table import ZSTD_DRIVER
from wheelslim.gpus.targets import KNOWN_GPUS, Gpu
from wheelslim.options.model import Effort, SlimmingOptions
from wheelslim.packing.builder import Builder
from wheelslim.packing.growth import make_output
from wheelslim.packing.model import BuildRequest, Output
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.plan.regressions import describe_regressions, regressions
from wheelslim.sizing.effort import least_at_max_effort
from wheelslim.sizing.host_size import predict_host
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
    slimming: SlimmingOptions


def fit(order: BuildRequest, builder: Builder, is_variant: bool = False) -> Output:
    """Build the output within --max-size, or raise an error that lists what would fit."""
    output = at_rising_effort(order, builder)
    limit = order.plan.slimming.max_size
    if limit is None or output.packed.size <= limit:
        return output
    search = RemedySearch(order, builder, limit)
    message = (
        f"the lossless steps leave {exact(output.packed.size)}, over the limit of {exact(limit)}"
    )
    if is_variant:
        message = f"{output.packed.path.name}: {message}"
    if output.plan.slimming.effort != "max":
        message += ", and --effort max cannot close that gap"
    error = SizeError(message + search.offer_to_split(output))
    # In a split, --drop-arch would regroup the GPUs and reach into the other variants.
    error.remedies = search.remedies(may_drop=not is_variant)
    error.hint = _hint(order.plan.slimming, is_variant, bool(error.remedies))
    raise error


def at_rising_effort(order: BuildRequest, builder: Builder) -> Output:
    """Build the output, with more effort for as long as that could meet --max-size."""
    slimming, limit = order.plan.slimming, order.plan.slimming.max_size
    output = make_output(order, builder)
    efforts = get_args(Effort)
    for effort in efforts[efforts.index(slimming.effort) + 1 :]:
        if limit is None or output.packed.size <= limit:
            break
        if effort == "max" and least_at_max_effort(output, builder.workspace.workers) > limit:
            break
        output = _rebuild(order, builder, replace(slimming, effort=effort))
    return output


def _rebuild(order: BuildRequest, builder: Builder, slimming: SlimmingOptions) -> Output:
    plan = plan_or_refuse(order.plan.inventory, slimming, detachments=order.plan.detachments)
    return make_output(order._replace(plan=plan), builder)


def _hint(slimming: SlimmingOptions, is_variant: bool, has_remedies: bool) -> str | None:
    if slimming.max_size and slimming.max_size < 1024:
        return f"A size without a unit is in bytes. Did you mean {slimming.max_size}MiB?"
    if is_variant:
        return "--variant LABEL=LIST sets smaller groups."
    is_required = bool(slimming.defaults.require)
    if not has_remedies:
        sparing = " and spares the required GPUs" if is_required else ""
        return (
            f"No option makes it fit in one wheel{sparing}. "
            "wheelslim show says where the bytes are."
        )
    return None if is_required else "--require LIST names GPUs that these options must spare."


class RemedySearch:
    """Finds the flags with which an output would fit. Each is built, so its size is exact."""

    def __init__(self, order: BuildRequest, builder: Builder, limit: int) -> None:
        self._order, self._builder, self._limit = order, builder, limit
        self._estimates: Estimates | None = None

    def _build(self, slimming: SlimmingOptions) -> Output:
        return _rebuild(self._order, self._builder, slimming)

    def offer_to_split(self, output: Output) -> str:
        """Return a line that advises `split`, if the host that it leaves is likely to fit."""
        estimates = self._measured(output.plan)
        host = predict_host(output.plan, estimates)
        if host is None or host > self._limit:
            return ""
        return (
            f"\n`wheelslim split --max-size {as_option(self._limit)}` keeps every "
            f"GPU: a host wheel of about {human(host)}, plus add-ons."
        )

    def _measured(self, plan: Plan) -> Estimates:
        if self._estimates is None:
            workers = self._builder.workspace.workers
            self._estimates = measure(plan.inventory, workers, plan.slimming)
        return self._estimates

    def remedies(self, may_drop: bool) -> tuple[Remedy, ...]:
        """List the flags that fit, by least harm. Those that keep every GPU come first."""
        slimming = self._order.plan.slimming
        # Under a limit the effort rises by itself, except in the host of a split.
        if slimming.effort == "fast" and not self._order.plan.detachments:
            slimming = replace(slimming, effort="default")
        harmless: list[Remedy] = []
        harmful: dict[Remedy, tuple[int, ...]] = {}
        for flags, costs, changed in self._choices(slimming):
            if any(set(remedy.flags) <= set(flags) for remedy in harmless):
                continue
            size = self._build(changed).packed.size
            if size <= self._limit:
                harmless.append(Remedy(flags, size, costs))
            elif may_drop and "--strip" not in flags:
                for output in self._drops(changed):
                    harm = harm_of(regressions(output.plan), _MOST_USED)
                    all_flags = (*flags, *drop_flags(output.plan))
                    all_costs = (*costs, *describe_regressions(output.plan))
                    harmful.setdefault(Remedy(all_flags, output.packed.size, all_costs), harm)
        return (*harmless, *sorted(harmful, key=harmful.__getitem__))

    def _choices(self, slimming: SlimmingOptions) -> list[_Choice]:
        """List every combination of the trade-offs that save something, the mildest first."""
        choices = [_Choice((), (), slimming)]
        size = self._build(slimming).packed.size
        for flags, cost, key, value in TRADEOFFS:
            if self._build(slimming.with_flag(key, value)).packed.size >= size * 0.995:
                continue
            choices += [
                _Choice(
                    (*old.flags, *flags), (*old.costs, cost), old.slimming.with_flag(key, value)
                )
                for old in choices
            ]
        return choices

    def _drops(self, slimming: SlimmingOptions) -> Iterator[Output]:
        """Yield what fits and spares the most used GPUs, then what fits and harms the fewest."""
        for favoured in (_MOST_USED, frozenset[Gpu]()):
            output = self._least_harmful(slimming, favoured)
            if output is None:
                return
            yield output

    def _least_harmful(self, slimming: SlimmingOptions, favoured: Collection[Gpu]) -> Output | None:
        """Build the output that fits at the least cost in GPUs, if there is one."""
        baseline = self._build(slimming)
        estimates = self._measured(baseline.plan)
        scale = baseline.packed.size / estimates.predict(baseline.plan)
        found = [each for each in candidates(baseline.plan, estimates, favoured) if each.targets]
        for candidate in found:
            may_fit = candidate.size * scale <= self._limit * _PREDICTION_SLACK
            if may_fit or candidate is found[-1]:
                output = self._build_dropping(dropping(slimming, candidate.targets))
                if output and output.packed.size <= self._limit:
                    return output
        return None

    def _build_dropping(self, slimming: SlimmingOptions) -> Output | None:
        """Build with --allow-gpu-loss only if that is needed. None if `repair` would refuse."""
        for attempt in (slimming, slimming.with_defaults(allow_gpu_loss=True)):
            with suppress(RequirementError, InputError):
                return self._build(attempt)
        return None
