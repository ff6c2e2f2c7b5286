"""The manual's recipe, run against a real index server on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.images import needs_loader
from support.installers import CLEAN, Environment, call
from support.loader import registered_targets
from support.programs import tool
from support.releases import release_library, release_wheel

pytestmark = [pytest.mark.tools, needs_loader]
MANUAL = (Path(__file__).parents[2] / "docs/splitting.md").read_text()
RECIPE = re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1]
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
# It stands in for a compiler: its sources are a finished wheel.
BACKEND = """
import pathlib, shutil, tarfile
(wheel,) = pathlib.Path().glob("*.whl")
stem = "-".join(wheel.name.split("-")[:2])

def build_wheel(folder, *_, **__):
    return pathlib.Path(shutil.copy(wheel, folder)).name

def build_sdist(folder, *_, **__):
    with tarfile.open(f"{folder}/{stem}.tar.gz", "w:gz") as sdist:
        for name in (wheel.name, "backend.py", "pyproject.toml", "PKG-INFO"):
            sdist.add(name, f"{stem}/{name}")
    return f"{stem}.tar.gz"
"""
APPLICATION = """
[project]
name = "app"
version = "1"
requires-python = ">=3.10"
dependencies = ["demo"]

[tool.poetry]
package-mode = false
source = [{{ name = "loopback", url = "{}" }}]
"""


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("packages").mkdir()
    words = "run", "-i", "127.0.0.1", "-p", str(port), "-a", ".", "-P", ".", "--disable-fallback"
    with subprocess.Popen([tool("pypi-server"), *words, "packages"]) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
        process.terminate()


def lay_out_project(version, targets):
    folder, library = Path(version), release_library(version, targets)
    release_wheel({"demo/a.so": library}, folder=folder, version=version)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "backend.py").write_text(BACKEND)
    (folder / "PKG-INFO").write_text(f"Metadata-Version: 2.2\nName: demo\nVersion: {version}\n")
    return folder


def test_two_releases_are_uploaded_and_installed(server):
    index = f"{server}/simple", []
    user = Environment("pip", index)
    settings = CLEAN | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TWINE_REPOSITORY_URL": server,
        "TWINE_USERNAME": "anyone",
        "TWINE_PASSWORD": "anything",
    }
    script = RECIPE.replace("pip install", f"pip --python {user.python} install -i {index[0]}")
    for version, targets in {"1.0": ["sm_80"], "2.0": ["sm_80", "sm_90", "compute_90"]}.items():
        folder = lay_out_project(version, targets)
        done = subprocess.run(["sh", "-ec", script], cwd=folder, env=settings, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert (user.versions()["demo"], user.registered()) == (version, targets)

    assert Path("packages/demo-2.0.tar.gz").exists()
    for locker in ("uv", "poetry"):
        Path(locker).mkdir()
        site = Environment(locker, index, f"{locker}/.venv").site
        Path(locker, "pyproject.toml").write_text(APPLICATION.format(index[0]))
        words = (
            ["--no-config", "sync", "--default-index", index[0]] if locker == "uv" else ["install"]
        )
        done = call(tool(locker), "--no-cache", *words, cwd=locker)
        assert done.returncode == 0, done.stdout + done.stderr
        assert registered_targets(site / "demo/a.so") == [targets] * 2
