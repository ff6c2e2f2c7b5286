"""The manual's commands run, its samples are real, and its links lead somewhere."""

import argparse
import glob
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import wheelslim
from wheelslim.cli import main
from wheelslim.cli.arguments import build_parser, parse_arguments
from wheelslim.cli.config import Config, load_config

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = ("README", "tutorial", "cibuildwheel", "splitting", "api")


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    tokens = MarkdownIt().parse(read(page))
    return [(token.info, token.content) for token in tokens if token.type == "fence"]


def commands(script):
    """The arguments of each wheelslim command, and the status that it should end with."""
    for line in script.splitlines():
        status = re.search(r"# exits (\d)", line)
        for part in line.split("&&"):
            if part.strip().startswith("wheelslim "):
                yield shlex.split(part, comments=True)[1:], int(status[1]) if status else 0


def outline(line):
    """Sizes vary with the versions of the compressors, and columns with the sizes."""
    return re.sub(r"(?<![\w.])\d[\d.,]*", "N", line).split()


@pytest.fixture
def demo(shared_lief):
    (wheel,) = (ROOT / "fixtures").glob("demo-*.whl")
    for folder in ("fixtures", "dist", "baseline"):
        Path(folder).mkdir()
    shutil.copy(wheel, "fixtures")
    for folder in ("dist", "baseline"):  # these stand for wheels that auditwheel has tagged
        shutil.copy(wheel, Path(folder, wheel.name.replace("linux", "manylinux_2_28")))


@each_page([page for page in PAGES if page.stem in RUNNABLE])
def test_examples_run_and_print_what_is_shown(page, demo, capsys):
    namespace, out, err, ran = {}, None, None, 0
    for language, content in blocks(page):
        if language == "python":
            exec(compile(content, page.name, "exec"), namespace)
            capsys.readouterr()  # what it printed is not the next command's output
            ran += 1
        elif language == "sh":
            for words, status in commands(content):
                expanded = [name for word in words for name in glob.glob(word) or [word]]  # noqa: PTH207
                assert main(expanded) == status, words
                out, err = capsys.readouterr()
                ran += 1
        elif language == "text" and out is not None:
            printed = [outline(line) for line in (out + err).splitlines()]
            for line in content.splitlines():
                assert line == "..." or outline(line) in printed, f"{line}\n{out}{err}"
        elif language == "json":
            (shown,), (real,) = (json.loads(text)["reports"] for text in (content, out))
            assert shown.keys() == real.keys()
    assert ran


@each_page(PAGES)
def test_commands_parse(page):
    for language, content in blocks(page):
        if language == "toml":
            content = "\n".join(re.findall(r'repair-wheel-command = "(.*)"', content))
        if language in ("sh", "toml"):
            for words, _ in commands(content):
                Config().options(parse_arguments(words))


@each_page(PAGES)
def test_configuration_samples_load(page):
    for language, content in blocks(page):
        if language == "toml":
            Path("pyproject.toml").write_text(content, encoding="utf-8")
            config = load_config(None)
            is_set = bool(config.by_wheel or any(config.values.values()))
            assert is_set == ("tool.wheelslim" in content)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(PAGES[0])] == []


def test_the_reference_has_every_flag_and_no_other():
    (group,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    actions = [action for parser in group.choices.values() for action in parser._actions]
    flags = {flag for action in actions for flag in action.option_strings}
    listed = {f for a in actions if a.help != argparse.SUPPRESS for f in a.option_strings}
    documented = set(re.findall(r"`(--?[a-z][a-z-]*)", read(ROOT / "docs/commands.md")))
    assert listed <= documented <= flags | {"-rdc", "-vv"}


def test_the_api_page_has_every_public_name():
    text = read(ROOT / "docs/api.md")
    assert [name for name in wheelslim.__all__ if f"`{name}" not in text] == []
