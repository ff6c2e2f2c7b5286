"""Stripping removes either all the line information from PTX, or none of it."""

import pytest
from support.twins import OBSTACLES, PTX, STRIPPED_PTX

from wheelslim.formats.cuda.ptx import strip_line_info


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_only_line_information_goes(line_end):
    stripped = strip_line_info(PTX.replace(b"\n", line_end))
    assert stripped == STRIPPED_PTX.replace(b"\n", line_end)
    assert strip_line_info(stripped) is stripped


@pytest.mark.parametrize("kind", OBSTACLES)
def test_all_line_information_stays_if_some_must(kind):
    content = PTX.replace(*OBSTACLES[kind])
    assert strip_line_info(content) is content


def test_comments_of_inline_assembly_keep_their_delimiters():
    content = PTX.replace(b"\tret;", b"/* a\n.loc 1 1 1\n*/ ret;")
    assert strip_line_info(content) == STRIPPED_PTX.replace(b"\tret;", b"/* a\n*/ ret;")
