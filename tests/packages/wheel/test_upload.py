"""`--max-size pypi` knows what PyPI refuses, and raises no false alarm."""

import pytest
from support.releases import LINUX, release_library
from support.wheels import make_wheel

import wheelslim
from wheelslim.cli import main

pytestmark = pytest.mark.usefixtures("shared_lief")

BAD_RST = "\nTitle\n=====\n\n`an open link <\n"
# The version of the metadata, the rest of it, and a part of the reason.
REFUSED = [
    ("2.1", "Classifier: Private :: Do Not Upload\n", "private"),
    ("2.1", "Classifier: Topic :: Nonsense\n", "Nonsense' is unknown"),
    ("2.1", "Classifier: Natural Language :: Ukranian\n", "deprecated"),
    ("2.4", "License: MIT\nLicense-Expression: MIT\n", "both License and"),
    ("2.4", "License-File: COPYING\n", "COPYING"),
    ("2.1", "License-Expression: MIT\n", "invalid"),
    ("2.1", "Requires-Dist: other @ file:///other.whl\n", "by a URL"),
    ("2.1", f"Summary: {'long ' * 110}\n", "Summary"),
    ("2.1", BAD_RST, "does not render"),
    ("2.1", f"Description-Content-Type: text/x-rst; charset=UTF-8\n{BAD_RST}", "does not render"),
]
ACCEPTED = [
    ("2.1", "Classifier: Environment :: GPU\n"),
    ("2.1", "License-File: COPYING\n"),
    ("2.2", "License-File: COPYING\nDynamic: license-file\n"),
    ("2.4", "License-Expression: MIT\nLicense-File: LICENSE\n"),
    ("2.1", "\nTitle\n=====\n\nSome *text*.\n"),
    ("2.1", f"Description-Content-Type: text/markdown\n{BAD_RST}"),
]


def wheel_with(version, fields, platform=LINUX):
    metadata = f"Metadata-Version: {version}\nName: demo\nVersion: 1.0\n{fields}"
    files = {
        "demo/a.so": release_library(size=2000),
        "demo-1.0.dist-info/METADATA": metadata.encode(),
        "demo-1.0.dist-info/licenses/LICENSE": b"MIT",
    }
    return make_wheel("dist", files, tag=f"py3-none-{platform}")


@pytest.mark.parametrize(("version", "fields", "reason"), REFUSED, ids=[r[2] for r in REFUSED])
def test_check_fails_for_what_pypi_refuses(version, fields, reason):
    (finding,) = wheelslim.check(wheel_with(version, fields), max_size="pypi").findings
    assert finding.check == "index"
    assert reason in finding.message


@pytest.mark.parametrize(("version", "fields"), ACCEPTED, ids=range(len(ACCEPTED)))
def test_a_release_that_pypi_takes_raises_no_alarm(capsys, version, fields):
    wheel = wheel_with(version, fields)
    assert main(["split", str(wheel), "--max-size=pypi"]) == 0
    assert main(["check", "wheelhouse", str(wheel), "--max-size=pypi"]) == 0
    assert "refuse" not in "".join(capsys.readouterr())


def test_split_names_a_fault_before_the_addons_go_up(capsys):
    main(["split", str(wheel_with("2.4", "License-File: COPYING\n")), "--max-size=pypi"])
    assert "lists the licence file COPYING" in capsys.readouterr().err


def test_another_index_may_have_the_same_limit():
    wheel = str(wheel_with("2.1", "", "linux_x86_64"))
    assert main(["check", wheel, "--max-size=pypi"]) == 1
    assert main(["check", wheel, "--max-size=100MiB"]) == 0
