"""The HTML form of `explain`."""

from html.parser import HTMLParser

import pytest
from support import ROOT, bf16

import fusewright as fw
from fusewright.cli import main
from fusewright.conformance.cases import CASES
from fusewright.driver.page import page
from fusewright.ir.drawing import colour

HOSTILE = '</title><script src="x">&"'


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "name", ["residual-then-norm", "add-and-norm-in-place", "grouped-fp8-swiglu", "gather"]
)
def test_the_page_has_all_that_the_text_has(name):
    lowered = CASES[name].lower("sm90")
    shown = Parsed(page(lowered))
    assert all(
        line.strip() in shown.text
        for line in lowered.explain().replace("not fused:", "").splitlines()
    )
    assert all(kernel.source in shown.text for kernel in lowered.kernels)
    fills = {value for key, value in shown.attributes if key == "fill"}
    assert fills == {"white", *map(colour, range(len(lowered.kernels)))}
    assert {"ins", "del"} <= set(shown.tags)


def test_names_stay_text():
    def fn(**tensors):
        return tensors[HOSTILE] * 2

    fn.__name__ = HOSTILE
    lowered = fw.fuse(fn).lower(**{HOSTILE: bf16(4, 8)})
    shown = Parsed(page(lowered))
    assert HOSTILE in shown.text
    assert "script" not in shown.tags
    assert not {"src", "href"} & {key for key, _ in shown.attributes}
    assert "<script" not in lowered.kernels[0].source


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = [
        "explain",
        f"{ROOT}/examples/swiglu.py:swiglu",
        "bf16[8,64]",
        "bf16[32,64]",
        "--html",
    ]
    assert main(command) == 0
    assert "1 kernel for sm90" in (tmp_path / "explain.html").read_text()
    assert main([*command, "missing/page.html"]) == 1
    assert "Cannot write missing/page.html" in capsys.readouterr().err
