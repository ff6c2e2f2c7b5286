import dataclasses
import importlib.metadata
import json
from pathlib import Path

import pytest
from support.samples import USUAL, kept, sample_wheel

import wheelslim
from wheelslim.reports import base, check, diff, repair, show, split, verdicts


def test_each_function_returns_its_report_and_prints_nothing(capfd):
    wheel = str(sample_wheel())
    reports = {
        wheelslim.RepairReport: wheelslim.repair(wheel),
        wheelslim.SplitReport: wheelslim.split(wheel, naming="local"),
        wheelslim.ShowReport: wheelslim.show(wheel),
        wheelslim.DiffReport: wheelslim.diff(wheel, wheel),
        wheelslim.CheckReport: wheelslim.check(wheel),
    }
    for kind, report in reports.items():
        assert type(report) is kind
        assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
        assert report.to_dict()["schema_version"] == 2
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("arch", ["T4 A100", ["T4", "8.0"], ("sm_75", "sm_80")])
def test_a_list_is_text_or_a_sequence(arch):
    assert kept(wheelslim.repair(sample_wheel(), arch=arch).output) == "sm_75 sm_80"


def test_no_configuration_file_is_read():
    Path("pyproject.toml").write_text('[tool.wheelslim]\narch = "T4"')
    assert kept(wheelslim.repair(sample_wheel(), arch=None).output) == USUAL


@pytest.mark.parametrize(
    ("options", "kind", "status"),
    [
        ({"drop_arch": "75"}, wheelslim.RequirementError, 1),
        ({"max_size": 100}, wheelslim.SizeError, 1),
        ({"strip": "some"}, wheelslim.InputError, 2),
        ({"naming": "name"}, wheelslim.InputError, 2),
        ({"exclude": 3}, wheelslim.InputError, 2),
    ],
)
def test_errors_have_one_root_and_an_exit_code(options, kind, status):
    with pytest.raises(wheelslim.WheelslimError) as caught:
        wheelslim.repair(sample_wheel(), **options)
    assert (type(caught.value), caught.value.exit_code) == (kind, status)


def test_a_misspelt_keyword_is_suggested_as_python_spells_it():
    with pytest.raises(wheelslim.InputError, match="'max_sise'") as caught:
        wheelslim.repair(sample_wheel(), max_sise=1)
    assert caught.value.hint == "Did you mean max_size?"


def test_the_version_is_that_of_the_distribution():
    assert wheelslim.__version__ == importlib.metadata.version("wheelslim")
    assert not hasattr(wheelslim, "version")


def test_every_field_of_a_report_has_to_be_given_and_the_schema_requires_it():
    schema = json.loads((Path(__file__).parents[1] / "docs/report.schema.json").read_text())
    modules = (base, check, diff, repair, show, split, verdicts)
    kinds = {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}
    kinds = set(filter(dataclasses.is_dataclass, kinds)) - {base.Report}
    assert wheelslim.CheckReport in kinds
    for kind in kinds:
        fields = dataclasses.fields(kind)
        for field in fields:
            assert field.default is field.default_factory is dataclasses.MISSING, (kind, field.name)
        required = set(schema["$defs"][kind.__name__]["required"]) - {"schema_version"}
        assert required == {field.name for field in fields}, kind
