"""Members that are left out: files of code for other GPUs, and those that --remove names."""

import io
import stat
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from support.environments import assert_record_true, install, needs_links, snapshot
from support.fatbins import slices
from support.samples import fatbin
from support.synthetic import bundle_entries, make_cubin, patched
from support.wheels import fixture, make_wheel, members

import wheelslim
from wheelslim.formats import bare_code
from wheelslim.plan import removals

pytestmark = pytest.mark.usefixtures("shared_lief")


def code_of(library):
    return {
        own.target: own.content.rstrip(b"\0") if own.kind == 1 else own.content
        for own in slices(fixture(library))[0]
    }


HIP = bundle_entries(fixture("hip.so")[fixture("hip.so").index(b"__CLANG_OFFLOAD_BUNDLE__") :])
CODE = code_of("cuda12.so") | code_of("suffixed.so")
NVIDIA = "sm_70 sm_80 sm_90 sm_90a sm_100f compute_90"
FILES = {f"{t}.{'cubin' if t.startswith('sm') else 'ptx'}": CODE[t] for t in NVIDIA.split()}
FILES |= {
    f"{name.partition('--')[2].replace(':', '_')}.hsaco": code for name, code in HIP.items() if code
}
AMD = "gfx90a_xnack- gfx90a_xnack+ gfx942 gfx1100 gfx11-generic"


def stems(names):
    return {name.rpartition(".")[0] for name in names if name in FILES}


@pytest.mark.parametrize(
    ("options", "staying"),
    [
        ({}, f"{NVIDIA} {AMD}"),
        ({"arch": "A10"}, f"sm_80 {AMD}"),
        ({"arch": "H100"}, f"sm_90 sm_90a compute_90 {AMD}"),
        ({"arch": "B300"}, f"sm_100f compute_90 {AMD}"),
        ({"arch": "8.0+PTX"}, f"sm_80 compute_90 {AMD}"),
        ({"arch": "V100", "exclude": "sm_90.*"}, f"sm_70 sm_90 {AMD}"),
        ({"arch": "gfx1100"}, f"{NVIDIA} gfx1100 gfx11-generic"),
        ({"arch": "gfx90a:xnack-,V100"}, "sm_70 gfx90a_xnack-"),
        ({"drop_arch": "70,80,90", "allow_gpu_loss": True}, f"sm_100f {AMD}"),
        ({"drop_arch": "sm_90a", "arch": "A100"}, f"sm_80 {AMD}"),
    ],
    ids=str,
)
def test_a_file_goes_only_if_no_kept_gpu_could_run_it(slim, options, staying):
    result = slim(FILES, **options)
    assert stems(result.after) == set(staying.split())
    assert set(result.report.removed) == result.before.keys() - result.after.keys()
    warnings = " ".join(result.report.warnings)
    assert ("may look for the removed files by name" in warnings) == bool(options)
    assert "all of it is kept" not in warnings
    record = install(Path("site"), FILES)
    wheelslim.repair("site", in_place=True, **options)
    assert stems(snapshot(Path("site"))) == set(staying.split())
    assert_record_true(record)


def test_the_report_accounts_for_removed_files(slim):
    result = slim({**FILES, "SHA256SUMS": b"0123  sm_70.cubin\n"}, arch="A100")
    assert (result.gpu("7.0").before.status, result.gpu("7.0").after.status) == (
        "unknown",
        "cannot-run",
    )
    assert result.gpu("8.0").after.status == "unknown"
    assert any("SHA256SUMS still names 1 removed file" in text for text in result.report.warnings)
    assert result.report.savings["architectures"] > 3 * result.report.savings["repacking"]


def test_what_is_not_surely_a_file_of_code_stays(slim):
    odd = {
        "unknown.cubin": make_cubin([(".text", b"x")]),
        "quoted.h": b"// x\n" + CODE["compute_90"],
    }
    odd |= {"linked.cubin": CODE["sm_70"], "link": b"linked.cubin"}
    wheel = make_wheel(Path(), {**odd, "k.fatbin": fatbin()}, modes={"link": stat.S_IFLNK | 0o777})
    result = slim(wheel, arch="A100")
    assert result.report.removed == ()
    assert any("all of it is kept: 2 code objects" in text for text in result.report.warnings)


def test_drop_arch_loses_no_gpu_unasked(slim):
    with pytest.raises(wheelslim.RequirementError, match=r"V100.*sm_70\.cubin") as caught:
        slim(FILES, drop_arch="sm_70")
    assert "--allow-gpu-loss" in caught.value.hint
    report = slim(FILES, drop_arch="sm_90a").report
    assert report.removed == () and "files had to be kept" in report.warnings[0]
    for options in ({"arch": "A100"}, {"drop_arch": "sm_70", "allow_gpu_loss": True}):
        with pytest.raises(wheelslim.RequirementError, match="is required"):
            slim(FILES, require="V100", **options)


def test_each_variant_has_its_own_files():
    wheel = make_wheel(Path(), {**FILES, "k.fatbin": fatbin("sm_80 sm_90")})
    variants = wheelslim.split(wheel, naming="local").variants
    held = {v.label: stems(members(v.report.output)) for v in variants}
    assert {label: names - set(AMD.split()) for label, names in held.items()} == {
        "sm80": {"sm_80"},
        "sm90": {"sm_90", "sm_90a", "compute_90"},
    }


