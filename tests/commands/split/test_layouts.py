"""Wherever a whole wheel can be installed and run, its default split registers the same code."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
from support.images import needs_loader
from support.index import serving
from support.installers import CLEAN, Environment, call
from support.programs import run, tool
from support.releases import release_library, release_wheel

import wheelslim

pytestmark = needs_loader

# Prints the digest of each fatbin that demo's library registers.
PROBE = """
import ctypes, hashlib, importlib.util, json, os, sys, threading

def load_from_another_thread(path):
    dlopen = ctypes.CDLL(None).dlopen  # ctypes gives up the GIL for the call
    thread = threading.Thread(target=dlopen, args=(path.encode(), os.RTLD_NOW))
    thread.start()
    import _csv, _random, _socket, mmap, unicodedata, zlib
    thread.join()

path = os.path.join(os.path.dirname(importlib.util.find_spec("demo").origin), "a.so")
if sys.argv[1] == "native":
    load_from_another_thread(path)
library = ctypes.CDLL(path)
library.fixture_wrapper.restype = ctypes.c_void_p
digests = []
while wrapper := library.fixture_wrapper(len(digests)):
    start = ctypes.c_uint64.from_address(wrapper + 8).value
    size = 16 + ctypes.c_uint64.from_address(start + 8).value
    digests.append(hashlib.sha256(ctypes.string_at(start, size)).hexdigest())
print(json.dumps(digests))
"""
POETRY_PROJECT = """
[project]
name = "app"
version = "1"
requires-python = ">=3.10"
dependencies = {}

