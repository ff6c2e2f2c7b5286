"""Even -v cuts long lists short. The JSON keeps everything."""

from pathlib import Path

import pytest
from support.samples import fatbin, sample_wheel
from support.wheels import make_wheel

from wheelslim.cli.render.kernels import kernel_lines
from wheelslim.reports.show import Duplicate, Kernel, KernelTable, Template

COUNT = 200


@pytest.fixture
def wheel():
    """A wheel with many data files, many libraries, and many fatbins that an H100 lacks."""
    files = {f"demo/data/{n}.txt": b"x" * n for n in range(COUNT)}
    files |= {f"demo/k{n}.fatbin": fatbin("sm_80 sm_90", 400 + 8 * n) for n in range(COUNT)}
    files["demo/old.fatbin"] = fatbin("sm_80") * COUNT
    return make_wheel(Path("dist"), files)


def test_show_sums_up_the_smaller_members_and_the_missing_fatbins(cli, wheel):
    out = cli("show", "-v", wheel).out
    (report,) = cli("show", "-v", "--json", wheel).document["reports"]
    assert len(out.splitlines()) < 150
    assert len(report["members"]) > 2 * COUNT
    assert report["members"][0]["member"] in out
    assert f"\n  and {len(report['members']) - 30} more (" in out
    assert [len(gap["fatbins"]) for gap in report["gaps"]] == [COUNT]
    assert f"\n    and {COUNT - 3} more, which --json lists\n" in out


def test_repair_counts_the_other_libraries_and_removed_files(cli, wheel):
    words = ["repair", wheel, "--remove", "*.txt", "--exclude", "k*.fatbin"]
    out = cli(*words, "-v").out
    (report,) = cli(*words, "-v", "--json").document["reports"]
    assert len(out.splitlines()) < 200
    assert len(report["removed"]) == COUNT
    assert f"\n  and {COUNT - 30} more, which --json lists\n" in out
    assert f"\n  and {len(report['libraries']) - 30} more, which --json lists\n" in out
    assert f"{COUNT} files, which --json lists" in cli(*words).out


def test_diff_counts_the_other_changes(cli, wheel):
    words = ["diff", sample_wheel("old"), wheel]
    (report,) = cli(*words, "--json").document["reports"]
    changed = len(report["members"])
    assert changed > 2 * COUNT
    assert f"and {changed - 10} more (-v shows the first 30," in cli(*words).out
    assert f"and {changed - 30} more, which --json lists" in cli(*words, "-v").out
    assert f"And {changed - 30} more." in cli(*words, "-v", "--markdown").out


def test_the_kernel_tables_keep_whole_names_but_not_every_row():
    names = [f"kernel{n}<{'T, ' * 50}int>" for n in range(COUNT)]
    table = KernelTable(
        tuple(Kernel(name, name, name, 8, 4, ("sm_80",)) for name in names),
        tuple(Template(name, 1, 8, 4) for name in names),
        tuple(Duplicate(name, "a.so", 2, 8, 4) for name in names),
    )
    text = "\n".join(kernel_lines(table, verbose=True))
    assert [text.count(name) for name in names] == [3] * 30 + [0] * (COUNT - 30)
    assert f"and {COUNT - 30} more, which --json lists" in text
