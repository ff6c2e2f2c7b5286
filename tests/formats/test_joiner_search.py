"""Where a joiner finds its packs in a Python process, and what it says when it finds none."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.fatbins import make_fatbin, make_slice
from support.images import needs_loader
from support.joined import ADVICE, JOINER, NO_SYS_PATH, Installation, cure_for, joiner_files
from support.synthetic import code, fatbin_of
from support.wheels import FIXTURES

from wheelslim.formats.detect import open_binary
from wheelslim.formats.lief_model import read_model
from wheelslim.support.spans import stream

pytestmark = needs_loader

EVERY = ("sm_75", "sm_80", "sm_90")
CONTAINERS = {"first": fatbin_of(*EVERY, size=30_008), "next": fatbin_of(*EVERY, seed=1, size=9000)}
# `load` holds the GIL, as an import does. `load_natively` releases it, as a C++ runtime would.
PROLOGUE = """
import ctypes, hashlib, json, os, sys

def load(path):
    return ctypes.CDLL(path)

def load_natively(path):
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    return ctypes.CDLL(path, handle=dlopen(path.encode(), os.RTLD_NOW))

def show(library):
    digests = {}
    for symbol in ("first", "next"):
        start = ctypes.cast(library[symbol], ctypes.c_void_p).value
        size = 16 + ctypes.c_uint64.from_address(start + 8).value
        digests[symbol] = hashlib.sha256(ctypes.string_at(start, size)).hexdigest()
    print(json.dumps(digests))

JOINER = sys.argv[1]
"""


@pytest.fixture(scope="module")
def host():
    return open_binary(FIXTURES / "plain.so", read_model)


def install(host, containers=CONTAINERS, **options):
    return Installation.of(host, Path("site").absolute(), containers, **options)


def python(script, joiner=f"./site/{JOINER}", **environment):
    """Return what a script prints, as JSON, and its lines on stderr."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "WHEELSLIM_QUIET")}
    command = [sys.executable, "-S", "-c", PROLOGUE + script, joiner]
    done = subprocess.run(command, capture_output=True, env=inherited | environment, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), os.fsdecode(done.stderr).splitlines()


def holding(installation, *places):
    expected = installation.expected(*places)
    return {symbol: hashlib.sha256(data).hexdigest() for symbol, data in expected.items()}


def install_stale(host, site, place, library="demo"):
    """Install the pack of an earlier build, and return its file name."""
    older = {"first": fatbin_of(*EVERY, seed="older", size=800)}
    pack = joiner_files(host, older, library=library).packs[place]
    path = Path(site, "demo.device", pack.path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(stream(pack.pieces)))
    return pack.name


@pytest.mark.parametrize("moved", [EVERY, EVERY[:1], EVERY[1:2], EVERY[2:], EVERY[:2]], ids=str)
def test_packs_are_found_in_any_folders_of_sys_path(host, moved):
    installation = install(host, nodes=["/"], default=EVERY)
    for place in moved:
        installation.move_pack(place, place)
    found = python(f"sys.path += {moved}; show(load(JOINER))")
    assert found == (holding(installation, *EVERY), [])


@pytest.mark.parametrize("folder", ["", "relative/../relative", "né", "not utf-8 \udcff", "a:b"])
def test_any_entry_that_an_import_follows_is_followed(host, folder):
    installation = install(host)
    installation.move_pack("sm_80", folder)
    script = f"""
import pathlib
odd = [None, 7, b"bytes", pathlib.Path("path"), "\\ud800", "nul\\0", "x" * 9000, "lib.zip"]
sys.path[:] = [*odd, {folder!a}]
show(load(JOINER))
"""
    assert python(script) == (holding(installation, *EVERY), [])


@pytest.mark.parametrize("change", ["del sys.path", "sys.path = None", "sys.path = []"])
def test_pythonpath_stands_in_for_an_unreadable_sys_path(host, change):
    installation = install(host)
    installation.move_pack("sm_80", "elsewhere")
    found = python(f"{change}; show(load(JOINER))", PYTHONPATH="elsewhere")
    assert found == (holding(installation, *EVERY), [])


def test_what_python_would_not_search_is_not_searched(host):
    installation = install(host)
    installation.move_pack("sm_80", "elsewhere")
    found = python("sys.path[:] = ['nowhere']; show(load(JOINER))", PYTHONPATH="elsewhere")
    assert found == (holding(installation, "sm_75", "sm_90"), [])


