"""What was released at 5b57188 keeps working. The other files here were written by that version."""

import argparse
import inspect
import json
from pathlib import Path

import jsonschema
import pytest
from support.wheels import DEMO_WHEEL

import wheelslim
from wheelslim.api import SlimOptions
from wheelslim.cli import main
from wheelslim.cli.arguments import build_parser
from wheelslim.options.table import MEMBER_KEYS, OPTION_KEYS

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())
DOCUMENTS = list(map(json.loads, (HERE / "documents.jsonl").read_text().splitlines()))
SCHEMA = json.loads((HERE.parents[1] / "docs/report.schema.json").read_text())
OLD_OUTPUT = HERE / DEMO_WHEEL.name
# The command line that gives each of the documents.
COMMANDS = [
    ["repair", DEMO_WHEEL],
    ["split", DEMO_WHEEL, "--dry-run"],
    ["show", DEMO_WHEEL],
    ["show", DEMO_WHEEL, "--kernels"],
    ["diff", DEMO_WHEEL, "h/" + DEMO_WHEEL.name],
    ["check", "h/" + DEMO_WHEEL.name, "--require", "A100"],
    ["repair", DEMO_WHEEL, "--max-size", "35KiB"],
]


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_flags(command):
    (group,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    actions = group.choices[command]._option_string_actions
    released = SURFACE["flags"][command]
    assert {flag for flag in actions if actions[flag].nargs == 0} >= set(released["switches"])
    assert {flag for flag in actions if actions[flag].nargs != 0} >= set(released["valued"])
    for flag in SURFACE["choices"].keys() & actions.keys():
        assert set(actions[flag].choices) >= set(SURFACE["choices"][flag])


def test_public_names_and_errors():
    assert set(wheelslim.__all__) >= set(SURFACE["all"])
    for name, (exit_code, base) in SURFACE["errors"].items():
        error = getattr(wheelslim, name)
        assert error.exit_code == exit_code
        assert base in [ancestor.__name__ for ancestor in error.__mro__]


@pytest.mark.parametrize("name", SURFACE["signatures"])
def test_signatures_gain_only_optional_keywords(name):
    parameters = inspect.signature(getattr(wheelslim, name)).parameters.values()
    spelt = [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    ]
    released = SURFACE["signatures"][name]
    assert [text for text in spelt if text in released] == released
    added = [text for text in spelt if text not in released]
    assert all(text.startswith("KEYWORD_ONLY") and "=" in text for text in added)


def test_keywords_and_configuration_keys():
    assert set(SlimOptions.__annotations__) >= set(SURFACE["keywords"])
    assert set(OPTION_KEYS) >= set(SURFACE["configuration"])
    assert set(MEMBER_KEYS) >= set(SURFACE["member_keys"])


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
    # Notes and warnings come and go, and their lists stay.
    texts = (".notes[]", ".warnings[]")
    assert {field for field in fields(old) - fields(new) if not field[0].endswith(texts)} == set()


def test_a_wheel_that_it_wrote_is_sound_and_can_be_slimmed_further(slim):
    assert wheelslim.check(OLD_OUTPUT, against=DEMO_WHEEL, require="A100,H100").findings == ()
    assert slim(OLD_OUTPUT, arch="H100").report.changed
