from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, slices
from support.twins import PTX, STRIPPED_PTX
from support.wheels import make_wheel, members

import wheelslim

pytestmark = pytest.mark.usefixtures("shared_lief")


@pytest.mark.parametrize("codec", ["raw", "lz4", "zstd"])
@pytest.mark.parametrize(("strip", "expected"), [("debug", STRIPPED_PTX), ("none", PTX)])
def test_ptx_loses_its_line_information(codec, strip, expected):
    library = make_library([make_fatbin([make_slice("compute_80", PTX, codec)])])
    wheel = make_wheel(Path("dist"), {"demo/a.so": library})
    report = wheelslim.repair(wheel, strip=strip)
    ((ptx,),) = slices(members(Path(report.output))["demo/a.so"])
    assert ptx.content.rstrip(b"\0") == expected.rstrip(b"\0")
    assert (report.savings["device_debug"] > 0) == (strip == "debug")
    assert any(part.kind == "device_debug" for part in wheelslim.show(wheel).parts)
    assert wheelslim.check(report.output, against=wheel).ok
