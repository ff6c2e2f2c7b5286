"""Meet a size limit at the least cost, or say which options would."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from wheelslim.core.concessions import CONCESSIONS
from wheelslim.core.coverage import Harm
from wheelslim.core.harms import describe_harms, harms
from wheelslim.core.options import EFFORTS, Options
from wheelslim.core.pack import Packed, Packer
from wheelslim.core.sacrifice import candidates
from wheelslim.core.survey import Survey, survey
from wheelslim.errors import Remedy, SizeError
from wheelslim.support.sizes import exact
from wheelslim.wheel.identity import Identity

# The least that --effort max could leave of a library. Set well below anything measured.
_FLOOR_WITH_ZSTD, _FLOOR_WITHOUT = 0.65, 0.85
# A prediction this far over the limit is still worth a real build.
_PREDICTION_SLACK = 1.04


def fit(packer: Packer, options: Options, identity: Identity | None = None) -> Packed:
    if options.max_size is None:
        return packer.pack(options, identity)
    return _Budget(packer, options.max_size, identity).fit(options)


class _Budget:
    def __init__(self, packer: Packer, limit: int, identity: Identity | None) -> None:
        self.packer, self.limit, self.identity = packer, limit, identity
        self._survey: Survey | None = None

    def fit(self, options: Options) -> Packed:
        lossless = self._at_rising_effort(options)
        if lossless.size <= self.limit:
            return lossless
        # Whatever is given up, --effort fast would give up more than is needed.
        options = replace(options, effort="default") if options.effort == "fast" else options
        if options.require and (packed := next(self._sacrifices(options, rise=True), None)):
            return packed
        name = f"{self.identity.file_name}: " if self.identity else ""
        tried = lossless.plan.options.effort == "max"
        error = SizeError(
            f"{name}the lossless steps leave {exact(lossless.size)}, "
            f"over the limit of {exact(self.limit)}"
            + ("" if tried else ", and --effort max cannot close that gap")
        )
        error.remedies = tuple(self._remedies(options))
        error.hint = self._hint(options, bool(error.remedies))
        raise error

    def _hint(self, options: Options, has_remedies: bool) -> str | None:
        if self.limit < 1024:
            return f"A size without a unit is in bytes. Did you mean {self.limit}MiB?"
        if self.identity:
            return (
                "--variant LABEL=LIST sets smaller groups. --require LIST names the GPUs "
                "of a group to keep, and lets wheelslim give up the others."
            )
        if not has_remedies:
            return "No option makes it fit. Try wheelslim split, or wheelslim show to see why."
        if not options.require:
            return "--require LIST names the GPUs to keep, and lets wheelslim choose."
        return None

    def _at_rising_effort(self, options: Options) -> Packed:
        packed = self.packer.pack(options, self.identity)
        for effort in EFFORTS[EFFORTS.index(options.effort) + 1 :]:
            if packed.size <= self.limit or (effort == "max" and _floor(packed) > self.limit):
                break
            packed = self.packer.pack(replace(options, effort=effort), self.identity)
        return packed

    def _sacrifices(self, options: Options, rise: bool) -> Iterator[Packed]:
        """Real wheels that fit, from the least harm to the most."""
        baseline = self.packer.pack(options, self.identity)
        inventory, workers = self.packer.inventory, self.packer.workspace.workers
        measured = self._survey = self._survey or survey(inventory, workers, options.encoding)
        scale = baseline.size / measured.predict(baseline.plan)
        reach = _floor(baseline) / baseline.size if rise and options.effort != "max" else 1
        found = [each for each in candidates(inventory, measured, options) if each.targets]
        for each in found:
            if each.size * scale * reach <= self.limit * _PREDICTION_SLACK or each is found[-1]:
                reduced = replace(options, given_up=each.targets)
                packed = (
                    self._at_rising_effort(reduced)
                    if rise
                    else self.packer.pack(reduced, self.identity)
                )
                if packed.size <= self.limit:
                    yield packed

    def _remedies(self, options: Options) -> Iterator[Remedy]:
        """Each is built for real, so its size is exact."""
        ways: list[tuple[tuple[str, ...], tuple[str, ...], Options]] = [((), (), options)]
        current = self.packer.pack(options, self.identity).size
        for flags, cost, change in CONCESSIONS:
            if self.packer.pack(change(options), self.identity).size < current * 0.995:
                ways += [((*f, *flags), (*c, cost), change(o)) for f, c, o in ways]
        fitting: list[set[str]] = []
        for flags, costs, changed in ways:
            if any(enough <= set(flags) for enough in fitting):
                continue
            # With --require, the plain search has failed already. Without it the remedy is
            # --drop-arch, which would regroup a split's GPUs and reach into its other variants.
            may_give_up = bool(flags) if options.require else not self.identity
            packed = self.packer.pack(changed, self.identity)
            if packed.size <= self.limit:
                fitting.append(set(flags))
                yield Remedy(flags, packed.size, costs)
            elif may_give_up and "--strip" not in flags:
                for reduced in self._sacrifices(changed, rise=False):
                    worse = describe_harms(reduced.plan)
                    yield Remedy((*flags, *_drop_flags(reduced)), reduced.size, (*costs, *worse))
                    break


def _drop_flags(packed: Packed) -> tuple[str, ...]:
    options = packed.plan.options
    if options.require:
        return ()  # the same search runs again
    targets = [*(entry.text for entry in options.drop_arch), *map(str, sorted(options.given_up))]
    loses = Harm.LOST in harms(packed.plan).values()
    return "--drop-arch", ",".join(targets), *["--allow-gpu-loss"] * loses


def _floor(packed: Packed) -> int:
    """A size that --effort max will not get below, so that it is not tried in vain."""
    total = 0.0
    for each in packed.rewritten:
        zstd = each.options.allows_zstd or any(
            p.container.zstd_is_free(s) for p, kept in each.after.kept.items() for s in kept
        )
        sizes = (len(packed.members[name].data) for name in each.names)
        total += sum(sizes) * (_FLOOR_WITH_ZSTD if zstd else _FLOOR_WITHOUT)
    return int(total)
