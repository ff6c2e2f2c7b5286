"""The joiner under real loaders, with packs that are missing, cut, foreign or stripped."""

import copy
import itertools
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from support.hosts import host_of, lint
from support.images import read_elf
from support.joined import (
    ADVICE,
    HOST,
    JOINER,
    NO_SYS_PATH,
    Installation,
    cure_for,
    joiner_files,
    narrowed,
)
from support.programs import run, tool
from support.synthetic import fatbin_of, flipped
from support.wheels import FIXTURES

from wheelslim.formats import joiner
from wheelslim.formats.joiner import writer
from wheelslim.support.spans import stream

pytestmark = pytest.mark.tools

SOURCES = FIXTURES.parent / "src"
EVERY = ("sm_75", "sm_80", "sm_90")
FATBINS = [fatbin_of(*EVERY, size=200_008), fatbin_of("sm_80", "sm_90", seed=1, size=1000)]
# Loads each library, and writes the last one's fatbins and then the process's mappings.
OPENER = """
#include <dlfcn.h>
#include <stdio.h>
#include "fatbin.h"

int main(int count, char **words) {
    void *library = 0;
    while (*++words)
        if (!(library = dlopen(*words, RTLD_NOW))) return fputs(dlerror(), stderr), 1;
    const struct wrapper *(*get)(int) = dlsym(library, "fixture_wrapper");
    for (int index = 0; get(index); ++index) {
        const long *header = (const long *)get(index)->fatbin;
        fwrite(header, 1, 16 + header[1], stdout);
    }
    printf("MAPS %lx\\n", (long)get(0)->fatbin);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int letter; (letter = getc(maps)) != EOF;) putchar(letter);
}
"""
# A file system may read less than it is asked to. A kernel replaces whole pages, and so the
# neighbours of a mapping that ends within one. qemu hides that if its host has smaller pages.
STRICT_SYSTEM_CALLS = """
#include <sys/syscall.h>
long syscall(long, ...);
int getpagesize(void);

long pread(long file, long to, long size, long offset) {
    return syscall(SYS_pread64, file, to, size > 512 ? 512 : size, offset);
}

long mmap(long at, long size, long rights, long flags, long file, long offset) {
    long page = getpagesize();
    if (at && (at % page || size % page)) __builtin_trap();
    return syscall(SYS_mmap, at, size, rights, flags, file, offset);
}
"""
SYSTEMS = {
    "glibc": ("gcc", "bfd", "-z,now"),
    "gold": ("gcc", "gold", "--hash-style=sysv"),
    "lld": ("gcc", "lld", "-rpath,/nowhere"),
    "relr": ("gcc", "bfd", "-z,pack-relative-relocs"),
    "mold": ("gcc", "mold", "-z,now"),
    "musl": ("musl-gcc", "bfd", "-z,now"),
    "aarch64": ("aarch64-linux-gnu-gcc", "bfd", "-z,now"),
}
LOADERS = ["glibc", "musl", "aarch64"]


class Loaded(NamedTuple):
    status: int
    fatbins: bytes
    maps: list[str]
    errors: list[str]


