"""Moving fatbins to another library, from which the dynamic linker then supplies them."""

import struct
import subprocess

import pytest
from support.detached import SONAME, detach, plan, write_device_library
from support.elf import make_library
from support.fatbins import targets
from support.hosts import pinned_wrappers
from support.images import loads, needs_loader, notes, read_elf
from support.loader import registered_targets
from support.synthetic import fatbin_of, patched
from support.wheels import FIXTURES, fixture, make_wheel

from wheelslim.formats.binary import Detach
from wheelslim.support.spans import total_size

LOADABLE = ["plain.so", "gold.so", "lld.so", "mold.so", "relr.so", "patched.so", "padded.so"]
LOADABLE += ["rdc.so", "rdc_ptx.so", "hip.so", "hip_compressed.so"]
ALL = [*LOADABLE, "aarch64.so", "musl.so", "program_pie"]
FATBINS = [fatbin_of("sm_80", "sm_90", seed=n, size=9000) for n in range(3)]


def search_paths(path):
    tags = read_elf(path.read_bytes()).get_section_by_name(".dynamic").iter_tags()
    return [(t["d_tag"], getattr(t, t["d_tag"][3:].lower())) for t in tags if "PATH" in t["d_tag"]]


@pytest.mark.parametrize("name", ALL)
def test_the_host_loses_its_device_code_and_nothing_else(host_of, tmp_path, name):
    host = host_of(fixture(name))
    result = detach(host, tmp_path / "out")
    result.verify()
    after = result.path.read_bytes()
    moved = sum(total_size(container.pieces) for container in plan(host)[1])
    # Each cut may leave up to a page, and so may the tables that grew.
    pages = len(host.device_regions) + 1
    assert len(after) <= len(host.data) - moved + pages * max(s.p_align for s in loads(after))
    assert notes(after) == notes(fixture(name))
    assert len(targets(after)) == (2 if name == "padded.so" else 0)


@needs_loader
@pytest.mark.parametrize("staying", [(), (0,)])
@pytest.mark.parametrize("name", LOADABLE)
def test_the_same_fatbins_are_registered(host_of, tmp_path, name, staying):
    result = detach(host_of(fixture(name)), tmp_path / "out", staying)
    result.verify()
    assert registered_targets(result.path) == registered_targets(FIXTURES / name)


@needs_loader
def test_a_library_with_only_the_old_hash_table(host_of, tmp_path):
    result = detach(host_of(make_library(FATBINS)), tmp_path / "out")
    result.verify()
    assert registered_targets(result.path) == [["sm_80", "sm_90"]] * 3


@needs_loader
def test_a_position_independent_program_runs(host_of, tmp_path):
    result = detach(host_of(fixture("program_pie")), tmp_path / "out")
    ran = subprocess.run([result.path], capture_output=True, text=True, check=True)
    assert ran.stdout == "fatbin 0: 4 slices\nfatbin 1: 4 slices\n"


@needs_loader
def test_a_device_library_of_another_build_does_not_load(host_of, tmp_path):
    host = host_of(fixture("plain.so"))
    result = detach(host, tmp_path / "out")
    write_device_library(host, tmp_path / "out", plan(host, salt=b"another build")[1])
    with pytest.raises(AssertionError, match="undefined symbol: code_"):
        registered_targets(result.path)
    result.path.with_name(SONAME).unlink()
    with pytest.raises(AssertionError, match=f"{SONAME}: cannot open"):
        registered_targets(result.path)


def test_origin_joins_the_search_path_that_is_in_use(host_of, tmp_path):
    ((_, old),) = search_paths(FIXTURES / "patched.so")
    with_runpath = detach(host_of(fixture("patched.so")), tmp_path / "runpath")
    assert search_paths(with_runpath.path) == [("DT_RUNPATH", f"{old}:$ORIGIN/.")]
    without = detach(host_of(fixture("plain.so")), tmp_path / "none", staying=[0])
    assert search_paths(without.path) == [("DT_RPATH", "$ORIGIN/.")]


