"""The verifier accepts a joiner only if it is the committed build, and its packs are sound."""

import hashlib
import logging
import os
import re
import struct
from contextlib import closing
from functools import partial

import pytest
from support.images import needs_loader, read_elf
from support.joined import HOST, JOINER, Installation, digests, joiner_files
from support.synthetic import fatbin_of, flipped, patched
from support.wheels import FIXTURES

from wheelslim import VerificationError
from wheelslim.formats.detect import open_binary
from wheelslim.formats.joiner import arrangement, pack, table, writer
from wheelslim.formats.lief_model import read_model
from wheelslim.support.processes import Processes
from wheelslim.support.spans import Span
from wheelslim.verify.host_wheels import _imported_containers
from wheelslim.verify.judges.joiner import run_joiner
from wheelslim.verify.read.joiner import BUILDS, read_joiner
from wheelslim.verify.read.library import read_image


@pytest.fixture(scope="module")
def hosts():
    names = ("plain", "aarch64", "musl", "hip")
    return {name: open_binary(FIXTURES / f"{name}.so", read_model) for name in names}


def _with_more_spare(start, spare, *rest):
    return table.ContainerRow(start, spare + 2**20, *rest)


def _with_negative_weight(**fields):
    return table.RunRow(**fields)._replace(weight=-1)


def imported(host, installation):
    new = read_image(Span.of_file(installation.root / HOST))
    return _imported_containers(read_image(host.data), new, HOST, installation.installed())


@pytest.mark.parametrize("name", ["plain", "aarch64", "musl", "hip"])
def test_wrappers_lead_to_the_joined_containers(hosts, tmp_path, name):
    found = imported(hosts[name], Installation.of_host(hosts[name], tmp_path / "site"))
    assert found.keys() == {wrapper.target for wrapper in hosts[name].wrappers}
    assert all(data.read() == hosts[name].data.read(at, len(data)) for at, data in found.items())


@pytest.mark.parametrize("name", ["plain", "aarch64"])
@pytest.mark.parametrize(
    ("section", "offset", "message"),
    [
        (".text", 5, "code that differs"),
        (".text", 999, "code that differs"),
        (".rela.dyn", 24 + 16, "constructors"),
        (".rela.dyn", 48 + 8, "relocation of an unexpected type"),
        (".wheelslim.table", 40 + 7 * 8, "memory"),
        (".wheelslim.table", 0, "magic number"),
        (".wheelslim.table", 24, "run-time state"),
        (".wheelslim.table", 40 + 3 * 8, "miscounts the pieces"),
        (".wheelslim.table", 40 + 9 * 8, "at the wrong address"),
        (".dynamic", 0, "dynamic entry"),
    ],
)
def test_a_change_to_the_joiner(hosts, tmp_path, name, section, offset, message):
    installation = Installation.of_host(hosts[name], tmp_path / "site")
    data = (installation.root / JOINER).read_bytes()
    start = read_elf(data).get_section_by_name(section)["sh_offset"]
    (installation.root / JOINER).write_bytes(flipped(data, start + offset))
    with pytest.raises(VerificationError, match=message):
        imported(hosts[name], installation)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ((table, "LIBC_FUNCTIONS", table.LIBC_FUNCTIONS[::-1]), "does not import access"),
        ((table, "OPTIONAL_FUNCTIONS", table.OPTIONAL_FUNCTIONS[::-1]), "not import secure_getenv"),
        ((writer, "_WEAK_FUNCTION", 0x12), "does not import secure_getenv"),
        ((writer, "_WEAK_OBJECT", 0x11), "as a weak symbol"),
        ((writer, "data_address", lambda host: pack.DATA_OFFSET), "at the wrong address"),
        ((table, "group_of", lambda place: "unused"), "wrong name, GPU group or hash"),
        ((table, "PACK_FOLDER", "pack"), "folders"),
        ((arrangement, "ContainerRow", _with_more_spare), "overlap or are out of order"),
        ((arrangement, "RunRow", _with_negative_weight), "number in its table is out of range"),
        ((writer, "_TABLE_GAP", 0x20000), "its table where its code looks for it"),
        ((pack, "WRITABLE", 7), "executable memory"),
    ],
)
def test_a_bug_in_the_writer(hosts, monkeypatch, tmp_path, bug, message):
    monkeypatch.setattr(*bug)
    with pytest.raises(VerificationError, match=message):
        imported(hosts["plain"], Installation.of_host(hosts["plain"], tmp_path / "site"))