def test_a_copied_joiner_does_not_search_the_folder_above_it(host):
    """A frozen program unpacks itself just below the temporary folder, where anyone can write."""
    installation = install(host)
    installation.move_pack("sm_80", "tmp")
    installation.path("").rename("tmp/frozen")
    joiner = f"./tmp/frozen/{Path(JOINER).name}"
    assert python("show(load(JOINER))", joiner) == (holding(installation, "sm_75", "sm_90"), [])


def test_with_every_pack_beside_the_host_nothing_is_searched(host):
    installation = install(host)
    script = """
libc = ctypes.CDLL(None)
watcher = libc.inotify_init1(os.O_NONBLOCK)
libc.inotify_add_watch(watcher, b"elsewhere/demo.device/packs", 0x20)  # IN_OPEN
sys.path.append("elsewhere")
load(JOINER)
print(json.dumps(libc.read(watcher, ctypes.create_string_buffer(4096), 4096) > 0))
"""
    Path("elsewhere/demo.device/packs").mkdir(parents=True)
    assert python(script) == (False, [])
    installation.with_places("sm_90")
    assert python(script) == (True, [])


def test_reading_sys_path_leaves_no_reference_or_descriptor(host):
    install(host).move_pack("sm_80", "elsewhere")
    script = """
sys.path += ["elsewhere", object()]
def state():
    return [sys.getrefcount(x) for x in (sys.path, *sys.path[-2:])], os.listdir("/proc/self/fd")
before = state()
load(JOINER)
print(json.dumps(before == state()))
"""
    assert python(script) == (True, [])


def test_without_the_gil_pythonpath_is_followed(host):
    installation = install(host, default=EVERY)
    for place in EVERY[:2]:
        installation.move_pack(place, place)
    found = python("show(load_natively(JOINER))", PYTHONPATH="sm_75::sm_80")
    assert found == (holding(installation, *EVERY), [])


def test_without_the_gil_an_earlier_joiner_tells_sys_path(host):
    installation = install(host, default=EVERY)
    installation.move_pack("sm_80", "elsewhere")
    install(host, soname="libdevice-earlier.so", library="earlier").move_pack("sm_80", "elsewhere")
    script = """
sys.path.append("elsewhere")
load("./site/demo.device/libdevice-earlier.so")
show(load_natively(JOINER))
"""
    assert python(script) == (holding(installation, *EVERY), [])


def test_without_the_gil_a_lack_of_default_addons_is_said(host):
    installation = install(host, default=["sm_80"])
    script = "sys.path.append('elsewhere'); show(load_natively(JOINER))"
    installation.with_places("sm_80")
    assert python(script) == (holding(installation, "sm_80"), [])
    installation.with_places(*EVERY).move_pack("sm_80", "elsewhere")
    assert python(script) == (holding(installation, "sm_75", "sm_90"), [NO_SYS_PATH])
    assert python(script, WHEELSLIM_QUIET="1")[1] == []


@pytest.mark.parametrize("way", ["demo/..", "demo/sub/../..", "demo/./sub//../.."])
def test_a_farm_of_links_needs_no_sys_path(host, way):
    installation = install(host, default=EVERY)
    installation.move_pack("sm_80", "farm")
    Path("site/demo/sub").mkdir(parents=True)
    Path("farm/demo").symlink_to("../site/demo")
    found = python("show(load_natively(JOINER))", f"./farm/{way}/{JOINER}")
    assert found == (holding(installation, *EVERY), [])


@pytest.mark.parametrize("linked", ["", "METADATA"])
def test_addons_that_a_farm_left_out_are_found_by_their_metadata(host, linked):
    """As in a venv of pex, the folder that the wheels share is a link into the first of them."""
    installation = install(host, default=EVERY)
    Path("farm").mkdir()
    Path("farm/demo.device").symlink_to("../site/demo.device")
    for place, name in zip(EVERY, ("other", "demo_device_a", "demo_device_b"), strict=True):
        installation.move_pack(place, name)
        metadata = Path(name, f"{name}-1.0.dist-info/METADATA").absolute()
        metadata.parent.mkdir()
        metadata.touch()
        link = Path("farm", metadata.parent.name, linked)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(metadata.parent / linked)
    found = python("sys.path.append('farm'); show(load(JOINER))")
    assert found == (holding(installation, "sm_80", "sm_90"), [])


@pytest.mark.parametrize("library", ["demo", "renamed"])
@pytest.mark.parametrize("site", ["site", "elsewhere"])
def test_a_stale_pack_is_named_wherever_it_lies_and_whatever_it_was_for(host, site, library):
    installation = install(host, nodes=["/"]).with_places("sm_90")
    name = install_stale(host, site, "sm_80", library)
    script = "sys.path += ['site', 'elsewhere']; show(load(JOINER))"
    found, (error,) = python(script, WHEELSLIM_QUIET="1")
    assert found == holding(installation, "sm_90")
    assert name in error and "another build" in error and error.endswith(cure_for("sm_80"))