@pytest.mark.parametrize("name", ["sm_90.cubin", "compute_90.ptx", "gfx942.hsaco"])
@pytest.mark.parametrize("bug", ["reading", "rule"])
def test_the_verifier_does_not_trust_the_writer(slim, monkeypatch, name, bug):
    real = bare_code.search

    def misread(data):
        for found in real(data):
            yield found._replace(target=found.target._replace(number=120))

    if bug == "reading":
        monkeypatch.setattr(bare_code, "search", misread)
    else:
        monkeypatch.setattr(removals, "_is_wanted", lambda target, options: False)
    files = {name: FILES[name], "k.fatbin": fatbin(), "hip.so": fixture("hip.so")}
    install(Path("site"), files)
    before = snapshot(Path("site"))
    with pytest.raises(wheelslim.VerificationError, match="a GPU that is kept could run"):
        slim(files, arch="H100,MI300X")
    with pytest.raises(wheelslim.VerificationError, match="a GPU that is kept could run"):
        wheelslim.repair("site", in_place=True, arch="H100,MI300X")
    assert snapshot(Path("site")).keys() == before.keys()


@pytest.mark.parametrize("content", [b"", fixture("host.so")], ids=["python", "host"])
def test_a_wheel_without_device_code_passes_through_arch(slim, content):
    result = slim({"a": content}, arch="H100,8.0+PTX", strip="none")
    assert result.output.read_bytes() == result.source.read_bytes() and not result.report.warnings
    with pytest.raises(wheelslim.RequirementError, match="no device code"):
        slim({"a": content}, arch="H100", require="H100")


def test_remove_leaves_members_out(slim):
    files = {"a/x.pdb": fatbin()[99:], "a/keep.pdb": b"k", "a/old.so": fixture("debug.so")}
    files |= dict.fromkeys(("libx.so", "libx.so.1"), fixture("sm80.so"))
    options = {"remove": ["*.pdb", "old.so", "libx.so", "*.lib"], "exclude": "keep.pdb"}
    result = slim(files, **options)
    record = install(Path("site"), files)
    for report in (result.report, wheelslim.repair("site", in_place=True, **options)):
        assert report.removed == ("a/old.so", "a/x.pdb", "libx.so")
        assert report.warnings == ("--remove *.lib matches no member",)
        assert [library.member for library in report.libraries] == ["libx.so.1"]
        assert sum(report.savings.values()) == report.size_before - report.size_after
        assert report.savings["removed"] > report.size_before // 2
        assert [gpu.after.status for gpu in report.gpus if gpu.gpu == "9.0"] == ["cannot-run"]
    assert snapshot(Path("site")).keys() == result.after.keys()
    assert_record_true(record)
    with pytest.raises(wheelslim.RequirementError, match="H100"):
        slim(files, require="H100", **options)


def test_a_removed_library_need_not_be_sound(slim):
    files = {"bad.so": fixture("plain.so")[:9000], "k.fatbin": fatbin()}
    assert slim(files, remove="bad.so", arch="A100").report.warnings == ()


NEEDS = {
    "metadata": ({}, "WHEEL", "it is metadata"),
    "file name": (
        {"x/libm.so.6": fixture("host.so"), "u.so": fixture("patched.so")},
        "libm*",
        "u.so needs it",
    ),
    "import": (
        {"Kernel32.DLL": fixture("windows.dll"), "u.exe": fixture("windows_loader.exe")},
        "K*",
        "u.exe needs it",
    ),
}


@pytest.mark.parametrize("kind", NEEDS)
def test_remove_refuses_what_is_needed(slim, kind):
    files, glob, message = NEEDS[kind]
    with pytest.raises(wheelslim.InputError, match=message):
        slim(files, remove=glob)
    install(Path("site"), files)
    with pytest.raises(wheelslim.InputError, match=message):
        wheelslim.repair("site", in_place=True, remove=glob)
    if files:
        assert len(slim(files, remove=[glob, "u.*"]).report.removed) == 2


def test_remove_knows_a_library_by_its_soname(slim):
    # The same file, with the entry that needs libm turned into one that names it.
    library = fixture("patched.so")
    dynamic = ELFFile(io.BytesIO(library)).get_section_by_name(".dynamic")
    row = [getattr(tag, "needed", "") for tag in dynamic.iter_tags()].index("libm.so.6")
    files = {"u.so": library, "real.so": patched(library, dynamic["sh_offset"] + 16 * row, b"\x0e")}
    with pytest.raises(wheelslim.InputError, match=r"u\.so needs it"):
        slim(files, remove="real.so")
    assert slim({**files, "libm.so.6": files["real.so"]}, remove="real.so").report.removed


@needs_links
def test_remove_refuses_the_target_of_a_link():
    install(Path("site"), {"a/data": b"x"})
    Path("site/link").symlink_to("a/data")
    with pytest.raises(wheelslim.InputError, match="link needs it"):
        wheelslim.repair("site", in_place=True, remove="data")
    wheelslim.repair("site", in_place=True, remove=["data", "link"])
    assert [path.name for path in Path("site").iterdir()] == ["demo-1.0.dist-info"]
