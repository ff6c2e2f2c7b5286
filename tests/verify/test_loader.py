"""The system's linker as a judge: what it is handed, and what it catches by itself."""

import subprocess
from pathlib import Path

import pytest
from support.releases import release_wheel
from support.synthetic import patched

import wheelslim
from wheelslim import VerificationError
from wheelslim.formats.elf.builder import LibraryBuilder
from wheelslim.support.spans import Span, joined
from wheelslim.support.workspace import Invocation, open_workspace
from wheelslim.verify import addons
from wheelslim.verify.judges import loader
from wheelslim.verify.read import joiner

PLATFORM = "manylinux_2_17_x86_64"
pytestmark = [
    pytest.mark.usefixtures("shared_lief"),
    pytest.mark.skipif(bool(loader.why_no_loader(PLATFORM)), reason="it needs glibc on x86-64"),
]


@pytest.fixture
def traced(monkeypatch):
    paths, real = [], loader.trace
    monkeypatch.setattr(loader, "trace", lambda *given: paths.append(given[2]) or real(*given))
    return paths


def test_only_split_hands_it_anything(traced):
    wheel = release_wheel()
    output = wheelslim.repair(wheel, arch="8.0").output
    wheelslim.show(wheel), wheelslim.check(wheel), wheelslim.diff(wheel, output)
    assert not traced
    for naming in ("local", "addons"):
        report = wheelslim.split([wheel], naming=naming, dry_run=True)
        assert len(traced) > 2 and not report.variants[0].report.verified.unjudged
        traced.clear()


def test_it_catches_what_the_verifiers_linker_misses(monkeypatch):
    def finish(*given, real=LibraryBuilder.finish, **named):
        return [patched(joined(real(*given, **named)).read(), 20, b"\0")]

    monkeypatch.setattr(LibraryBuilder, "finish", finish)
    monkeypatch.setattr(joiner, "check_form", lambda *_: None)
    monkeypatch.setattr(addons, "_run", lambda *_, scratch: "")
    with pytest.raises(VerificationError, match=r"system's linker refuses it: .*ELF file version"):
        wheelslim.split([release_wheel()], dry_run=True)


def test_a_linker_that_cannot_run_is_reported(monkeypatch):
    stopped = loader.Trace(127, (), frozenset(["a.so: failed to map segment from shared object"]))
    monkeypatch.setattr(loader, "trace", lambda *_: stopped)
    report = wheelslim.split(release_wheel(), naming="local", dry_run=True)
    assert "may not be run" in report.variants[0].report.verified.unjudged[0]


@pytest.mark.tools
@pytest.mark.parametrize(("cc", "tag"), [("gcc", PLATFORM), ("musl-gcc", "musllinux_1_2_x86_64")])
def test_it_runs_no_constructor_and_reads_errors_from_the_text(cc, tag):
    def build(name, more):
        start = f'__attribute__((constructor)) void s(void) {{ creat("{Path.cwd()}/ran", 0600); }}'
        source = f"int creat(); {start} int old(), new(); int f(void) {{ return old() {more}; }}"
        command = [cc, "-shared", "-fPIC", "-xc", "-", "-o", name]
        subprocess.run(command, input=source, text=True, check=True)
        return {"platlib/a.so": Span.of_file(Path(name))}

    with open_workspace(Invocation()) as workspace:
        judge = loader.LoaderJudge(tag, build("a.so", ""), workspace)
        assert not judge.check(build("b.so", "+ 1"), (), [{}], ())
        with pytest.raises(VerificationError, match="new"):
            judge.check(build("c.so", "+ new()"), (), [{}], ())
    assert not Path("ran").exists()
