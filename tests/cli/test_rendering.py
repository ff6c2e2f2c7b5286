import io
import re
import sys
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support.samples import fatbin, sample_wheel
from support.wheels import FIXTURES, fixture, make_wheel

from wheelslim.cli.render.kernels import abbreviated
from wheelslim.cli.render.treemap import Box, squarify

MARKUP = "demo/<img src=x> [red]a|b ``` [link](x) @someone ##[error] \u202e\x9b.fatbin"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= dict(attrs).keys()

    def handle_data(self, data):
        self.text += data


def rendered(markdown):
    return Page(MarkdownIt("commonmark").enable("table").render(markdown))


@pytest.fixture
def odd_wheel():
    return make_wheel(Path("odd"), {MARKUP: fatbin()})


@pytest.fixture
def summary(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


@pytest.mark.parametrize("command", ["show", "repair"])
def test_names_stay_text_in_a_terminal(cli, odd_wheel, command):
    result = cli(command, "-v", odd_wheel)
    assert result.status == 0
    assert "<img src=x> [red]" in result.out
    assert "\\u202e\\x9b" in result.out
    assert "##[" not in result.out
    assert (result.out + result.err).replace("\n", "").isprintable()


def test_a_name_cannot_start_a_line_of_its_own(cli):
    result = cli("check", "::error::a\n::error::b\x1b[2J.whl")
    assert result.status == 2
    assert "\x1b" not in result.err
    assert not any(line.lstrip().startswith("::") for line in result.err.splitlines())


def test_names_stay_text_in_markdown(cli, odd_wheel):
    page = rendered(cli("diff", "--markdown", sample_wheel(names="sm_80"), odd_wheel).out)
    assert "<img src=x> [red]a|b ``` [link](x)" in page.text
    assert page.tags.count("table") == 3
    assert not {"img", "a"} & set(page.tags)


def test_the_page_is_self_contained_and_names_stay_text(cli, odd_wheel):
    assert cli("show", odd_wheel, "--html", "out/page.html").status == 0
    page = Page(Path("out/page.html").read_text(encoding="utf-8"))
    assert "<img src=x>" in page.text
    assert "H100" in page.text
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_the_page_never_replaces_the_wheel(cli):
    wheel = sample_wheel()
    before = wheel.read_bytes()
    assert cli("show", wheel, "--html", wheel).status == 2
    assert cli("show", wheel, "--html", "dist").status == 2
    assert wheel.read_bytes() == before


@pytest.mark.parametrize("sizes", [[1], [6, 6, 4, 3, 2, 2, 1], [10**9, 10**4, 1]])
def test_tiles_have_their_share_of_the_area_and_do_not_overlap(sizes):
    boxes = list(squarify(sizes, Box(0, 0, 100, 40)))
    shares = [box.width * box.height / 4000 for box in boxes]
    assert shares == pytest.approx([size / sum(sizes) for size in sizes])
    for a, b in combinations(boxes, 2):
        across = min(a.left + a.width, b.left + b.width) - max(a.left, b.left)
        down = min(a.top + a.height, b.top + b.height) - max(a.top, b.top)
        assert min(across, down) < 1e-6


def test_a_terminal_without_unicode_gets_escapes(cli, monkeypatch):
    wheel = make_wheel(Path("dist"), {"demo/核.fatbin": fatbin()})
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli("show", wheel, "-v").status == 0
    assert b"\\u6838.fatbin" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    "words",
    [
        "show {fat}",
        "show --kernels {fat}",
        "repair {fat} --arch A100",
        "repair {fat} --drop-arch sm_70,sm_86,sm_100 --allow-gpu-loss",
        "split {fat} --naming local",
        "diff {fat} {thin}",
        "check {thin} --against {fat}",
    ],
)
def test_reports_fit_80_columns(cli, words):
    every = "sm_70 sm_75 sm_80 sm_86 sm_89 sm_90 sm_90a sm_100 sm_120 compute_120"
    files = {f"demo/{'deep/' * 8}k.fatbin": fatbin(every), "k.fatbin": fixture("kernels.fatbin")}
    fat, thin = make_wheel(Path("dist"), files), sample_wheel("thin", "sm_80")
    lines = cli(*words.format(fat=fat, thin=thin).split()).out.splitlines()
    assert 5 < len(lines) <= 50
    assert [line for line in lines if len(line) > 80] == []


def test_show_says_who_misses_what_and_cuts_no_name_in_two(cli):
    out = cli("show", FIXTURES / "partial.so").out
    assert "Gap on H100" in out
    assert "are for Ampere only (sm_80)" in " ".join(out.split())
    assert "1 fatbin (sm_80) runs only on 8.x" in cli("show", FIXTURES / "partial.so", "-v").out
    assert "B200, B300, Rubin, RTX 50, GB10, newer" in out


def test_the_job_summary_gains_reports_and_errors(cli, summary, odd_wheel):
    summary.write_text("Earlier.\n\n")
    cli("repair", "-v", odd_wheel, "missing.whl")
    page = rendered(summary.read_text(encoding="utf-8"))
    assert page.text.startswith("Earlier.")
    assert "Verified" in page.text and "missing.whl" in page.text
    assert page.tags == ["p", *["h3", "code", "pre", "code"] * 2]


def test_a_markdown_diff_goes_into_the_job_summary_as_it_is(cli, summary):
    out = cli("diff", "--markdown", sample_wheel("a"), sample_wheel("b", "sm_80")).out
    assert "| 7.5 | T4, RTX 20 | native | cannot run |" in out
    assert summary.read_text().strip() == out.strip()


def test_a_job_summary_out_of_reach_is_no_failure(cli, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "no/such/folder/summary.md")
    assert cli("check", sample_wheel()).status == 0


@pytest.mark.parametrize("columns", [72, 140])
def test_reports_follow_columns(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    wheel = make_wheel(Path("dist"), {f"demo/{'deep/' * 30}k.fatbin": fixture("kernels.fatbin")})
    assert max(map(len, cli("diff", sample_wheel("old"), wheel).out.splitlines())) == columns
    assert max(map(len, cli("show", wheel).out.splitlines())) <= columns


def test_long_kernel_names_keep_what_tells_them_apart():
    names = [
        f"void faiss::gpu::select<faiss::Policy<{'Long, ' * 20}>, {size}, {'T, ' * 20}{kind}>(int)"
        for size in (64, 1024)
        for kind in ("float", "half")
    ]
    brief = abbreviated(names, 50)
    assert max(map(len, brief)) <= 50
    assert [re.findall("select|64|1024|float|half", text) for text in brief] == [
        ["select", size, kind] for size in ("64", "1024") for kind in ("float", "half")
    ]


def test_kernel_sizes_say_whether_they_are_zipped(cli):
    out = cli("show", "--kernels", FIXTURES / "sm80.so").out
    assert re.search(r"Extra copies of 1 kernel take .* uncompressed, ~.* zipped", out)
