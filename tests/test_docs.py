"""The examples in the manual run, and its links lead somewhere."""

import re
import runpy
import shlex

import pytest
from support import ROOT

from fusewright import cli
from fusewright.ir.parser import parse_graph

pytestmark = pytest.mark.usefixtures("one_variant")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LONG = ("conformance", "tune")
"""Commands that take minutes or a GPU. Other tests run them on less."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=page.stem) for page in PAGES if blocks(page, language)]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python(page, tmp_path):
    """As a script, since `torch.compile` looks a function's globals up by its module's name."""
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    assert "fw" in runpy.run_path(str(script), run_name="page")


@pytest.mark.parametrize("page", pages_with("text"))
def test_graph_text(page):
    assert all(parse_graph(text).results for text in blocks(page, "text"))


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif "fusewright" in words:
            arguments = words[words.index("fusewright") + 1 :]
            assert cli._parser().parse_args(arguments).action
            assert arguments[0] in LONG or cli.main(arguments) == 0
        else:
            assert words[:2] == ["pip", "install"]
            assert (ROOT / words[2].partition("[")[0] / "pyproject.toml").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
