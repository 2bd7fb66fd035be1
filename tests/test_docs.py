"""The examples in the manual run."""

import re

import pytest
from support import ROOT

from fusewright.ir.parser import parse_graph

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code):
    scope = {"__name__": "example"}
    exec(code, scope)
    assert "fw" in scope


@pytest.mark.parametrize("text", blocks("text"))
def test_graph_text(text):
    assert parse_graph(text).results
