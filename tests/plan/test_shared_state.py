"""Edits with effects outside one fatbin: CUB's shared PTX version, and LTO objects."""

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.objects import make_object, slim_file
from support.synthetic import fatbin_of
from support.twins import cubin_for

from wheelslim import VerificationError
from wheelslim.formats.elf.object_file import ElfObject

pytestmark = pytest.mark.usefixtures("shared_lief")

KERNEL = b"_ZN3cub11EmptyKernelIvEEvv"
TWINS = make_fatbin(make_slice(f"sm_{n}", cubin_for(n, kernel=KERNEL)) for n in (86, 89))


def exporting(name, fatbin=TWINS):
    return make_library([fatbin]).replace(b"fixture_wrapper", name.ljust(15, b"_"), 1)


@pytest.mark.parametrize("options", [{"drop_arch": "89"}, {"arch": "8.6"}])
@pytest.mark.parametrize("name", [b"18PtxVersionCac", b"11EmptyKernelIv", b"get_ptx_version"])
def test_an_option_that_changes_the_ptx_version_of_cub_warns(slim, name, options):
    files = dict.fromkeys(("a.so", "b.so"), exporting(name))
    warnings = slim(files, exclude="b.so", **options).report.warnings
    assert any("CUB in a.so" in text and "shares it with b.so" in text for text in warnings)


def test_a_fat_lto_object_is_left_alone(monkeypatch):
    fat = make_object([fatbin_of("sm_80", "sm_90")]).replace(b".debug_info", b".gnu.lto_.x")
    after, report = slim_file("a.o", fat, arch="H100")
    assert after == fat and any("LTO" in text for text in report.warnings)
    monkeypatch.setattr(ElfObject, "has_code_in_lto_data", False)
    with pytest.raises(VerificationError, match="LTO link"):
        slim_file("b.o", fat, arch="H100")


def test_a_slim_lto_object_is_given_a_reason():
    title = ".gnu.lto_.symtab.0"
    slim = make_object([b"__cudaRegisterFatBinary\0"], section=title, wrapped=False)
    assert "LTO" in slim_file("a.o", slim)[1].left_alone["a.o"]