class System:
    """A host library, and a program that loads it, from one compiler and linker."""

    def __init__(self, host_of, folder: Path, compiler: str, linker: str, flags: str):
        for name, fatbin in zip(("first", "second"), FATBINS, strict=True):
            (folder / name).write_bytes(fatbin)
        (folder / "opener.c").write_text(OPENER)
        words = ["-shared", "-fPIC", '-DFIRST="first"', '-DSECOND="second"', f"-fuse-ld={linker}"]
        words += [f"-Wl,{flags},--no-as-needed", SOURCES / "embedded.c"]
        run(tool(compiler), *words, "-o", "a.so", cwd=folder)
        run(tool(compiler), f"-I{SOURCES}", "opener.c", "-o", "opener", cwd=folder)
        self.host, self.opener = host_of((folder / "a.so").read_bytes()), folder / "opener"
        self.compiler = tool(compiler)
        is_arm = compiler.startswith("aarch64")
        self.emulator = [tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"] if is_arm else []

    def install(self, root="site", **options) -> Installation:
        return Installation.of_host(self.host, Path(root).absolute(), **options)

    def load(self, *paths, **environment) -> Loaded:
        command = [*self.emulator, self.opener, *(paths or [f"site/{HOST}"])]
        done = subprocess.run(command, capture_output=True, env=os.environ | environment)
        fatbins, _, maps = done.stdout.rpartition(b"MAPS ")
        errors = done.stderr.decode().splitlines()
        return Loaded(done.returncode, fatbins, maps.decode().splitlines(), errors)


@pytest.fixture(scope="module")
def system_of(tmp_path_factory):
    built = {}

    def get(name) -> System:
        if name not in built:
            built[name] = System(host_of, tmp_path_factory.mktemp(name), *SYSTEMS[name])
        return built[name]

    return get


def holding(*places) -> bytes:
    return b"".join(narrowed(fatbin, places) for fatbin in FATBINS)


def mapped_runs(loaded: Loaded) -> int:
    """The loader maps each pack twice, and the joiner adds the rest."""
    return sum("/packs/" in line for line in loaded.maps) - 2 * len(
        {line.split()[-1] for line in loaded.maps if "/packs/" in line}
    )


def test_the_committed_builds_are_reproducible(tmp_path):
    tool("aarch64-linux-gnu-gcc")
    folder = Path(joiner.__file__).parent
    run("sh", folder / "build.sh", tmp_path)
    for name in ("x86_64.bin", "aarch64.bin"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize("name", SYSTEMS)
def test_each_linker_and_loader(system_of, name):
    system = system_of(name)
    installation = system.install()
    for places in (EVERY, ("sm_75", "sm_90"), ("sm_90",), ()):
        installation.with_places(*places)
        loaded = system.load()
        assert (loaded.status, loaded.errors, loaded.fatbins) == (0, [], holding(*places))
    installation.with_places(*EVERY).path(installation.files.packs["sm_80"].stand_in_path).unlink()
    assert system.load().fatbins == b"".join(FATBINS)
    installation.with_places()
    assert "libpack-" in system.load().errors[0]


@pytest.mark.parametrize(("name", "alone"), [("glibc", 1), ("musl", 0)])
def test_fatbins_are_mapped_and_read_only(system_of, name, alone):
    system = system_of(name)
    installation = system.install()
    loaded = system.load()
    address, *maps = loaded.maps
    ranges = [([int(n, 16) for n in line.split()[0].split("-")], line.split()[1]) for line in maps]
    start, end = int(address, 16), int(address, 16) + len(loaded.fatbins)
    assert {rights for (low, high), rights in ranges if low < end and start < high} == {"r--p"}
    assert mapped_runs(loaded) == 3
    installation.with_places("sm_90")
    assert mapped_runs(system.load()) == alone


@pytest.mark.parametrize("page", ["4096", "16384", "65536"])
def test_each_page_size(system_of, page):
    system = system_of("aarch64")
    installation = system.install()
    for places in (EVERY, ("sm_90",)):
        installation.with_places(*places)
        trace = system.load(QEMU_PAGESIZE=page, QEMU_STRACE="1")
        assert (trace.status, trace.fatbins) == (0, holding(*places))
        mapped = [line for line in trace.errors if "PROT_READ,MAP_PRIVATE|MAP_FIXED," in line]
        assert len(mapped) == len(places)


@pytest.mark.parametrize("failing", ["mmap", "pread"])
def test_it_copies_where_it_cannot_map_or_read(system_of, failing):
    bodies = {
        "mmap": "long mmap(void) { return -1; }",
        "pread": "long syscall(long, ...); long pread(long f, long to, long size, long at) "
        "{ return size == 16 || size == 56 || size == 64 ? syscall(17, f, to, size, at) : -1; }",
    }
    Path("failing.c").write_text(bodies[failing])
    run(tool("gcc"), "-shared", "-fPIC", "failing.c", "-o", "failing.so")
    system = system_of("glibc")
    system.install()
    loaded = system.load(LD_PRELOAD="./failing.so")
    assert (loaded.fatbins, mapped_runs(loaded)) == (b"".join(FATBINS), 3 * (failing != "mmap"))


@pytest.mark.parametrize("name", LOADERS)
def test_a_pack_cut_at_any_length_is_named_and_not_used(system_of, name):
    system = system_of(name)
    path = system.install().pack("sm_80")
    whole = path.read_bytes()
    loadable = read_elf(whole)["e_phoff"] + 6 * 56
    step = 1 if name != "aarch64" else 40
    lengths = {*range(0, 3100, 7 * step), *range(3100, len(whole), 4093 * step)}
    lengths |= {loadable - 1, loadable, 4096, *(len(whole) - n for n in (1, 16, 17))}
    without = holding("sm_75", "sm_90")
    for length in sorted(lengths, reverse=True):
        os.truncate(path, length)
        loaded = system.load()
        assert (loaded.status, loaded.fatbins) == ((0, without) if length >= loadable else (1, b""))
        assert [path.name in line for line in loaded.errors] == [True], length


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("takes_our_name", [True, False])
def test_a_pack_of_another_build_is_named_and_not_used(system_of, name, takes_our_name):
    system = system_of(name)
    installation = system.install().with_places("sm_90")
    other = joiner_files(system.host, installation.containers, library="other").packs["sm_80"]
    path = installation.pack("sm_80") if takes_our_name else installation.path(other.path)
    path.write_bytes(b"".join(stream(other.pieces)))
    loaded = system.load()
    assert (loaded.status, loaded.fatbins) == (0, holding("sm_90"))
    assert [path.name in line and "another build" in line for line in loaded.errors] == [True]


@pytest.mark.parametrize("name", LOADERS)
def test_advice_needs_a_gpu_and_no_pack(system_of, tmp_path, name):
    system = system_of(name)
    installation = system.install(nodes=["/nowhere", str(tmp_path / "gpu")]).with_places()
    assert system.load().errors == []
    (tmp_path / "gpu").touch()
    assert system.load().errors == system.load(WHEELSLIM_QUIET="0").errors == [ADVICE]
    assert system.load(WHEELSLIM_QUIET="1").errors == []
    installation.path("packs/libpack-0123456789ab-of_an_old_release.0.so.1").touch()
    installation.path("packs/libpack-").touch()
    assert system.load().errors == [ADVICE]
    installation.path("packs/libpack-0123456789ab-unused.0.so.1").touch()
    assert system.load().errors == []


@pytest.mark.parametrize("name", LOADERS)
def test_advice_is_given_once_for_each_package(system_of, name):
    system = system_of(name)
    installation = system.install(nodes=["/"]).with_places()
    second = {"soname": "libdevice-second.so", "nodes": ["/"]}
    Installation.of(system.host, installation.root, installation.containers, **second).with_places()
    path = installation.path("libdevice-second.so")
    assert system.load(path, f"site/{HOST}").errors == [ADVICE]
    joiner = path.read_bytes()
    package = joiner.index(b"joiner/2") + 8
    path.write_bytes(flipped(joiner, package))
    assert system.load(path, f"site/{HOST}").errors == [ADVICE, ADVICE]


@pytest.mark.parametrize("name", LOADERS)
def test_a_program_finds_packs_on_pythonpath(system_of, name):
    """Each choice of linked packs starts the fatbins elsewhere, and the others have to fit."""
    system = system_of(name)
    installation = system.install(nodes=["/"], default=EVERY)
    for count in (1, 2, 3):
        for moved in itertools.combinations(EVERY, count):
            installation.with_places(*EVERY)
            for place in moved:
                installation.move_pack(place, place)
            loaded = system.load(PYTHONPATH=":".join(["nowhere", "", *moved]))
            assert (loaded.status, loaded.errors, loaded.fatbins) == (0, [], holding(*EVERY))
    assert system.load().errors == [NO_SYS_PATH]
    assert system.load(PYTHONPATH="sm_90").errors == [NO_SYS_PATH]


@pytest.mark.parametrize("page", ["4096", "16384", "65536"])
def test_packs_from_other_folders_are_mapped_at_each_page_size(system_of, page):
    system = system_of("aarch64")
    installation = system.install()
    for place in EVERY:
        installation.move_pack(place, "elsewhere")
    trace = system.load(PYTHONPATH="elsewhere", QEMU_PAGESIZE=page, QEMU_STRACE="1")
    assert trace.fatbins == holding(*EVERY)
    assert sum("PROT_READ,MAP_PRIVATE|MAP_FIXED," in line for line in trace.errors) == 3


@pytest.mark.parametrize("name", LOADERS)
def test_a_missing_part_is_named(system_of, name):
    system = system_of(name)
    installation = system.install(places={"sm_80": "sm_90-part2"}).with_places("sm_90")
    loaded = system.load()
    (error,) = loaded.errors
    assert loaded.fatbins == holding("sm_90")
    assert installation.pack("sm_90-part2").name in error and error.endswith(cure_for("sm_90"))


def load_with_strict_system_calls(system, page="65536") -> Loaded:
    """Only an emulated system takes the page size."""
    Path("strict.c").write_text(STRICT_SYSTEM_CALLS)
    run(system.compiler, "-shared", "-fPIC", "strict.c", "-o", "strict.so")
    system.install()
    if system.emulator:
        return system.load(QEMU_SET_ENV="LD_PRELOAD=./strict.so", QEMU_PAGESIZE=page)
    return system.load(LD_PRELOAD="./strict.so")


def load_from_a_farm_with_long_paths(system) -> Loaded:
    """As in a venv of pex, only a link to its METADATA leads to each add-on."""
    store = Path(*["long" * 50] * 15).absolute()
    installation = system.install(store / "host")
    Path("farm").mkdir()
    for folder in installation.root.iterdir():
        Path("farm", folder.name).symlink_to(folder)
    for place in EVERY:
        installation.move_pack(place, store / place)
        info = store / place / f"demo_device_{place}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").touch()
        Path("farm", info.name).symlink_to(info)
    return system.load(Path("farm", HOST).absolute())


@pytest.mark.parametrize(
    ("name", "page"),
    [*((name, "4096") for name in LOADERS), ("aarch64", "16384"), ("aarch64", "65536")],
)
def test_reads_may_be_short_and_mappings_take_whole_pages(system_of, name, page):
    loaded = load_with_strict_system_calls(system_of(name), page)
    assert (loaded.status, loaded.errors, loaded.fatbins) == (0, [], holding(*EVERY))


@pytest.mark.parametrize("name", LOADERS)
def test_a_farm_of_links_with_long_paths(system_of, name):
    loaded = load_from_a_farm_with_long_paths(system_of(name))
    assert (loaded.status, loaded.errors, loaded.fatbins) == (0, [], holding(*EVERY))


# The verifier knows the joiner's code only by its hash, so these tests have to notice such bugs.
@pytest.mark.parametrize(
    ("name", "file", "right", "wrong", "load"),
    [
        ("aarch64", "joiner.c", " / page * page", " & -4096", load_with_strict_system_calls),
        ("aarch64", "joiner.c", ") != size)", ") < 0)", load_with_strict_system_calls),
        ("glibc", "joiner.c", ") != size)", ") < 0)", load_with_strict_system_calls),
        ("aarch64", "folders.c", "[PATH_MAX]", "[NAME_MAX]", load_from_a_farm_with_long_paths),
        ("glibc", "folders.c", "[PATH_MAX]", "[NAME_MAX]", load_from_a_farm_with_long_paths),
    ],
)
def test_a_bug_in_the_c_code_is_noticed(system_of, monkeypatch, name, file, right, wrong, load):
    tool("aarch64-linux-gnu-gcc")
    folder = Path(shutil.copytree(Path(joiner.__file__).parent, "source"))
    (folder / file).write_text((folder / file).read_text().replace(right, wrong))
    run("sh", folder / "build.sh")
    monkeypatch.setattr(writer, "files", lambda package: folder)
    assert load(system_of(name)).fatbins != holding(*EVERY)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can change an owner")
def test_a_set_group_id_program_does_not_follow_pythonpath(system_of):
    system = copy.copy(system_of("glibc"))
    system.opener = Path(shutil.copy(system.opener, "opener")).absolute()
    if os.statvfs(system.opener).f_flag & os.ST_NOSUID:
        pytest.skip("this file system ignores the bit")
    installation = system.install()
    installation.move_pack("sm_80", "elsewhere")
    assert system.load(installation.root / HOST, PYTHONPATH="elsewhere").fatbins == holding(*EVERY)
    os.chown(system.opener, -1, 12345)
    system.opener.chmod(0o2755)
    assert system.load(installation.root / HOST, PYTHONPATH="elsewhere").fatbins == holding(
        "sm_75", "sm_90"
    )


@pytest.mark.parametrize("name", ["glibc", "musl"])
def test_other_layouts_work_or_say_so(system_of, name):
    system = system_of(name)
    installation = system.install(nodes=["/"])
    whole = (0, b"".join(FATBINS))
    shutil.copytree(
        "site", "linked", copy_function=lambda old, new: Path(new).symlink_to(Path(old).resolve())
    )
    assert system.load(f"linked/{HOST}")[:2] == whole
    Path("flat").mkdir()
    for path in (Path("site", HOST), Path("site", JOINER), *map(installation.pack, EVERY)):
        shutil.copy(path, "flat")
    assert system.load("flat/host.so", LD_LIBRARY_PATH="flat")[:2] == whole
    shadowed = system.load(LD_LIBRARY_PATH=str(installation.path("stand-ins")))
    assert (shadowed.fatbins, shadowed.errors) == (whole[1], [])
    installation.path("packs").rename("elsewhere")
    assert system.load().errors == [ADVICE]
    assert system.load(LD_LIBRARY_PATH="elsewhere")[:2] == whole


ADD_PATH = ["patchelf", "--add-rpath", "/opt/x/lib"]
ADD_NEEDED = ["patchelf", "--add-needed", "libm.so.6"]
LATER_TOOLS = {
    "strip": [["strip"]],
    "llvm-strip": [["llvm-strip"]],
    "patchelf": [ADD_NEEDED],
    "patchelf, strip": [ADD_PATH, ["strip"]],
    "patchelf twice, strip": [ADD_PATH, ADD_NEEDED, ["strip"]],
    "patchelf, llvm-strip": [ADD_PATH, ["llvm-strip"]],
    "strip, patchelf, strip": [["strip"], ADD_PATH, ["strip"]],
}


@pytest.mark.parametrize("later", LATER_TOOLS)
def test_later_tools_keep_it_working(system_of, later):
    system = system_of("glibc")
    installation = system.install().with_places("sm_75", "sm_90")
    for path in installation.root.rglob("*.so*"):
        for program, *words in LATER_TOOLS[later]:
            run(tool(program), *words, path)
    installation.move_pack("sm_75", "elsewhere")
    loaded = system.load(PYTHONPATH="elsewhere")
    assert (loaded.errors, loaded.fatbins) == ([], holding("sm_75", "sm_90"))


@pytest.mark.parametrize("name", LOADERS)
def test_elflint_has_no_complaint(system_of, name):
    installation = system_of(name).install()
    assert set().union(*map(lint, installation.path("").rglob("*.so*"))) == set()


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld", "mold"])
def test_a_program_links_against_a_host(system_of, linker):
    installation = system_of("glibc").install().with_places()
    Path("main.c").write_text(
        '#include "fatbin.h"\nconst struct wrapper *fixture_wrapper(int);\n'
        'int main() { return __builtin_printf("%ld", '
        "((long *)fixture_wrapper(0)->fatbin)[1]) < 0; }"
    )
    words = [f"-I{SOURCES}", f"-fuse-ld={linker}", "-Wl,--fatal-warnings"]
    run(tool("gcc"), *words, "main.c", installation.root / HOST, "-o", "main")
    assert run("./main") == "0"
    installation.with_places("sm_90")
    assert int(run("./main")) == len(narrowed(FATBINS[0], ["sm_90"])) - 16
