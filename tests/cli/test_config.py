from pathlib import Path

import pytest
from support.samples import USUAL, fatbin, kept, sample_wheel
from support.wheels import make_wheel

import wheelslim
from wheelslim.cli.arguments import parse_arguments
from wheelslim.cli.config import load_config
from wheelslim.options.model import Display
from wheelslim.options.table import OPTION_KEYS, parse_options

# For each option: its value in TOML, and a command line that means the same.
SPELLINGS = {
    "wheel-dir": ('"out"', "repair -w out"),
    "debug-dir": ('"debug"', "repair --debug-dir debug"),
    "against": ('"old.whl"', "check --against old.whl"),
    "arch": ('[8.0, "H100", 75]', "repair --arch 8.0;H100 --arch 75"),
    "drop-arch": ("75", "repair --drop-arch 75"),
    "require": ('"A100"', "check --require A100"),
    "in-place": ("true", "repair --in-place"),
    "allow-gpu-loss": ("true", "repair --allow-gpu-loss"),
    "keep-unreachable": ("true", "repair --keep-unreachable"),
    "baseline": ('"old"', "check --baseline old"),
    "max-growth": ('"5%"\nbaseline = "old"', "check --baseline old --max-growth 5%"),
    "allow-partial": ("true", "check --allow-partial"),
    "remove-signature": ("true", "repair --remove-signature"),
    "cache-dir": ('"cache"', "repair --cache-dir cache"),
    "remove": ('["*.a", "*.pdb"]', "repair --remove *.a --remove *.pdb"),
    "device-name": ('"demo-gpu"', "split --device-name demo-gpu"),
    "default-gpus": ('"none"', "split --default-gpus none"),
    "extra-prefix": ('"gpu"', "split --extra-prefix gpu"),
    "device-max-size": ('"pypi"', "split --device-max-size 100MiB"),
    "ignore-checksums": ("true", "repair --ignore-checksums"),
    "auditwheel": ("true", "repair --auditwheel"),
    "auditwheel-args": (
        '["--only-plat"]\nauditwheel = true',
        "repair --auditwheel --auditwheel-args --only-plat",
    ),
    "kernels": ("true", "show --kernels"),
    "dry-run": ("true", "split --dry-run"),
    "strip": ('"all"', "repair --strip all"),
    "effort": ('"max"', "repair --effort max"),
    "naming": ('"name"', "split --naming name"),
    "exclude": ('["a*", "b"]', "repair --exclude a* --exclude b"),
    "min-driver": ("550", "repair --min-driver 550"),
    "max-size": ('"320 MB"', "repair --max-size 335544320"),
    "variants": ('{ sm90 = "H100" }', "split --variant sm90=H100"),
    "jobs": ("3", "repair -j 3"),
}


def configure(text):
    Path("pyproject.toml").write_text(f"[tool.wheelslim]\n{text}\n")


def repaired(cli, wheel, *flags):
    result = cli("repair", wheel, "--json", *flags)
    assert result.status == 0, result.err
    return result.document["reports"][0]["output"]


@pytest.mark.parametrize("setting", ["keep-twins = true", "keep_twins = false", 'cpu-extra = "x"'])
@pytest.mark.parametrize("glob", ["", 'wheels = "*"', 'members = "*.so"'])
def test_a_retired_key_loads_with_a_line_about_it(cli, setting, glob):
    configure(f"[[tool.wheelslim.overrides]]\n{glob}\n{setting}" if glob else setting)
    result = cli("check", sample_wheel(), "--quiet")
    key = setting.split()[0].replace("_", "-")
    assert result.status == 0
    assert result.err.startswith(f"wheelslim: warning: pyproject.toml: {key} is ignored")
    assert result.err.count("\n") == 1


@pytest.mark.parametrize("table", ["", '[[tool.wheelslim.overrides]]\nwheels = "*"\n'])
def test_the_retired_naming_stops_only_a_split_that_would_use_it(cli, table):
    configure(f'{table}naming = "extras"')
    wheel = sample_wheel()
    for words in (["repair"], ["show"], ["check"], ["diff", wheel], ["split", "--naming=local"]):
        result = cli(*words, wheel, "--quiet")
        assert result.status == 0
        assert result.err.startswith('wheelslim: warning: pyproject.toml: naming = "extras" is')
    result = cli("split", wheel)
    assert result.status == 2
    assert "pyproject.toml" in result.err
    assert "split then writes add-ons" in result.err


def test_a_retired_flag_or_keyword_says_what_changed(cli):
    result = cli("repair", "x.whl", "--keep-twins")
    assert result.status == 2
    assert "same capability" in result.err
    with pytest.raises(wheelslim.InputError) as caught:
        wheelslim.repair("x.whl", keep_twins=True)
    assert "same capability" in caught.value.hint


def test_every_option_is_covered():
    assert {key.replace("-", "_") for key in SPELLINGS} == set(OPTION_KEYS) - {
        "overrides",
        *Display.__annotations__,
    }


@pytest.mark.parametrize("key", SPELLINGS)
def test_a_key_means_what_its_flag_does(key):
    value, words = SPELLINGS[key]
    from_flags = load_config(None).options(parse_arguments([*words.split(), "x.whl"]))
    configure(f"{key} = {value}")
    assert load_config(None).options({}) == from_flags != parse_options({})


