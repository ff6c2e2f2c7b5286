"""Heavy libraries load only when there is work for them."""

import sys

from support.programs import run

HEAVY = {
    "cramjam",
    "zstandard",
    "deflate",
    "zlib_ng",
    "elftools",
    "pefile",
    "lief",
    "numpy",
    "rich",
}


def test_help_imports_no_codec_and_no_reader():
    script = "import contextlib, io, sys, wheelslim.cli\n"
    script += "with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):\n"
    script += "    wheelslim.cli.main(['--help'])\n"
    loaded = set(run(sys.executable, "-c", script + "print(*sys.modules)").split())
    assert "wheelslim.cli.arguments" in loaded
    assert not loaded & {*HEAVY, "wheelslim.formats"}
