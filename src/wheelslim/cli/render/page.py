"""One self-contained page for `show --html`. It has no script, and every name is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from wheelslim.cli.render import advice
from wheelslim.cli.render.layout import CODECS, PARTS, shortened, status
from wheelslim.cli.render.libraries import gap_text, libraries_apart, who_runs_heading
from wheelslim.cli.render.sizes import size_line
from wheelslim.cli.render.treemap import TREEMAP_STYLE, as_text, treemap
from wheelslim.cli.render.verdicts import is_environment, package_summary
from wheelslim.reports.base import GpuStanding
from wheelslim.reports.show import ShowReport
from wheelslim.support.sizes import human

_ROWS = 25
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:64rem;margin:2rem auto;padding:0 1rem;
color:#1c2128;background:#fff}
h1{font-size:1.25rem;overflow-wrap:anywhere}h2{font-size:1.05rem;margin-top:2rem}
table{border-collapse:collapse;width:100%}
th,td{text-align:left;padding:.25rem .6rem;border-bottom:1px solid #d8dee4;vertical-align:top}
td{overflow-wrap:anywhere;min-width:4rem;max-width:36rem}td.whole{white-space:nowrap}
.native{background:#e2f5e8}.jit{background:#e4effb}.partial{background:#fdf3d4}
.cannot-run{background:#fde4e4}
"""


def _cell(value: object) -> str:
    text = as_text(value)
    # A size or a command reads badly when it is broken across lines.
    whole = len(text) < 64 and (text.endswith((" B", "iB")) or text.startswith("wheelslim "))
    return f'<td class="whole">{text}</td>' if whole else f"<td>{text}</td>"


def _table(
    title: str,
    heading: Sequence[str],
    rows: Iterable[Sequence[object]],
    classes: Sequence[str] = (),
) -> str:
    body = "".join(
        (f'<tr class="{classes[number]}">' if classes else "<tr>")
        + "".join(map(_cell, row))
        + "</tr>"
        for number, row in enumerate(rows)
    )
    head = "".join(f"<th>{cell}</th>" for cell in heading)
    return f"<h2>{title}</h2><table><tr>{head}</tr>{body}</table>" if body else ""


def _advice(report: ShowReport) -> Iterator[str]:
    yield _table(
        advice.NEXT_STEPS,
        ("command", "result", "cost"),
        (
            (
                advice.command_of(step, report),
                advice.outcome_of(step, report),
                ". ".join(step.costs) or "none",
            )
            for step in report.suggestions
        ),
    )
    yield _table(
        advice.SPARE_MEMBERS,
        ("change", "members", "saves", "cost"),
        (
            (spare.change, ", ".join(spare.members[:_ROWS]), human(spare.saving), spare.cost)
            for spare in report.spare_members
        ),
    )
    yield _table(
        advice.NEXT_BUILD,
        ("change", "saves", "cost", "CMake", "PyTorch", "nvcc"),
        (
            (c.change, f"~{human(c.saving)}", c.note, c.cmake or "", c.pytorch or "", c.nvcc or "")
            for c in report.build_changes
            if c.helps
        ),
    )
    yield _table(
        "What would not help the next build",
        ("change", "why"),
        ((change.change, change.note) for change in report.build_changes if not change.helps),
    )
    yield _table(
        "Why code is unreachable",
        ("library", "target", "zipped", "why"),
        (
            (code.member, code.target, f"~{human(code.zipped)}", advice.why_unreachable(code))
            for code in report.unreachable[:_ROWS]
        ),
    )


def render_page(report: ShowReport) -> str:
    """The whole page."""
    name = as_text(Path(report.wheel).name)
    zipped = "on disk" if report.on_disk else "zipped"

    def standing(row: GpuStanding) -> str:
        if is_environment(report.packages):
            return package_summary(row.gpu, report.packages, _ROWS)
        return status(row.standing)

    gpus = (
        (g.gpu, g.names, standing(g), ", ".join(g.standing.targets), g.standing.driver or "")
        for g in report.gpus
    )
    parts = (
        (p.target or PARTS[p.kind], "~" * p.estimated + human(p.zipped), human(p.installed))
        for p in sorted(report.parts, key=lambda part: -part.zipped)
    )
    templates = report.kernels.templates[:_ROWS] if report.kernels else ()
    sections = [
        f"<h1>{name}</h1>",
        f"<p>{as_text(size_line(report))}.</p>",
        *(f"<p><b>Warning:</b> {as_text(warning)}</p>" for warning in report.warnings),
        f"<h2>Where the {'zipped ' * (not report.on_disk)}bytes are (~ marks an estimate)</h2>",
        "<p>Click a library or a target to open it, and its bar to close it.</p>",
        treemap(report.tiles),
        _table(
            who_runs_heading(report),
            ("GPU", "names", "standing", "loads", "driver"),
            gpus,
            [g.standing.status for g in report.gpus],
        ),
        *(f"<p>{as_text(gap_text(gap, report))}.</p>" for gap in report.gaps),
        _table(
            "By library",
            ("libraries", "who can run them"),
            ((", ".join(members), summary) for summary, members in libraries_apart(report).items()),
        ),
        *_advice(report),
        _table("Parts", ("part", zipped, "installed"), parts),
        _table(
            "Largest members",
            ("member", zipped, "installed"),
            ((m.member, human(m.zipped), human(m.installed)) for m in report.members[:_ROWS]),
        ),
        _table(
            "Compression",
            ("encoding", "slices", "stored", "content"),
            (
                (CODECS[u.codec], u.slices, human(u.stored), human(u.content))
                for u in report.compression
                if u.slices
            ),
        ),
        _table(
            "Largest kernel templates",
            ("template", "instantiations", "code"),
            ((shortened(t.name, 200), t.instantiations, human(t.size)) for t in templates),
        ),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{name}</title><style>{_STYLE}{TREEMAP_STYLE}</style></head><body>\n"
        + "\n".join(filter(None, sections))
        + "\n</body></html>\n"
    )