@pytest.mark.parametrize(
    ("name", "bug"),
    [("plain", ("DATA_OFFSET", 0)), ("aarch64", ("_PAGE_SIZES", (4096,)))],
)
def test_packs_that_could_only_be_copied(hosts, monkeypatch, tmp_path, name, bug):
    containers = {"large": fatbin_of("sm_80", "sm_90", size=200_008)}
    read_joiner(JOINER, Installation.of(hosts[name], tmp_path / "sound", containers).installed())
    monkeypatch.setattr(arrangement, *bug)
    installation = Installation.of(hosts[name], tmp_path / "site", containers)
    with pytest.raises(VerificationError, match="padding"):
        read_joiner(JOINER, installation.installed())


@pytest.mark.parametrize(("name", "machine"), [("plain", "x86-64"), ("aarch64", "aarch64")])
def test_a_new_build_without_branch_protection(hosts, monkeypatch, tmp_path, name, machine):
    file = f"{machine.replace('-', '_')}.bin"
    build = flipped((writer.files("wheelslim.formats.joiner") / file).read_bytes(), 0x100)
    (tmp_path / file).write_bytes(build)
    monkeypatch.setattr(writer, "files", lambda package: tmp_path)
    monkeypatch.setitem(BUILDS, machine, hashlib.sha256(build).hexdigest())
    with pytest.raises(VerificationError, match="branch protection"):
        imported(hosts[name], Installation.of_host(hosts[name], tmp_path / "site"))


def test_aarch64_needs_large_pages(hosts, tmp_path):
    installation = Installation.of_host(hosts["aarch64"], tmp_path / "site")
    path = installation.pack("sm_80")
    data = path.read_bytes()
    path.write_bytes(patched(data, read_elf(data)["e_phoff"] + 48, struct.pack("<Q", 4096)))
    with pytest.raises(VerificationError, match="pages of 64 KiB"):
        imported(hosts["aarch64"], installation)


def test_a_pack_that_is_cut_foreign_or_without_a_stand_in_is_named(hosts, tmp_path):
    installation = Installation.of_host(hosts["plain"], tmp_path / "site")
    path, ours = installation.pack("sm_80"), installation.files.packs["sm_80"]
    other = joiner_files(hosts["plain"], installation.containers, library="b").packs["sm_80"]
    whole = path.read_bytes()
    for pieces in ([whole[:100]], [whole[:-1]], [flipped(whole, len(whole) - 1)], other.pieces):
        installation.write(ours.path, pieces)
        with pytest.raises(VerificationError, match=path.name):
            read_joiner(JOINER, installation.installed())
    installation.with_places().path(ours.stand_in_path).unlink()
    with pytest.raises(VerificationError, match=f"neither the add-on file {path.name}"):
        read_joiner(JOINER, installation.installed())


@needs_loader
def test_the_run_sees_what_is_really_there(hosts, tmp_path):
    installation = Installation.of_host(hosts["plain"], tmp_path / "site")
    whole = digests(installation.containers)
    assert run_joiner(JOINER, installation.installed(), tmp_path).digests == whole
    data = installation.pack("sm_80").read_bytes()
    installation.pack("sm_80").write_bytes(flipped(data, len(data) - 99))
    assert run_joiner(JOINER, installation.installed(), tmp_path).digests != whole


@needs_loader
@pytest.mark.parametrize("in_worker", [False, True])
def test_the_child_that_runs_a_joiner_is_logged(hosts, tmp_path, caplog, in_worker):
    caplog.set_level(logging.DEBUG, "wheelslim")
    installation = Installation.of_host(hosts["plain"], tmp_path / "site")
    run = partial(run_joiner, JOINER, installation.installed(), tmp_path)
    with closing(Processes()) as processes:
        ran = processes.call(run) if in_worker else run()
    assert ran.digests
    start, end = (r.getMessage() for r in caplog.records if r.name == run_joiner.__module__)
    pid = int(re.fullmatch(rf"process (\d+) started, to run the joiner {JOINER}", start)[1])
    assert pid != os.getpid()
    assert end == f"process {pid} for the joiner ended (status 0)"


@needs_loader
@pytest.mark.parametrize(("name", "reason"), [("aarch64", "on aarch64"), ("musl", "need musl")])
def test_a_joiner_for_another_system_is_not_run(hosts, tmp_path, name, reason):
    installation = Installation.of_host(hosts[name], tmp_path / "site")
    assert reason in run_joiner(JOINER, installation.installed(), tmp_path).why_not
