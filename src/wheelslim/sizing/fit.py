"""Meet a size limit at the least cost, or say which options would."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

from wheelslim.coverage.device_code import Regression
from wheelslim.errors import Remedy, SizeError
from wheelslim.gpus.table import ZSTD_DRIVER
from wheelslim.gpus.targets import KNOWN_GPUS, Gpu, Target
from wheelslim.options.model import Effort, Slimming
from wheelslim.packing.builder import Builder
from wheelslim.packing.growth import make_output
from wheelslim.packing.model import Order, Output
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.plan.regressions import describe_regressions, regressions
from wheelslim.sizing.effort import least_at_max_effort
from wheelslim.sizing.measure import Estimates, measure
from wheelslim.sizing.target_search import candidates
from wheelslim.support.sizes import as_option, exact, human

_NOTHING = frozenset[Target]()
_MOST_USED = frozenset(gpu for gpu in KNOWN_GPUS if gpu.chip.is_common)
# A prediction this far over the limit is still worth a real build.
_PREDICTION_SLACK = 1.04


class Tradeoff(NamedTuple):
    """Flags, what they cost, and what they do to the options."""

    flags: tuple[str, ...]
    cost: str
    apply: Callable[[Slimming], Slimming]


TRADEOFFS = (
    Tradeoff(
        ("--min-driver", str(ZSTD_DRIVER)),
        f"needs driver {ZSTD_DRIVER} or newer",
        lambda slimming: slimming.with_defaults(min_driver=(ZSTD_DRIVER,)),
    ),
    Tradeoff(
        ("--strip", "all"),
        "backtraces lose the names of static functions",
        lambda slimming: slimming.with_defaults(strip="all"),
    ),
)


def fit(order: Order, builder: Builder, is_variant: bool = False) -> Output:
    """The output that meets --max-size at the least cost. Its plan says what that was."""
    slimming = order.plan.slimming
    if slimming.max_size is None:
        return make_output(order, builder)
    return _Search(order, builder, slimming.max_size, is_variant).fit(slimming)


class _Search:
    def __init__(self, order: Order, builder: Builder, limit: int, is_variant: bool) -> None:
        self._order, self._builder, self._workers = order, builder, builder.workspace.workers
        self._limit, self._is_variant = limit, is_variant
        self._estimates: Estimates | None = None
        self._best_ratios: dict[Slimming, float] = {}

    def _make(self, slimming: Slimming, given_up: frozenset[Target]) -> Output:
        first = self._order.plan
        plan = plan_or_refuse(first.inventory, slimming, given_up or first.given_up)
        return make_output(self._order._replace(plan=plan), self._builder)

    def fit(self, slimming: Slimming) -> Output:
        lossless = self._at_rising_effort(slimming, _NOTHING)
        if lossless.package.size <= self._limit:
            return lossless
        # Whatever is given up, --effort fast would give up more than is needed.
        slimming = replace(slimming, effort="default") if slimming.effort == "fast" else slimming
        if slimming.defaults.require and (output := self._giving_up(slimming, rise=True)):
            return output
        name = f"{lossless.package.path.name}: " if self._is_variant else ""
        tried = lossless.plan.slimming.effort == "max"
        error = SizeError(
            f"{name}the lossless steps leave {exact(lossless.package.size)}, "
            f"over the limit of {exact(self._limit)}"
            + ("" if tried else ", and --effort max cannot close that gap")
            + self._offer_to_split(lossless)
        )
        error.remedies = tuple(self._remedies(slimming))
        error.hint = self._hint(slimming, bool(error.remedies))
        raise error

    def _offer_to_split(self, output: Output) -> str:
        """Nothing, unless the host that `split --naming addons` leaves is likely to fit."""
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
            f"\n`wheelslim split --naming addons --max-size {as_option(self._limit)}` keeps every "
            f"GPU: a host wheel of about {human(int(host))}, plus add-ons."
        )

    def _measured(self, plan: Plan) -> Estimates:
        self._estimates = self._estimates or measure(plan.inventory, self._workers, plan.slimming)
        return self._estimates

    def _hint(self, slimming: Slimming, has_remedies: bool) -> str | None:
        if self._limit < 1024:
            return f"A size without a unit is in bytes. Did you mean {self._limit}MiB?"
        if self._is_variant:
            return (
                "--variant LABEL=LIST sets smaller groups. --require LIST names the GPUs "
                "of a group to keep, and lets wheelslim give up the others."
            )
        if not has_remedies:
            return "No option makes it fit in one wheel. wheelslim show says where the bytes are."
        if not slimming.defaults.require:
            return "--require LIST names the GPUs to keep, and lets wheelslim choose."
        return None

    def _at_rising_effort(self, slimming: Slimming, given_up: frozenset[Target]) -> Output:
        output, efforts = self._make(slimming, given_up), get_args(Effort)
        for effort in efforts[efforts.index(slimming.effort) + 1 :]:
            if output.package.size <= self._limit:
                break
            if effort == "max" and output.package.size * self._best_ratio(output) > self._limit:
                break
            output = self._make(replace(slimming, effort=effort), given_up)
        return output

    def _best_ratio(self, output: Output) -> float:
        """Lowest expected size at --effort max, divided by the present size."""
        slimming = output.plan.slimming
        if slimming not in self._best_ratios:
            self._best_ratios[slimming] = (
                least_at_max_effort(output, self._workers) / output.package.size
            )
        return self._best_ratios[slimming]

    def _giving_up(
        self, slimming: Slimming, rise: bool = False, favoured: Collection[Gpu] = ()
    ) -> Output | None:
        """The real package that fits at the least cost in GPUs. `rise` allows more effort."""
        baseline = self._make(slimming, _NOTHING)
        estimates = self._measured(baseline.plan)
        scale = baseline.package.size / estimates.predict(baseline.plan)
        ratio = self._best_ratio(baseline) if rise and slimming.effort != "max" else 1
        found = [c for c in candidates(baseline.plan, estimates, favoured) if c.targets]
        for candidate in found:
            may_fit = candidate.size * scale * ratio <= self._limit * _PREDICTION_SLACK
            if may_fit or candidate is found[-1]:
                make = self._at_rising_effort if rise else self._make
                if (output := make(slimming, candidate.targets)).package.size <= self._limit:
                    return output
        return None

    def _remedies(self, slimming: Slimming) -> Iterator[Remedy]:
        """Those that keep every GPU come first. Each is built for real, so its size is exact."""
        ways: list[tuple[tuple[str, ...], tuple[str, ...], Slimming]] = [((), (), slimming)]
        current = self._make(slimming, _NOTHING).package.size
        for flags, cost, apply in TRADEOFFS:
            if self._make(apply(slimming), _NOTHING).package.size < current * 0.995:
                ways += [((*f, *flags), (*c, cost), apply(s)) for f, c, s in ways]
        fitting: list[set[str]] = []
        lossy: list[Remedy] = []
        for flags, costs, changed in ways:
            if any(enough <= set(flags) for enough in fitting):
                continue
            # With --require, the plain search has failed already. Without it the remedy is
            # --drop-arch, which would regroup a split's GPUs and reach into its other variants.
            may_give_up = bool(flags) if slimming.defaults.require else not self._is_variant
            if (size := self._make(changed, _NOTHING).package.size) <= self._limit:
                fitting.append(set(flags))
                yield Remedy(flags, size, costs)
            elif may_give_up and "--strip" not in flags:
                for less in self._losses(changed):
                    worse = describe_regressions(less.plan)
                    remedy = Remedy(
                        (*flags, *drop_flags(less.plan)), less.package.size, (*costs, *worse)
                    )
                    lossy.append(remedy)
        yield from dict.fromkeys(lossy)

    def _losses(self, slimming: Slimming) -> Iterator[Output]:
        """What fits and spares the most used GPUs, then what fits and harms the fewest."""
        # With --require a remedy names no targets, so it has to be what that search finds.
        for favoured in [()] if slimming.defaults.require else [_MOST_USED, frozenset[Gpu]()]:
            if not (output := self._giving_up(slimming, favoured=favoured)):
                return
            yield output


def drop_flags(plan: Plan) -> tuple[str, ...]:
    """The flags that make `repair` give up what this plan does."""
    options = plan.slimming.defaults
    if options.require:
        return ()  # the same search runs again
    targets = [*(spec.text for spec in options.drop_arch), *map(str, sorted(plan.given_up))]
    loses = Regression.LOST in regressions(plan).values()
    return "--drop-arch", ",".join(targets), *["--allow-gpu-loss"] * loses
