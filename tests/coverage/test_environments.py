"""An environment is judged by installed package, and unread files never count as working."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from support.environments import install, needs_links, snapshot
from support.releases import release_wheel, unpack_install
from support.samples import fatbin

import wheelslim
from wheelslim.cli import main

pytestmark = pytest.mark.usefixtures("shared_lief")


@pytest.fixture
def site():
    install(Path("site"), {"torch/k.fatbin": fatbin("sm_80 sm_90")}, "torch")
    install(Path("site"), {"faiss/k.fatbin": fatbin("sm_70 sm_80")}, "faiss-gpu")
    install(Path("site"), {"pure/__init__.py": b""}, "pure")
    return Path("site")


def statuses(packages, gpu):
    return {p.name: v.status for p in packages for v in p.gpus if v.gpu == gpu}


def text_of(capsys, *words):
    main(list(map(str, words)))
    return " ".join(capsys.readouterr().out.split())


def test_every_command_names_the_package_that_blocks_a_gpu(site, capsys):
    checked = wheelslim.check(site, require="H100,A100", allow_partial=True)
    (finding,) = checked.findings
    assert "cannot run faiss-gpu 1.0: it holds sm_70, sm_80" in finding.message
    assert checked.passed == ("8.0",)
    for report in (checked, wheelslim.show(site), wheelslim.repair(site, dry_run=True)):
        assert statuses(report.packages, "9.0") == {"faiss-gpu": "cannot-run", "torch": "native"}
    assert "(9.0): cannot run faiss-gpu; runs torch" in text_of(capsys, "show", site)


def test_a_repair_names_the_packages_that_lose_a_gpu(site, capsys):
    assert "Lost on A100, A10, L4: torch" in text_of(
        capsys, "repair", site, "--in-place", "--arch=H100"
    )


def test_a_package_with_fitting_code_only_outside_fatbins_is_named(site, capsys):
    ptx = b".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry k()\n{\nret;\n}\n"
    files = {"dnn/k.fatbin": fatbin("sm_90"), "dnn/k.ptx": ptx}
    install(site, files, "dnn")
    assert "may not run dnn" in text_of(capsys, "check", site, "--require=A100")


def test_conda_packages_and_files_of_no_package(site):
    for folder in ("conda-meta", "lib", "opt"):
        (site / folder).mkdir()
    (site / "lib/a.fatbin").write_bytes(fatbin("sm_75"))
    (site / "opt/b.fatbin").write_bytes(fatbin("sm_90"))
    (site / "conda-meta/lib-a-1.2-h0_0.json").write_text(json.dumps({"files": ["lib/a.fatbin"]}))
    found = statuses(wheelslim.show(site).packages, "9.0")
    assert (found["lib-a"], found["opt/"]) == ("cannot-run", "native")


def test_a_split_package_says_what_to_install():
    report = wheelslim.split([release_wheel()], extra_prefix="cuda", default_gpus="none")
    site = unpack_install(report, "cuda-sm80")
    (finding,) = wheelslim.check(site, require="A100,H100").findings
    assert finding.message.endswith('Run: pip install "demo[cuda-sm90]==1.0"')
    assert wheelslim.check(unpack_install(report, "cuda-sm90", "other"), require="H100").ok


@needs_links
def test_links_into_a_cache_are_read_and_never_written_through(site):
    shutil.copytree(site.absolute(), "linked", copy_function=lambda a, b: Path(b).symlink_to(a))
    before = snapshot(site)
    assert wheelslim.show("linked").packages == wheelslim.show(site).packages
    assert "symbolic links" in wheelslim.repair("linked", in_place=True).warnings[0]
    with pytest.raises(wheelslim.RequirementError) as error:
        wheelslim.repair("linked", in_place=True, arch="H100")
    assert "symbolic links" in error.value.hint
    assert snapshot(site) == before


def test_an_image_layout_is_not_reported_as_working(capsys):
    Path("image/blobs/sha256").mkdir(parents=True)
    Path("image/blobs/sha256/ab12").write_bytes(gzip.compress(fatbin()))
    assert "No GPU code" not in text_of(capsys, "show", "image")
    for report in (wheelslim.check("image"), wheelslim.repair("image", dry_run=True)):
        assert "build stage" in report.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("image.tar", bytes(257) + b"ustar\0" + bytes(800), "build stage"),
        ("image.tar.gz", gzip.compress(b""), "build stage"),
        ("a-1.0-0.conda", b"PK\3\4", "Install it"),
    ],
    ids=["tar", "gzip", "conda"],
)
@pytest.mark.parametrize("command", [wheelslim.show, wheelslim.check, wheelslim.repair])
def test_packed_inputs_are_refused_with_a_hint(command, name, content, advice):
    Path(name).write_bytes(content)
    with pytest.raises(wheelslim.InputError) as error:
        command(name)
    assert advice in error.value.hint


def test_a_folder_is_measured_on_disk_and_slimmed_in_place(site):
    report = wheelslim.show(site)
    assert report.size == sum(map(len, snapshot(site).values()))
    assert report.build_changes == ()
    assert [step.command for step in report.suggestions] == [
        "wheelslim repair --arch L4 --in-place site"
    ]
