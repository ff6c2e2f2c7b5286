"""Bugs are planted in the writer of objects and archives, and the verifier has to catch them."""

import pytest
from support.objects import make_archive, make_object, slim_file
from support.synthetic import fatbin_of

from wheelslim import VerificationError
from wheelslim.formats import ar as archive
from wheelslim.formats.elf import object_file

pytestmark = pytest.mark.usefixtures("shared_lief")

FATBINS = [fatbin_of("sm_80", "sm_90", seed=n, size=3000) for n in range(3)]
OBJECT = make_object(FATBINS)
ElfObject = object_file.ElfObject


def tampering(change):
    """Pass the patches of each object through `change(unit, section name, patch)`."""

    def patches(unit, *given, real=ElfObject.patches):
        for offset, piece in real(unit, *given):
            rows = zip(unit.tables.names, unit.tables.sections, strict=True)
            place = offset - unit.data.offset
            name = next((n for n, row in rows if row.offset <= place < row.end and place), b"")
            yield from change(unit, name, (offset, piece))

    return ElfObject, "patches", patches


def forgetting(section):
    return tampering(lambda unit, name, patch: [] if name == section else [patch])


def also_writing(section):
    def change(unit, name, patch):
        row = unit.tables.sections[unit.tables.names.index(section)]
        return [patch, (row.offset, b"\xff")] if patch[0] == 0 else [patch]

    return tampering(change)


def unpinning(unit, real=ElfObject._read_references):
    real(unit)
    unit._pinned.clear()


def archived(form):
    return make_archive([("a.o", OBJECT), ("b.o", OBJECT)], form)


NO_INDEX = (archive, "read_index", lambda members: [])
BUGS = {
    "wrappers": (OBJECT, forgetting(b".rela.nvFatBinSegment"), "a relocation does not point"),
    "debug relocations": (OBJECT, forgetting(b".rela.debug_info"), "a relocation does not point"),
    "symbols": (OBJECT, forgetting(b".symtab"), "a symbol does not mark"),
    "sizes": (
        OBJECT,
        (object_file._NewPositions, "of_end", lambda _, end: end),
        "a symbol does not",
    ),
    "code": (OBJECT, also_writing(b".text"), ".text changed"),
    "groups": (OBJECT, also_writing(b".group"), ".group changed"),
    "pins": (
        make_object(FATBINS, used_by_code=True),
        (ElfObject, "_read_references", unpinning),
        "code points at it",
    ),
    "signature": (
        OBJECT + b"signature",
        (ElfObject, "_is_understood", lambda unit: True),
        "format is not supported",
    ),
    "gnu index": (archived("gnu"), NO_INDEX, "its index"),
    "wide index": (archived("gnu64"), NO_INDEX, "its index"),
    "bsd index": (archived("bsd"), NO_INDEX, "its index"),
    "member size": (archived("gnu"), (archive, "_SIZE_FIELD", 16), "cannot be read"),
}


@pytest.mark.parametrize("kind", BUGS)
def test_a_bug_in_the_writer(monkeypatch, kind):
    data, bug, message = BUGS[kind]
    monkeypatch.setattr(*bug)
    with pytest.raises(VerificationError, match=message):
        slim_file("a.a", data, arch="H100")
