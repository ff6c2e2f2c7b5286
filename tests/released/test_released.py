"""The JSON documents and the wheel that an earlier release wrote are still understood."""

import json
from pathlib import Path

import jsonschema
import pytest
from support.wheels import DEMO_WHEEL

import wheelslim
from wheelslim.cli import main

HERE = Path(__file__).parent
DOCUMENTS = list(map(json.loads, (HERE / "documents.jsonl").read_text().splitlines()))
SCHEMA = json.loads((HERE.parents[1] / "docs/report.schema.v1.json").read_text())
OLD_OUTPUT = HERE / DEMO_WHEEL.name
# The command line that gives each of the documents.
COMMANDS = [
    ["repair", DEMO_WHEEL],
    ["split", DEMO_WHEEL, "--naming", "local", "--dry-run"],
    ["show", DEMO_WHEEL],
    ["show", DEMO_WHEEL, "--kernels"],
    ["diff", DEMO_WHEEL, "h/" + DEMO_WHEEL.name],
    ["check", "h/" + DEMO_WHEEL.name, "--require", "A100"],
    ["repair", DEMO_WHEEL, "--max-size", "35KiB"],
]


def fields(value, path=""):
    """The path and JSON type of every value that is not null."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, "list"), *(field for item in value for field in fields(item, f"{path}[]"))}
    return set() if value is None else {(path, type(value).__name__)}


@pytest.mark.usefixtures("shared_lief")
@pytest.mark.parametrize(("words", "old"), [*zip(COMMANDS, DOCUMENTS, strict=True)], ids=range(7))
def test_json_keeps_its_fields_and_old_documents_stay_valid(words, old, capsys):
    jsonschema.validate(old, SCHEMA)
    wheelslim.repair(DEMO_WHEEL, arch="H100", wheel_dir="h")
    main([*map(str, words), "--json"])
    new = json.loads(capsys.readouterr().out)
    # Notes and warnings come and go, and their lists stay. Version 2 dropped `given_up`.
    may_go = (".notes[]", ".warnings[]", ".given_up")
    gone = {path for path, _ in fields(old) - fields(new)}
    assert {path for path in gone if not path.endswith(may_go)} == set()


def test_a_wheel_that_it_wrote_is_sound_and_can_be_slimmed_further(slim):
    assert wheelslim.check(OLD_OUTPUT, against=DEMO_WHEEL, require="A100,H100").findings == ()
    assert slim(OLD_OUTPUT, arch="H100").report.changed
