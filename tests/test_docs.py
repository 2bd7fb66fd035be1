"""The examples in the manual run, and its links lead somewhere."""

import re

import pytest
from manual import RELEASED_PAGES, examples, run_blocks
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = [example.values for example in examples(RELEASED_PAGES)]
"""`test_release.py` runs these, and once is enough."""


@pytest.mark.parametrize(
    ("language", "texts"), [new for new in examples(PAGES) if new.values not in RELEASED]
)
def test_examples(language, texts, tmp_path, monkeypatch, one_variant):
    monkeypatch.chdir(ROOT)
    run_blocks(language, texts, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