def test_flags_win(cli):
    configure('arch = "T4"\ndry_run = true\nin-place = true')
    wheel = sample_wheel()
    assert kept(repaired(cli, wheel, "--arch", "A100", "--no-dry-run", "-w", "out")) == "sm_80"
    assert kept(wheel) == USUAL


def test_a_flag_wins_over_its_opposite(cli):
    configure("quiet = true\njson = true")
    wheel = sample_wheel()
    assert cli("diff", wheel, wheel).document["command"] == "diff"
    assert cli("diff", wheel, wheel, "-v", "--markdown").out.startswith("###")


def test_auditwheel_args_wait_for_a_run_with_auditwheel(cli):
    configure('auditwheel-args = "--exclude libcuda.so.1"')
    assert cli("split", sample_wheel(), "--naming", "local").status == 0
    options = load_config(None).options({"auditwheel": True})
    assert options.input.auditwheel_args == ("--exclude", "libcuda.so.1")


def test_variants_come_from_the_file_unless_flags_give_some(cli):
    configure('naming = "local"\nvariants = { sm80 = "A100", sm90 = "H100" }')

    def labels(*flags):
        words = ["split", sample_wheel(), "--json", *flags]
        return [variant["label"] for variant in cli(*words).document["reports"][0]["variants"]]

    assert labels() == ["sm80", "sm90"]
    assert labels("--variant", "turing=T4") == ["turing"]


def test_overrides_by_wheel(cli):
    configure('arch = "T4"\n[[tool.wheelslim.overrides]]\nwheels = "big-*"\narch = "A100"')
    assert kept(repaired(cli, sample_wheel())) == "sm_75"
    assert kept(repaired(cli, sample_wheel(name="big"))) == "sm_80"
    assert kept(repaired(cli, sample_wheel(name="big"), "--arch", "H100")) == "sm_90"


def test_overrides_by_member(cli):
    configure('arch = "T4"\n[[tool.wheelslim.overrides]]\nmembers = "b.*"\narch = "A100"')
    names = ["demo/a.fatbin", "demo/b.fatbin"]
    wheel = make_wheel(Path("dist"), dict.fromkeys(names, fatbin()))
    output = repaired(cli, wheel)
    assert [kept(output, name) for name in names] == ["sm_75", "sm_80"]
    output = repaired(cli, wheel, "--arch", "H100")
    assert [kept(output, name) for name in names] == ["sm_90", "sm_90"]


def test_a_file_of_its_own_needs_no_table_and_its_paths_start_beside_it(cli):
    configure('arch = "T4"')
    Path("ci").mkdir()
    Path("ci/slim.toml").write_text('arch = "A100"\nwheel-dir = "out"')
    output = repaired(cli, sample_wheel(), "--config", "ci/slim.toml")
    assert (Path(output).parent, kept(output)) == (Path("ci/out"), "sm_80")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_read_the_same(encoding, newline):
    text = '[tool.wheelslim] # café\narch = """\nA100\nH100"""\n'
    Path("pyproject.toml").write_text(text, encoding=encoding, newline=newline)
    assert [entry.text for entry in load_config(None).options({}).slimming.defaults.arch] == [
        "A100",
        "H100",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-sise = 1", "Did you mean max-size?"),
        ('strip = "some"', "strip: expected one of debug, all, none"),
        ('dry-run = "yes"', "dry-run: expected true or false"),
        ("quiet = 1", "quiet: expected true or false"),
        ("auditwheel-args = 1", "auditwheel-args: expected"),
        ("dry-run = true\ndry_run = false", "set twice"),
        ("arch = A100", "line 2"),
        ('variants = { SM90 = "H100" }', "cannot be a label"),
        ("variants = { sm90 = [] }", "lists no GPU"),
        ('[tool.wheelslim.overrides]\nwheels = "*"', "[[tool.wheelslim.overrides]]"),
        ('overrides = [{ arch = "T4" }]', 'either wheels = "GLOB" or members = "GLOB"'),
        ('overrides = [{ wheels = "other-*", arhc = "T4" }]', "Did you mean arch?"),
        ('overrides = [{ members = "*", jobs = 1 }]', "unknown option 'jobs'"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(cli, text, words):
    configure(text)
    result = cli("repair", sample_wheel())
    assert result.status == 2
    assert "pyproject.toml" in result.err
    assert words in result.err


def test_a_named_file_has_to_hold_settings(cli):
    Path("pyproject.toml").write_text('[tool.wheelsim]\narch = "T4"')
    wheel = sample_wheel()
    assert cli("check", wheel).status == 0
    assert "no [tool.wheelslim]" in cli("check", wheel, "--config", "pyproject.toml").err
    assert "no such configuration file" in cli("check", wheel, "--config", "absent.toml").err


def test_values_take_any_letter_case(cli):
    Path("pyproject.toml").write_text(
        '[tool.wheelslim]\nstrip = "None"\neffort = "FAST"\nnaming = "Name"\nmax-size = "PyPI"\n'
    )
    (report,) = cli("split", "--json", sample_wheel()).document["reports"]
    assert (report["naming"], report["variants"][0]["report"]["effort"]) == ("name", "fast")
    assert cli("repair", "--effort", "Max", "--strip", "ALL", sample_wheel()).status == 0
