"""Running the code blocks of a manual."""

import importlib.util
import re
import runpy
import shlex

import pytest
from support import ROOT

from fusewright import cli
from fusewright.ir.parser import parse_graph

RELEASED_PAGES = sorted(ROOT.glob("tests/fixtures/release/manual/*.md"))
_LONG = ("conformance", "tune")
"""Commands that take minutes or a GPU. Other tests run them on less."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def examples(pages):
    """As parameters, each page's blocks in each language. A page's blocks continue one another."""
    return [
        pytest.param(language, found, id=f"{page.stem}-{language}")
        for page in pages
        for language in ("python", "text", "sh")
        if (found := blocks(page, language))
    ]


def _run_command(line):
    words = shlex.split(line, comments=True)
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif "fusewright" in words:
        arguments = words[words.index("fusewright") + 1 :]
        assert cli._parser().parse_args(arguments).action
        assert arguments[0] in _LONG or cli.main(arguments) == 0
    elif "-m" in words:
        assert importlib.util.find_spec(words[words.index("-m") + 1])
    elif "python" in words:
        assert (ROOT / words[words.index("python") + 1]).is_file()
    else:
        assert words[:2] == ["pip", "install"]
        assert (ROOT / words[2].partition("[")[0] / "pyproject.toml").exists()


def run_blocks(language, texts, folder):
    """The working directory must be the repository's root."""
    if language == "python":
        # As a script, since `torch.compile` looks a function's globals up by its module's name.
        (script := folder / "page.py").write_text("\n".join(texts), "utf-8")
        assert "fw" in runpy.run_path(str(script), run_name="page")
    elif language == "text":
        assert all(parse_graph(text).results for text in texts)
    else:
        for line in "".join(texts).splitlines():
            _run_command(line)
