"""CUB's rule for twins holds across a folder, although its libraries are replaced one by one."""

from pathlib import Path

import pytest
from support.elf import make_library
from support.environments import install, snapshot
from support.fatbins import make_fatbin, make_slice, targets
from support.synthetic import code
from support.twins import cubin_for

import wheelslim
from wheelslim.inventory.kernel_index import TwinIndex
from wheelslim.packing import builder

pytestmark = pytest.mark.usefixtures("shared_lief")
SITE, CUB = Path("site"), b"_ZN3cub11EmptyKernelIvEEvv"


def pair(seed, kernel=b"scale", alike=True):
    """A library of sm_80 and sm_86."""
    texts = {n: {".text.kernel": code((seed, alike or n), 8000)} for n in (80, 86)}
    cubins = {n: cubin_for(n, kernel=kernel, sections=own) for n, own in texts.items()}
    return make_library([make_fatbin(make_slice(f"sm_{n}", c, "raw") for n, c in cubins.items())])


def held():
    return [" ".join(targets(path.read_bytes())[0]) for path in sorted(SITE.glob("*.bin"))]


def test_they_go_from_every_library_or_from_none():
    install(SITE, {"a.bin": pair(1, CUB), "b.bin": pair(2), "c.bin": pair(3, CUB)})
    predicted = wheelslim.repair(SITE, dry_run=True).size_after
    (SITE / "d.bin").write_bytes(pair(4, alike=False))
    wheelslim.repair(SITE, in_place=True)
    assert held() == ["sm_80 sm_86", "sm_80", "sm_80 sm_86", "sm_80 sm_86"]
    (SITE / "d.bin").unlink()
    assert wheelslim.repair(SITE, in_place=True).size_after == predicted
    assert held() == ["sm_80"] * 3


def test_they_stay_if_a_later_library_cannot_be_built(monkeypatch):
    install(SITE, {"a.bin": pair(1, CUB), "b.bin": pair(2)})
    real = builder.rewrite

    def rewrite(plan, *rest):
        if plan.name == "b.bin":
            raise wheelslim.errors.MalformedError("planted")
        return real(plan, *rest)

    monkeypatch.setattr(builder, "rewrite", rewrite)
    wheelslim.repair(SITE, in_place=True)
    assert held() == ["sm_80 sm_86"] * 2
    assert not any("partial" in name for name in snapshot(SITE))


def test_the_verifier_sees_the_other_libraries(monkeypatch):
    install(SITE, {"a.bin": pair(1, CUB), "b.bin": pair(2, alike=False)})
    monkeypatch.setattr(TwinIndex, "guides_cub", lambda self, slice_: False)
    with pytest.raises(wheelslim.VerificationError, match="CUB"):
        wheelslim.repair(SITE, in_place=True)
    assert held() == ["sm_80 sm_86"] * 2
