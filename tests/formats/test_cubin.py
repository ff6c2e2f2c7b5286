"""Stripping debug sections inside cubins."""

import struct

import pytest
from support.fatbins import slices
from support.images import read_elf, sections
from support.synthetic import code, make_cubin
from support.wheels import fixture

from wheelslim.formats.cuda import cubin

FIXTURES = ["lineinfo.so", "device_debug.so", "rdc.so"]


def is_debug(name):
    return "debug_" in name and not name.endswith("debug_frame")


def cubins(library):
    return [s for fatbin in slices(library) for s in fatbin if s.target.startswith("sm_")]


@pytest.fixture(scope="module")
def result(slim):
    return slim({name: fixture(name) for name in FIXTURES}, keep_unreachable=True)


@pytest.mark.parametrize("name", FIXTURES)
def test_only_debug_sections_are_emptied(result, name):
    emptied = 0
    for old, new in zip(cubins(result.before[name]), cubins(result.after[name]), strict=True):
        if old.target != "sm_100":
            before, after = sections(old.content), sections(new.content)
            assert list(after) == list(before)
            assert after == {key: b"" if is_debug(key) else data for key, data in before.items()}
            emptied += len(old.content) - len(new.content)
    assert emptied > 0


def test_sm_100_is_left_alone_and_reported(result):
    before, after = (
        [s.content for s in cubins(files["lineinfo.so"]) if s.target == "sm_100"]
        for files in (result.before, result.after)
    )
    assert after == before != []
    assert any("sm_100" in note for note in result.library("lineinfo.so").notes)


def test_strip_none_keeps_device_debug_info(slim):
    result = slim({"a.so": fixture("lineinfo.so")}, strip="none")
    before, after = (cubins(files["a.so"]) for files in (result.before, result.after))
    assert [s.content for s in after] == [s.content for s in before]


def test_a_cubin_with_extended_section_numbering():
    kernels = [(f".text.k{n}", n.to_bytes(8, "little")) for n in range(65_300)]
    content = make_cubin([(".debug_line", code("debug", 8000)), *kernels])
    stripped = cubin.strip_debug(content, cubin.read_tables(content))
    assert len(stripped) == len(content) - 8000
    binary = read_elf(stripped)
    assert binary.num_sections() == 65_303
    assert binary.get_section(1).data() == b""
    for number in (0, 65_277, 65_278, 65_299):
        section = binary.get_section(number + 2)
        assert (section.name, section.data()) == kernels[number]


def test_a_cubin_with_an_odd_alignment_is_not_stripped():
    """The fuzzer's finding: cutting by one alignment broke another that did not divide it."""
    sections = [(".debug_line", bytes(4000)), (".text.kernel", b"code" * 4)]
    content = bytearray(make_cubin(sections))
    assert len(cubin.strip_debug(bytes(content), cubin.read_tables(bytes(content)))) < 1000
    struct.pack_into("<Q", content, len(content) - 16, 1878)
    assert cubin.strip_debug(bytes(content), cubin.read_tables(bytes(content))) == content
