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
from wheelslim.formats.detect import open_host
from wheelslim.formats.joiner.parts import separate
from wheelslim.formats.joiner.writer import Joiner, Release
from wheelslim.formats.lief_model import read_model
from wheelslim.support.spans import stream, total_size, write_file

SONAME, RUNS = "libjoiner.so", 21
# What was copied is the anonymous memory that loading adds.
CHILD = """
import ctypes, json, sys, time
def state():
    copied = next(line for line in open("/proc/self/smaps_rollup") if "Anonymous" in line)
    return 1024 * int(copied.split()[1]), len(open("/proc/self/maps").readlines())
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
    command = [sys.executable, "-c", CHILD, folder / SONAME]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(RUNS)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def main(library: Path, folder: Path) -> None:
    host = open_host(library, read_model)
    targets = sorted({wrapper.target for wrapper in host.wrappers} - {None})
    spans = [scan.parse(host.data.part(target)).span for target in targets]
    started = time.perf_counter()
    separated = [separate(f"code_{number}", [span]) for number, span in enumerate(spans)]
    placed = [(each, list(map(place_of, each.container.slices))) for each in separated]
    middle = time.perf_counter()
    cures = {place: "Install it again." for _, places in placed for place in places if place}
    release = Release(folder.name, "addon_", cures, (), "No pack is here.", "Python is not here.")
    files = Joiner(host, library.name, placed, release)
    joiner = files.write(SONAME)
    print(f"separate: {middle - started:.2f} s; write: {time.perf_counter() - middle:.2f} s")
    written = [joiner, *(p.pieces + p.stand_in for p in files.packs.values())]
    ratio = sum(map(total_size, written)) / total_size(spans)
    print(f"{len(spans)} fatbins, {total_size(spans) / MIB:.1f} MiB; files: {ratio:.3f} times")

    write_file(folder / SONAME, stream(joiner))
    rows = []
    for places in (list(files.packs), ["sm80", "sm90"], ["sm90", "sm120"], ["sm90"], []):
        for place, pack in files.packs.items():
            for path, pieces in ((pack.path, pack.pieces), (pack.stand_in_path, pack.stand_in)):
                if not (folder / path).exists():
                    (folder / path).parent.mkdir(exist_ok=True)
                    write_file(folder / path, stream(pieces))
            if place not in places:
                (folder / pack.path).unlink()
        seconds, copied, mappings = load(folder)
        size = sum(
            total_size(files.packs[place].pieces) for place in places if place in files.packs
        )
        figures = f"{size / MIB:.1f}", f"{seconds * 1000:.1f}", f"{copied / MIB:.1f}", mappings
        rows.append([", ".join(places) or "none", *figures])
    print_table(["packs", "MiB", "ms", "MiB copied", "mappings"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
