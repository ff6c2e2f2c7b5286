"""Who can run an input, as text: a table for one package, and names for an environment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from wheelslim.cli.render.layout import gpu_runs, gpu_table, more_rows, status, wrapped
from wheelslim.gpus.targets import KNOWN_GPUS
from wheelslim.reports.base import GpuStanding
from wheelslim.reports.phrases import describe_shortfall, kernel_examples, share_of_code
from wheelslim.reports.verdicts import PackageVerdicts, Shortfall, Verdict
from wheelslim.support.wording import counted, listed

Packages = Sequence[PackageVerdicts]
_NOTES, _NAMES = 3, 3
_COMMON = frozenset(gpu.id for gpu in KNOWN_GPUS if gpu.chip.is_common)
DRIVER_SCOPE = (
    "Driver figures cover device code, a CUDA runtime that is linked, and imported driver "
    "functions. They leave out what is looked up while running."
)


def is_environment(packages: Packages) -> bool:
    """Whether the verdicts are on installed packages."""
    return any(package.name for package in packages)


def short_name(row: Verdict | GpuStanding) -> str:
    """As in "H100"."""
    return "newer GPUs" if row.gpu == "future" else row.names.split(", ")[0] or row.gpu


def verdicts_on(gpu: str, packages: Packages) -> dict[str, Verdict]:
    """By package, the verdict on one GPU. Packages with one name go by their versions too."""
    names = [package.name for package in packages]
    return {
        f"{p.name} {p.version}" if names.count(p.name) > 1 else p.name or "": verdict
        for p in packages
        for verdict in p.gpus
        if verdict.gpu == gpu
    }


def package_summary(gpu: str, packages: Packages, most: int) -> str:
    """As in "cannot run faiss; the other 11 run, torchao by JIT"."""
    verdicts = verdicts_on(gpu, packages)

    def named(test: Callable[[Verdict], bool]) -> list[str]:
        return [name for name, verdict in verdicts.items() if test(verdict)]

    blocked, partial = (
        named(lambda v: v.status == "cannot-run"),
        named(lambda v: v.status == "partial"),
    )
    parts = [f"cannot run {listed(blocked, most)}"] * bool(blocked)
    parts += [f"runs only part of {listed(partial, most)}"] * bool(partial)
    if unsure := named(lambda v: v.status == "unknown" and v.decides):
        parts.append(f"may not run {listed(unsure, most)}")
    running = named(lambda v: v.runs)
    if len(running) == 1 and verdicts[running[0]].status == "jit":
        how = "by JIT" if verdicts[running[0]].is_mostly_jit else "partly by JIT"
        return "; ".join([*parts, f"runs {running[0]} {how}"])
    if running:
        if parts and running[1:]:
            parts.append(f"runs the other {len(running):,}")
        else:
            parts.append(f"runs all {len(running):,}" if running[1:] else f"runs {running[0]}")
    if by_jit := named(lambda v: v.runs and v.is_mostly_jit):
        parts.append(f"by JIT: {listed(by_jit, most)}")
    if partly := named(lambda v: v.status == "jit" and not v.is_mostly_jit):
        parts.append(f"partly by JIT: {listed(partly, most)}")
    return "; ".join(parts) or "unknown"


def environment_lines(
    gpus: Sequence[GpuStanding], packages: Packages, verbose: bool, losses: Sequence[str] = ()
) -> Iterator[str]:
    """For each run of GPUs that fare alike, the packages that stand in their way."""
    most = len(packages) if verbose else _NAMES
    gpus = [row for row in gpus if verbose or row.gpu != "future"]
    judged = [p for p in packages if any(verdict.decides for verdict in p.gpus)]
    yield f"Who can run its {counted(len(judged or packages), 'package')} with GPU code"

    def summary(row: GpuStanding) -> tuple[str]:
        if verbose or row.gpu in _COMMON:
            return (package_summary(row.gpu, packages, len(packages)),)
        blocked = sum(v.status == "cannot-run" for v in verdicts_on(row.gpu, packages).values())
        if blocked > max(_NAMES, len(packages) / 2):
            return (f"cannot run {'most' if blocked < len(judged) else 'any'} of them",)
        return (package_summary(row.gpu, packages, _NAMES),)

    for ids, names, text in gpu_runs(gpus, summary, not verbose):
        yield from wrapped(
            f"{names} ({ids}): {text}" if names else f"{ids}: {text}", hanging="    "
        )
    drivers = defaultdict(list)
    for row in gpus:
        verdicts = verdicts_on(row.gpu, packages).values()
        runs_some = row.gpu in _COMMON and any(verdict.runs for verdict in verdicts)
        if row.standing.driver and (runs_some or row.standing.status != "cannot-run"):
            drivers[row.standing.driver].append(short_name(row))
    if needs := [
        f"{driver} for {listed(names, most)}" for driver, names in sorted(drivers.items())
    ]:
        yield from wrapped(f"Oldest driver: {'; '.join(needs)}")
    if others := [str(package.name) for package in packages if package not in judged]:
        yield from wrapped(f"Not judged, with no kernels in fatbins: {listed(others, most)}")
    yield from install_lines(packages, verbose)
    yield from losses
    for package in packages if verbose else ():
        if notes := list(note_lines(package.gpus, verbose)):
            yield from wrapped(f"{package.name} {package.version or ''}", "")
            yield from notes


def install_lines(packages: Packages, verbose: bool) -> Iterator[str]:
    """The commands that bring the missing code of split packages."""
    commands = defaultdict(list)
    for verdict in (verdict for package in packages for verdict in package.gpus):
        if verdict.install:
            commands[verdict.install].append(short_name(verdict))
    for command, gpus in commands.items():
        yield from wrapped(f"For {listed(gpus, len(gpus) if verbose else 2)}: {command}")


def table_lines(gpus: Sequence[GpuStanding], verbose: bool) -> list[str]:
    """The verdict and the driver for each GPU of one package."""

    def cells(row: GpuStanding) -> tuple[str, str]:
        return status(row.standing), f"driver {row.standing.driver}" if row.standing.driver else ""

    return gpu_table(list(gpu_runs(gpus, cells, not verbose)))


def note_lines(verdicts: Sequence[Verdict], verbose: bool) -> Iterator[str]:
    """What stands behind the verdicts on one package: gaps, specialties, stubs and host needs."""
    gaps: dict[tuple[str, str], list[str]] = defaultdict(list)
    specialties: dict[Shortfall, list[str]] = defaultdict(list)
    stubs: dict[str, list[str]] = defaultdict(list)
    for verdict in verdicts:
        for gap in verdict.gaps:
            if verdict.status == "partial" or gap.cause in ("traps", "not_linked"):
                gaps[share_of_code(gap.share), describe_shortfall(gap)].append(short_name(verdict))
        for specialty in verdict.specialties if verdict.runs else ():
            specialties[specialty].append(short_name(verdict))
        for name in verdict.stubs if verdict.status != "cannot-run" else ():
            stubs[name].append(short_name(verdict))
    for (share, text), gpus in list(gaps.items())[: None if verbose else _NOTES]:
        names = listed(gpus, len(gpus) if verbose else 3)
        yield from wrapped(f"Gap on {names} ({share}): {text}")
    yield from more_rows(0 if verbose else len(gaps) - _NOTES)
    if verbose:
        for specialty, gpus in specialties.items():
            lack = f"without {share_of_code(specialty.share)}; {describe_shortfall(specialty)}"
            yield from wrapped(f"Runs on {', '.join(gpus)} {lack}")
    elif specialties:
        yield from wrapped(_specialties(list(specialties), _specialty_share(verdicts)))
    if stubs:
        gpus = list(dict.fromkeys(gpu for found in stubs.values() for gpu in found))
        names = kernel_examples(list(stubs), 20 if verbose else 1)
        yield from wrapped(
            f"On {listed(gpus, 3)}, some kernels only trap or return, such as {names}"
        )
    for driver, reason in {(v.driver, v.driver_reason): None for v in verdicts if v.driver_reason}:
        yield from wrapped(f"Driver {driver} is needed because {reason}")


def _specialty_share(verdicts: Sequence[Verdict]) -> str:
    """Say how much of the code is specialties for the GPUs that run the package without them."""
    lacking = [verdict for verdict in verdicts if verdict.runs and verdict.specialties]
    shares = sorted(sum(each.share for each in verdict.specialties) for verdict in lacking)
    least, most = share_of_code(shares[0]), share_of_code(shares[-1])
    return most if least == most else f"up to {most}"


def _specialties(found: Sequence[Shortfall], share: str) -> str:
    """One sentence, whichever GPUs lack them. Whole libraries come first."""
    merged: dict[str, Shortfall] = {}
    for one in sorted(found, key=lambda specialty: not specialty.is_whole_library):
        first = merged.get(one.member, one)
        targets = tuple(dict.fromkeys((*first.targets, *one.targets)))
        merged[one.member] = replace(first, cause="not_built", targets=targets, kernels=())
    named = listed(list(map(describe_shortfall, merged.values())), 2, "; ")
    return f"Specialties ({share}), which other GPUs run without: {named}"


def loss_lines(before: Packages, after: Packages) -> Iterator[str]:
    """The installed packages that a repair takes from each GPU, or moves to JIT."""
    found = defaultdict(list)
    for sample in (v for package in after[:1] for v in package.gpus if v.gpu != "future"):
        was, now = (verdicts_on(sample.gpu, side) for side in (before, after))
        had_code = [name for name, old in was.items() if old.runs or old.status == "partial"]
        lost = [
            name
            for name in had_code
            if name not in now
            or now[name].status == "cannot-run"
            or (not now[name].runs and (was[name].runs or now[name].gaps != was[name].gaps))
        ]
        slower = [
            name
            for name in had_code
            if name not in lost and now[name].status == "jit"
            if was[name].status == "native" or now[name].is_mostly_jit > was[name].is_mostly_jit
        ]
        for verb, names in (("Lost on", lost), ("Moved to JIT on", slower)):
            if names:
                found[verb, ", ".join(names)].append(short_name(sample))
    for (verb, names_), gpus in found.items():
        yield from wrapped(f"{verb} {', '.join(gpus)}: {names_}", hanging="    ")
