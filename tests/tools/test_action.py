"""The GitHub Action's step, run as a runner would, and the repository's workflows."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.programs import run, tool
from support.wheels import assert_record_valid

pytestmark = pytest.mark.tools

ROOT = Path(__file__).resolve().parents[2]
DEMO = ROOT / "fixtures" / "demo-1.0-py3-none-linux_x86_64.whl"


def run_action(arguments, runner_temp):
    import yaml

    step = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]
    expressions = {
        "${{ steps.python.outputs.python-path }}": sys.executable,
        "${{ inputs.args }}": arguments,
    }
    environment = {name: expressions[value] for name, value in step["env"].items()}
    environment |= {"GITHUB_ACTION_PATH": str(ROOT), "RUNNER_TEMP": str(runner_temp)}
    return subprocess.run(
        [tool(step["shell"]), "-eo", "pipefail", "-c", step["run"]],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_the_action_installs_once_and_passes_on_arguments_and_exit_codes(tmp_path):
    runner_temp = tmp_path / "runner"
    Path("my dist").mkdir()
    shutil.copy(DEMO, "my dist")

    done = run_action('repair "my dist/*.whl"\n-w "$(touch injected)"', runner_temp)
    assert done.returncode == 0, done.stderr
    assert_record_valid(Path("$(touch injected)", DEMO.name))
    assert not Path("injected").exists()

    (program,) = runner_temp.glob("*/bin/wheelslim")
    installed_at = program.stat().st_mtime_ns
    done = run_action('check "my dist" --require P100', runner_temp)
    assert done.returncode == 1
    assert "P100" in done.stdout
    assert program.stat().st_mtime_ns == installed_at


def test_the_action_names_an_unclosed_quote(tmp_path):
    done = run_action('show "dist', tmp_path)
    assert done.returncode == 2
    assert "No closing quotation" in done.stderr
    assert "Traceback" not in done.stderr


def test_actionlint_accepts_the_workflows_and_the_action(tmp_path):
    """actionlint reads action.yml because one workflow uses it, but only in a git repository."""
    shutil.copytree(ROOT / ".github", tmp_path / ".github")
    shutil.copy(ROOT / "action.yml", tmp_path)
    (tmp_path / ".git").mkdir()
    assert run(tool("actionlint"), cwd=tmp_path) == ""

    action = tmp_path / "action.yml"
    action.write_text(action.read_text().replace("  args:", "  arguments:"))
    done = subprocess.run([tool("actionlint")], cwd=tmp_path, capture_output=True, text=True)
    assert 'input "args" is not defined' in done.stdout


def test_the_pre_commit_configuration_is_valid():
    assert run(tool("pre-commit"), "validate-config", ROOT / ".pre-commit-config.yaml") == ""
