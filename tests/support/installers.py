"""Virtual environments that pip, uv or Poetry fill from an index on loopback."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

from support.loader import registered_targets
from support.programs import run, tool
from support.wheels import FIXTURES

# The user's own settings must not send an installer anywhere but to our index.
CLEAN = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_", "POETRY_"))}
CLEAN |= {"PIP_CONFIG_FILE": os.devnull, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
CLEAN.pop("PYTHONPATH", None)
CLEAN.pop("VIRTUAL_ENV", None)  # Poetry would install into it
OPENER = """
#include <dlfcn.h>
#include <stdio.h>
#include "fatbin.h"

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) return puts(dlerror()), 1;
    const struct wrapper *(*get)(int) = dlsym(library, "fixture_wrapper");
    for (int index = 0; get(index); ++index, puts(""))
        for (const struct slice *s = 0; (s = next_slice(get(index)->fatbin, s));)
            printf("%d ", s->arch);
}
"""


def call(*command, cwd=None):
    words = list(map(str, command))
    return subprocess.run(words, env=CLEAN, cwd=cwd, capture_output=True, text=True, timeout=120)


class Environment:
    def __init__(self, installer, index, folder="venv"):
        self.url, self.downloads = index
        self.installer, self.python = installer, Path(folder, "bin/python").absolute()
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        (self.site,) = Path(folder).absolute().glob("lib/python*/site-packages")

    def manage(self, action, *words):
        if self.installer == "uv":
            command = [tool("uv"), "--no-config", "--no-cache", "pip", action, "-p", self.python]
        else:
            command = [sys.executable, "-m", "pip", "--python", self.python, "--no-cache-dir"]
            command += ["--disable-pip-version-check", action, *["-y"] * (action == "uninstall")]
        return call(*command, *["--index-url", self.url] * (action == "install"), *words)

    def install(self, *words):
        done = self.manage("install", *words)
        assert done.returncode == 0, done.stderr
        return self.registered()

    def registered(self):
        first, second = registered_targets(self.site / "demo/a.so")
        assert first == second
        return first

    def versions(self):
        return {d.name: d.version for d in importlib.metadata.distributions(path=[str(self.site)])}


def targets_under_qemu(library):
    """A line for each fatbin of an aarch64 library, with the numbers of its targets."""
    Path("opener.c").write_text(OPENER)
    run(tool("aarch64-linux-gnu-gcc"), f"-I{FIXTURES.parent / 'src'}", "opener.c", "-o", "opener")
    return run(tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "./opener", library)
