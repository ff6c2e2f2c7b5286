"""Missing or damaged add-ons are always reported: at load time, and by `show` and `check`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.images import needs_loader, read_elf
from support.programs import run, tool
from support.releases import LINUX, release_library, release_wheel, unpack_install
from support.samples import unpack
from support.synthetic import flipped
from support.wheels import FIXTURES, make_wheel, members

import wheelslim
from wheelslim import VerificationError
from wheelslim.commands.split import packs
from wheelslim.formats.elf import detach
from wheelslim.formats.joiner import pack, reader

pytestmark = pytest.mark.usefixtures("shared_lief")

REINSTALL = 'pip install --force-reinstall "demo-device-sm90==1.0"'
SIZES = """
import ctypes, os, sys
for path in sys.argv[1:]:
    library = ctypes.CDLL(path, os.RTLD_GLOBAL)
    library.fixture_wrapper.restype = ctypes.c_void_p
    start = ctypes.c_uint64.from_address(library.fixture_wrapper(0) + 8).value
    print(ctypes.c_uint64.from_address(start + 8).value)
"""


def load(*paths):
    """Return the size of each library's first fatbin, and the lines on stderr."""
    command = [sys.executable, "-c", SIZES, *(f"./{path}" for path in paths)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return list(map(int, done.stdout.split())), done.stderr.splitlines()


def installed(wheel=None, site="site", extra=None, **options):
    report = wheelslim.split(wheel or release_wheel(), wheel_dir=f"{site}-wheels", **options)
    return unpack_install(report, extra, site)


def messages(path, **options):
    return [finding.message for finding in wheelslim.check(path, **options).findings]


def statuses(path):
    return {row.gpu: row.standing.status for row in wheelslim.show(path).gpus}


def pack_of(site, place):
    (path,) = site.glob(f"demo.device/packs/*-{place}.*")
    return path


def test_an_uninstalled_addon_is_named_if_the_host_requires_it():
    site = installed()
    assert wheelslim.check(site).warnings == ()
    for path in site.glob("demo.device/packs/*-sm90.*"):
        path.unlink()
    report = wheelslim.check(site)
    (warning,) = report.warnings
    assert report.ok and warning.endswith('pip install "demo-device-sm90==1.0"')
    assert warning in wheelslim.show(site).warnings
    chosen = installed(site="chosen", extra="sm80", default_gpus="none")
    assert wheelslim.check(chosen).warnings == ()


@pytest.mark.parametrize("place", ["sm90", "sm90-part2"])
def test_a_missing_part_fails_check_and_is_named_at_load(place):
    site = installed(release_wheel({"demo/a.so": release_library(count=4)}), max_size=70_000)
    assert messages(site, require="H100") == []
    path = pack_of(site, place)
    path.unlink()
    for given in (site, site / "demo/a.so"):
        (message,) = messages(given)
        assert message.startswith(f"{path.name} is missing")
        assert message.endswith(REINSTALL)
    assert any(path.name in warning for warning in wheelslim.show(site).warnings)
    if sys.platform == "linux":
        (error,) = load(site / "demo/a.so")[1]
        assert path.name in error and '--force-reinstall "demo-device-sm90==1.0"' in error


def test_a_stale_addon_fails_check_whatever_its_library_was_called():
    older = release_wheel({"demo/old.so": release_library("old")}, folder="older")
    stale = pack_of(installed(older, "old"), "sm90")
    site = installed(default_gpus="none", extra="sm80")
    shutil.copytree(stale.parent, site / "other.device/packs")
    shutil.copytree("old", site / "another-environment")
    assert messages(site) == []
    shutil.copy(stale, site / "demo.device/packs")
    (message,) = messages(site)
    assert "-sm90." in message and "another build" in message
    assert message.endswith(REINSTALL)


def test_check_repeats_no_command_from_a_joiner_unless_it_is_a_plain_pin():
    site = installed()
    (joiner,) = site.glob("demo.device/libdevice-*")
    joiner.write_bytes(joiner.read_bytes().replace(b"demo-device-sm90==", b"$(o-device-sm9)0=="))
    pack_of(site, "sm90").write_bytes(b"cut short")
    (message,) = (message for message in messages(site) if "another build" in message)
    assert message.endswith("reinstall the add-on for sm90")


def test_check_finds_a_damaged_byte_in_a_packs_code():
    """The slices are not compressed, so nothing but the pack's hash could show it."""
    report = wheelslim.split(release_wheel())
    site = unpack_install(report, None)
    path = pack_of(site, "sm90")
    damaged = flipped(path.read_bytes(), pack.DATA_OFFSET + 9000)
    path.write_bytes(damaged)
    for given in (site, site / "demo/a.so"):
        (message,) = messages(given)
        assert message.startswith(f"{path.name} is cut short, damaged")

    (addon,) = Path("wheelhouse").glob(f"demo_device_sm90-*{LINUX}.whl")
    files = {n: data for n, data in members(addon).items() if not n.endswith("RECORD")}
    files[path.relative_to(site).as_posix()] = damaged
    make_wheel(addon.parent, files, name="demo_device_sm90", tag=f"py3-none-{LINUX}")
    assert any(path.name in message for message in messages(report.variants[0].report.output))


def test_check_finds_a_pack_that_the_loader_would_refuse():
    site = installed()
    path = pack_of(site, "sm90")
    data = path.read_bytes()
    path.write_bytes(flipped(data, read_elf(data)["e_phoff"] + 56 + 16))
    assert {finding.member for finding in wheelslim.check(site).findings} == {
        path.relative_to(site).as_posix()
    }


@pytest.mark.parametrize(
    "options", [{"arch": "A100"}, {"default_gpus": "none"}, {"max_size": 35_000}], ids=str
)
def test_joiners_that_differ_share_no_name_or_symbol(options):
    def names(site):
        (joiner,) = site.glob("demo.device/libdevice*")
        symbols = read_elf(joiner.read_bytes()).get_section_by_name(".dynsym").iter_symbols()
        return {joiner.name, *(s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF")}

    first, second = installed(site="first", **options), installed(site="second")
    assert names(first).isdisjoint(names(second))
    assert names(second) == names(installed(site="again"))


@needs_loader
@pytest.mark.parametrize("options", [{"arch": "A100"}, {"default_gpus": "A100"}], ids=str)
def test_two_copies_in_one_process_each_register_their_own_code(options):
    """With fewer add-ons, the first copy has loaded stand-ins for the packs of the second."""
    paths = [installed(site="first", **options) / "demo/a.so", installed() / "demo/a.so"]
    (fewer,), (every,) = (load(path)[0] for path in paths)
    assert fewer < every
    assert load(*paths) == ([fewer, every], [])


def test_the_verifier_refuses_a_mark_that_is_no_hash_of_the_pack(monkeypatch):
    monkeypatch.setattr(pack, "mark_of", lambda stem, data: reader.mark_of(stem, []))
    with pytest.raises(VerificationError, match="hash in its file name does not match"):
        wheelslim.split(release_wheel())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"addon_prefix": "demo-device-"}, "wrong names"),
        ({"addon_prefix": "demo_"}, "wrong names"),
        ({"cures": dict.fromkeys(("sm80", "sm90", "ptx100"), "Ask.")}, "wrong command"),
        ({"default": ["sm80"]}, "plain install"),
        ({"gpu_nodes": ["/dev/nvidia0"]}, "every GPU"),
    ],
    ids=str,
)
def test_the_verifier_checks_what_a_joiner_knows_of_its_release(monkeypatch, change, message):
    real = packs._release_of
    monkeypatch.setattr(packs, "_release_of", lambda projects: real(projects)._replace(**change))
    with pytest.raises(VerificationError, match=message):
        wheelslim.split(release_wheel())


