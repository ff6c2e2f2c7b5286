"""Every built fixture through repair, with each way of stripping and with --arch."""

import functools
import subprocess
import zipfile

import pytest
from support.fatbins import make_fatbin, slices, targets
from support.images import host_image, needs_loader, sections, symbols
from support.loader import registered_targets
from support.oracle import FUTURE, PRESENT, loaded
from support.wheels import FIXTURES, fixture, make_wheel

TESTED_APART = {"joined.o", "rdc.a", "strays.so", "concat.so", "tile.so", "tile_concat.so"}
ALL = sorted({path.name for path in FIXTURES.iterdir()} - TESTED_APART)
ELF = [name for name in ALL if fixture(name).startswith(b"\x7fELF")]
CUDA = [name for name in ALL if targets(fixture(name))]
RELOCATABLE = ["rdc.so", "rdc_relink.so", "rdc_ptx.so", "lto.so"]
UNLOADABLE = ["aarch64.so", "musl.so", "host32.so", "libcudart_stub.so"]
LOADABLE = [name for name in ELF if name.endswith(".so") and name not in UNLOADABLE]
PLATFORMS = {"aarch64.so": "linux_aarch64", "host32.so": "linux_i686"}
NATIVE = "linux_x86_64"
MODES = {
    "default": {},
    "all": {"strip": "all"},
    "none": {"strip": "none"},
    "arch": {"arch": "H100"},
}


def options(mode, platform):
    """--arch is refused for a wheel that has no device code, as the 32-bit one has not."""
    return {} if (mode, platform) == ("arch", "linux_i686") else MODES[mode]


@pytest.fixture(scope="module")
def results(slim, tmp_path_factory):
    """The repaired wheel that holds a fixture. Each platform has a wheel of its own."""

    @functools.cache
    def repaired(mode, platform):
        files = {name: fixture(name) for name in ALL if PLATFORMS.get(name, NATIVE) == platform}
        wheel = make_wheel(tmp_path_factory.mktemp("fixtures"), files, tag=f"py3-none-{platform}")
        return slim(wheel, **options(mode, platform))

    return lambda mode, name="": repaired(mode, PLATFORMS.get(name, NATIVE))


@functools.cache
def original_image(name):
    return host_image(fixture(name))


@pytest.mark.parametrize("mode", MODES)
def test_no_installed_file_grows(results, mode):
    assert [n for n in ALL if len(results(mode, n).after[n]) > len(fixture(n))] == []


@pytest.mark.parametrize("mode", MODES)
def test_the_wheel_shrinks_and_the_savings_add_up(results, mode):
    result = results(mode)
    assert result.report.size_after < result.report.size_before
    assert result.report.warnings == ()
    assert sum(result.report.savings.values()) == (
        result.report.size_before - result.report.size_after
    )
    # Whatever no step explains is put down to repacking, which here touches only RECORD.
    with zipfile.ZipFile(result.source) as archive:
        record = archive.getinfo("demo-1.0.dist-info/RECORD").compress_size
    assert abs(result.report.savings["repacking"]) < record // 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("member", ["plain.so", *PLATFORMS])
def test_a_second_run_gives_the_same_bytes(slim, results, mode, member):
    first = results(mode, member)
    second = slim(first.output, **options(mode, PLATFORMS.get(member)))
    assert [name for name in first.after if second.after[name] != first.after[name]] == []
    assert second.output.read_bytes() == first.output.read_bytes()
    assert not second.report.changed


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ELF)
def test_host_code_stays_and_the_right_sections_go(results, mode, name):
    after = results(mode, name).after[name]
    expected = original_image(name)
    if (mode, name) == ("arch", "padded.so"):  # its .rodata holds a fatbin
        address, flags, content = expected[".rodata"]
        (held,) = slices(content)
        chosen = make_fatbin(s.stored for s in held if s.target == "sm_90")
        whole = make_fatbin(s.stored for s in held)
        content = content.replace(whole, chosen.ljust(len(whole), b"\0"))
        expected = {**expected, ".rodata": (address, flags, content)}
    assert host_image(after) == expected
    old, new = set(sections(fixture(name))), set(sections(after))
    debug = {each for each in old if each.startswith((".debug_", ".zdebug_"))}
    gone = {"none": set(), "all": debug | {".symtab", ".strtab"}}.get(mode, debug)
    assert new == old - gone


@pytest.mark.parametrize("name", ["debug.so", "patched.so", "lld.so", "host.so", "host32.so"])
def test_static_functions_keep_their_symbols(results, name):
    assert any(
        "fixture_static_helper" in each for each in symbols(results("default", name).after[name])
    )


@pytest.mark.parametrize("name", sorted(set(CUDA) - {*RELOCATABLE, "aarch64.so"}))
def test_every_gpu_loads_the_same_code_by_default(results, name):
    def choices(data):
        return [
            (fatbin[position].target, fatbin[position].content.rstrip(b"\0"))
            for fatbin in slices(data)
            for gpu in PRESENT + FUTURE
            for position in loaded([s.target for s in fatbin], gpu)
        ]

    before, after = choices(fixture(name)), choices(results("none", name).after[name])
    if name == "suffixed.so":  # its sm_90a cubins are twins of its sm_90 ones
        assert [target for target, _ in after] == [target.rstrip("a") for target, _ in before]
    else:
        assert after == before
    kept = targets(results("none", name).after[name])
    assert targets(results("default", name).after[name]) == kept


@pytest.mark.parametrize("name", sorted(set(CUDA) - set(RELOCATABLE)))
def test_arch_keeps_exactly_what_the_gpu_loads(results, name):
    wanted = [[held[position] for position in loaded(held, 90)] for held in targets(fixture(name))]
    assert targets(results("arch", name).after[name]) == wanted


@needs_loader
@pytest.mark.parametrize(
    ("mode", "name"),
    [(mode, name) for mode in ("default", "arch") for name in LOADABLE]
    + [(mode, name) for mode in ("all", "none") for name in ("patched.so", "mold.so", "rdc.so")],
)
def test_the_loader_hands_over_the_kept_fatbins(results, mode, name):
    result = results(mode)
    expected = targets(result.after[name], ".nv_fatbin")
    if name.startswith("hip"):
        expected = registered_targets(FIXTURES / name)
    elif name == "padded.so":
        del expected[0]  # it has no wrapper
    assert sorted(registered_targets(result.extract(name))) == sorted(expected)


@needs_loader
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["program", "program_pie"])
def test_programs_still_run(results, mode, name):
    ran = subprocess.run([results(mode).extract(name)], capture_output=True, text=True, check=True)
    assert ran.stdout.count(": 1 slices" if mode == "arch" else ": 4 slices") == 2
