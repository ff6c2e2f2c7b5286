"""Editing ELF files without disturbing what is loaded."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.elf import make_library
from support.fatbins import SIGNATURE, targets
from support.images import host_image, loads, needs_loader, notes, read_elf, sections, wrapped
from support.loader import registered_targets
from support.synthetic import code, fatbin_of
from support.wheels import fixture, make_wheel


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    sizes=st.lists(st.sampled_from([8, 1000, 4096, 9000, 70_000]), min_size=1, max_size=4),
    objects=st.integers(0, 2),
    align=st.sampled_from([4096, 16384, 65536]),
    debug_size=st.sampled_from([0, 1, 5000]),
    unwrapped=st.sets(st.integers(0, 3)),
    note=st.booleans(),
    strip=st.sampled_from(["none", "debug", "all"]),
)
def test_any_layout_keeps_its_loaded_bytes(
    slim, sizes, objects, align, debug_size, unwrapped, note, strip
):
    def build(*held):
        return make_library(
            [fatbin_of(*held, seed=n, size=size) for n, size in enumerate(sizes)],
            [fatbin_of(*held, seed=f"object {n}", size=9000) for n in range(objects)],
            align=align,
            debug_size=debug_size,
            unwrapped=unwrapped,
            note=note,
        )

    before = build("sm_75", "sm_80", "sm_90")
    after = slim({"a.so": before}, arch="8.0", strip=strip).after["a.so"]
    assert host_image(after) == host_image(before)
    assert wrapped(after) == wrapped(build("sm_80"))
    assert targets(after) == [["sm_80"]] * (len(sizes) + objects)
    assert len(after) <= len(before)


@needs_loader
@pytest.mark.parametrize("align", [4096, 65536])
def test_freed_pages_leave_the_file(slim, align):
    library = make_library([fatbin_of("sm_80", "sm_90", size=200_000)] * 2, align=align)
    result = slim({"a.so": library}, arch="8.0")
    assert len(result.after["a.so"]) <= len(library) - 400_000 + align
    assert registered_targets(result.extract("a.so")) == [["sm_80"]] * 2


@needs_loader
@pytest.mark.parametrize("note", [True, False])
def test_two_cuts_cost_no_program_header(slim, note):
    held = [fatbin_of("sm_80", "sm_90", size=100_000)]
    library = make_library(held, held, note=note)
    result = slim({"a.so": library}, arch="8.0")
    after = result.after["a.so"]
    assert len(after) <= len(library) - 200_000 + 2 * 4096
    assert len(loads(after)) == len(loads(library)) + 2
    assert notes(after) == notes(library)
    assert registered_targets(result.extract("a.so")) == [["sm_80"]] * 2


@needs_loader
@pytest.mark.parametrize("name", ["plain.so", "gold.so", "lld.so", "mold.so", "patched.so"])
def test_a_slimmed_library_can_be_cut_again(slim, name):
    first = slim({name: fixture(name)}, arch="7.5 8.0")
    second = slim(first.output, arch="8.0")
    assert len(second.after[name]) < len(first.after[name]) - 20_000
    assert host_image(second.after[name]) == host_image(fixture(name))
    assert registered_targets(second.extract(name)) == [["sm_80"]] * 2


def test_a_fixed_program_is_left_no_room_that_patchelf_would_take_for_its_dynamic_section(slim):
    binary = read_elf(slim({"a": fixture("program")}, arch="8.0").after["a"])
    first = min(section["sh_offset"] for section in binary.iter_sections() if section["sh_size"])
    assert binary.num_segments() == read_elf(fixture("program")).num_segments() + 1
    assert first - (64 + 56 * binary.num_segments()) < 56


def test_a_note_that_the_library_points_at_keeps_its_address(slim):
    def address_of_note(data):
        return read_elf(data).get_section_by_name(".note.gnu.build-id")["sh_addr"]

    held = [fatbin_of("sm_80", "sm_90", size=20_000)]
    address = address_of_note(make_library(held))
    assert address_of_note(slim({"a.so": make_library(held)}, arch="8.0").after["a.so"]) != address
    library = make_library(held, pointers=lambda starts: [address + 16])
    after = slim({"a.so": library}, arch="8.0").after["a.so"]
    assert (address_of_note(after), targets(after)) == (address, [["sm_80"]])


@needs_loader
def test_space_that_cannot_be_cut_is_zeroed_and_reported(slim):
    # Later segments can only move by their alignment.
    library = make_library([fatbin_of("sm_80", "sm_90", size=200_000)], align=2**18)
    result = slim({"a.so": library}, arch="8.0")
    assert code(("", "sm_90"), 200_000)[-64:] not in result.after["a.so"]
    assert any("zeroed" in note for note in result.library("a.so").notes)
    assert registered_targets(result.extract("a.so")) == [["sm_80"]]


def test_an_unwrapped_fatbin_keeps_its_address(slim):
    def address_of_second(data):
        section = read_elf(data).get_section_by_name(".nv_fatbin")
        return section["sh_addr"] + section.data().index(SIGNATURE, 1)

    library = make_library([fatbin_of("sm_80", "sm_90")] * 3, unwrapped=[1])
    after = slim({"a.so": library}, arch="8.0").after["a.so"]
    assert targets(after) == [["sm_80"]] * 3
    assert address_of_second(after) == address_of_second(library)


def test_a_foreign_library_keeps_its_alignment(slim, tmp_path):
    before = fixture("aarch64.so")
    wheel = make_wheel(tmp_path, {"a.so": before}, tag="py3-none-linux_aarch64")
    after = slim(wheel, arch="8.7").after["a.so"]
    assert len(after) < len(before)
    assert {segment.p_align for segment in loads(after)} == {65536}


@pytest.mark.parametrize("name", ["host.so", "host_zdebug.so", "host32.so", "patched.so"])
def test_stripping_shrinks_the_file(slim, tmp_path, name):
    before = fixture(name)
    debug = sum(len(data) for key, data in sections(before).items() if "debug" in key)
    tag = "py3-none-linux_i686" if name == "host32.so" else "py3-none-linux_x86_64"
    after = slim(make_wheel(tmp_path, {name: before}, tag=tag)).after[name]
    assert len(after) <= len(before) - debug // 2 < len(before)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("libx.a", b"!<arch>\n" + fixture("debug.so"), "static archive"),
        ("tool", fixture("program") + b"a payload of its own", "appended"),
        ("libx.so", b"/* GNU ld script */\nGROUP ( libx.so.1 )\n", "linker script"),
    ],
    ids=["archive", "appended", "script"],
)
def test_lookalikes_are_left_alone_with_a_reason(slim, name, content, reason):
    result = slim({name: content})
    assert result.after[name] == content
    assert reason in result.report.left_alone[name]


@pytest.mark.parametrize("name", ["demo/engine", "demo-1.0.data/platlib/libx.so.1", "demo/x.txt"])
def test_a_library_is_found_by_its_content(slim, name):
    assert ".debug_info" not in sections(slim({name: fixture("host.so")}).after[name])
