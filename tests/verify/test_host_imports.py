"""The verifier accepts a detached library only if the linker would join it to the same code."""

import struct

import pytest
from support import hosts
from support.detached import SONAME, detach, plan, write_device_library
from support.elf import make_library
from support.images import read_elf
from support.synthetic import fatbin_of, flipped, patched
from support.wheels import fixture

from wheelslim import VerificationError
from wheelslim.formats.elf import builder
from wheelslim.formats.elf import detach as elf_detach
from wheelslim.formats.elf.dynamic import DT_NEEDED, DT_RPATH, DT_RUNPATH
from wheelslim.formats.references import pins
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import DynamicTables
from wheelslim.verify.read.library import read_image
from wheelslim.verify.same.host_code import check_host_code

FATBINS = [fatbin_of("sm_80", "sm_90", seed=n, size=9000) for n in range(3)]
LIBRARIES = {name: fixture(name) for name in ("plain.so", "patched.so", "relr.so", "lld.so")}
LIBRARIES["old hash"] = make_library(FATBINS)


@pytest.fixture(scope="module")
def host_of():
    return hosts.host_of


def in_entries(change):
    def entries(*given, real=elf_detach._entries):
        return change(real(*given))

    return elf_detach, "_entries", entries


def retagged(old, new):
    return in_entries(lambda rows: [r._replace(tag=new) if r.tag == old else r for r in rows])


def without(tag):
    return in_entries(lambda rows: [row for row in rows if row.tag != tag])


def unsorted_hash(names, first, real=builder._gnu_hash):
    order, table = real(names, first)
    return order[::-1], table


BUGS = {
    "DT_RELACOUNT stays": ("plain.so", (elf_detach, "DT_RELACOUNT", -1), "DT_RELACOUNT"),
    "a new DT_RUNPATH": ("plain.so", retagged(DT_RPATH, DT_RUNPATH), "search path"),
    "the kind of path changes": ("patched.so", retagged(DT_RUNPATH, DT_RPATH), "search path"),
    "no $ORIGIN": ("patched.so", (elf_detach, "ORIGIN", b"."), "search path"),
    "nothing is needed": ("lld.so", without(DT_NEEDED), "DT_NEEDED should list"),
    "DT_INIT is lost": ("lld.so", without(12), "dynamic section"),
    "a version": ("plain.so", (elf_detach, "_ANY_VERSION", b"\2\0"), "symbol versions"),
    "weak symbols": ("plain.so", (elf_detach, "GLOBAL_OBJECT", 0x21), "undefined object"),
    "relocation type": ("plain.so", (elf_detach, "ABSOLUTE_RELOCATIONS", {62: 6}), "addresses of"),
    "RELR is lost": ("relr.so", (elf_detach, "_pack_relr", lambda s: [min(s)]), "other reloc"),
    "short chains": ("old hash", (elf_detach, "_with_longer_chains", lambda t, n: t), "hash table"),
    "symbols out of order": ("plain.so", (builder, "_gnu_hash", unsorted_hash), "defines"),
}


@pytest.mark.parametrize("kind", BUGS)
def test_a_bug_in_detaching(host_of, monkeypatch, tmp_path, kind):
    name, bug, message = BUGS[kind]
    monkeypatch.setattr(*bug)
    result = detach(host_of(LIBRARIES[name]), tmp_path / "out")
    with pytest.raises(VerificationError, match=message):
        result.verify()


@pytest.mark.parametrize(
    ("section", "offset", "message"),
    [
        (".dynsym", 28, "dynamic symbols"),
        (".dynstr", 3, "their names"),
        (".gnu.version", 2, "versions"),
        (".gnu.hash", 16, "loaded bytes changed"),
        (".rela.dyn", 16, "other relocations"),
        (".rela.plt", 12, "loaded bytes changed"),
    ],
)
def test_any_other_change_to_a_table(host_of, tmp_path, section, offset, message):
    result = detach(host_of(fixture("plain.so")), tmp_path / "out")
    data = result.path.read_bytes()
    start = read_elf(data).get_section_by_name(section)["sh_offset"]
    result.path.write_bytes(flipped(data, start + offset))
    with pytest.raises(VerificationError, match=message):
        result.verify()


def test_a_new_dynamic_section_has_to_be_writable(host_of, tmp_path):
    result = detach(host_of(fixture("lld.so")), tmp_path / "out")
    data = result.path.read_bytes()
    kinds = [segment["p_type"] for segment in read_elf(data).iter_segments()]
    last = 64 + 56 * max(n for n, kind in enumerate(kinds) if kind == "PT_LOAD")
    result.path.write_bytes(patched(data, last + 4, struct.pack("<I", 4)))
    with pytest.raises(VerificationError, match="lacks the permissions that it needs"):
        result.verify()


def test_a_pinned_fatbin_that_leaves(host_of, monkeypatch, tmp_path):
    monkeypatch.setattr(pins, "pinned_addresses", lambda *given: set())
    host = host_of(make_library(FATBINS, pointers=lambda starts: [starts[1] + 8]))
    with pytest.raises(VerificationError, match="a relocation points at"):
        detach(host, tmp_path / "out").verify()


@pytest.mark.parametrize(
    ("soname", "message"), [(None, "fatbin wrappers changed"), ("b.so", "b.so")]
)
def test_only_the_named_device_library_is_accepted(host_of, tmp_path, soname, message):
    result = detach(host_of(fixture("plain.so")), tmp_path / "out")
    old, new = read_image(result.original), read_image(Span.of_file(result.path))
    with pytest.raises(VerificationError, match=message):
        check_host_code(old, new, [], "debug", soname)


@pytest.mark.parametrize("allowed", [(), ("../other",), ("../device",)])
def test_only_the_named_folders_may_join_the_search_path(host_of, tmp_path, allowed):
    folders = ("../../device", "../device")
    result = detach(host_of(fixture("patched.so")), tmp_path / "out", folders=folders)
    result.verify()
    result.folders = allowed
    with pytest.raises(VerificationError, match="search path"):
        result.verify()


def test_a_device_library_off_the_search_path_is_not_found(host_of, tmp_path):
    result = detach(host_of(fixture("plain.so")), tmp_path / "out", folders=("../device",))
    (tmp_path / "device" / SONAME).rename(result.path.with_name(SONAME))
    with pytest.raises(VerificationError, match=f"not on its search path: .*{SONAME}"):
        result.verify()


def test_a_device_library_of_another_build(host_of, tmp_path):
    host = host_of(fixture("plain.so"))
    result = detach(host, tmp_path / "out")
    write_device_library(host, tmp_path / "out", plan(host, salt=b"another build")[1])
    with pytest.raises(VerificationError, match="no library defines its symbol code_"):
        result.verify()


@pytest.mark.parametrize("name", LIBRARIES)
def test_symbols_are_found_through_the_linkers_hash_tables(tmp_path, name):
    (tmp_path / "a.so").write_bytes(LIBRARIES[name])
    tables = DynamicTables(read_image(Span.of_file(tmp_path / "a.so")))
    symbols = read_elf(LIBRARIES[name]).get_section_by_name(".dynsym")
    (expected,) = symbols.get_symbol_by_name("fixture_answer")
    assert tables.look_up("fixture_answer").value == expected["st_value"]
    assert tables.look_up("fixture_question") is tables.look_up("cudaMalloc") is None
