"""Measure a joiner: python benchmarks/joining.py LIBRARY, for a library that `repair` has written.

The time is that of loading the joiner and its packs in a new process, from the page cache.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import MIB, print_table

from wheelslim.formats import scan
from wheelslim.formats.detect import open_binary
from wheelslim.formats.joiner.parts import separate
from wheelslim.formats.joiner.writer import Joiner, ReleaseFacts
from wheelslim.formats.lief_model import read_model
from wheelslim.support.spans import stream, total_size, write_file

SONAME, RUNS = "libdevice.so", 21
# What was copied is the anonymous memory that loading adds.
CHILD = """
import ctypes, json, sys, time
def state():
    copied = next(line for line in open("/proc/self/smaps_rollup") if "Anonymous" in line)
    return 1024 * int(copied.split()[1]), len(open("/proc/self/maps").readlines())
sys.path.append(sys.argv[2])
before = state()
started = time.perf_counter()
ctypes.CDLL(sys.argv[1])
seconds, after = time.perf_counter() - started, state()
print(json.dumps([seconds, after[0] - before[0], after[1] - before[1]]))
"""


def place_of(slice_):
    if slice_.opaque:
        return None
    return "ptx" if slice_.is_ptx else f"sm{slice_.target.number // 10 * 10}"


def load(folder: Path) -> list[float]:
    command = [sys.executable, "-c", CHILD, folder / SONAME, folder.parent / "elsewhere"]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(RUNS)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def measure(packs, folder: Path, beside: list[str], elsewhere: list[str]) -> list:
    """Install the packs of these places, and return the figures for loading their joiner."""
    other = folder.parent / "elsewhere" / folder.name
    size = 0
    for place, pack in packs.items():
        wanted = {
            folder / pack.stand_in_path: pack.stand_in,
            folder / pack.path: pack.pieces if place in beside else None,
            other / pack.path: pack.pieces if place in elsewhere else None,
        }
        for path, pieces in wanted.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if pieces is None:
                path.unlink(missing_ok=True)
            elif not path.exists():
                write_file(path, stream(pieces))
        if place in beside or place in elsewhere:
            size += total_size(pack.pieces)
    seconds, copied, mappings = load(folder)
    figures = f"{size / MIB:.1f}", f"{seconds * 1000:.1f}", f"{copied / MIB:.1f}", mappings
    return [", ".join(beside) or "none", ", ".join(elsewhere) or "none", *figures]


def main(library: Path, folder: Path) -> None:
    host = open_binary(library, read_model)
    targets = sorted({wrapper.target for wrapper in host.wrappers} - {None})
    spans = [scan.parse(host.data.part(target)).span for target in targets]
    started = time.perf_counter()
    separated = [separate(f"code_{number}", [span]) for number, span in enumerate(spans)]
    placed = [(each, list(map(place_of, each.container.slices))) for each in separated]
    middle = time.perf_counter()
    cures = {place: "Install it again." for _, places in placed for place in places if place}
    release = ReleaseFacts(
        folder.name, "addon_", cures, (), "No pack is here.", "Python is not here."
    )
    files = Joiner(host, library.name, placed, release)
    joiner = files.write(SONAME)
    print(f"separate: {middle - started:.2f} s; write: {time.perf_counter() - middle:.2f} s")
    written = [joiner, *(p.pieces + p.stand_in for p in files.packs.values())]
    ratio = sum(map(total_size, written)) / total_size(spans)
    print(f"{len(spans)} fatbins, {total_size(spans) / MIB:.1f} MiB; files: {ratio:.3f} times")

    folder.mkdir()
    write_file(folder / SONAME, stream(joiner))
    rows = []
    every = list(files.packs)
    for places in (every, ["sm80", "sm90"], ["sm90", "sm120"], ["sm90"], []):
        rows.append(measure(files.packs, folder, beside=places, elsewhere=[]))
    for beside, elsewhere in (([], every), ([], ["sm90"]), (["sm90"], every)):
        elsewhere = [place for place in elsewhere if place not in beside]
        rows.append(measure(files.packs, folder, beside, elsewhere))
    print_table(
        ["beside the host", "in another folder", "MiB", "ms", "MiB copied", "mappings"], rows
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch, "demo.device"))
