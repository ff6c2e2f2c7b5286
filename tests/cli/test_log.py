"""-vv shows the debug log on standard error."""

import logging
import sys
from pathlib import Path

import pytest
from support.samples import sample_wheel

import wheelslim
from wheelslim.verify.verifier import Verifier


@pytest.fixture(autouse=True)
def log_a_name_from_the_wheel(monkeypatch):
    verify = Verifier.verify

    def log_and_verify(*arguments):
        logging.getLogger("wheelslim.verify").debug("planted %s", "a\n::error::b\x1b[2J ##[c]")
        return verify(*arguments)

    monkeypatch.setattr(Verifier, "verify", log_and_verify)


def planted_lines(text):
    return [line for line in text.splitlines() if "planted" in line]


@pytest.mark.parametrize("flags", ["-vv", "-v -v", "--verbose --verbose", "-vvv"])
def test_a_record_is_one_escaped_line_on_standard_error(cli, flags):
    result = cli("repair", sample_wheel(), *flags.split())
    (line,) = planted_lines(result.err)
    assert line.startswith("wheelslim: debug: ")
    assert line.endswith(r"s verify: planted a\n::error::b\x1b[2J #\#[c]")
    assert result.out == cli("repair", sample_wheel(), "-v").out


@pytest.mark.parametrize(("config", "flags"), [("", "-v"), ("verbose = true", "")])
def test_verbose_alone_gives_details_and_no_log(cli, config, flags):
    Path("pyproject.toml").write_text(f"[tool.wheelslim]\n{config}")
    result = cli("repair", sample_wheel(), *flags.split())
    assert "Libraries" in result.out
    assert "wheelslim: debug:" not in result.err


def test_json_stays_one_document(cli):
    result = cli("repair", sample_wheel(), "-vv", "--json")
    assert result.document["errors"] == []
    assert planted_lines(result.err)


def test_a_terminal_gets_progress_lines_instead_of_the_bar(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    result = cli("repair", sample_wheel(), "-vv")
    assert planted_lines(result.err)
    assert "s verifying\n" in result.err
    assert "\x1b" not in result.err


def test_a_failed_command_leaves_the_logger_as_it_was(cli):
    assert cli("repair", "missing.whl", "-vv").status == 2
    logger = logging.getLogger("wheelslim")
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)


def test_the_api_leaves_the_log_to_its_caller(caplog, capsys):
    with caplog.at_level(logging.DEBUG, "wheelslim"):
        wheelslim.repair(sample_wheel())
    assert "planted" in caplog.text
    assert logging.getLogger("wheelslim").handlers == []
    assert capsys.readouterr() == ("", "")
