"""Measure wheelslim on real wheels, and `auditwheel repair --strip` beside it."""

import argparse
import compileall
import importlib.util
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from chart import write_chart
from corpus import fetch
from measure import MIB, measure, print_table

import wheelslim

NAMES = ("openimpala", "bitsandbytes", "xgboost", "cupy12", "torchvision", "nvjpeg12")
# With those, the wheels whose savings the manual lists.
OTHER_CUDA_WHEELS = (
    *("catboost", "faiss", "flash-attn-jax", "libcuml", "spconv", "vllm", "torchvision-old"),
    *("nvjpeg11", "nvjpeg12-aarch64", "nvjpeg12-windows", "lmdeploy", "cvcuda"),
)
RELEASE = ("cupy12-py311", "cupy12", "cupy12-py313", "cupy12-py314")
SPLIT = ("cupy12", "libcuml", "lmdeploy", "cvcuda", "vllm")
PEER, ZSTD, RELEASED = "auditwheel --strip", "--min-driver 550", "released"
RUNS = {
    PEER: ["auditwheel", "repair", "--strip", "--exclude", "*", "--plat", "manylinux_2_39_x86_64"],
    "fast": ["wheelslim", "repair", "--effort", "fast"],
    "default": ["wheelslim", "repair"],
    ZSTD: ["wheelslim", "repair", "--min-driver", "550"],
    "max": ["wheelslim", "repair", "--effort", "max"],
}


class Result(NamedTuple):
    size: float
    installed: float
    seconds: float = 0
    peak: float = 0


def sizes(wheel: Path) -> tuple[float, float]:
    with zipfile.ZipFile(wheel) as archive:
        return wheel.stat().st_size / MIB, sum(row.file_size for row in archive.infolist()) / MIB


def run(command: list[str], *wheels: Path, cores: int = 0, python: Path | None = None) -> Result:
    """Run a command once. The sizes are those of all that it writes."""
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = measure(*command, "-w", folder, *wheels, cores=cores, python=python)
        size, installed = map(sum, zip(*map(sizes, Path(folder).glob("*.whl")), strict=True))
        return Result(size, installed, seconds, peak / MIB)


@cache
def result_of(label: str, name: str) -> Result:
    """One of `RUNS` on one wheel, which sections share."""
    return run(RUNS[label], fetch(name))


def quickest(rounds: int, runs: dict[str, Callable[[], Result]]) -> dict[str, Result]:
    """The best of each run. They take turns, so that a slow minute of the machine hits all."""
    results = [{label: own() for label, own in runs.items()} for _ in range(rounds)]
    return {
        label: min((own[label] for own in results), key=lambda result: result.seconds)
        for label in runs
    }


def runs_of(labels: Iterable[str], *names: str) -> dict[str, Callable[[], Result]]:
    return {label: partial(run, RUNS[label], *map(fetch, names)) for label in labels}


def compare_sizes(arguments: argparse.Namespace) -> None:
    """What the default saves on each CUDA wheel."""
    rows: list[list[object]] = []
    savings = []
    for name in (*NAMES, *OTHER_CUDA_WHEELS):
        shipped, left = sizes(fetch(name))[0], result_of("default", name).size
        savings.append(1 - left / shipped)
        rows.append([name, f"{shipped:.1f}", f"{left:.1f}", f"{savings[-1]:.0%}"])
    print_table(["wheel, MiB", "shipped", "default", "saved"], rows)
    print(f"\nThe savings range from {min(savings):.0%} to {max(savings):.0%}.")


def compare_times(arguments: argparse.Namespace) -> None:
    """Sizes, times and memory of six wheels, beside auditwheel."""
    labels = [PEER, "default"] if arguments.default_only else [PEER, "fast", "default", ZSTD]
    slow = ["max"] * arguments.max
    results = {}
    for name in NAMES:
        runs = runs_of(labels, name)
        if arguments.released:
            runs[RELEASED] = partial(run, RUNS["default"], fetch(name), python=arguments.released)
        results[name] = {"shipped": Result(*sizes(fetch(name)))}
        results[name] |= quickest(arguments.rounds, runs)
        results[name] |= quickest(1, runs_of(slow, name))
    labels += slow
    if arguments.released:
        labels.append(RELEASED)
    for title, field, columns in (
        ("wheel, MiB", "size", ["shipped", *labels]),
        ("installed, MiB", "installed", ["shipped", *labels]),
        ("seconds", "seconds", labels),
        ("peak memory, MiB", "peak", labels),
    ):
        rows: list[list[object]] = [
            [name, *(f"{getattr(own[column], field):.1f}" for column in columns)]
            for name, own in results.items()
        ]
        if field == "seconds":
            totals = [sum(own[column].seconds for own in results.values()) for column in columns]
            rows.append(["total", *(f"{total:.1f}" for total in totals)])
            rows.append(["against auditwheel", *(f"{total / totals[0]:.2f}" for total in totals)])
            if arguments.released:
                rows.append(["against released", *(f"{t / totals[-1]:.2f}" for t in totals)])
        print_table([title, *columns], rows)
    if arguments.chart:
        bars = {
            name: {"shipped": own["shipped"].size}
            | {
                label: (own.get(label) or result_of(label, name)).size
                for label in (PEER, "default", ZSTD)
            }
            for name, own in results.items()
        }
        write_chart(arguments.chart, bars)


