"""Bugs are planted in the writer's handling of concatenated slices, Tile code and SPIR-V."""

import io
from dataclasses import replace

import pytest
from elftools.elf.elffile import ELFFile
from support.elf import make_library
from support.fatbins import TILE_IR, make_concatenated, make_fatbin, make_slice
from support.synthetic import HOST_ENTRY, code, plain_bundle
from support.wheels import fixture

from wheelslim import VerificationError
from wheelslim.formats.containers import Encoded
from wheelslim.formats.cuda import fatbin, recode, slices, tile
from wheelslim.formats.elf import library as elf_library
from wheelslim.gpus import selection
from wheelslim.inventory import opening
from wheelslim.packing import builder
from wheelslim.plan import planner
from wheelslim.plan.model import LibraryPlan
from wheelslim.support.spans import Span


@pytest.fixture
def fails(slim, monkeypatch):
    """Show that a repair passes, and that with the bug planted it fails with this message."""

    def forget_choices():
        selection.choose.cache_clear()
        selection.surely_fits.cache_clear()

    def run(library, bug, message, **given):
        slim({"a.so": library}, **given)
        monkeypatch.setattr(*bug)
        forget_choices()
        with pytest.raises(VerificationError, match=message):
            slim({"a.so": library}, **given)

    yield run
    forget_choices()


def concatenated(*names, content=lambda name: code(name, 4000)):
    return make_concatenated(make_slice(name, content(name)) for name in names)


THREE_MEMBERS = make_library([make_fatbin([concatenated("sm_80", "sm_86", "sm_90")])])


def test_each_member_gets_the_code_of_the_first(fails):
    def members(*given, real=slices._members):
        return [replace(member, start=0) for member in real(*given)]

    fails(THREE_MEMBERS, (slices, "_members", members), "sm_90 slice changed", arch="H100")


def test_a_member_is_cut_short(fails):
    def decode_all(members, real=fatbin.decode_all):
        return (content[:-8] for content in real(members))

    fails(THREE_MEMBERS, (fatbin, "decode_all", decode_all), "sm_90 slice changed", arch="H100")


def test_a_member_loses_the_options_in_its_header(fails):
    def header(original, *given, real=fatbin._header):
        return real(original[:64].ljust(len(original), b"\0"), *given)

    bug = (fatbin, "_header", header)
    fails(fixture("concat.so"), bug, "sm_100 slice has a header that matches no", arch="B200")


def test_a_member_is_left_out(fails):
    def taken_apart(members, *given, real=fatbin._taken_apart, **named):
        return real(members[:1], *given, **named)

    bug = (fatbin, "_taken_apart", taken_apart)
    fails(THREE_MEMBERS, bug, "H100 .* would not load the sm_90 code", arch="A100,H100")


def test_the_kept_members_are_concatenated_anew(fails):
    def taken_apart(members, encoding, room):
        return Encoded((concatenated(*(member.label for member in members)),), "concat")

    bug = (fatbin, "_taken_apart", taken_apart)
    fails(THREE_MEMBERS, bug, "concatenated slice was rewritten", arch="A100,H100")


def test_members_are_taken_apart_unasked(fails):
    library = make_library([make_fatbin([concatenated("sm_80", "sm_90", "sm_90a")])])
    bug = (LibraryPlan, "takes_apart", lambda plan, located: True)
    fails(library, bug, "taken apart without --arch")


def test_ptx_goes_by_default_since_a_member_hides_it(fails):
    held = [make_slice("compute_90a", code("ptx", 9000)), concatenated("sm_80", "sm_90")]
    bug = (planner, "with_untouched_fatbins_whole", lambda plan: plan)
    fails(make_library([make_fatbin(held)]), bug, "taken apart without --arch")


@pytest.mark.parametrize("unwrapped", [[], [1]])
def test_members_overflow_their_room(fails, monkeypatch, unwrapped):
    # Padding of a negative size would stop the writer before the verifier had its say.
    monkeypatch.setattr(Span, "of_zeros", lambda size, real=Span.of_zeros: real(max(size, 0)))
    growing = concatenated("sm_80", "sm_86", "sm_90", content=lambda name: code("all", 4000))
    following = make_fatbin([make_slice("sm_80", bytes(64))])
    library = make_library(
        [make_fatbin([growing]), following], unwrapped=unwrapped, debug_size=9000
    )
    bug = (builder, "cramped_concatenations", lambda *_: set())
    fails(library, bug, "a.so", arch="A100,H100")


def is_for_tile(wrapper):
    section = ELFFile(io.BytesIO(fixture("tile.so"))).get_section_by_name(".nvFatBinSegmentAlt")
    return 0 <= wrapper.slot - section["sh_addr"] < section["sh_size"]


def test_tile_wrappers_are_not_repointed(fails):
    def moved_wrappers(wrappers, moves, real=elf_library.moved_wrappers):
        return real([wrapper for wrapper in wrappers if not is_for_tile(wrapper)], moves)

    bug = (elf_library, "moved_wrappers", moved_wrappers)
    fails(fixture("tile.so"), bug, "wrapper|no well-formed fatbin", arch="H100")


def test_two_tile_wrappers_get_each_others_fatbin(fails):
    def moved_wrappers(wrappers, moves, real=elf_library.moved_wrappers):
        *_, one, other = (wrapper.target for wrapper in wrappers if is_for_tile(wrapper))
        return real(wrappers, {**moves, one: moves[other], other: moves[one]})

    bug = (elf_library, "moved_wrappers", moved_wrappers)
    fails(fixture("tile.so"), bug, "content of a sm_90a slice changed", arch="H100")


def test_tile_wrappers_are_not_seen(fails):
    """Their fatbins then seem to have no wrapper, and with this second bug they move anyway."""

    def locate(host, real=opening.locate_containers):
        host.wrappers = [wrapper for wrapper in host.wrappers if not is_for_tile(wrapper)]
        return tuple(replace(located, movable=True) for located in real(host))

    fails(fixture("tile.so"), (opening, "locate_containers", locate), "wrapper|fatbin", arch="H100")


def test_a_tile_cubin_is_believed_to_be_what_its_header_says(fails):
    bug = (tile, "with_own_targets", lambda slices: slices)
    fails(fixture("tile.so"), bug, "GB10 .* would not load the compute_120 code", arch="GB10")


def test_tile_ir_is_stripped_like_ptx(fails):
    def strip(slice_, *given, real=recode.strip):
        return real(replace(slice_, is_bytecode=False), *given)

    content = b'\x7fTileIR\0\n.loc 1 2 3\n.file 1 "a.cu"\n' + b"body " * 4000 + b"\0"
    held = make_slice("compute_90", content, kind=TILE_IR, version=(13 << 8 | 3, 0))
    fails(make_library([make_fatbin([held])]), (recode, "strip", strip), "compute_90 slice changed")


def test_spirv_is_believed_to_come_before_machine_code(fails):
    def best(shape, gpu):
        return [position for position, target in enumerate(shape) if target and target.virtual]

    names = ("hipv4-amdgpu9.42-amd-amdhsa--gfx942", "hip-spirv64-amd-amdhsa--amdgcnspirv")
    bundle = plain_bundle({HOST_ENTRY: b""} | {name: code(name, 9000) for name in names})
    bug = (selection, "_best_amd", best)
    fails(make_library([bundle], hip=True), bug, "would not load the gfx942 code", arch="gfx942")
