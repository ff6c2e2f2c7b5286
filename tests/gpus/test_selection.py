"""The rule for which slice a GPU loads."""

import pytest
from support.synthetic import bundle_of, fatbin_of

from wheelslim.formats import scan
from wheelslim.gpus.archlist import parse_list
from wheelslim.gpus.selection import choose
from wheelslim.support.spans import Span


@pytest.mark.parametrize(
    ("held", "gpu", "expected"),
    [
        ("sm_80", "8.6", "sm_80"),
        ("sm_86", "8.0", ""),
        ("sm_80", "9.0", ""),
        ("sm_80 sm_86", "8.9", "sm_86"),
        ("compute_86 sm_80", "8.6", "sm_80"),
        ("compute_90", "T4", ""),
        ("compute_75 compute_80 compute_120", "9.0", "compute_80"),
        ("sm_90 sm_90a", "9.0", "sm_90a"),
        ("sm_90a sm_90", "9.0", "sm_90a"),
        ("sm_90a compute_90a", "12.0", ""),
        ("sm_100a", "10.3", ""),
        ("sm_100f", "10.3", "sm_100f"),
        ("compute_100f", "12.0", ""),
        ("sm_120f", "12.1", "sm_120f"),
        ("sm_100 sm_100f sm_100a", "10.0", "sm_100 sm_100f sm_100a"),
        ("sm_80 sm_80", "8.0", "sm_80 sm_80"),
        # Whether Jetsons share cubins with their major is unknown, so both readings count.
        ("sm_80 compute_80", "8.7", "sm_80 compute_80"),
        ("sm_86 sm_87", "8.9", "sm_86 sm_87"),
        ("gfx90a gfx942", "gfx942", "gfx942"),
        ("gfx942", "gfx950", ""),
        ("gfx1100 gfx11-generic", "gfx1100", "gfx1100"),
        ("gfx1100 gfx11-generic", "gfx1101", "gfx11-generic"),
        ("gfx90a:xnack- gfx90a:xnack+", "gfx90a", "gfx90a:xnack- gfx90a:xnack+"),
        ("gfx90a:xnack- gfx90a:xnack+", "gfx90a:xnack+", "gfx90a:xnack+"),
        ("gfx942:xnack+ gfx9-4-generic", "gfx942", "gfx942:xnack+ gfx9-4-generic"),
        ("gfx942:xnack+ gfx9-4-generic", "gfx942:xnack+", "gfx942:xnack+"),
        ("gfx942:xnack+ gfx9-4-generic", "gfx942:xnack-", "gfx9-4-generic"),
        ("gfx942:sramecc+ gfx9-4-generic", "gfx942:xnack-", "gfx942:sramecc+ gfx9-4-generic"),
        ("gfx942:xnack+ gfx942:xnack- gfx9-4-generic", "gfx942", "gfx942:xnack+ gfx942:xnack-"),
        ("gfx942:xnack+ gfx9-4-generic:xnack+", "gfx942", "gfx942:xnack+"),
        ("gfx942:new+ gfx9-4-generic", "gfx942", "gfx942:new+ gfx9-4-generic"),
        ("gfx11-generic gfx11-7-generic", "gfx1154", "gfx11-generic"),
        ("gfx11-generic gfx11-7-generic", "gfx1172", "gfx11-7-generic"),
        ("gfx12-generic gfx12-5-generic", "gfx1251", "gfx12-5-generic"),
        ("gfx13-generic", "gfx1310", "gfx13-generic"),
    ],
)
def test_a_gpu_loads_the_best_slice_that_fits(held, gpu, expected):
    build = bundle_of if held.startswith("gfx") else fatbin_of
    shape = tuple(s.target for s in scan.parse(Span.of_bytes(build(*held.split()))).slices)
    chosen = choose(shape, parse_list(gpu)[0].gpu)
    assert [str(shape[position]) for position in chosen] == expected.split()
