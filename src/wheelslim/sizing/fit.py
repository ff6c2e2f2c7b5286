"""Meet --max-size by compressing harder, or else find the options that would make the wheel fit.

No GPU, driver or symbol is given up to meet the limit. Options with such a drawback are only listed
in the error, as *remedies*.
"""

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
# A trade-off is offered only if it shrinks the output to less than this fraction of its size.
_WORTHWHILE_RATIO = 0.995


class Tradeoff(NamedTuple):
    """An option that saves bytes and keeps every GPU, but has another drawback."""

    flags: tuple[str, ...]  # as typed on the command line
    cost: str  # the drawback, in words
    key: str  # the name of the option that the flags set
    value: Any  # the value that they give it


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
    """A combination of trade-offs: their flags, their drawbacks, and the options that result."""

    flags: tuple[str, ...]
    costs: tuple[str, ...]
    slimming: SlimmingOptions


def fit(order: BuildRequest, builder: Builder, is_variant: bool = False) -> Output:
    """Build an output within --max-size, or raise a `SizeError`.

    The error lists the options that would make the output fit. `is_variant` is true if `split` is
    making a whole wheel for each group of GPUs, and this output is one of those wheels.
    """
    output = at_rising_effort(order, builder)
    limit = order.plan.slimming.max_size
    if limit is None or output.packed.size <= limit:
        return output
    search = RemedySearch(order, builder, limit)
    message = (
        f"after lossless slimming the wheel is {exact(output.packed.size)}, "
        f"over the limit of {exact(limit)}"
    )
    if is_variant:
        message = f"{output.packed.path.name}: {message}"
    if output.plan.slimming.effort != "max":
        message += ", and --effort max cannot close that gap"
    error = SizeError(message + search.offer_to_split(output))
    # In a split, --drop-arch would regroup the GPUs and change the other wheels too.
    error.remedies = search.remedies(may_drop=not is_variant)
    error.hint = _hint(order.plan.slimming, is_variant, bool(error.remedies))
    raise error


def at_rising_effort(order: BuildRequest, builder: Builder) -> Output:
    """Build an output, and rebuild it at each higher --effort until it meets --max-size.

    The slow --effort max is skipped if samples show that it cannot be enough. The last output is
    returned even if it is still too large.
    """
    slimming = order.plan.slimming
    limit = slimming.max_size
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
    """Plan and build the requested output again, with other slimming options."""
    plan = plan_or_refuse(order.plan.inventory, slimming, detachments=order.plan.detachments)
    return make_output(order._replace(plan=plan), builder)


def _hint(slimming: SlimmingOptions, is_variant: bool, has_remedies: bool) -> str | None:
    """Return the hint for the error that a wheel is too large, or None if no hint applies."""
    if slimming.max_size and slimming.max_size < 1024:
        return f"A size without a unit is in bytes. Did you mean {slimming.max_size}MiB?"
    if is_variant:
        return "Use --variant LABEL=LIST to put fewer GPUs into each wheel."
    has_required_gpus = bool(slimming.defaults.require)
    if not has_remedies:
        condition = " without harming the required GPUs" if has_required_gpus else ""
        return (
            f"No option makes it fit in one wheel{condition}. "
            "Run wheelslim show to see what takes up the space."
        )
    if has_required_gpus:
        return None
    return "Pass --require LIST to see only options that do not harm the GPUs in LIST."