[tool.poetry]
package-mode = false
source = [{{ name = "loopback", url = "{}" }}]
"""


class Release(NamedTuple):
    index: tuple
    addons: list[str]  # the projects that demo requires


class Program(NamedTuple):
    """A way to start Python that finds demo."""

    command: list
    environment: dict


@pytest.fixture(scope="module")
def releases(tmp_path_factory, shared_lief):
    """The repaired wheel and its default split, each on an index of its own."""
    folder = tmp_path_factory.mktemp("layouts")
    files = {"demo/a.so": release_library(), "demo/__init__.py": b""}
    wheel = release_wheel(files, folder=folder / "in")
    wheelslim.repair(wheel, wheel_dir=folder / "whole")
    addons = list(wheelslim.split(wheel, wheel_dir=folder / "split").release.projects)
    assert len(addons) == 3
    with serving(folder / "whole") as whole, serving(folder / "split") as split:
        yield Release(whole, []), Release(split, addons)


def succeed(*command, **environment):
    words = list(map(str, command))
    done = subprocess.run(
        words, env=CLEAN | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(environment, *words):
    if environment.installer == "poetry":
        Path("pyproject.toml").write_text(POETRY_PROJECT.format(list(words), environment.url))
        done = call(tool("poetry"), "--no-cache", "install")
    else:
        done = environment.manage("install", *words)
    assert done.returncode == 0, done.stdout + done.stderr


def one_environment(installer, release):
    environment = Environment(installer, release.index, ".venv")
    install(environment, "demo")
    return Program([environment.python], {})


def links_into_a_cache(installer, release):
    environment = Environment(installer, release.index)
    words = "pip", "install", "-p", environment.python, "-i", environment.url, "demo"
    succeed(tool("uv"), "--no-config", "--cache-dir", "cache", *words, "--link-mode", "symlink")
    return Program([environment.python], {})


def layered(installer, release):
    """Two add-ons lie in a lower layer, and the rest beside the host."""
    lower = Environment("uv", release.index, "lower")
    upper = Environment(installer, release.index, ".venv")
    (upper.site / "lower.pth").write_text(f"{lower.site}\n")
    install(upper, "demo")
    for addon in release.addons[:2]:
        install(lower, addon)
        # Some installers do not look below their own layer.
        upper.installer = "uv"
        assert upper.manage("uninstall", addon).returncode == 0
    return Program([upper.python], {})


def user_site(installer, release):
    """The add-ons are left from a pip install --user, and satisfy a later install."""
    environment = Environment(installer, release.index)
    settings = Path("venv/pyvenv.cfg")
    settings.write_text(settings.read_text().replace("packages = false", "packages = true"))
    variables = {"PYTHONUSERBASE": str(Path("user").absolute())}
    pip = [sys.executable, "-m", "pip", "--python", environment.python, "--no-cache-dir"]
    pip += ["--disable-pip-version-check", "install", "-i", environment.url]
    if release.addons:
        succeed(*pip, "--user", *release.addons, **variables)
    succeed(*pip, "demo", **variables)
    assert not list(environment.site.glob("demo.device/packs/*"))
    return Program([environment.python], variables)


def folder_for_each_wheel(installer, release):
    """As Bazel, Nix and Lambda layers do."""
    environment = Environment(installer, release.index)
    folders = [str(Path("store", project).absolute()) for project in (*release.addons, "demo")]
    for folder in folders:
        install(environment, "--no-deps", "--target", folder, Path(folder).name)
    return Program([environment.python], {"PYTHONPATH": os.pathsep.join(folders)})


def pex(*flags):
    def build(installer, release):
        variables = {"PEX_ROOT": str(Path("pex").absolute())}
        words = ["--no-pypi", "-i", release.index[0], "demo", *flags, "-o", "app.pex"]
        succeed(tool("pex"), *words, PEX_ROOT=str(Path("../pex-cache").absolute()))
        return Program([sys.executable, "app.pex"], variables)

    return build


class Layout(NamedTuple):
    install: Callable
    installer: str
    needs_sys_path: bool = False  # nothing else leads to its add-ons


LAYOUTS = {
    "venv, pip": Layout(one_environment, "pip"),
    "venv, uv": Layout(one_environment, "uv"),
    "venv, Poetry": Layout(one_environment, "poetry"),
    "links, uv": Layout(links_into_a_cache, "uv"),
    "user site, pip": Layout(user_site, "pip", needs_sys_path=True),
    "layers, pip": Layout(layered, "pip", needs_sys_path=True),
    "layers, uv": Layout(layered, "uv", needs_sys_path=True),
    "layers, Poetry": Layout(layered, "poetry", needs_sys_path=True),
    "a folder each, pip": Layout(folder_for_each_wheel, "pip"),
    "a folder each, uv": Layout(folder_for_each_wheel, "uv"),
    "pex": Layout(pex(), "pex", needs_sys_path=True),
    "pex --venv": Layout(pex("--venv"), "pex"),
}
ROWS = [
    pytest.param(layout, id=name, marks=[] if layout.installer == "uv" else [pytest.mark.tools])
    for name, layout in LAYOUTS.items()
]


def registered(program, loading):
    Path("probe.py").write_text(PROBE)
    done = succeed(*program.command, "probe.py", loading, **program.environment)
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("layout", ROWS)
def test_a_default_split_registers_what_the_whole_wheel_does(releases, layout, monkeypatch):
    results = []
    for name, release in zip(("whole", "split"), releases, strict=True):
        Path(name).mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(name)
            program = layout.install(layout.installer, release)
            results.append((registered(program, "import"), registered(program, "native")))
    (whole, whole_native), (split, split_native) = results
    assert len(whole[0]) == 2
    assert split == whole == whole_native
    if layout.needs_sys_path:
        assert "cannot read sys.path" in split_native[1] and "PYTHONPATH" in split_native[1]
    else:
        assert split_native == whole


NATIVE_THREAD = """
#include <dlfcn.h>
#include <pthread.h>

static pthread_t thread;
static void *load(void *path) { return dlopen(path, RTLD_NOW); }
void start(char *path) { pthread_create(&thread, 0, load, path); }
void finish(void) { pthread_join(thread, 0); }
"""
# PyDLL keeps the GIL during a call, so a joiner that waited for it would never finish.
WHILE_IMPORTING = """
import ctypes, importlib.util, os, sys
sys.setswitchinterval(1000)
threads = ctypes.PyDLL("./threads.so")
path = os.path.join(os.path.dirname(importlib.util.find_spec("demo").origin), "a.so").encode()
threads.start(path)
import _csv, _random, _socket, mmap, unicodedata, zlib
threads.finish()
"""


@pytest.mark.tools
def test_a_native_thread_loads_it_while_another_imports_and_keeps_the_gil(releases):
    Path("threads.c").write_text(NATIVE_THREAD)
    run(tool("gcc"), "-shared", "-fPIC", "-pthread", "threads.c", "-o", "threads.so")
    program = folder_for_each_wheel("uv", releases[1])
    done = succeed(*program.command, "-c", WHILE_IMPORTING + PROBE, "import", **program.environment)
    assert (json.loads(done.stdout), done.stderr) == registered(program, "import")
    assert json.loads(done.stdout) == registered(one_environment("uv", releases[0]), "import")[0]
