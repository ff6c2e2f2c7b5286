"""Real wheels. The large ones run only with WHEELSLIM_LARGE=1."""

import collections
import io
import os
import re
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pefile
import pytest
from corpus import WHEELS, fetch
from elftools.elf.elffile import ELFFile
from support.fatbins import CUBIN, PTX, SIGNATURE, SLICE_HEADER, slices
from support.oracle import FUTURE, PRESENT, loaded
from support.programs import run, tool
from support.wheels import assert_record_valid

import wheelslim

pytestmark = pytest.mark.corpus
large = pytest.mark.skipif(not os.environ.get("WHEELSLIM_LARGE"), reason="WHEELSLIM_LARGE is unset")

MIB = 2**20
LARGE = ("openimpala", "bitsandbytes", "xgboost", "cupy12", "cupy-rocm", "catboost", "faiss")
LARGE += ("flash-attn-jax", "libcuml", "spconv", "vllm", "lmdeploy", "cvcuda", "cache-dit")
BENCHMARK_ONLY = (
    "cupy13",
    "cusolver",
    "cupy12-py313",
    "cupy12-py314",
    "torch",
    "cublas",
    "cublas12",
    "flashinfer-cubin",
    "cupy12-py311",
    "spconv-py311",
)
NAMES = [
    pytest.param(name, marks=[large] * (name in LARGE))
    for name in WHEELS
    if name not in BENCHMARK_ONLY
]


def extract(wheel, pattern, folder):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if re.search(pattern, name)]
        return [Path(archive.extract(name, folder)) for name in names]


def listed_by_cuobjdump(library):
    if library.suffix == ".dll":  # cuobjdump for Linux reads no DLL, so give it the section
        with pefile.PE(library, fast_load=True) as binary:
            (data,) = (s.get_data() for s in binary.sections if s.Name == b".nv_fatb")
        text, position, piece = "", 0, library.with_suffix(".fatbin")
        while data[position : position + 4].strip(b"\0"):
            size = 16 + int.from_bytes(data[position + 8 : position + 16], "little")
            piece.write_bytes(data[position : position + size])
            text += run(tool("cuobjdump"), "-lelf", "-lptx", piece)
            position += size
            position += 8 * (not data[position : position + 8].strip(b"\0"))  # aligned to 16
    else:
        text = run(tool("cuobjdump"), "-all", "-lelf", "-lptx", library)
    return collections.Counter(re.findall(r"(sm_\d+[af]?\.(?:cubin|ptx))$", text, re.M))


def capability(target):
    """The kind and capability of a target: sm_120 for sm_120a. AMD targets stay as they are."""
    return re.sub(r"(_\d+)[af]$", r"\1", target)


def slice_targets(data):
    """Yield the cubin and PTX targets of each fatbin in a file, read from its headers alone."""
    for match in re.finditer(re.escape(SIGNATURE), data):
        position = match.start() + 16
        end = position + int.from_bytes(data[position - 8 : position], "little")
        held = []
        while position < end <= len(data):
            fields = SLICE_HEADER.unpack_from(data, position)
            kind, header_size, size, number, flags = (fields[n] for n in (0, 2, 3, 8, 11))
            suffix = {1: "a", 2: "f"}.get(flags >> 20 & 3, "")
            if kind in (PTX, CUBIN):
                held.append(f"{'sm' if kind == CUBIN else 'compute'}_{number}{suffix}")
            position += max(header_size, SLICE_HEADER.size) + size
        yield held


def without_relocatable_code(data):
    """Cut out the inputs of a device link. A GPU that the link has code for never loads them."""
    is_library = data.startswith(b"\x7fELF") and b"__nv_relfatbin" in data
    section = (
        ELFFile(io.BytesIO(data)).get_section_by_name("__nv_relfatbin") if is_library else None
    )
    if section is None:
        return data
    return data[: section["sh_offset"]] + data[section["sh_offset"] + section["sh_size"] :]


def loaded_by_each_gpu(wheel):
    """Count the fatbins from which each GPU loads each kind and capability, by member."""
    counts = collections.Counter()
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            for held in slice_targets(without_relocatable_code(archive.read(member))):
                for gpu in PRESENT + FUTURE:
                    if found := frozenset(capability(held[n]) for n in loaded(held, gpu)):
                        counts[member, gpu, found] += 1
    return counts


@pytest.mark.parametrize("name", NAMES)
def test_default_repair_is_valid_lossless_and_final(tmp_path, name):
    report = wheelslim.repair(fetch(name), wheel_dir=tmp_path / "once")
    assert_record_valid(Path(report.output))
    assert report.size_after <= report.size_before
    assert loaded_by_each_gpu(report.output) == loaded_by_each_gpu(fetch(name))
    for gpu in report.gpus:
        assert replace(gpu.after, targets=gpu.before.targets) == gpu.before
        assert {*map(capability, gpu.after.targets)} == {*map(capability, gpu.before.targets)}
    assert wheelslim.check(report.output, against=fetch(name)).findings == ()
    again = wheelslim.repair(report.output, wheel_dir=tmp_path / "twice")
    assert Path(again.output).read_bytes() == Path(report.output).read_bytes()


@pytest.mark.parametrize("name", ["nvjpeg12", "nvjpeg12-aarch64", "nvjpeg12-windows"])
def test_cuobjdump_lists_only_the_chosen_cubins(tmp_path, name):
    report = wheelslim.repair(fetch(name), wheel_dir=tmp_path, arch="H100")
    (old,) = extract(fetch(name), r"\.so\.|\.dll", tmp_path / "old")
    (new,) = extract(report.output, r"\.so\.|\.dll", tmp_path / "new")
    assert listed_by_cuobjdump(old)["sm_90.cubin"] == 11
    assert listed_by_cuobjdump(new) == {"sm_90.cubin": 11}


