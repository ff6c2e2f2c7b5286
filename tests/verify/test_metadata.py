"""The check of METADATA, which must also work with old versions of `packaging`."""

import pytest

from wheelslim.verify.judges.metadata import complaints

LICENSED = "License-Expression: MIT\nLicense-File: LICENSE\n"


def metadata(version, fields):
    return f"Metadata-Version: {version}\nName: demo\nVersion: 1.0\n{fields}".encode()


@pytest.mark.parametrize(
    ("version", "fields"), [("2.4", ""), ("2.5", "Import-Name: demo\n"), ("2.6", "")]
)
def test_current_metadata_is_accepted(version, fields):
    assert complaints(metadata(version, LICENSED + fields), {"licenses/LICENSE"}) == {}


def test_an_absent_licence_file_is_named():
    assert list(complaints(metadata("2.4", LICENSED), {"LICENSE"})) == ["licence LICENSE"]


def test_an_invalid_field_is_named():
    assert list(complaints(metadata("2.4", "Requires-Dist: a b\n"), ())) == ["requires-dist"]
