"""What `show` suggests running next, with the size that each command would leave."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from wheelslim.commands.show.build_flags import build_changes
from wheelslim.commands.show.same_code import identical_shares
from wheelslim.coverage.device_code import Regression
from wheelslim.errors import InputError
from wheelslim.gpus.archlist import ArchSpec, parse_list
from wheelslim.gpus.native import resolve_native_gpus
from wheelslim.gpus.targets import KNOWN_GPUS, Gpu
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

WORTH_SUGGESTING = 0.01  # of the input's size
_HARMS: dict[Regression, Harm] = {
    Regression.NONE: "none",
    Regression.OLDER: "speed",
    Regression.JIT: "speed",
    Regression.LOST: "gpu",
}


def with_advice(
    report: ShowReport, inventory: Inventory, estimates: Estimates, configured: SlimmingOptions
) -> ShowReport:
    """Add what a repair, a split, each trade-off, dropping each target and a rebuild would save."""
    size, plain = report.size, make_plan(inventory, SlimmingOptions())
    # A repair never grows a wheel, though on a small one the estimate may.
    excess = max(0, estimates.predict(plain) - size)
    repaired = estimates.predict(plain) - excess
    required = {gpu for spec in _kept_gpus(configured) for gpu in spec.gpus}

    def suggestion(
        flags: Sequence[str], plan: Plan, costs: Sequence[str], harm: Harm
    ) -> Suggestion:
        left = estimates.predict(plan) - excess
        saving = (repaired if flags else size) - left
        command = _command(inventory, "repair", *flags)
        return Suggestion(command, saving, left, tuple(costs), harm, identical_share=0.0)

    found, savings = [suggestion((), plain, (), "none")], {}
    limit = configured.max_size or PYPI_LIMIT
    if size > limit and isinstance(inventory.source, WheelSource):
        found += _split(plain, estimates, limit)
    for tradeoff in TRADEOFFS:
        plan = make_plan(inventory, plain.slimming.with_flag(tradeoff.key, tradeoff.value))
        harm: Harm = "driver" if plan.slimming.defaults.min_driver else "debugging"
        found.append(suggestion(tradeoff.flags, plan, [tradeoff.cost], harm))
    is_folder = isinstance(inventory.source, FolderSource)
    for gpus in _gpus_to_keep(report, configured) if is_folder else ():
        plan = make_plan(inventory, plain.slimming.with_defaults(arch=parse_list(gpus)))
        cost = "other GPUs stop running it; name those that you have"
        found.append(suggestion(["--arch", gpus], plan, [cost], "gpu"))
    shares = {} if is_folder else identical_shares(plain.after.codes)
    for target in () if is_folder else plain.before.targets():
        plan = make_plan(inventory, dropping(plain.slimming, [target]))
        worse, costs = regressions(plan), describe_regressions(plan)
        harm = _HARMS[max(worse.values(), default=Regression.NONE)]
        older, share = shares.get(target, (None, 0.0))
        if share:
            costs.insert(0, f"{int(share * 100)}% of the {target} code is identical to {older}")
        drop = replace(suggestion(drop_flags(plan), plan, costs, harm), identical_share=share)
        savings[str(target)] = drop.saving
        if harms_required(worse, required) and (share < 1 or harm == "gpu"):
            continue
        if any(map(plan.after.serves, plain.before.listed_gpus())):
            found.append(drop)
    worthwhile = [s for s in found if s.saving > size * WORTH_SUGGESTING or s.harm == "split"]
    # The plain repair comes first whatever it saves, since the others are measured from it.
    worthwhile.sort(key=lambda s: (s is not found[0], get_args(Harm).index(s.harm), -s.saving))
    # Whoever has a folder has installed it, and did not build it.
    changes = [] if is_folder else build_changes(plain.before, estimates, size * WORTH_SUGGESTING)
    return replace(
        report,
        targets=tuple(replace(cost, saving=savings.get(cost.target)) for cost in report.targets),
        suggestions=tuple(worthwhile),
        build_changes=tuple(changes),
    )


def _kept_gpus(configured: SlimmingOptions) -> Iterator[ArchSpec]:
    for specs in (configured.defaults.require, configured.defaults.arch):
        with suppress(InputError):  # the list names `native`, and this machine has no GPU
            yield from resolve_native_gpus(specs)


def _gpus_to_keep(report: ShowReport, configured: SlimmingOptions) -> list[str]:
    """A value for --arch: the configured GPUs, or the newest common one of those served best."""
    if specs := list(_kept_gpus(configured)):
        return [",".join(dict.fromkeys(spec.text for spec in specs))]
    standings = {row.gpu: row.standing for row in report.gpus if row.standing.targets}

    def merit(gpu: Gpu) -> tuple[bool, bool, bool, int]:
        standing = standings[gpu.id]
        runs, is_native = standing.status in ("native", "jit"), standing.native > standing.jit
        return runs, is_native, gpu.chip.is_common, gpu.number

    best = max((gpu for gpu in KNOWN_GPUS if gpu.id in standings), key=merit, default=None)
    return [best.names.split(", ")[0] or best.id] if best else []


def _command(inventory: Inventory, *words: str) -> str:
    source = inventory.source
    command = ["wheelslim", *words]
    if isinstance(source, FolderSource):
        command.append("--in-place")
    elif isinstance(source, FileSource):
        command += ["-w", "slim"]
    return shlex.join([*command, str(source.path)])


def _split(plain: Plan, estimates: Estimates, limit: int) -> Iterator[Suggestion]:
    """Yield the split, if its files would fit. Its size is the largest download for one group."""
    inventory = plain.inventory
    try:
        lists = default_lists(plain.after.targets(), plain.before.served_gpus(), ()).values()
    except InputError:
        return  # PTX alone is the same for every GPU
    plans = (make_plan(inventory, plain.slimming.with_defaults(arch=arch)) for arch in lists)
    if not (largest := max(map(estimates.predict, plans), default=0)):
        return
    host = predict_host(plain, estimates)
    if host is not None and host <= limit:
        flags = ["--max-size", as_option(limit)]
        cost = f"a host wheel of about {human(host)} plus add-ons, and no GPU is lost"
    elif host is None and largest <= limit:
        flags, cost = ["--naming", "name"], "a project for each family of GPUs, which users choose"
    else:
        return
    saving = estimates.predict(plain) - largest
    command = _command(inventory, "split", *flags)
    yield Suggestion(command, saving, largest, (cost,), "split", identical_share=0.0)
