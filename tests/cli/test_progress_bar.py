import sys

from wheelslim.cli.terminal import progress_for


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress_for("demo.whl", enabled=True) as report:
        report("encode", 3, 7)
    out, err = capsys.readouterr()
    assert not out
    assert "encoding slices" in err and "3/7" in err
