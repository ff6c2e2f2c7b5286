import json
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest

from wheelslim.cli import main

SCHEMA = Path(__file__).resolve().parents[2] / "docs" / "report.schema.json"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def document(self):
        """Standard output as one JSON document, which has to follow the published schema."""
        document = json.loads(self.out)
        jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text())).validate(document)
        return document


@pytest.fixture
def cli(capsys):
    def run(*words):
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
