"""No code of an input runs, and reading a library finds what the system's linker would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.detached import detach
from support.hosts import host_of
from support.images import needs_loader, read_elf
from support.programs import run, tool
from support.releases import release_wheel
from support.synthetic import flipped
from support.wheels import fixture

import wheelslim
from wheelslim import WheelslimError

LINKER = Path("/lib64/ld-linux-x86-64.so.2")
pytestmark = [pytest.mark.usefixtures("shared_lief"), needs_loader]


@pytest.mark.parametrize("naming", ["addons", "local"])
def test_split_starts_no_program_but_python(naming, monkeypatch):
    programs, real = set(), subprocess.Popen.__init__

    def start(child, command, *given, **named):
        programs.add(command[0])
        real(child, command, *given, **named)

    monkeypatch.setattr(subprocess.Popen, "__init__", start)
    wheelslim.split([release_wheel()], naming=naming)
    assert programs <= {sys.executable}


@pytest.mark.tools
@pytest.mark.parametrize("naming", ["addons", "local"])
def test_an_audit_library_does_not_run(naming):
    Path("audit.c").write_text(
        "int creat(const char *, int); unsigned la_version(unsigned v) { return v; }"
        f'__attribute__((constructor)) void start(void) {{ creat("{Path.cwd()}/ran", 0600); }}'
    )
    run(tool("gcc"), "-shared", "-fPIC", "audit.c", "-o", "libaudit.so")
    Path("main.c").write_text("int answer(void) { return 42; }")
    audited = "-Wl,--audit,libaudit.so,-rpath,$ORIGIN"
    run(tool("gcc"), "-g", "-shared", "-fPIC", "main.c", audited, "-o", "main.so")
    files = {f"demo/{name}": Path(name).read_bytes() for name in ("libaudit.so", "main.so")}
    wheelslim.split([release_wheel({"demo/a.so": fixture("lz4.so"), **files})], naming=naming)
    assert not Path("ran").exists()
    trace(Path("main.so").absolute())
    assert Path("ran").exists()


def trace(library):
    """What the system's linker says when it links a library, without the addresses."""
    tracing = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_WARN": "yes", "LD_BIND_NOW": "yes"}
    done = subprocess.run([LINKER, library], env=tracing, capture_output=True, timeout=60)
    return done.returncode, re.sub(rb"\(0x\w+\)", b"", done.stdout + done.stderr)


@pytest.mark.skipif(not LINKER.exists(), reason="it needs glibc")
def test_reading_finds_all_damage_that_the_systems_linker_notices(tmp_path):
    result = detach(host_of(fixture("lld.so")), tmp_path / "out")
    data, sound = result.path.read_bytes(), trace(result.path)
    elf = read_elf(data)
    dynamic = elf.get_section_by_name(".dynamic")
    offsets = [
        *range(4, 24),
        *range(elf["e_phoff"], elf["e_phoff"] + 56 * elf["e_phnum"], 8),
        *range(dynamic["sh_offset"], dynamic["sh_offset"] + dynamic["sh_size"], 8),
    ]
    noticed = 0
    for offset in offsets:
        result.path.write_bytes(flipped(data, offset))
        if trace(result.path) != sound:
            noticed += 1
            with pytest.raises(WheelslimError):
                result.verify()
    assert noticed > 30