class RemedySearch:
    """A search for the flags that would bring an output under a size limit.

    An output is really built with each set of flags before the set is offered, so the reported
    sizes are exact.
    """

    def __init__(self, order: BuildRequest, builder: Builder, limit: int) -> None:
        self._order = order
        self._builder = builder
        self._limit = limit
        self._estimates: Estimates | None = None

    def _build(self, slimming: SlimmingOptions) -> Output:
        return _rebuild(self._order, self._builder, slimming)

    def offer_to_split(self, output: Output) -> str:
        """Return a line that advises `split`, or "" if its host wheel would probably not fit.

        The result is also "" if no code could move to add-ons.
        """
        estimates = self._measured(output.plan)
        host = predict_host(output.plan, estimates)
        if host is None or host > self._limit:
            return ""
        return (
            f"\n`wheelslim split --max-size {as_option(self._limit)}` keeps every "
            f"GPU: a host wheel of about {human(host)}, plus add-ons."
        )

    def _measured(self, plan: Plan) -> Estimates:
        """Return the size estimates for the input, which are measured on first use."""
        if self._estimates is None:
            workers = self._builder.workspace.workers
            self._estimates = measure(plan.inventory, workers, plan.slimming)
        return self._estimates

    def remedies(self, may_drop: bool) -> tuple[Remedy, ...]:
        """Return the sets of flags that make the output fit, the least harmful first.

        Flags that keep every GPU come first. --drop-arch is tried only if `may_drop` is true.
        """
        slimming = self._order.plan.slimming
        # A run with --max-size raises the effort by itself, except for the host wheel of a split.
        if slimming.effort == "fast" and not self._order.plan.detachments:
            slimming = replace(slimming, effort="default")
        harmless: list[Remedy] = []
        harmful: dict[Remedy, tuple[int, ...]] = {}
        for choice in self._choices(slimming):
            if any(set(remedy.flags) <= set(choice.flags) for remedy in harmless):
                continue  # fewer flags are enough already
            size = self._build(choice.slimming).packed.size
            if size <= self._limit:
                harmless.append(Remedy(choice.flags, size, choice.costs))
            elif may_drop and "--strip" not in choice.flags:
                for output in self._drops(choice.slimming):
                    flags = (*choice.flags, *drop_flags(output.plan))
                    costs = (*choice.costs, *describe_regressions(output.plan))
                    harm = harm_of(regressions(output.plan), _MOST_USED)
                    harmful.setdefault(Remedy(flags, output.packed.size, costs), harm)
        return (*harmless, *sorted(harmful, key=lambda remedy: harmful[remedy]))

    def _choices(self, slimming: SlimmingOptions) -> list[_Choice]:
        """Return every combination of the flags in `TRADEOFFS`, starting with the empty one.

        A flag is left out if, by itself, it saves too little (see `_WORTHWHILE_RATIO`).
        """
        choices = [_Choice((), (), slimming)]
        size = self._build(slimming).packed.size
        for flags, cost, key, value in TRADEOFFS:
            size_with_flag = self._build(slimming.with_flag(key, value)).packed.size
            if size_with_flag >= size * _WORTHWHILE_RATIO:
                continue
            for old in list(choices):
                combined = old.slimming.with_flag(key, value)
                choices.append(_Choice((*old.flags, *flags), (*old.costs, cost), combined))
        return choices

    def _drops(self, slimming: SlimmingOptions) -> Iterator[Output]:
        """Yield up to two outputs that fit because they drop GPU targets.

        The first does the least harm to the most widely used GPUs. The second harms the fewest GPUs
        overall.
        """
        for favoured in (_MOST_USED, frozenset[Gpu]()):
            output = self._least_harmful(slimming, favoured)
            if output is None:
                return
            yield output

    def _least_harmful(self, slimming: SlimmingOptions, favoured: Collection[Gpu]) -> Output | None:
        """Return an output that fits by dropping GPU targets, or None if none is found.

        The targets are chosen to harm the fewest GPUs. A GPU is harmed if it loses its code, has to
        JIT-compile, or loads older code. Harm to a `favoured` GPU weighs more than harm to others.
        """
        baseline = self._build(slimming)
        estimates = self._measured(baseline.plan)
        # The real size of the baseline shows how far off the predictions are.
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
        """Build an output with these options, adding --allow-gpu-loss only if that is needed.

        Return None if `repair` would refuse the options even with that flag.
        """
        for attempt in (slimming, slimming.with_defaults(allow_gpu_loss=True)):
            with suppress(RequirementError, InputError):
                return self._build(attempt)
        return None
