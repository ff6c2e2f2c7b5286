"""Log what was done to each library of an output and why, for use in bug reports.

The pipeline calls this for finished outputs only, so trial plans and abandoned builds are not
logged.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from wheelslim.inventory.findings import count_by_target, spell_counts
from wheelslim.inventory.library import Cause
from wheelslim.packing.model import BuiltLibrary, Output, Rewritten
from wheelslim.plan.model import Fate, LibraryPlan
from wheelslim.support.sizes import exact
from wheelslim.support.wording import counted, listed

logger = logging.getLogger(__name__)

_SLICE_MESSAGES = {
    Fate.KEPT: "%s: keeps %s",
    Fate.DETACHED: "%s: moves %s out of the library, for the add-ons",
    Fate.UNREACHABLE: "%s: drops %s that no GPU would load",
    Fate.TWIN: "%s: drops %s with the same code as a cubin that stays",
    Fate.UNWANTED: "%s: drops %s because of --arch or --drop-arch",
}


def log_decisions(outputs: Sequence[Output]) -> None:
    """Log each output's size, and a few lines about each library. Do nothing if logging is off."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    # Add-ons share the build of their host wheel, which comes after them and holds the libraries.
    holders = {output.build: output for output in outputs}
    for output in outputs:
        logger.debug("built %s: %s", output.packed.path, exact(output.packed.size))
        if holders[output.build] is output:
            for built in output.build.libraries:
                _log_library(built, output)
            _log_removals(output)


def _log_removals(output: Output) -> None:
    removals = output.plan.removals
    if named := sorted(output.removed & removals.named):
        logger.debug("removed because of --remove: %s", listed(named))
    if code_files := sorted(output.removed - removals.named):
        logger.debug("removed because of --arch or --drop-arch: %s", listed(code_files))


def _log_library(built: BuiltLibrary, output: Output) -> None:
    plan = built.plan
    if plan.left_alone and plan.left_alone.cause is Cause.NO_GAIN:
        logger.debug("%s: edit undone: %s", plan.name, plan.left_alone)
        return
    if plan.left_alone:
        logger.debug("%s: left alone: %s", plan.name, plan.left_alone)
        return
    _log_slices(plan)
    if built.effort != output.plan.slimming.effort:
        logger.debug("%s: recompression undone: it made the library larger", plan.name)
    if not built.rewritten:
        logger.debug("%s: unchanged at %s", plan.name, exact(len(plan.library.data)))
        return
    _log_stripping(built, built.rewritten)
    _log_codecs(plan, built.rewritten)
    _log_sizes(plan, built.rewritten, output)


def _log_slices(plan: LibraryPlan) -> None:
    """Log one line for the slices that stay, and one for each reason why others go."""
    by_fate = defaultdict(list)
    for slice_, slice_plan in plan.slices.items():
        by_fate[slice_plan.fate].append(slice_)
    for fate, message in _SLICE_MESSAGES.items():
        if fate in by_fate:
            logger.debug(message, plan.name, count_by_target(by_fate[fate]))
    if plan.held_back:
        logger.debug(
            "%s: cannot drop %s: nvcc --concat merged that code with code that stays, "
            "and the library has no room to separate the two",
            plan.name,
            count_by_target(slice_ for slice_ in plan.slices if slice_ in plan.held_back),
        )


def _log_stripping(built: BuiltLibrary, rewritten: Rewritten) -> None:
    stripped = []
    if sections := rewritten.outcome.stripped:
        size = exact(sum(section.size for section in sections))
        stripped.append(f"{size} in the sections {listed([s.name for s in sections])}")
    if debug_size := sum(encoded.debug_removed for encoded in built.encoded.values()):
        stripped.append(f"{exact(debug_size)} of debug info in its GPU code")
    if stripped:
        logger.debug("%s: stripped %s", built.plan.name, ", and ".join(stripped))


def _log_codecs(plan: LibraryPlan, rewritten: Rewritten) -> None:
    """Log how many of the kept slices use each codec, before and after the edit."""
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for slice_ in plan.after.slices():
        before[slice_.codec] += 1
        after[rewritten.codecs.get(slice_, slice_.codec)] += 1
    if before:
        logger.debug(
            "%s: codecs of its %s: %s -> %s",
            plan.name,
            counted(before.total(), "remaining slice"),
            spell_counts(before),
            spell_counts(after),
        )


def _log_sizes(plan: LibraryPlan, rewritten: Rewritten, output: Output) -> None:
    """Log a library's size before and after the edit, and in a wheel also its zipped size."""
    sizes = f"{len(plan.library.data):,} -> {len(rewritten.content.data):,} bytes"
    name = output.plan.copies(plan)[0]
    if name in output.packed.stored_sizes:
        before = output.source.files[name].stored_size
        sizes += f", zipped {before:,} -> {output.packed.stored_sizes[name]:,} bytes"
    logger.debug("%s: size %s", plan.name, sizes)
