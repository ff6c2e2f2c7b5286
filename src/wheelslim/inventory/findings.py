"""Log what was found in an input, a line or two for each library, for use in bug reports."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable

from wheelslim.formats.containers import Slice
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import describe
from wheelslim.support.wording import counted, listed

logger = logging.getLogger(__name__)

_MOST_LABELS = 40


def log_findings(inventory: Inventory) -> None:
    """Log the GPU code and strippable sections of each library. Do nothing if logging is off."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    logger.debug(
        "%s has %s, including %s",
        inventory.source.path,
        counted(len(inventory.source.files), "member"),
        counted(len(inventory.libraries), "distinct library", "distinct libraries"),
    )
    for library in inventory.libraries:
        _log_library(library)
    for name, reason in inventory.left_alone.items():
        logger.debug("%s: left alone: %s", name, reason)
    if inventory.loose_code:
        logger.debug("found outside libraries: %s", describe(inventory.loose_code))


def _log_library(library: Library) -> None:
    name = library.name
    if len(library.names) > 1:
        logger.debug("%s: has identical copies: %s", name, listed(library.names[1:]))
    if library.fault:
        logger.debug("%s: is malformed: %s", name, library.fault)
        return
    found = []
    if library.containers:
        containers = counted(len(library.containers), "fatbin or bundle", "fatbins or bundles")
        movable = sum(1 for located in library.containers if located.movable)
        slices = count_by_target(slice_ for _, slice_ in library.slices())
        found.append(f"{containers} ({movable:,} movable) with {slices}")
    if library.unmanaged:
        found.append(describe(library.unmanaged))
    if sections := library.strippable("all"):
        found.append(counted(len(sections), "debug or symbol section"))
    logger.debug("%s: found %s", name, "; ".join(found) or "no GPU code and nothing to strip")


def count_by_target(slices: Iterable[Slice]) -> str:
    """Return a summary of slices for the log, such as "3 slices (2 sm_80, 1 compute_90)"."""
    counts: Counter[str] = Counter()
    for slice_ in slices:
        label = f"{slice_.label} [{slice_.opaque}]" if slice_.opaque else slice_.label
        counts[label] += 1
    return f"{counted(counts.total(), 'slice')} ({spell_counts(counts)})"


def spell_counts(counts: Counter[str]) -> str:
    """Return the entries of a counter as text, such as "2 lz4, 1 zstd"."""
    return listed([f"{count:,} {label}" for label, count in counts.items()], _MOST_LABELS)