def test_of_several_stale_packs_the_librarys_own_is_named(host):
    install(host).with_places()
    names = [install_stale(host, "site", "sm_80", library) for library in ("a", "demo", "z")]
    (error,) = python("show(load(JOINER))")[1]
    assert names[1] in error


@pytest.mark.parametrize("site", ["site", "first"])
@pytest.mark.parametrize("fault", ["stale", "cut"])
def test_a_bad_pack_in_one_folder_does_not_hide_a_good_one(host, site, fault):
    installation = install(host)
    good = installation.move_pack("sm_80", "second")
    install_stale(host, site, "sm_80")
    if fault == "cut":
        Path(site, "demo.device/packs", good.name).write_bytes(good.read_bytes()[:-1])
    found = python("sys.path += ['first', 'second']; show(load(JOINER))")
    assert found == (holding(installation, *EVERY), [])


@pytest.mark.parametrize("length", [0, 40, 1000, 3072, 20_000, -1])
def test_a_cut_pack_in_another_folder_is_named(host, length):
    installation = install(host)
    path = installation.move_pack("sm_80", "elsewhere")
    path.write_bytes(path.read_bytes()[:length])
    found, (error,) = python("sys.path.append('elsewhere'); show(load(JOINER))")
    assert found == holding(installation, "sm_75", "sm_90")
    assert f"elsewhere/demo.device/packs/{path.name}" in error and "cut short" in error


@pytest.mark.parametrize("present", ["sm_90", "sm_90-part2"])
def test_a_group_that_lacks_a_part_is_named(host, present):
    installation = install(host, places={"sm_80": "sm_90-part2"}).with_places(present)
    (absent,) = {"sm_90", "sm_90-part2"} - {present}
    installation.path("packs").rename("linked")
    (error,) = python("show(load(JOINER))", LD_LIBRARY_PATH="linked")[1]
    assert installation.pack(absent).name in error and error.endswith(cure_for("sm_90"))


def test_a_part_that_only_another_library_uses_shows_the_group(host):
    installation = install(host, places={"sm_90": "sm_90-part2"}).with_places()
    install_stale(host, "site", "sm_90", "other")
    (error,) = python("show(load(JOINER))")[1]
    assert installation.pack("sm_90-part2").name in error and "a part of an add-on" in error


def test_a_group_is_not_taken_for_one_whose_name_it_starts(host):
    installation = install(host, places={"sm_75": "sm_8", "sm_90": "sm_80-shared"})
    for place in installation.files.packs:
        installation.with_places(place)
        assert python("show(load(JOINER))")[1] == []


def test_addons_that_are_left_out_need_no_word_unless_all_are(host):
    installation = install(host, nodes=["/"], default=EVERY).with_places("sm_90")
    installation.move_pack("sm_90", "elsewhere")
    assert python("sys.path.append('elsewhere'); show(load(JOINER))")[1] == []
    assert python("show(load(JOINER))")[1] == [ADVICE]


def test_one_free_descriptor_is_enough(host):
    installation = install(host)
    for place in EVERY[:2]:
        installation.move_pack(place, place)
    script = f"""
import resource
sys.path += {EVERY}
os.closerange(3, 99)
resource.setrlimit(resource.RLIMIT_NOFILE, (4, 4))
show(load(JOINER))
"""
    assert python(script) == (holding(installation, *EVERY), [])


def test_the_joiners_of_a_process_share_one_budget_of_mappings(host):
    """Each library has 2,000 small runs that could be mapped, and a large one."""
    # Runs of whole pages can all be mapped from the one copy in their pack.
    overhead = len(make_slice("sm_80", code(0, 8192))) - 8192
    small = [make_slice(target, code(target, 12_288 - overhead)) for target in ("sm_80", "sm_90")]
    large = make_slice("sm_100", code("large", 2**20))
    installation = install(host, {"first": make_fatbin([large, *small * 1000])})
    for number in range(6):
        installation.write(f"libdevice-{number}.so", installation.files.joiner)
    script = """
counts = []
for number in range(6):
    load(f"./site/demo.device/libdevice-{number}.so")
    counts.append(sum("/packs/" in line for line in open("/proc/self/maps")))
print(json.dumps([after - before for before, after in zip(counts, counts[1:])]))
"""
    assert python(script) == ([2001, 2001, 6144 - 3 * 2001, 1, 1], [])
