"""One-line bugs in the writers, each of which harms the output and must not be published."""

import json
import os
import shutil
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import pytest
from packaging.version import Version
from support.elf import AARCH64, make_library
from support.fatbins import make_fatbin, make_slice
from support.releases import ALL, release_library, release_wheel
from support.samples import sample_wheel, unpack
from support.signatures import signed
from support.synthetic import code, fatbin_of, make_cubin, patched
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim import VerificationError
from wheelslim.formats.elf.tables import PF_R
from wheelslim.options.table import parse_options
from wheelslim.packages.base import Content
from wheelslim.packing import encoder
from wheelslim.support.spans import joined

pytestmark = pytest.mark.usefixtures("shared_lief")

HOST = {"demo/a.so": fixture("host.so")}
LICENSED = "Metadata-Version: 2.4\nName: demo\nVersion: 1.0\nLicense-File: LICENSE\n"
LICENSED += "Classifier: Private :: Do Not Upload\nSummary: Demo\n"
SBOM = json.dumps({"component": {"name": "demo", "version": "1.0", "purl": "pkg:pypi/demo@1.0"}})


def repair(files=HOST, **options):
    return lambda: wheelslim.repair(make_wheel("dist", files), **options)


def repair_folder(files=HOST, **options):
    def run():
        unpack(make_wheel("dist", files), Path("site"))
        wheelslim.repair("site", in_place=True, **options)

    return run


def split(naming="local", **options):
    return lambda: wheelslim.split(sample_wheel(), naming=naming, **options)


def release(machine=None, **options):
    def run():
        files = {
            "demo/a.so": make_library(
                [fatbin_of(*ALL, seed=n, size=20_000) for n in (1, 2)], machine=machine or 62
            ),
            "demo-1.0.dist-info/METADATA": LICENSED.encode(),
            "demo-1.0.dist-info/licenses/LICENSE": b"terms",
        }
        platform = f"manylinux_2_17_{'aarch64' if machine else 'x86_64'}"
        wheelslim.split([release_wheel(files, platform=platform)], **options)

    return run


def release_with_abi3():
    wheels = [
        release_wheel({"demo/a.so": release_library(python)}, python)
        for python in ("cp311-cp311", "cp39-abi3")
    ]
    wheelslim.split(wheels)


def result(change):
    """The bug changes what a function returns."""
    return lambda real: lambda *given, **named: change(real(*given, **named))


def instead(value):
    return lambda real: value


def library_bytes(offset, data):
    return result(lambda pieces: [patched(joined(pieces).read(), offset, data)])


def swapped_symbol_fields(real):
    def pack(tables, symbols):
        return real(tables, [s._replace(info=s.other, other=s.info) for s in symbols])

    return pack


def unended(content, is_last, level):
    deflater = zlib.compressobj(wbits=-15)
    return deflater.compress(content) + deflater.flush(zlib.Z_SYNC_FLUSH)


def searching_its_folder(real):
    def detach(library, copies, folder):
        named = real(library, copies, folder)
        return named._replace(folders=(".", *named.folders))

    return detach


def zipping(change):
    """The zip gets other bytes than the library that was written, with a RECORD to match."""

    def plant(real):
        def pack(destination, edits, workspace):
            contents = {n: Content.of(change(c.data.read())) for n, c in edits.contents.items()}
            return real(destination, edits._replace(contents=contents), workspace)

        return pack

    return plant


class Bug(NamedTuple):
    run: Callable[[], object]
    place: str  # below wheelslim, as "module:attribute"
    plant: Callable  # from what is there to what replaces it
    message: str


