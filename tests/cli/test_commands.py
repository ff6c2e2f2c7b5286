import importlib.metadata
import json
import sys
from pathlib import Path

import jsonschema
import pytest
from support.programs import run, tool
from support.samples import fatbin, kept, sample_wheel
from support.wheels import DEMO_WHEEL, make_wheel

from wheelslim.errors import VerificationError
from wheelslim.verify.verifier import Verifier

COMMANDS = ["repair", "split", "show", "diff", "check"]


def written():
    return sorted(path.name.partition("-")[0] for path in Path().glob("wheelhouse/*"))


def test_repair_writes_to_the_wheelhouse_and_logs_its_progress(cli):
    wheel = sample_wheel()
    result = cli("repair", wheel, "--arch", "T4", "--arch", "A100")
    assert result.status == 0
    assert kept(Path("wheelhouse", wheel.name)) == "sm_75 sm_80"
    assert result.out.startswith(f"Wrote {Path('wheelhouse', wheel.name)}\n")
    assert "Verified" in result.out
    assert "verifying" in result.err
    assert "\x1b" not in result.out + result.err


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--drop-arch 75", 1, ["T4", "--allow-gpu-loss"]),
        ("--arch V100", 1, ["V100", "cannot run"]),
        ("--max-size 5KiB", 1, ["These options fit", "--drop-arch"]),
        ("--arch H1000", 2, ["Did you mean H100"]),
        ("--max-size big", 2, ["max-size", "not a size"]),
        ("-j 0", 2, ["jobs"]),
        ("-w dist", 2, ["--in-place"]),
        ("-w out --in-place", 2, ["cannot be used together"]),
        ("--dry", 2, ["--dry", "--help"]),
        ("--auditwheel-args --only-plat", 2, ["needs --auditwheel"]),
    ],
)
def test_a_refusal_has_its_status_and_writes_nothing(cli, flags, status, words):
    result = cli("repair", sample_wheel(), *flags.split())
    assert (result.status, result.out, written()) == (status, "", [])
    assert [word for word in words if word not in result.err] == []


@pytest.mark.parametrize("error", [VerificationError("planted"), KeyError("planted")])
def test_a_failed_verification_or_a_bug_exits_3(cli, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(Verifier, "verify", fail)
    result = cli("repair", sample_wheel())
    assert (result.status, written()) == (3, [])
    assert "planted" in result.err


def test_patterns_are_expanded_and_each_wheel_is_done_once(cli):
    first = sample_wheel(name="one")
    sample_wheel("dist/deep", name="two")
    result = cli("repair", "dist/**/*.whl", first, "--json")
    assert (result.status, len(result.document["reports"]), written()) == (0, 2, ["one", "two"])


def test_a_folder_named_like_a_pattern_is_taken_literally(cli):
    assert cli("check", sample_wheel("build[1]")).status == 0


def test_a_pattern_without_a_match_is_an_error(cli):
    result = cli("repair", "dist/*.whl")
    assert result.status == 2
    assert "*.whl" in result.err


def test_one_bad_wheel_does_not_stop_the_others(cli):
    wheels = [sample_wheel(name=name) for name in "abc"]
    wheels[1].write_bytes(b"not a zip")
    result = cli("repair", *wheels, "--json")
    assert (result.status, written()) == (2, ["a", "c"])
    assert [error["wheel"] for error in result.document["errors"]] == [str(wheels[1])]
    assert len(result.document["reports"]) == 2


@pytest.mark.parametrize(("command", "config"), [("repair", ""), ("split", "in-place = true")])
def test_two_inputs_never_share_an_output(cli, command, config):
    Path("pyproject.toml").write_text(f"[tool.wheelslim]\n{config}")
    result = cli(command, sample_wheel("a"), sample_wheel("b"))
    assert result.status == 2
    assert "same file name" in result.err


def test_quiet_prints_only_warnings_and_findings(cli):
    wheel = sample_wheel()
    assert cli("repair", "-q", wheel) == (0, "", "")
    assert cli("check", "-q", wheel) == (0, "", "")
    assert "matches no member" in cli("repair", "-q", wheel, "--exclude", "nothing").err
    failed = cli("check", "-q", wheel, "--require", "V100")
    assert failed.status == 1
    assert "[gpu] V100" in failed.out


def test_verbose_gives_each_gpu_and_library_a_row(cli):
    wheel = sample_wheel()
    brief, full = cli("repair", wheel).out, cli("repair", "-v", wheel).out
    assert "\n  7.5-9.0 " in brief and "Libraries" not in brief
    assert "\n  8.6 " in full and "Libraries" in full


def test_dry_run_writes_nothing(cli):
    result = cli("repair", "--dry-run", sample_wheel(), "--arch", "A100")
    assert result.out.startswith("Would write")
    assert not Path("wheelhouse").exists()


@pytest.mark.parametrize("words", [["--variant", "H100"], ["--variant=a=80", "--variant=a=90"]])
def test_a_variant_needs_a_label_of_its_own(cli, words):
    result = cli("split", sample_wheel(), *words)
    assert result.status == 2
    assert "LABEL=LIST" in result.err


def test_the_script_and_the_module_print_the_version():
    expected = f"wheelslim {importlib.metadata.version('wheelslim')}\n"
    assert run(tool("wheelslim"), "--version") == expected
    assert run(sys.executable, "-m", "wheelslim", "repair", "--version") == expected


def test_help_does_not_load_lief():
    code = (
        "import atexit, sys, wheelslim.cli\n"
        "atexit.register(lambda: print('lief' in sys.modules))\n"
        "wheelslim.cli.run()"
    )
    out = run(sys.executable, "-c", code, "--help")
    assert all(command in out for command in COMMANDS)
    assert out.endswith("\nFalse\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_80_columns(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli(command, "--help")
    assert result.status == 0
    assert max(map(len, result.out.splitlines())) <= 80


def test_the_schema_is_a_valid_schema():
    path = Path(__file__).resolve().parents[2] / "docs" / "report.schema.json"
    schema = json.loads(path.read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    hollow = {"schema_version": 2, "command": "show", "reports": [{}], "errors": [], "unpaired": []}
    assert not jsonschema.Draft202012Validator(schema).is_valid(hollow)


@pytest.mark.parametrize(
    "words",
    [
        ["repair"],
        ["split", "--naming", "variant"],
        ["show", "--kernels", "--html", "page.html"],
        ["diff", "small"],
        ["check", "--require", "V100"],
    ],
    ids=lambda words: words[0],
)
def test_json_is_one_document_that_follows_the_schema(cli, words):
    make_wheel(Path(), {"demo/k.fatbin": fatbin("sm_80")})
    words = [DEMO_WHEEL.name if word == "small" else word for word in words]
    document = cli(*words, DEMO_WHEEL, "--json").document
    assert (document["command"], document["errors"]) == (words[0], [])
    assert [report["schema_version"] for report in document["reports"]] == [2]


def test_json_holds_errors_and_their_remedies(cli):
    (error,) = cli("repair", sample_wheel(), "--max-size", "5KiB", "--json").document["errors"]
    assert error["exit_code"] == 1
    assert error["remedies"][0]["size"] <= 5 * 1024
    usage = cli("repair", "--json").document
    assert (usage["command"], usage["errors"][0]["exit_code"]) == (None, 2)


def test_the_help_of_split_offers_only_wheels(cli):
    def inputs(command):
        return cli(command, "--help").out.partition("positional arguments:")[2].split("\n\n")[0]

    assert "wheels" in inputs("split")
    for word in ("libraries", "environments"):
        assert word in inputs("repair")
        assert word not in inputs("split")
