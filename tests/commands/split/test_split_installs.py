"""Install split wheels with the real installers, offline."""

import importlib.metadata
import sys
from pathlib import Path

import pytest
from support.fatbins import targets
from support.programs import run, tool
from support.samples import MEMBER, USUAL, fatbin
from support.wheels import make_wheel

import wheelslim


def split(naming):
    files = {MEMBER: fatbin(), "demo-1.0.data/platlib/extra.py": b""}
    wheelslim.split(make_wheel(Path("dist"), files, tag="py3-none-any"), naming=naming)


def install(installer, requirement):
    command = {
        "pip": [sys.executable, "-m", "pip", "--isolated", "install"],
        "uv": [tool("uv"), "--no-config", "pip", "install", "--python", sys.executable],
    }[installer]
    offline = ["--no-index", "--no-cache-dir", "--find-links", "wheelhouse"]
    run(*command, *offline, "--target", installer, requirement)
    (found,) = importlib.metadata.distributions(path=[installer])
    assert Path(installer, "extra.py").is_file()
    return found.name, found.version, targets(Path(installer, MEMBER).read_bytes())


@pytest.mark.parametrize(
    ("naming", "name", "version"), [("local", "demo", "1.0+sm80"), ("name", "demo-sm80", "1.0")]
)
def test_pip_uv_and_twine_accept_a_renamed_wheel(naming, name, version):
    split(naming)
    for installer in ("pip", "uv"):
        assert install(installer, f"{name}=={version}") == (name, version, [["sm_80"]])
    out = run(sys.executable, "-m", "twine", "check", "--strict", *Path("wheelhouse").iterdir())
    assert out.count("PASSED") == 3


def test_pip_takes_the_fallback():
    split("variant")
    assert install("pip", "demo") == ("demo", "1.0", [USUAL.split()])