def compare_small(arguments: argparse.Namespace) -> None:
    """A small wheel without device code, where starting up is most of the work."""
    best = quickest(5, runs_of(["default", PEER], "pyyaml"))
    own, peer = best["default"].seconds, best[PEER].seconds
    print(f"\npyyaml, best of five: {own:.2f} s, {own / peer:.2f} times auditwheel's {peer:.2f} s")


def compare_release(arguments: argparse.Namespace) -> None:
    """One command for a release's four wheels, beside auditwheel on each."""
    peers = {name: partial(run, RUNS[PEER], fetch(name)) for name in RELEASE}
    best = quickest(arguments.rounds, runs_of(["default"], *RELEASE) | peers)
    own, peer = best["default"].seconds, sum(best[name].seconds for name in RELEASE)
    print(
        f"\ncupy12 for four Pythons: {own:.1f} s, {own / peer:.2f} times auditwheel's {peer:.1f} s"
    )


def compare_cache(arguments: argparse.Namespace) -> None:
    """The same slow command twice, with one cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*RUNS["max"], "--cache-dir", folder]
        cold, warm = (run(command, fetch("xgboost")).seconds for _ in range(2))
    print(
        f"\n--effort max on xgboost: {cold:.1f} s, then {warm:.1f} s, {warm / cold:.3f} times that"
    )


def compare_split(arguments: argparse.Namespace) -> None:
    """A split into add-ons beside one repair, and what an H100 downloads beside --arch H100."""
    rows: list[list[object]] = []
    for name in SPLIT:
        wheel, repair = fetch(name), result_of("default", name)
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            options = {"naming": "addons", "default_gpus": "none", "max_size": "pypi"}
            report = wheelslim.split(wheel, wheel_dir=folder, **options)
            seconds = time.perf_counter() - started
            files = [path.stat().st_size / MIB for path in Path(folder).iterdir()]
        downloads = {install.extra: install.download / MIB for install in report.release.installs}
        narrowed = run([*RUNS["default"], "--arch", "H100"], wheel).size
        figures = (sizes(wheel)[0], repair.size, sum(files), max(files), downloads[None])
        figures += (downloads["sm90"], narrowed)
        rows.append([name, *(f"{x:.1f}" for x in figures), f"{seconds / repair.seconds:.2f}"])
    heading = ["wheel, MiB", "shipped", "repair", "all files", "largest", "host", "host + [sm90]"]
    print_table([*heading, "--arch H100", "time, in repairs"], rows)


def compare_kernels(arguments: argparse.Namespace) -> None:
    """`show --kernels` beside cubloaty."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(fetch("xgboost")) as archive:
        library = archive.extract("xgboost/lib/libxgboost.so", folder)
        commands = [["wheelslim", "show", "--kernels"]]
        commands += [["cubloaty"]] if importlib.util.find_spec("cubloaty") else []
        for command in commands:
            best = min(measure(*command, library).seconds for _ in range(3))
            print(f"{' '.join(command)} on xgboost's library: {best:.2f} s, best of three")


SECTIONS = {
    "sizes": compare_sizes,
    "times": compare_times,
    "small": compare_small,
    "release": compare_release,
    "split": compare_split,
    "kernels": compare_kernels,
    "cache": compare_cache,
}


def compile_checkout() -> None:
    """Compile wheelslim's modules, as an installer did those of the tools that it is timed with."""
    compileall.compile_dir(Path(wheelslim.__file__).parent, quiet=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"any of {', '.join(SECTIONS)} (default: all, but cache only with --max)",
    )
    parser.add_argument("--max", action="store_true", help="also run --effort max, which is slow")
    parser.add_argument("--default-only", action="store_true", help="time no other options")
    parser.add_argument("--rounds", type=int, default=3, help="a time is the best of so many")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="write the README's chart")
    parser.add_argument(
        "--released", type=Path, metavar="PYTHON", help="also time the release that this one has"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    compile_checkout()
    for name in arguments.sections or [s for s in SECTIONS if s != "cache" or arguments.max]:
        SECTIONS[name](arguments)


if __name__ == "__main__":
    main()
