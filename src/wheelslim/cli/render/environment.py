"""Text that says which of an environment's installed packages each GPU can run.

A verdict says whether one package runs on one GPU.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from wheelslim.cli.render.layout import gpu_rows, wrapped
from wheelslim.cli.render.verdicts import note_lines, short_name
from wheelslim.gpus.targets import KNOWN_GPUS
from wheelslim.reports.base import GpuStanding
from wheelslim.reports.verdicts import PackageVerdicts, Verdict
from wheelslim.support.wording import counted, listed

Packages = Sequence[PackageVerdicts]
_NAMES = 3  # in one list of packages or GPUs, without -v
_COMMON_GPUS = frozenset(gpu.id for gpu in KNOWN_GPUS if gpu.chip.is_common)


def is_environment(packages: Packages) -> bool:
    """Return whether the input is a folder of installed packages, not one wheel or library."""
    return any(package.name for package in packages)


def verdicts_on(gpu: str, packages: Packages) -> dict[str, Verdict]:
    """Map each package's name to how that package runs on one GPU.

    If several packages have the same name, their keys include their versions.
    """
    name_counts = Counter(package.name for package in packages)
    verdicts = {}
    for package in packages:
        key = package.name or ""
        if name_counts[package.name] > 1:
            key = f"{package.name} {package.version}"
        for verdict in package.gpus:
            if verdict.gpu == gpu:
                verdicts[key] = verdict
    return verdicts


def package_summary(gpu: str, packages: Packages, most: int) -> str:
    """Return which packages a GPU runs, as in "cannot run faiss; runs the other 11".

    Each list of packages in the phrase is cut off after `most` names.
    """
    verdicts = verdicts_on(gpu, packages)
    phrases = []

    def add_phrase(prefix: str, applies: Callable[[Verdict], bool]) -> None:
        names = [name for name, verdict in verdicts.items() if applies(verdict)]
        if names:
            phrases.append(f"{prefix} {listed(names, most)}")

    add_phrase("cannot run", lambda verdict: verdict.status == "cannot-run")
    add_phrase("runs only part of", lambda verdict: verdict.status == "partial")
    add_phrase("may not run", lambda verdict: verdict.status == "unknown" and verdict.decides)
    running = [name for name, verdict in verdicts.items() if verdict.runs]
    if len(running) == 1:
        name = running[0]
        phrases.append(f"runs {name}{_jit_suffix(verdicts[name])}")
    elif running:
        which = "the other" if phrases else "all"
        phrases.append(f"runs {which} {len(running):,}")
        add_phrase("by JIT:", lambda verdict: verdict.runs and verdict.is_mostly_jit)
        add_phrase(
            "partly by JIT:", lambda verdict: verdict.status == "jit" and not verdict.is_mostly_jit
        )
    return "; ".join(phrases) or "unknown"


def _jit_suffix(verdict: Verdict) -> str:
    if verdict.status != "jit":
        return ""
    return " by JIT" if verdict.is_mostly_jit else " partly by JIT"


def environment_lines(
    gpus: Sequence[GpuStanding], packages: Packages, verbose: bool, losses: Sequence[str] = ()
) -> Iterator[str]:
    """Yield the section that says which packages each GPU can run, and with which driver.

    `losses` are lines from `loss_lines`, to be included in the section.
    """
    most = len(packages) if verbose else _NAMES
    gpus = [row for row in gpus if verbose or row.gpu != "future"]
    judged = [package for package in packages if _is_judged(package)]
    yield f"Who can run its {counted(len(judged or packages), 'package')} with GPU code"

    def summary(row: GpuStanding) -> tuple[str]:
        if verbose or row.gpu in _COMMON_GPUS:
            return (package_summary(row.gpu, packages, len(packages)),)
        return (_brief_summary(row.gpu, packages, len(judged)),)

    for ids, names, text in gpu_rows(gpus, summary, merge=not verbose):
        label = f"{names} ({ids})" if names else ids
        yield from wrapped(f"{label}: {text}", hanging="    ")
    yield from _driver_lines(gpus, packages, most)
    others = [str(package.name) for package in packages if not _is_judged(package)]
    if others:
        yield from wrapped(
            f"Packages not judged, since they have no kernels in fatbins: {listed(others, most)}"
        )
    yield from install_lines(packages, verbose)
    yield from losses
    if verbose:
        yield from _package_note_lines(packages)


def _is_judged(package: PackageVerdicts) -> bool:
    """Return whether the package affects any GPU's overall status for the environment.

    A package is ignored if it has no kernels in fatbins while other packages have some.
    """
    return any(verdict.decides for verdict in package.gpus)


def _brief_summary(gpu: str, packages: Packages, judged_count: int) -> str:
    """Return a short phrase on which packages a GPU can run.

    If many packages fail on the GPU, the phrase names none, as in "cannot run most of them".
    """
    verdicts = verdicts_on(gpu, packages).values()
    blocked = [verdict for verdict in verdicts if verdict.status == "cannot-run"]
    if len(blocked) <= max(_NAMES, len(packages) / 2):
        return package_summary(gpu, packages, _NAMES)
    return "cannot run most of them" if len(blocked) < judged_count else "cannot run any of them"


def _driver_lines(gpus: Sequence[GpuStanding], packages: Packages, most: int) -> list[str]:
    """Return a line such as "Oldest driver: 525 for A100, H100; 570 for B200", or []."""
    gpus_by_driver = defaultdict(list)
    for row in gpus:
        runs_any = any(verdict.runs for verdict in verdicts_on(row.gpu, packages).values())
        is_relevant = row.standing.status != "cannot-run" or (runs_any and row.gpu in _COMMON_GPUS)
        if row.standing.driver and is_relevant:
            gpus_by_driver[row.standing.driver].append(short_name(row))
    needs = [
        f"{driver} for {listed(names, most)}" for driver, names in sorted(gpus_by_driver.items())
    ]
    return wrapped(f"Oldest driver: {'; '.join(needs)}") if needs else []


def _package_note_lines(packages: Packages) -> Iterator[str]:
    for package in packages:
        notes = list(note_lines(package.gpus, verbose=True))
        if notes:
            yield from wrapped(f"{package.name} {package.version or ''}", indent="")
            yield from notes


def install_lines(packages: Packages, verbose: bool) -> Iterator[str]:
    """Yield the commands that would install the missing add-ons of split packages."""
    gpus_by_command = defaultdict(list)
    for package in packages:
        for verdict in package.gpus:
            if verdict.install:
                gpus_by_command[verdict.install].append(short_name(verdict))
    for command, gpus in gpus_by_command.items():
        yield from wrapped(f"For {listed(gpus, len(gpus) if verbose else 2)}: {command}")


def loss_lines(before: Packages, after: Packages) -> Iterator[str]:
    """Yield lines on what a repair cost each GPU, such as "Lost on T4, A100: faiss".

    The lines name the packages that lost code for a GPU, and those that now need JIT.
    """
    if not after:
        return
    gpus_by_harm = defaultdict(list)
    for row in after[0].gpus:  # every package is judged on the same GPUs
        if row.gpu == "future":
            continue
        harms = _packages_by_harm(verdicts_on(row.gpu, before), verdicts_on(row.gpu, after))
        for harm, names in harms.items():
            if names:
                gpus_by_harm[harm, ", ".join(names)].append(short_name(row))
    for (harm, packages), gpus in gpus_by_harm.items():
        yield from wrapped(f"{harm} on {', '.join(gpus)}: {packages}", hanging="    ")


def _packages_by_harm(
    before: Mapping[str, Verdict], after: Mapping[str, Verdict]
) -> dict[str, list[str]]:
    """Compare how one GPU runs each package before and after a repair.

    Return two lists of package names, under the keys "Lost" and "Moved to JIT".
    """
    lost = []
    moved_to_jit = []
    for name, old in before.items():
        had_code = old.runs or old.status == "partial"
        if not had_code:
            continue
        if name not in after or _has_lost_code(old, after[name]):
            lost.append(name)
        elif _has_moved_to_jit(old, after[name]):
            moved_to_jit.append(name)
    return {"Lost": lost, "Moved to JIT": moved_to_jit}


def _has_lost_code(old: Verdict, new: Verdict) -> bool:
    if new.runs:
        return False
    return new.status == "cannot-run" or old.runs or new.gaps != old.gaps


def _has_moved_to_jit(old: Verdict, new: Verdict) -> bool:
    if new.status != "jit":
        return False
    return old.status == "native" or (new.is_mostly_jit and not old.is_mostly_jit)
