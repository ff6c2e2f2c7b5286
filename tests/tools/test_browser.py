"""The page of `show --html`, as a real browser lays it out."""

import html
import json
import os
import re
from pathlib import Path

import pytest
from support.programs import run, tool
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim.cli import main

pytestmark = pytest.mark.tools

NAME = "demo/<img src=x onerror=\"document.title='ran'\">.so"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"""
# The page allows no script, so one that frames it takes the measurements.
FRAME = """<!doctype html><body><script>
function measure(page) {
  const all = selector => [...page.querySelectorAll(selector)];
  const area = node => (box => box.width * box.height)(node.getBoundingClientRect());
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    images: page.images.length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    levels: [0, 1, 2].map(depth => {
      const level = all("#treemap > .level, [open] > .level")[depth];
      const tiles = [...level.querySelectorAll(":scope > .tile, :scope > details > .tile")];
      const box = tiles[0].getBoundingClientRect();
      const seen = page.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
      const shown = tiles.map(tile => [tile.title, area(tile) / area(level)]);
      if (seen.closest(".tile") !== tiles[0]) return "hidden";
      (tiles.find(tile => /rdc|sm_90, unr/.test(tile.title)) || tiles[0]).click();
      return shown;
    }),
    rows: all("tr").map(row => [...row.cells].map(cell => cell.innerText)),
  });
}
</script><pre></pre>
<iframe src="page.html" width="1000" height="900"
onload="measure(this.contentDocument)"></iframe>"""


def test_the_page_in_chromium(tmp_path):
    browser = tool("chromium", "chromium-browser", "google-chrome")
    wheel = make_wheel(Path("dist"), {NAME: fixture("debug.so"), "demo/rdc.so": fixture("rdc.so")})
    assert main(["show", str(wheel), "--html", "page.html"]) == 0
    Path("frame.html").write_text(FRAME)
    flags = [*FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it
    dom = run(browser, *flags, (tmp_path / "frame.html").as_uri())
    seen = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1]))

    assert (seen["title"], seen["images"], seen["overflow"]) == (wheel.name, 0, 0)
    rows = {row[0]: row[1:] for row in seen["rows"]}
    assert NAME in rows
    assert rows["9.0"][:3] == ["H100, H200, GH200", "runs natively", "sm_90"]
    assert rows["7.5"][1] == "partial"
    report = wheelslim.show(wheel)
    libraries, targets, templates = (
        {title.rpartition(": ")[0]: share for title, share in level} for level in seen["levels"]
    )
    for member in report.members[:2]:
        assert libraries[member.member] == pytest.approx(member.zipped / report.size, abs=0.002)
    assert {"sm_80", "sm_90, unreachable", "compute_80", "host code"} <= targets.keys()
    assert {"scramble", "finish", "device debug info"} <= templates.keys()
    for level in (libraries, targets, templates):
        assert sum(level.values()) == pytest.approx(1, abs=0.005)
