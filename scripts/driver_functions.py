"""Print src/wheelslim/gpus/functions.py, the table of driver functions, from a toolkit's header.

    python scripts/driver_functions.py CUDA/include/cudaTypedefs.h > src/wheelslim/gpus/functions.py

The header comes with the PyPI package nvidia-cuda-runtime.
"""

import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

# As in PFN_cuMemAdvise_v12020, the form that cuMemAdvise has had since CUDA 12.2.
TYPEDEF = re.compile(r"\*\s*PFN_(cu\w+?)_v(\d{4,5})(?:_ptsz|_ptds)?\)")
# Every driver that wheelslim can name has the functions of this release.
OLDEST_RELEASE = (11, 0)
# The header dates cluster launches earlier than the first driver that exported them.
CORRECTIONS = {
    "cuLaunchKernelEx": (11, 8),
    "cuOccupancyMaxActiveClusters": (11, 8),
    "cuOccupancyMaxPotentialClusterSize": (11, 8),
}
START = '''\
"""The CUDA release that added each function of NVIDIA's driver API, for releases after 11.0.

scripts/driver_functions.py writes this file from the toolkit's cudaTypedefs.h.
"""

from __future__ import annotations

_FUNCTIONS = {
'''
END = """\
}
RELEASE_BY_FUNCTION = {
    name: release for release, names in _FUNCTIONS.items() for name in names.split()
}
"""


def release_by_symbol(header):
    """Return the release of CUDA, such as (12, 2), that brought each of the driver's symbols."""
    versions = defaultdict(set)
    for function, version in TYPEDEF.findall(header):
        versions[function].add(int(version))
    releases = {}
    for function, found in versions.items():
        # A function's later forms are exported with _v2, _v3 and so on.
        for form, version in enumerate(sorted(found), start=1):
            symbol = function if form == 1 else f"{function}_v{form}"
            releases[symbol] = (version // 1000, version % 1000 // 10)
    return releases | CORRECTIONS


def module_text(releases):
    """Return the source of the module that lists these symbols."""
    symbols = defaultdict(list)
    for symbol, release in releases.items():
        if release > OLDEST_RELEASE:
            symbols[release].append(symbol)
    text = START
    for release in sorted(symbols):
        names = textwrap.fill(" ".join(sorted(symbols[release])), width=92)
        text += f'    {release}: """\n{textwrap.indent(names, " " * 8)}\n    """,\n'
    return text + END


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    releases = release_by_symbol(Path(sys.argv[1]).read_text(encoding="utf-8"))
    if "cuInit" not in releases:
        sys.exit(f"{sys.argv[1]} declares no driver functions. Name the toolkit's cudaTypedefs.h.")
    sys.stdout.write(module_text(releases))