def test_windows_wheel_for_one_gpu_is_under_three_tenths(tmp_path):
    report = wheelslim.repair(fetch("nvjpeg12-windows"), wheel_dir=tmp_path, arch="90")
    assert report.size_after <= 0.3 * report.size_before


def test_stale_record_is_named_and_mended(tmp_path):
    assert [f.check for f in wheelslim.check(fetch("torchvision-old")).findings] == ["record"]
    report = wheelslim.repair(fetch("torchvision-old"), wheel_dir=tmp_path)
    assert "dist-info/METADATA has a wrong hash" in report.warnings[0]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the wheel is for CPython 3.11")
@pytest.mark.parametrize("installer", [("pip",), ("uv", "pip")])
def test_slimmed_pyyaml_installs_and_imports(tmp_path, installer):
    report = wheelslim.repair(fetch("pyyaml"), wheel_dir=tmp_path)
    site = tmp_path / "site"
    run(sys.executable, "-m", *installer, "install", "--no-index", "--target", site, report.output)
    script = "import yaml; print(yaml.load('[1]', yaml.CLoader), yaml._yaml.__file__)"
    output = run(sys.executable, "-c", f"import sys; sys.path.insert(0, {str(site)!r}); {script}")
    assert report.changed
    assert output.startswith(f"[1] {site}")


@pytest.mark.parametrize("name", ["jax-rocm", pytest.param("cupy-rocm", marks=large)])
def test_bundler_extracts_the_same_gfx942_code(tmp_path, name):
    bundler = tool("clang-offload-bundler-22")  # 19 cannot read CCOB version 3

    def unbundled(library):
        """For each bundle, its targets and its gfx942 code object."""
        section, piece, code = (tmp_path / part for part in ("section", "piece", "code"))
        run("objcopy", "-O", "binary", "--only-section=.hip_fatbin", library, section)
        data = section.read_bytes()
        starts = [at for at in range(0, len(data), 4096) if data[at : at + 4] in (b"CCOB", b"__CL")]
        for start in starts:
            # The bundler wants a compressed bundle without the padding that follows it.
            size = int.from_bytes(data[start + 8 : start + 16], "little")
            piece.write_bytes(data[start : start + size if data[start] == ord("C") else None])
            common = bundler, "--type=o", f"--input={piece}"
            targets = run(*common, "--list").split()
            wanted = next(target for target in targets if target.endswith("gfx942"))
            run(*common, "--unbundle", f"--targets={wanted}", f"--output={code}")
            yield {target.rpartition("-")[2] for target in targets} - {""}, code.read_bytes()

    report = wheelslim.repair(fetch(name), wheel_dir=tmp_path, arch="gfx942")
    edited = [each.member for each in report.libraries if each.slices_before]
    assert edited
    for member in edited:
        before, after = (
            list(unbundled(*extract(wheel, re.escape(member), tmp_path / "lib")))
            for wheel in (fetch(name), report.output)
        )
        assert before
        assert after == [({"gfx942"}, code) for _, code in before]


@large
def test_dropping_75_from_xgboost_is_refused(tmp_path):
    with pytest.raises(wheelslim.RequirementError, match="T4"):
        wheelslim.repair(fetch("xgboost"), wheel_dir=tmp_path, drop_arch="75")


@large
@pytest.mark.parametrize("name", ["openimpala", "bitsandbytes", "xgboost", "cupy12", "cupy-rocm"])
def test_predicted_savings_are_within_a_tenth(name):
    def size(**options):
        return wheelslim.repair(fetch(name), dry_run=True, cache_dir="cache", **options).size_after

    ratios, plain = {}, size()
    for cost in wheelslim.show(fetch(name)).targets:
        if (real := plain - size(drop_arch=cost.target, allow_gpu_loss=True)) > MIB:
            ratios[cost.target] = round(cost.saving / real, 3)
    print(name, ratios)
    assert ratios
    assert all(0.9 <= ratio <= 1.1 for ratio in ratios.values()), ratios


@large
def test_nvlink_links_stripped_objects_to_the_same_code(tmp_path):
    def linked_code(wheel, folder):
        (library,) = extract(wheel, r"_core.*\.so$", folder)
        objects = []
        for fatbin in slices(library.read_bytes(), "__nv_relfatbin"):
            for content in (each.content for each in fatbin if each.target == "sm_75"):
                objects.append(folder / f"{len(objects)}.cubin")
                objects[-1].write_bytes(content)
        run(tool("nvlink"), "--arch=sm_75", "-o", folder / "linked.cubin", *objects)
        with (folder / "linked.cubin").open("rb") as file:
            prefixes = (".text", ".nv.constant", ".nv.global.init")
            sections = (s for s in ELFFile(file).iter_sections() if s.name.startswith(prefixes))
            return sum(path.stat().st_size for path in objects), {
                s.name: s.data() for s in sections
            }

    report = wheelslim.repair(fetch("openimpala"), wheel_dir=tmp_path)
    old_size, old_code = linked_code(fetch("openimpala"), tmp_path / "old")
    new_size, new_code = linked_code(report.output, tmp_path / "new")
    assert new_size < old_size / 2
    assert len(old_code) > 100
    assert new_code == old_code
