"""Time wheelslim on one core and on many, beside an earlier release and auditwheel.

The wheels are CuPy's and cuSOLVER's. With --stack they are packed from installed packages, which
suits a machine that cannot download, and those packages are also slimmed in place, in a copy.
"""

import argparse
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import Distribution, distributions
from pathlib import Path

from compare import PEER, RELEASED, RUNS, Result, compile_checkout, quickest, run
from corpus import fetch
from measure import MIB, measure, print_table

WHEEL_PROJECTS = ("cupy-cuda13x", "nvidia-cusolver")
STACK_PREFIXES = ("torch", "nvidia", "cupy")
LEFT_OUT_OF_WHEELS = ("INSTALLER", "REQUESTED", "direct_url.json")


def project_name(package: Distribution) -> str:
    return package.name.lower().replace("_", "-")


def installed_files(package: Distribution) -> Iterator[tuple[str, Path]]:
    """Yield the name and the path of each file that the package's wheel put in its folder."""
    for file in package.files or ():
        if file.parts[0] != ".." and file.suffix != ".pyc" and file.name not in LEFT_OUT_OF_WHEELS:
            yield file.as_posix(), Path(file.locate())


def pack_wheel(package: Distribution, folder: Path) -> Path:
    """Zip an installed package into a wheel, and return that."""
    lines = package.read_text("WHEEL").splitlines()
    tag = next(line.removeprefix("Tag: ") for line in lines if line.startswith("Tag: "))
    path = folder / f"{project_name(package).replace('-', '_')}-{package.version}-{tag}.whl"
    files = dict(installed_files(package))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in files.items():
            if name.endswith(".dist-info/RECORD"):
                rows = [row for row in file.read_text().splitlines() if row.split(",")[0] in files]
                archive.writestr(name, "\n".join(rows) + "\n")
            else:
                archive.write(file, name)
    return path


def compare_wheel(wheel: Path, arguments: argparse.Namespace) -> None:
    """Print the time of a default repair for each number of cores."""
    runs: dict[str, Callable[[], Result]] = {PEER: partial(run, RUNS[PEER], wheel)}
    for count in arguments.cores:
        runs[f"wheelslim {count}"] = partial(run, RUNS["default"], wheel, cores=count)
        if arguments.released:
            runs[f"{RELEASED} {count}"] = partial(
                run, RUNS["default"], wheel, cores=count, python=arguments.released
            )
    best = quickest(arguments.rounds, runs)
    peer = best[PEER].seconds
    rows: list[list[object]] = [
        [label, f"{result.seconds:.1f}", f"{result.seconds / peer:.2f}", f"{result.peak:.0f}"]
        for label, result in best.items()
    ]
    title = f"{wheel.name.split('-')[0]}, {wheel.stat().st_size / MIB:.0f} MiB, by cores"
    print_table([title, "seconds", "against auditwheel", "peak memory, MiB"], rows)


def slim_stack(packages: list[Distribution], python: Path | None) -> list[object]:
    """Slim a copy of the packages for an H100. Return the sizes, the time and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        for package in packages:
            for name, file in installed_files(package):
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, Path(folder, name))
        os.sync()  # or the copy would be written out during the run
        before = folder_size(Path(folder))
        command = ["wheelslim", "repair", "--in-place", "--arch", "H100", folder]
        seconds, peak = measure(*command, python=python)
        after = folder_size(Path(folder))
    return [before // MIB, after // MIB, f"{seconds:.1f}", peak // MIB]


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def compare_stack(packages: list[Distribution], released: Path | None) -> None:
    """Print what slimming PyTorch, NVIDIA's libraries and CuPy in place takes on all cores."""
    stack = [
        package for package in packages if project_name(package).partition("-")[0] in STACK_PREFIXES
    ]
    rows = [["wheelslim", *slim_stack(stack, None)]]
    if released:
        rows.append([RELEASED, *slim_stack(stack, released)])
    print_table(["--in-place --arch H100", "MiB before", "after", "seconds", "peak, MiB"], rows)


def main() -> None:
    available = len(os.sched_getaffinity(0))
    usual_counts = [count for count in (1, 2, 4) if count < available]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", type=Path, metavar="SITE_PACKAGES", help="installed packages")
    parser.add_argument("--released", type=Path, metavar="PYTHON", help="one that has a release")
    parser.add_argument("--cores", type=int, nargs="+", default=[*usual_counts, available])
    parser.add_argument("--rounds", type=int, default=3, help="a time is the best of so many")
    arguments = parser.parse_args()
    compile_checkout()
    if not arguments.stack:
        for name in ("cupy13", "cusolver"):
            compare_wheel(fetch(name), arguments)
        return
    packages = list(distributions(path=[str(arguments.stack)]))
    by_name = {project_name(package): package for package in packages}
    for name in WHEEL_PROJECTS:
        with tempfile.TemporaryDirectory() as folder:
            compare_wheel(pack_wheel(by_name[name], Path(folder)), arguments)
    compare_stack(packages, arguments.released)


if __name__ == "__main__":
    main()
