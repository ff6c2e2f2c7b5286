"""Run wheelslim and `auditwheel repair --strip` side by side on six real wheels."""

import argparse
import importlib.util
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from chart import write_chart
from corpus import fetch
from measure import MIB, measure, print_table

NAMES = ("openimpala", "bitsandbytes", "xgboost", "cupy12", "torchvision", "nvjpeg12")
PEER = "auditwheel --strip"
RUNS = {
    PEER: ["auditwheel", "repair", "--strip", "--exclude", "*", "--plat", "manylinux_2_39_x86_64"],
    "fast": ["wheelslim", "repair", "--effort", "fast"],
    "default": ["wheelslim", "repair"],
    "--min-driver 550": ["wheelslim", "repair", "--min-driver", "550"],
}


class Result(NamedTuple):
    size: float
    installed: float
    seconds: float = 0
    peak: float = 0


def sizes(wheel: Path) -> tuple[float, float]:
    with zipfile.ZipFile(wheel) as archive:
        return wheel.stat().st_size / MIB, sum(row.file_size for row in archive.infolist()) / MIB


def run(command: list[str], wheel: Path) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = measure(*command, "-w", folder, wheel)
        return Result(*sizes(next(Path(folder).glob("*.whl"))), seconds, peak / MIB)


def compare_split(repair_seconds: float) -> None:
    seconds = run(["wheelslim", "split"], fetch("cupy12")).seconds
    print(f"\nSplitting cupy12: {seconds:.1f} s, {seconds / repair_seconds:.2f} times one repair")


def compare_kernels() -> None:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(fetch("xgboost")) as archive:
        library = archive.extract("xgboost/lib/libxgboost.so", folder)
        commands = [["wheelslim", "show", "--kernels"]]
        commands += [["cubloaty"]] if importlib.util.find_spec("cubloaty") else []
        for command in commands:
            best = min(measure(*command, library).seconds for _ in range(3))
            print(f"{' '.join(command)} on xgboost's library: {best:.2f} s, best of three")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max", action="store_true", help="also run --effort max, which is slow")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="write the README's chart")
    arguments = parser.parse_args()
    runs = RUNS | ({"max": ["wheelslim", "repair", "--effort", "max"]} if arguments.max else {})
    results = {}
    for name in NAMES:
        wheel = fetch(name)
        results[name] = {"shipped": Result(*sizes(wheel))}
        results[name] |= {label: run(command, wheel) for label, command in runs.items()}

    for title, field, columns in (
        ("wheel, MiB", "size", ["shipped", *runs]),
        ("installed, MiB", "installed", ["shipped", *runs]),
        ("seconds", "seconds", list(runs)),
        ("peak memory, MiB", "peak", list(runs)),
    ):
        rows: list[list[object]] = [
            [name, *(f"{getattr(own[column], field):.1f}" for column in columns)]
            for name, own in results.items()
        ]
        if field == "seconds":
            totals = [sum(own[column].seconds for own in results.values()) for column in columns]
            rows.append(["total", *(f"{total:.1f}" for total in totals)])
            rows.append(["against auditwheel", *(f"{total / totals[0]:.2f}" for total in totals)])
        print_table([title, *columns], rows)
    compare_split(results["cupy12"]["default"].seconds)
    compare_kernels()
    if arguments.chart:
        bars = ("shipped", PEER, "default", "--min-driver 550")
        write_chart(
            arguments.chart, {n: {b: own[b].size for b in bars} for n, own in results.items()}
        )


if __name__ == "__main__":
    main()
