"""Zero pages left by a fatbin that shrank in host data are cut from the file, but stay loaded."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.fatbins import make_fatbin, make_slice, targets
from support.images import needs_loader, read_elf
from support.programs import run, tool
from support.wheels import FIXTURES, fixture

from wheelslim import VerificationError
from wheelslim.formats.elf import blanks as elf_blanks
from wheelslim.formats.elf import library as elf
from wheelslim.formats.elf import writer as elf_writer

LIBRARY = fixture("strays.so")
READER = """
import ctypes, sys
bounds = (ctypes.c_size_t * 6).in_dll(ctypes.CDLL(sys.argv[1]), "fixture_strays")
for start, end in zip(bounds[::2], bounds[1::2]):
    sys.stdout.buffer.write(ctypes.string_at(start, end - start) + ctypes.string_at(end))
"""


@pytest.fixture(scope="module")
def zeroed(slim):
    """The result with the default limits, under which the fixture's zeros are too few to cut."""
    return slim({"a.so": LIBRARY}, arch="A100")


@pytest.fixture
def eager(monkeypatch, zeroed):
    monkeypatch.setattr(elf_blanks, "_SMALLEST", 4096)
    monkeypatch.setattr(elf_blanks, "_SMALLEST_TOTAL", 4096)


def strays_in_memory(path):
    command = [sys.executable, "-c", READER, path]
    return subprocess.run(command, capture_output=True, check=True).stdout


def test_the_file_shrinks_and_the_report_says_so(slim, zeroed, eager):
    result = slim({"a.so": LIBRARY}, arch="A100")
    after = result.after["a.so"]
    assert len(after) < len(zeroed.after["a.so"]) - 3 * 2**14
    assert targets(after) == [["sm_80"]] * 5
    assert read_elf(after).num_sections() == read_elf(zeroed.after["a.so"]).num_sections() + 6
    assert "zeroed" in " ".join(zeroed.library("a.so").notes)
    assert "zeroed" not in " ".join(result.library("a.so").notes)
    assert not slim({"a.so": after}, arch="A100").report.changed


def test_a_cut_library_can_be_cut_again(slim, eager):
    first = slim({"a.so": LIBRARY}, arch="A100,H100").after["a.so"]
    second = slim({"a.so": first}, arch="A100").after["a.so"]
    assert targets(second) == [["sm_80"]] * 5
    assert len(second) < len(first) - 3 * 2**14


@needs_loader
def test_each_stray_can_be_read_to_its_old_end(slim, zeroed, eager):
    expected = strays_in_memory(zeroed.extract("a.so"))
    assert expected.endswith(bytes(4096) + b"after stray 2")
    assert strays_in_memory(slim({"a.so": LIBRARY}, arch="A100").extract("a.so")) == expected


@pytest.mark.tools
@pytest.mark.parametrize(
    "command",
    [
        "strip --strip-all",
        "objcopy --remove-section=.comment",
        "eu-strip",
        "patchelf --set-rpath " + "/long" * 200,
    ],
    ids=lambda command: command.split()[0],
)
def test_later_tools_keep_it_whole(slim, zeroed, eager, command):
    path = slim({"a.so": LIBRARY}, arch="A100").extract("a.so")
    program, *words = command.split()
    run(tool(program), *words, path)
    assert strays_in_memory(path) == strays_in_memory(zeroed.extract("a.so"))


def test_only_glibc_is_trusted_to_fill_the_pages(slim, zeroed, eager, monkeypatch):
    files = {"a.so": LIBRARY.replace(b"libc.so.6\0", b"libc.so\0\0\0")}
    assert len(slim(files, arch="A100").after["a.so"]) == len(zeroed.after["a.so"])
    real = elf_blanks.find_blanks
    monkeypatch.setattr(elf, "find_blanks", lambda t, _, *rest: real(t, ["libc.so.6"], *rest))
    with pytest.raises(VerificationError, match="safe only in a shared library"):
        slim(files, arch="A100")


def longer(*given, real=elf_blanks.find_blanks):
    return [blank._replace(end=blank.end + 4096) for blank in real(*given)[:1]]


def only_heads(rows, blanks):
    return elf_blanks.split_sections(rows, blanks)[: len(rows)]


BUGS = {
    "loaded bytes changed": (elf, "find_blanks", longer),
    "section headers do not describe": (elf_writer, "split_sections", only_heads),
}


@pytest.mark.parametrize("message", BUGS)
def test_the_verifier_catches_bugs(slim, eager, monkeypatch, message):
    monkeypatch.setattr(*BUGS[message])
    with pytest.raises(VerificationError, match=message):
        slim({"a.so": LIBRARY}, arch="A100")


@pytest.mark.tools
@pytest.mark.parametrize("later", ["true", "strip --strip-all", "patchelf --set-rpath /a/b/c"])
def test_a_segment_with_code_and_huge_pages(slim, later):
    """Older linkers put code and data in one segment, and cutting .nv_fatbin separates the two."""
    Path("big").write_bytes(make_fatbin([make_slice("sm_90", bytes(3 * 2**20))]))
    Path("small").write_bytes(make_fatbin([make_slice("sm_90", bytes(2**19))]))
    source = (FIXTURES.parent / "src" / "strays.c").read_text()
    source = source.replace(".section .rodata", '.section .resources,\\"a\\"')
    Path("a.c").write_text(source.replace("FIRST", '"small"'))
    flags = ['-DFIRST="big"', '-DSECOND="big"', f"-I{FIXTURES.parent / 'src'}", "-fPIC", "-shared"]
    flags += ["-Wl,--no-as-needed,-z,noseparate-code,-z,max-page-size=0x200000"]
    run(tool("gcc"), *flags, "a.c", "-o", "a.so")
    result = slim({"a.so": Path("a.so").read_bytes()}, drop_arch="sm_90", allow_gpu_loss=True)
    loads = list(read_elf(result.after["a.so"]).iter_segments("PT_LOAD"))
    assert [s["p_flags"] for s in loads if s["p_memsz"] > s["p_filesz"] + 2**18] == [4] * 3
    path, (program, *words) = result.extract("a.so"), later.split()
    run(tool(program), *words, path)
    emptied = make_fatbin([]).ljust(Path("small").stat().st_size, b"\0")
    assert strays_in_memory(path) == b"".join(emptied + b"after stray %d" % n for n in range(3))
