"""The listings of the architecture page are what the compiler makes of its example."""

import re

from manual import blocks
from support import ROOT

from fusewright.passes import PASSES

PAGE = ROOT / "docs" / "architecture.md"
TEXT = PAGE.read_text("utf-8")


def pattern_of(listing):
    """A line of `...` stands for any lines, and `...` within a line for any text."""
    lines = (
        r"(?:.*\n)*?"
        if line.strip() == "..."
        else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in listing.splitlines()
    )
    return "(?m)^" + "".join(lines)


def test_each_listing_is_in_the_dump_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DUMP", str(tmp_path))
    (example,), names = blocks(PAGE, "python"), {}
    exec(compile(example, "page.py", "exec"), names)
    dumps = {re.sub(r"^\d+-", "", path.stem): path.read_text() for path in tmp_path.glob("*/*")}
    dumps["explain"] = names["lowered"].explain() + "\n"
    listings = re.findall(r"(?s)```ir (\S+)\n(.*?)```", TEXT)
    assert {"trace", "fuse", "kernel0-variant0"} <= {name for name, _ in listings}
    for name, listing in listings:
        dump = re.sub(r"  # .*", "", dumps[name])
        assert re.search(pattern_of(listing), dump), f"{listing}\nis not in\n{dump}"


def test_the_table_of_passes_has_each_in_its_order():
    table = TEXT.partition("## Passes")[2].partition("\n## ")[0]
    assert re.findall(r"(?m)^\| `(\w+)`", table) == list(PASSES)


def test_the_files_that_the_page_names_exist():
    for name in re.findall(r"`([\w/]+\.py)`", TEXT):
        assert any(
            any((ROOT / top).rglob(name.removeprefix("tests/"))) for top in ("fusewright", "tests")
        ), name