@needs_loader
@pytest.mark.parametrize(("name", "tag"), [("plain.so", "DT_RPATH"), ("patched.so", "DT_RUNPATH")])
def test_with_folders_the_host_gains_no_bare_origin(host_of, tmp_path, name, tag):
    host, folders = host_of(fixture(name)), ("../../device", "../device")
    old = [path for _, path in search_paths(FIXTURES / name)]
    result = detach(host, tmp_path / "out", folders=folders)
    assert search_paths(result.path) == [
        (tag, ":".join([*old, *(f"$ORIGIN/{f}" for f in folders)]))
    ]
    assert registered_targets(result.path) == registered_targets(FIXTURES / name)
    edit, _ = plan(host, folders=folders)
    unnameable = edit.detach._replace(folders=("../a:b",))
    assert "cannot name" in host.why_not_detachable(unnameable, edit.used)


@pytest.mark.parametrize("name", ["plain.so", "lld.so", "relr.so", "patched.so", "hip.so"])
def test_both_files_read_back_and_a_repair_leaves_the_host(slim, host_of, tmp_path, name):
    original = host_of(fixture(name))
    result = detach(original, tmp_path / "out")
    symbols = plan(original)[0].detach.symbols
    host = host_of(result.path.read_bytes())
    assert [w.symbol for w in host.wrappers] == [symbols[w.target] for w in original.wrappers]
    assert (host.why_left_alone, list(host.needed)) == ("", [*original.needed, SONAME])

    library = host_of(result.path.with_name(SONAME).read_bytes())
    assert (library.why_left_alone, library.exports.keys()) == ("", set(symbols.values()))
    assert library.pinned == set(library.exports.values())
    for offset, symbol in symbols.items():
        assert library.data.read(library.exports[symbol], 999) == original.data.read(offset, 999)
    files = {"host.so": result.path.read_bytes(), SONAME: library.data.read()}
    repaired = slim(make_wheel(tmp_path, files))
    assert repaired.after["host.so"] == files["host.so"]
    assert not repaired.report.left_alone


@needs_loader
def test_many_symbols_and_identical_fatbins(host_of, tmp_path):
    fatbins = [fatbin_of("sm_80", seed=n % 150, size=600) for n in range(200)]
    result = detach(host_of(make_library(fatbins)), tmp_path / "out")
    result.verify()
    assert registered_targets(result.path) == [["sm_80"]] * 200
    assert len(targets(result.path.with_name(SONAME).read_bytes())) == 150


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        (fixture("windows.dll"), "not an ELF"),
        (fixture("program"), "not position-independent"),
        (make_library(FATBINS, machine=21), "neither x86-64 nor aarch64"),
        (make_library([fatbin_of("sm_80", size=8)]), "cannot move those tables into the space"),
        (fixture("plain.so") + b"a payload", "appended"),
    ],
    ids=["dll", "fixed address", "machine", "no room", "left alone"],
)
def test_what_cannot_be_detached_says_why(host_of, library, reason):
    host = host_of(library)
    edit, _ = plan(host)
    assert reason in host.why_not_detachable(edit.detach, edit.used)


def test_a_fatbin_that_is_pinned_or_has_no_wrapper_cannot_leave(host_of):
    host = host_of(make_library(FATBINS, pointers=lambda starts: [starts[0] + 8], unwrapped=[1]))
    assert pinned_wrappers(host) == [0]
    edit, _ = plan(host, staying=[0])
    assert host.why_not_detachable(edit.detach, edit.used) == ""
    for index in (0, 1):
        offset = host.device_regions[0].offset + index * len(FATBINS[0])
        assert "may read a fatbin directly" in host.why_not_detachable(
            Detach(SONAME, {offset: "a"}, (".",)), edit.used
        )


def test_a_dynamic_section_that_is_pointed_at_does_not_move(host_of):
    def library(address):
        return make_library(FATBINS, pointers=lambda starts: [address])

    address = read_elf(library(0)).get_section_by_name(".dynamic")["sh_addr"]
    for pointer, is_detachable in ((address + 8, True), (address, False)):
        host = host_of(library(pointer))
        edit, _ = plan(host)
        assert (host.why_not_detachable(edit.detach, edit.used) == "") == is_detachable


def test_a_hash_table_that_claims_too_much_is_refused(host_of):
    library = make_library(FATBINS)
    start = read_elf(library).get_section_by_name(".hash")["sh_offset"]
    host = host_of(patched(library, start, struct.pack("<I", 2**31)))
    edit, _ = plan(host)
    assert "hash table" in host.why_not_detachable(edit.detach, edit.used)
