"""Which fatbins have to stay where they are, since more than a wrapper points at them."""

import struct

import pefile
import pytest
from support import instructions
from support.elf import AARCH64, X86_64, make_library
from support.fatbins import SIGNATURE, targets
from support.hosts import pinned_wrappers
from support.images import loads, read_elf
from support.synthetic import fatbin_of, patched
from support.wheels import fixture

FATBINS = [fatbin_of("sm_80", "sm_90", seed=n, size=9000) for n in range(4)]
# Stores to the stack, the last cut short. Read from a wrong byte, they stay out of step.
STORES = bytes.fromhex("40 88 b4 24 3a 05 00 00") * 20 + bytes.fromhex("40 88 b4 24")
FORMS = {name: (X86_64, form) for name, form in instructions.X86.items()}
FORMS |= {name: (AARCH64, form) for name, form in instructions.AARCH64_PLAIN.items()}
FORMS |= {name: (AARCH64, form) for name, form in instructions.AARCH64_INDIRECT.items()}


def using(form, machine=X86_64, index=2, offset=0):
    return make_library(
        FATBINS, machine=machine, code=lambda at, starts: form(at, starts[index] + offset)
    )


@pytest.mark.parametrize("name", FORMS)
def test_code_that_reads_a_size_pins_that_fatbin_alone(host_of, name):
    machine, form = FORMS[name]
    assert pinned_wrappers(host_of(using(form, machine, offset=8))) == [2]


@pytest.mark.parametrize("name", FORMS)
def test_the_start_of_one_fatbin_may_be_the_end_of_another(host_of, name):
    machine, form = FORMS[name]
    assert pinned_wrappers(host_of(using(form, machine))) == [1, 2]


def test_a_page_that_passes_through_the_stack_is_followed(host_of):
    assert 2 in pinned_wrappers(host_of(using(instructions.spilled, AARCH64)))


def test_a_section_anchor_pins_what_it_reaches(host_of):
    library = using(instructions.AARCH64_PLAIN["adrp add"], AARCH64, offset=-3000)
    assert pinned_wrappers(host_of(library)) == [1, 2]


@pytest.mark.parametrize(
    "library",
    [
        make_library(FATBINS),
        using(instructions.X86["lea"], offset=5000),
        # The same bytes as `mov eax, [rip + ...]`, inside the immediate of a movabs.
        using(lambda at, to: b"\x48\xb8\0\0" + instructions.X86["mov eax"](at + 4, to)),
        using(lambda at, to: STORES + instructions.X86["mov eax"](at + len(STORES), to)),
        using(instructions.overwritten, AARCH64),
        using(instructions.X86["lea"], index=3, offset=len(FATBINS[3])),
    ],
    ids=[
        "no code",
        "deep inside",
        "part of an instruction",
        "in repetitive code",
        "overwritten",
        "the next section",
    ],
)
def test_chance_matches_pin_nothing(host_of, library):
    assert host_of(library).pinned == frozenset()


def test_a_relocated_pointer_pins_wherever_it_falls(host_of):
    library = make_library(FATBINS, pointers=lambda starts: [starts[1] + 5000])
    assert pinned_wrappers(host_of(library)) == [1]


def test_pointers_to_both_ends_of_a_section_pin_all(host_of):
    library = make_library(FATBINS, pointers=lambda s: [s[0], s[3] + len(FATBINS[3])])
    assert pinned_wrappers(host_of(library)) == [0, 1, 2, 3]


def test_a_dynamic_symbol_pins_and_is_listed(host_of):
    library = make_library(FATBINS)
    binary = read_elf(library)
    start = binary.get_section_by_name(".nv_fatbin")["sh_addr"] + len(FATBINS[0])
    fields = struct.pack("<HQQ", binary.get_section_index(".nv_fatbin"), start, len(FATBINS[1]))
    host = host_of(
        patched(library, binary.get_section_by_name(".dynsym")["sh_offset"] + 30, fields)
    )
    assert (pinned_wrappers(host), host.exports) == ([1], {"fixture_answer": start})


def test_a_program_may_hold_an_address_as_a_number(host_of):
    library = using(lambda at, to: b"\xb8" + struct.pack("<I", to), offset=8)  # mov eax, imm32
    assert pinned_wrappers(host_of(library)) == []
    assert pinned_wrappers(host_of(patched(library, 16, b"\2"))) == [2]


def test_code_that_cannot_be_searched_pins_all(host_of):
    power = 21
    host = host_of(make_library(FATBINS, machine=power))
    start = host.device_regions[0].offset
    assert host.pinned == {start + index * len(FATBINS[0]) for index in range(4)}


@pytest.mark.parametrize("kind", ["nothing", "lea", "rva in code", "rva in data"])
def test_a_dll_that_uses_its_second_fatbin(host_of, kind):
    dll = fixture("windows.dll")
    binary = pefile.PE(data=dll)
    second = binary.get_rva_from_offset(dll.rindex(SIGNATURE))
    text, data = (binary.sections[index] for index in (0, 1))
    place, content = {
        "nothing": (text, b""),
        "lea": (text, instructions.X86["lea"](text.VirtualAddress, second)),
        "rva in code": (text, b"\x8b\x81" + struct.pack("<I", second)),  # mov eax, [rcx + rva]
        "rva in data": (data, struct.pack("<I", second)),
    }[kind]
    host = host_of(patched(dll, place.PointerToRawData, content))
    assert (1 in pinned_wrappers(host)) == (kind != "nothing")


def test_a_pinned_fatbin_shrinks_in_place_and_its_old_length_stays_loaded(slim):
    library = using(instructions.X86["lea"], index=3, offset=8)
    start = library.rindex(SIGNATURE)  # its address too
    after = slim({"a.so": library}, arch="8.0").after["a.so"]
    assert targets(after) == [["sm_80"]] * 4
    assert after.startswith(SIGNATURE, start)
    end = start + len(FATBINS[3])
    assert any(s.p_vaddr <= start and end <= s.p_vaddr + s.p_memsz for s in loads(after))


def test_a_section_that_is_walked_from_end_to_end_is_left_alone(host_of):
    library = make_library(FATBINS[:1], FATBINS[1:])
    walked = library.replace(b"fixture_static_helper\0", b"__stop___nv_relfatbin\0")
    assert host_of(library).why_left_alone == ""
    assert "__stop___nv_relfatbin" in host_of(walked).why_left_alone


def test_a_library_whose_link_is_in_another_says_so(host_of):
    library = fixture("rdc.so")
    name = b"__cudaRegisterLinkedBinary"
    binary = read_elf(library)
    table = binary.get_section_by_name(".dynsym")
    number = next(n for n, s in enumerate(table.iter_symbols()) if s.name.encode().startswith(name))
    undefined = patched(library, table["sh_offset"] + 24 * number + 6, bytes(2))
    assert (host_of(library).links_elsewhere, host_of(undefined).links_elsewhere) == (False, True)
