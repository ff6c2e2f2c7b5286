"""The job summary stays within GitHub's limit."""

from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support.wheels import make_wheel

from wheelslim.cli.render import markdown

LIMIT = 2**20


@pytest.mark.parametrize("room", [-5, 0, 30, 2000])
def test_what_the_file_already_holds_counts(cli, monkeypatch, room):
    summary = Path("summary.md")
    summary.write_bytes(earlier := b"x" * (LIMIT - room - 1) + b"\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    wheel = make_wheel(Path(), {f"é{n}.py": b"" for n in range(200)}, record=lambda text: "")
    assert cli("check", "-v", wheel).status == 1
    assert summary.stat().st_size <= max(LIMIT, len(earlier))
    assert (b"does not fit" in summary.read_bytes()) == (room == 2000)


def test_wherever_a_report_is_cut_its_fence_is_closed():
    report = markdown.summary("check", "a.whl", ["é ```", "````text", *["# line"] * 20])
    for room in range(len(report.encode()) + 1):
        kept = markdown.clipped(report, room)
        assert len(kept) <= room
        page = MarkdownIt().render(kept.decode() + "next")
        assert page.endswith("<p>next</p>\n")
        assert "<h1>" not in page
    assert kept.decode() == report
