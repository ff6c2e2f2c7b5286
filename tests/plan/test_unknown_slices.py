"""A slice that is not understood never replaces known code."""

import struct

import pytest
from support.elf import make_library
from support.fatbins import OBFUSCATED, make_fatbin, make_slice
from support.synthetic import code, patched
from support.twins import PTX
from support.wheels import make_wheel

import wheelslim

pytestmark = pytest.mark.usefixtures("shared_lief")

# Each is what an RTX 50 would be left with, once its PTX is gone.
UNKNOWN = {
    "an unknown kind": patched(
        patched(make_slice("sm_90", code("new")), 0, struct.pack("<H", 0x4000)), 28, bytes(4)
    ),
    "unreadable PTX": make_slice("compute_80", code("hidden"), flags=OBFUSCATED),
}


@pytest.fixture(params=UNKNOWN)
def wheel(request):
    known = [make_slice(name, code(name, 8000)) for name in ("sm_90", "sm_100")]
    known.append(make_slice("compute_90", PTX + b"// " + code("ptx", 8000).hex().encode()))
    library = make_library([make_fatbin([*known, UNKNOWN[request.param]])])
    return make_wheel("dist", {"demo/a.so": library})


def test_dropping_the_known_code_loses_the_gpu(wheel):
    with pytest.raises(wheelslim.RequirementError, match=r"RTX 50.*does not understand the code"):
        wheelslim.repair(wheel, drop_arch="compute_90")
    with pytest.raises(wheelslim.RequirementError, match="is required"):
        wheelslim.repair(wheel, drop_arch="compute_90", allow_gpu_loss=True, require="12.0")
    report = wheelslim.repair(wheel, drop_arch="compute_90", allow_gpu_loss=True)
    assert any("stops running" in warning and "RTX 50" in warning for warning in report.warnings)


def test_the_verifier_counts_a_move_to_unknown_code_as_a_loss(wheel, monkeypatch):
    monkeypatch.setattr("wheelslim.plan.planner.refuse_if_harmful", lambda *_: None)
    with pytest.raises(wheelslim.VerificationError, match=r"RTX 50 \(12.0\) would"):
        wheelslim.repair(wheel, drop_arch="compute_90")


def test_the_advice_counts_a_move_to_unknown_code_as_a_loss(wheel):
    (drop,) = (s for s in wheelslim.show(wheel).suggestions if "compute_90" in s.command)
    assert drop.harm == "gpu"
    assert "--allow-gpu-loss" in drop.command


def test_a_gpu_may_not_come_to_prefer_unknown_code(monkeypatch):
    hidden = make_slice("sm_86", code("hidden"), flags=OBFUSCATED)
    held = [make_slice("sm_80", code("old")), hidden, make_slice("sm_89", code("new"))]
    wheel = make_wheel("dist", {"demo/a.so": make_library([make_fatbin(held)])})
    with pytest.raises(wheelslim.RequirementError, match=r"L4.*does not understand the code"):
        wheelslim.repair(wheel, drop_arch="sm_89")
    monkeypatch.setattr("wheelslim.plan.planner.refuse_if_harmful", lambda *_: None)
    with pytest.raises(wheelslim.VerificationError, match=r"L4.*not understood"):
        wheelslim.repair(wheel, drop_arch="sm_89")
