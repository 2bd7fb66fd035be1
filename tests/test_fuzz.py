"""Damaged and outsized input is refused with a reason, and soon."""

import hashlib
import json
import os
import random
import re
import time

import pytest
import torch
from support import ROOT, output_of, python

import fusewright as fw
from fusewright.frontend import solver
from fusewright.ir.limits import MOST_VALUES
from fusewright.ir.parser import parse_graph
from fusewright.ir.printer import format_graph

SEEDS = int(os.environ.get("FUSEWRIGHT_TEST_SEEDS", 10))
FIXTURES = ROOT / "tests/fixtures"
WORDS = [
    *"()[],=:-*'\n\t\0#",
    "0",
    "-1",
    "1e999",
    "True",
    "None",
    "()",
    "é",
    "9" * 5000,
    "*x",
    "**x",
]
VALUES = [None, True, -1, 0, 2**70, 0.5, "", "S9", "(", [], [[]], {}, {"tuple": 1}, {"dtype": "nn"}]


def test_any_graph_text_parses_or_names_its_line():
    chance, outcomes = random.Random(0), set()
    texts = [(FIXTURES / f"graph-{n}.txt").read_text("utf-8") for n in ("v1", "v1-grouped", "v2")]
    texts += [path.read_text("utf-8").split("\n---")[0] for path in ROOT.glob("tests/passes/*")]
    for _ in range(300 * SEEDS):
        words = re.findall(r"\w+|\W", chance.choice(sorted(texts)))
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(words))
            words[at : at + chance.randint(0, 2)] = [chance.choice(chance.choice([WORDS, words]))]
        try:
            graph = parse_graph("".join(words))
        except fw.FusewrightError as problem:
            assert re.match(r"Bad Graph text at line \d+, column \d+: ", problem.message)
            outcomes.add("refused")
        else:
            assert parse_graph(format_graph(graph)) == graph
            outcomes.add("parsed")
    assert outcomes == {"parsed", "refused"}


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from places(tree[key])


def test_any_manifest_loads_or_is_refused(tmp_path):
    """The checksum is made to match, or nothing behind it would be reached."""
    chance, outcomes = random.Random(0), set()
    library = f"{hashlib.sha256(b'').hexdigest()}.so"
    (tmp_path / library).touch()
    for _ in range(60 * SEEDS):
        name = chance.choice(["manifest-v1", "manifest-v1-quantized", "manifest-v2", "manifest-v3"])
        manifest = json.loads((FIXTURES / f"{name}.json").read_text())
        manifest["libraries"] = dict.fromkeys(manifest["libraries"], library)
        everywhere = list(places(manifest))
        shallow = [(manifest, key) for key in manifest] + [
            (manifest["plan"], k) for k in manifest["plan"]
        ]
        holder, key = chance.choice(chance.choice([everywhere, everywhere[:150], shallow]))
        holder[key] = chance.choice(VALUES)
        content = json.dumps({k: manifest[k] for k in ("plan", "libraries")}, sort_keys=True)
        manifest["sha256"] = hashlib.sha256(content.encode()).hexdigest()
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        try:
            outcomes.add(repr(fw.load(tmp_path))[0])
        except fw.FusewrightError as problem:
            assert str(tmp_path) in problem.message
            outcomes.add("refused")
    assert outcomes == {"<", "refused"}


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("\n" * MOST_VALUES, "250,000 lines"),
        ("#" * 200_000, "100,000 characters"),
        (f"x: f32[{'*'.join(f'(A{i} + B{i})' for i in range(40))}] = input()", "1,000 terms"),
        (f"x: f32[{'-' * 150}1] = input()", "nested 100 deep"),
        (f"x: f32[{'(' * 9000}1{')' * 9000}] = input()", "nested"),
    ],
    ids=["lines", "length", "terms", "signs", "brackets"],
)
def test_outsized_text_is_refused_soon(rest, message):
    start = time.process_time()
    with pytest.raises(fw.FusewrightError, match=rf"line \d+, column \d+: .*{message}"):
        parse_graph(f"graph('g', version=1)\n{rest}")
    assert time.process_time() - start < 1


ENDLESS = """
import resource, sys, time, torch, fusewright as fw
exec(f"def endless(x, n=0):\\n while True: {sys.argv[1]}")
start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
try:
    fw.fuse(endless)(torch.ones(3, 2))
except fw.FusewrightError as error:
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(time.process_time() - start, kilobytes, error.message)
"""


@pytest.mark.exhaustive
def test_an_endless_loop_is_refused_within_seconds_and_a_gigabyte():
    seconds, kilobytes, message = output_of(python(ENDLESS, "x = x + 1")).split(maxsplit=2)
    assert "more than 50,000 values" in message
    assert float(seconds) < 10
    assert int(kilobytes) < 2**19


@pytest.mark.parametrize(
    "step",
    ["x = x[None]", "x[0] += 1", "n = n + 1", "n > 0", "fw.arange(2) + 1", "x = fw.cat([x, x])"],
)
def test_every_kind_of_step_counts_towards_the_limit(monkeypatch, step):
    monkeypatch.setattr(solver, "MOST_TRACED_VALUES", 500)
    scope = {"fw": fw}
    exec(f"def endless(x):\n n = x.shape[0]\n while True: {step}", scope)
    with pytest.raises(fw.FusewrightError, match=r"(?s)more than 500 values.*<string>:3"):
        fw.fuse(scope["endless"])(torch.ones(3, 2))


def test_a_container_that_holds_itself_is_refused():
    circle = []
    circle.append(circle)
    with pytest.raises(fw.FusewrightError, match="holds itself"):
        fw.fuse(lambda x, other: x)(torch.ones(2), circle)
    with pytest.raises(fw.FusewrightError, match="holds itself"):
        fw.fuse(lambda x: circle)(torch.ones(2))