EARLY = {
    "initfirst": ["-shared", "-Wl,-z,initfirst"],
    "preinit_array": ["-pie", "early.c"],
}


@pytest.mark.tools
@pytest.mark.parametrize("kind", EARLY)
def test_a_host_whose_code_may_run_before_the_joiner_keeps_its_fatbins(kind, monkeypatch):
    Path("early.c").write_text(
        "int main(void) { return 0; }\n"
        '__attribute__((section(".preinit_array"))) int (*early)(void) = main;\n'
    )
    names = [f'-D{name}="{FIXTURES / "kernels.fatbin"}"' for name in ("FIRST", "SECOND")]
    source = FIXTURES.parent / "src/embedded.c"
    run(tool("gcc"), "-fPIC", *EARLY[kind], *names, source, "-o", "early.so")
    files = {"demo/a.so": release_library(), "demo/early.so": Path("early.so").read_bytes()}
    (kept,) = wheelslim.split(release_wheel(files)).release.kept_in_host
    assert kept.member == "demo/early.so" and kind in kept.reason

    monkeypatch.setattr(detach, "_check_kind", lambda dynamic: None)
    with pytest.raises(VerificationError, match="before its fatbins are loaded"):
        wheelslim.split(release_wheel(files), wheel_dir="unchecked")


def test_a_pack_or_a_joiner_by_itself_is_device_code():
    site = installed()
    (joiner,) = site.glob("demo.device/libdevice*")
    Path("alone").mkdir()
    for number, path in enumerate((joiner, pack_of(site, "sm90"))):
        renamed = shutil.copy(path, f"alone/renamed{number}.so")
        assert set(statuses(renamed).values()) == {"unknown"}
    assert set(statuses("alone").values()) == {"unknown"}


@pytest.mark.tools
def test_a_library_that_auditwheel_grafted_is_read_with_its_packs():
    names = [f'-D{name}="{FIXTURES / "kernels.fatbin"}"' for name in ("FIRST", "SECOND")]
    words = ["-shared", "-fPIC", *names, FIXTURES.parent / "src/embedded.c", "-Wl,-soname,liba.so"]
    run(tool("gcc"), *words, "-o", "liba.so")
    wheel = release_wheel({"demo/liba.so": Path("liba.so").read_bytes()})
    site = installed(wheel)
    Path("user.c").write_text("int fixture_answer(); int answer() { return fixture_answer(); }")
    run(tool("gcc"), "-shared", "-fPIC", "user.c", f"-L{site}/demo", "-la", "-o", "user.so")
    files = {"user/user.so": Path("user.so").read_bytes(), "user/own.so": release_library()}
    for name, held in (("plain", {"user/user.so": files["user/user.so"]}), ("with_own", files)):
        given = make_wheel(Path(name), held, name="user", tag="py3-none-linux_x86_64")
        auditwheel = sys.executable, "-m", "auditwheel", "repair", given, "-w", f"{name}/out"
        path = f"{Path(tool('patchelf')).parent}:/usr/bin:/bin"
        run(*auditwheel, LD_LIBRARY_PATH=str(site.absolute() / "demo"), PATH=path)

    (grafted,) = Path("plain/out").glob("*.whl")
    unpack(grafted, Path("unpacked"))
    (library,) = Path("unpacked").glob("user.libs/liba-*")
    assert load(library) == load(site / "demo/liba.so")
    for path in (grafted, "unpacked", library):
        assert statuses(path) == statuses(wheel)
        assert messages(path, require="A100") == []
    assert wheelslim.repair(grafted, wheel_dir="repaired").verified

    (with_own,) = Path("with_own/out").glob("*.whl")
    host = wheelslim.split(with_own, wheel_dir="again").variants[0].report.output
    assert statuses(host) == statuses(with_own)
