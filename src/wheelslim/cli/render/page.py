"""The HTML page of `show --html`. It is one file with no script, and every name is escaped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelslim.cli.render import advice
from wheelslim.cli.render.environment import is_environment, package_summary
from wheelslim.cli.render.layout import CODECS, shortened, status
from wheelslim.cli.render.libraries import gap_text, libraries_by_support, who_runs_heading
from wheelslim.cli.render.sizes import estimate_mark, largest_parts, part_label, size_line
from wheelslim.cli.render.treemap import TREEMAP_STYLE, html_text, treemap
from wheelslim.reports.show import ShowReport
from wheelslim.support.sizes import human

_ROWS = 25
_LONGEST_TEMPLATE = 200
_LONGEST_UNBROKEN_CELL = 63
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


def render_page(report: ShowReport) -> str:
    """Return the report of `show` as a complete HTML document."""
    name = html_text(Path(report.wheel).name)
    sections = [
        f"<h1>{name}</h1>",
        *_overview(report),
        *_gpu_sections(report),
        *_advice_tables(report),
        *_size_tables(report),
    ]
    body = "\n".join(section for section in sections if section)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{name}</title><style>{_STYLE}{TREEMAP_STYLE}</style></head><body>\n"
        f"{body}\n</body></html>\n"
    )


def _cell(value: object) -> str:
    """Return an HTML table cell. A size or a short command is styled to stay on one line."""
    text = html_text(value)
    is_size_or_command = text.endswith((" B", "iB")) or text.startswith("wheelslim ")
    if is_size_or_command and len(text) <= _LONGEST_UNBROKEN_CELL:
        return f'<td class="whole">{text}</td>'
    return f"<td>{text}</td>"


def _table(
    title: str,
    heading: Sequence[str],
    rows: Sequence[Sequence[object]],
    row_classes: Sequence[str] = (),
) -> str:
    """Return a titled HTML table, or "" if there are no rows."""
    if not rows:
        return ""
    head = "".join(f"<th>{cell}</th>" for cell in heading)
    body = ""
    for index, row in enumerate(rows):
        attribute = f' class="{row_classes[index]}"' if row_classes else ""
        cells = "".join(_cell(value) for value in row)
        body += f"<tr{attribute}>{cells}</tr>"
    return f"<h2>{title}</h2><table><tr>{head}</tr>{body}</table>"


def _overview(report: ShowReport) -> Iterator[str]:
    """Yield the total size, the warnings and the treemap."""
    yield f"<p>{html_text(size_line(report))}.</p>"
    for warning in report.warnings:
        yield f"<p><b>Warning:</b> {html_text(warning)}</p>"
    bytes_shown = "bytes" if report.on_disk else "zipped bytes"
    yield f"<h2>Where the {bytes_shown} are (~ marks an estimate)</h2>"
    yield "<p>Click a library or a target to open it. Click its title bar to close it again.</p>"
    yield treemap(report.tiles)


def _gpu_sections(report: ShowReport) -> Iterator[str]:
    """Yield three sections: all GPUs, fatbins with no code for some GPUs, and GPUs by library."""
    rows = []
    for row in report.gpus:
        standing = row.standing
        if is_environment(report.packages):
            text = package_summary(row.gpu, report.packages, _ROWS)
        else:
            text = status(standing)
        rows.append((row.gpu, row.names, text, ", ".join(standing.targets), standing.driver or ""))
    heading = ("GPU", "names", "status", "loads", "driver")
    row_classes = [row.standing.status for row in report.gpus]
    yield _table(who_runs_heading(report), heading, rows, row_classes)
    for gap in report.gaps:
        yield f"<p>{html_text(gap_text(gap, report))}.</p>"
    groups = libraries_by_support(report)
    libraries = [(", ".join(members), summary) for summary, members in groups.items()]
    yield _table("By library", ("libraries", "who can run them"), libraries)


def _advice_tables(report: ShowReport) -> Iterator[str]:
    """Yield the tables of commands to run, files to remove, build changes and unreachable code."""
    steps = [
        (
            advice.command_of(step, report),
            advice.outcome_of(step, report),
            ". ".join(step.costs) or "none",
        )
        for step in report.suggestions
    ]
    yield _table(advice.NEXT_STEPS, ("command", "result", "cost"), steps)
    spares = [
        (spare.change, ", ".join(spare.members[:_ROWS]), human(spare.saving), spare.cost)
        for spare in report.spare_members
    ]
    yield _table(advice.SPARE_MEMBERS, ("change", "members", "saves", "cost"), spares)
    helpful = []
    useless = []
    for change in report.build_changes:
        if change.helps:
            instructions = (change.cmake or "", change.pytorch or "", change.nvcc or "")
            helpful.append((change.change, f"~{human(change.saving)}", change.note, *instructions))
        else:
            useless.append((change.change, change.note))
    heading = ("change", "saves", "cost", "CMake", "PyTorch", "nvcc")
    yield _table(advice.NEXT_BUILD, heading, helpful)
    yield _table(advice.NO_HELP, ("change", "why"), useless)
    unreachable = [
        (code.member, code.target, f"~{human(code.zipped)}", advice.why_unreachable(code))
        for code in report.unreachable[:_ROWS]
    ]
    yield _table(advice.UNREACHABLE, ("library", "target", "zipped", "why"), unreachable)


def _size_tables(report: ShowReport) -> Iterator[str]:
    """Yield the tables of sizes by kind of content, by file, by codec and by kernel template."""
    zipped = "on disk" if report.on_disk else "zipped"
    parts = [
        (part_label(part), estimate_mark(part) + human(part.zipped), human(part.installed))
        for part in largest_parts(report)
    ]
    yield _table("Parts", ("part", zipped, "installed"), parts)
    members = [
        (row.member, human(row.zipped), human(row.installed)) for row in report.members[:_ROWS]
    ]
    yield _table("Largest members", ("member", zipped, "installed"), members)
    codecs = [
        (CODECS[use.codec], use.slices, human(use.stored), human(use.content))
        for use in report.compression
        if use.slices
    ]
    yield _table("Compression", ("encoding", "slices", "stored", "content"), codecs)
    if report.kernels:
        templates = [
            (shortened(row.name, _LONGEST_TEMPLATE), row.instantiations, human(row.size))
            for row in report.kernels.templates[:_ROWS]
        ]
        yield _table("Largest kernel templates", ("template", "instantiations", "code"), templates)
