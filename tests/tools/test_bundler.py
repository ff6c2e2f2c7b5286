"""clang-offload-bundler reads slimmed HIP bundles."""

import re
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from support.programs import run, tool
from support.samples import fixture_wheel, unpack
from support.wheels import FIXTURES

import wheelslim

pytestmark = pytest.mark.tools


def code_objects(library):
    """For each bundle, its entries by name."""
    bundler = [tool("clang-offload-bundler-22", "clang-offload-bundler-19"), "--type=o"]
    with library.open("rb") as file:
        data = ELFFile(file).get_section_by_name(".hip_fatbin").data()
    bundles = []
    for bundle in re.split(rb"(?=__CLANG_OFFLOAD_BUNDLE__|CCOB[\1-\3]\0)", data)[1:]:
        if bundle.startswith(b"CCOB"):  # cut the padding off, by the header's total size
            bundle = bundle[: int.from_bytes(bundle[8:12], "little")]
        Path("bundle").write_bytes(bundle)
        bundles.append(entries := {})
        for name in run(*bundler, "--input=bundle", "--list").split():
            if name.startswith("host-"):
                entries[name] = b""  # it holds no code, and version 19 cannot ask for it by name
                continue
            run(*bundler, "--input=bundle", "--unbundle", f"--targets={name}", "--output=object")
            entries[name] = Path("object").read_bytes()
    return bundles


@pytest.mark.parametrize("name", ["hip.so", "hip_compressed.so"])
@pytest.mark.parametrize(
    ("arch", "kept"), [("MI300X", ["gfx942"]), ("gfx90a:xnack-,gfx1101", ["xnack-", "generic"])]
)
def test_it_extracts_the_same_code_objects(tmp_path, name, arch, kept):
    output = wheelslim.repair(fixture_wheel("dist", name), arch=arch).output
    expected = [
        {key: code for key, code in each.items() if key.endswith(tuple(kept)) or "host" in key}
        for each in code_objects(FIXTURES / name)
    ]
    assert [sum(code[:4] == b"\x7fELF" for code in each.values()) for each in expected] == [
        len(kept)
    ] * 2
    assert code_objects(unpack(output, tmp_path) / name) == expected