ALONE = ("plan.planner:why_left_alone", instead(lambda *_: None))
FINISH = "formats.elf.builder:LibraryBuilder.finish"
PACK = "packages.wheel.destination:WheelDestination.pack"
BUGS = {
    "the zip holds a changed library": Bug(
        repair(), PACK, zipping(lambda data: patched(data, 9, b"\1")), "in the zip differs"
    ),
    "the zip holds a library that is cut short": Bug(
        repair(), PACK, zipping(lambda data: data[:-1]), "in the zip differs"
    ),
    # The verifier was told the writer's conclusions.
    "--exclude is ignored in a folder": Bug(
        repair_folder(exclude="a.so"), *ALONE, "matches --exclude"
    ),
    "a group keeps its first GPU": Bug(
        split(variants={"dc": "8.0,9.0"}),
        "plan.groups:without_unserved",
        result(lambda arch: arch[:1]),
        r"9\.0\) would not load",
    ),
    "a checksum file is ignored": Bug(
        repair(HOST | {"demo/a.so.sha256": b"0"}), *ALONE, "sha256 holds its checksum"
    ),
    "a signature is ignored": Bug(
        repair({"a.dll": signed(fixture("windows.dll"))}, arch="H100"),
        *ALONE,
        "signed DLL was edited",
    ),
    "variant.json names the wrong GPU": Bug(
        split(naming="variant"),
        "packages.wheel.variants:_properties",
        lambda real: lambda numbers: real([number // 10 for number in numbers]),
        r"lists the wrong GPUs for the variant \w+ \(.*\); the file's whole list is 7_real",
    ),
    # It never saw the file.
    "a folder's RECORD keeps the old hash": Bug(
        repair_folder(),
        "packages.folder.records:_row_agrees",
        instead(lambda *_: True),
        "not match the file",
    ),
    "a replaced file loses its mode": Bug(
        repair_folder(), "publish:copy_attributes", instead(lambda *_: None), "mode changed"
    ),
    "a debug file has no debug sections": Bug(
        repair(debug_dir="debug"),
        "formats.elf.debug_file:has_bytes",
        instead(lambda row: row.type in (3, 7)),
        "lacks the debug info",
    ),
    "a debug file has the wrong name": Bug(
        repair(debug_dir="debug"),
        "commands.outputs:debug_file_name",
        lambda real: lambda build_id: real(build_id[1:]),
        "a debugger would not find",
    ),
    # It imitated the consumer.
    "a joiner has ELF version 0": Bug(release(), FINISH, library_bytes(20, b"\0"), "ELF header"),
    "a joiner has a read-only .dynamic": Bug(
        release(), "formats.joiner.writer:WRITABLE", instead(PF_R), "read-only dynamic"
    ),
    "a joiner has two symbol fields swapped": Bug(
        release(),
        "formats.elf.tables:Tables.pack_symbols",
        swapped_symbol_fields,
        "not an ordinary import",
    ),
    "a neighbour can shadow a system library": Bug(
        release(), "commands.split.hosts:name_detachment", searching_its_folder, "search path"
    ),
    "Metadata-Version is lowered": Bug(
        release(),
        "packages.wheel.release_metadata:_metadata_version",
        instead(lambda _: "2.1"),
        "PyPI would refuse its METADATA",
    ),
    "a deflate stream never ends": Bug(
        repair(), "packages.wheel.deflater:deflated", instead(unended), "stream does not end"
    ),
    "a PE checksum is zero": Bug(
        repair({"a.dll": fixture("windows.dll")}, arch="H100"),
        "formats.pe.writer:checksum",
        instead(lambda _: 0),
        "PE checksum is gone",
    ),
    # Nothing asked.
    "a joiner for aarch64 is aligned to 4 KiB": Bug(
        release(machine=AARCH64), "formats.elf.library:_LARGEST_PAGE", instead(4096), "64 KiB"
    ),
    "a device wheel lacks a licence file": Bug(
        release(),
        "packages.wheel.device_wheel:AddonWriter._licences",
        instead(lambda _: {}),
        "licence file LICENSE",
    ),
    "an add-on of a private wheel is public": Bug(
        release(),
        "packages.wheel.release_metadata:_is_inherited",
        lambda real: lambda key, value: key != "Classifier" and real(key, value),
        "'Private ::' classifiers differ",
    ),
    "a cp311 host is paired with abi3 add-ons": Bug(
        release_with_abi3,
        "commands.split.addon_wheels:addon_tags",
        result(
            lambda tags: {
                host: own._replace(python="py3", abi="none") if host.abi == "cp311" else own
                for host, own in tags.items()
            }
        ),
        "cp311.*would not load",
    ),
    "a host loses a header": Bug(
        release(),
        "packages.wheel.release_metadata:with_headers",
        result(lambda text: text.replace(b"Summary: Demo\n", b"")),
        "lost or changed",
    ),
    "an add-on does not require its other parts": Bug(
        release(device_max_size=30_000),
        "packages.wheel.addons:AddonProjects.addon_metadata",
        lambda real: lambda own, host, place, part, parts: real(own, host, place, part, 1),
        "would not load|not installed",
    ),
    "packs are installed in another scheme": Bug(
        release(),
        "packages.wheel.device_wheel:InstalledPath.of",
        result(lambda path: path._replace(scheme="purelib")),
        "would not load|no library would load",
    ),
    "two fatbins change places": Bug(
        release(),
        "commands.split.packs:separate",
        lambda real: lambda symbol, pieces: real(f"{symbol[:-1]}{1 - int(symbol[-1])}", pieces),
        "slice changed",
    ),
    # Each output is sound, so only a comparison of two runs shows this one.
    "the cache key lacks the strip setting": Bug(
        lambda: repair_with_and_without_a_cache(),
        "packing.encoder:_Task.identity",
        lambda real: (
            lambda task: real(task._replace(encoding=encoder.Encoding("lz4", 1, 1, False, False)))
        ),
        "the cache changes the output",
    ),
    # More of the same kinds.
    "a default group is forgotten": Bug(
        split(),
        "plan.groups:default_lists",
        result(lambda lists: dict([*lists.items()][1:])),
        "every wheel of the split leaves it out",
    ),
    "default labels are swapped": Bug(
        split(),
        "plan.groups:default_lists",
        result(lambda lists: dict(zip(lists, reversed(lists.values()), strict=True))),
        r"the sm\d+ wheel leaves it out",
    ),
    "a target is dropped unasked": Bug(
        lambda: wheelslim.repair(sample_wheel()),
        "commands.repair:plan_or_refuse",
        lambda real: lambda found, _: real(found, parse_options({"arch": "H100"}).slimming),
        "would not load",
    ),
    "the SBOM keeps the old name": Bug(
        lambda: wheelslim.split(
            make_wheel(
                "dist",
                {
                    "a.fatbin": fatbin_of("sm_80"),
                    "demo-1.0.dist-info/sboms/auditwheel.cdx.json": SBOM.encode(),
                },
            ),
            naming="local",
        ),
        "packages.wheel.identity:_SbomRename.apply",
        instead(lambda _, node: node),
        "SBOM does not give the wheel's new name",
    ),
    "a digest is ignored in a folder": Bug(
        repair_folder(HOST | {"demo/pins.txt": joined(HOST.values()).digest().hex().encode()}),
        *ALONE,
        "pins.txt holds its checksum",
    ),
    "no debug file is written": Bug(
        repair(debug_dir="debug"),
        "commands.outputs:_with_debug_files",
        instead(lambda output, *_: output.packed),
        "a debugger would not find",
    ),
    "a pack cannot be read by its users": Bug(
        release(),
        "packages.wheel.device_wheel:_LIBRARY_MODE",
        instead(0o100700 << 16),
        "not a regular file with mode 644 or 755",
    ),
    # What happens after one run's files were verified.
    "a hard link is renamed to the wrong name": Bug(
        lambda: repair_hard_links(),
        "publish:Staging._moves",
        lambda real: (
            lambda self, staged, file: ((t, file.path, x) for t, _, x in real(self, staged, file))
        ),
        r"b\.so is not what was verified",
    ),
    "a post-release takes the add-ons' names of its release": Bug(
        lambda: wheelslim.split([release_wheel(version="1.0.post1")]),
        "commands.split.addons:release_of",
        result(lambda release: (release[0], Version("1.0"))),
        "but its host wheel needs",
    ),
    "an added member is a link": Bug(
        split(naming="variant"),
        "packages.wheel.archive:Archive.new_member",
        result(lambda member: replace(member, attributes=0o120777 << 16)),
        "not a regular file with mode 644 or 755",
    ),
}


def repair_hard_links():
    unpack(make_wheel("dist", HOST), Path("site"))
    os.link("site/demo/a.so", "site/demo/b.so")
    wheelslim.repair("site", in_place=True)


def repair_with_and_without_a_cache():
    cubin = make_cubin([(name, code(name) * 9) for name in (".text.kernel", ".debug_line")])
    wheel = make_wheel("dist", {"a.so": make_library([make_fatbin([make_slice("sm_80", cubin)])])})
    wheelslim.repair(wheel, strip="none", cache_dir="cache")
    if wheelslim.repair(wheel, cache_dir="cache").sha256 != wheelslim.repair(wheel).sha256:
        raise VerificationError("the cache changes the output")


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    run, place, plant, message = BUGS[name]
    run()
    for left in Path().iterdir():
        shutil.rmtree(left)
    monkeypatch.setattr(
        f"wheelslim.{place.replace(':', '.')}", plant(resolve_name(f"wheelslim.{place}"))
    )
    with pytest.raises(VerificationError, match=message):
        run()


@pytest.mark.parametrize("naming", ["local", "addons"])
def test_a_group_need_not_hold_what_arch_gave_up(naming):
    wheelslim.split([release_wheel()], naming=naming, arch="9.0", variants={"any": "all"})
