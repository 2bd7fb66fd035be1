import math

import pytest
import torch
from support import ROOT

import fusewright as fw
from fusewright.conformance.cases import CASES
from fusewright.ir.parser import parse_graph
from fusewright.ir.printer import format_graph

VERSION_1 = (ROOT / "tests/fixtures/graph-v1.txt").read_text("utf-8")


@pytest.mark.parametrize("name", CASES)
def test_round_trip(name):
    graph = CASES[name].lower("sm90")._graph
    assert parse_graph(format_graph(graph)) == graph
    assert parse_graph(format_graph(graph, origins=True)) == graph


def test_awkward_names_and_constants():
    def fn(v0, größe, result):
        return fw.where(v0 > -math.inf, größe * -0.0, math.nan) + result

    graph = fw.fuse(fn).lower(torch.ones(2), torch.ones(2), 1.0)._graph
    text = format_graph(graph)
    assert parse_graph(text) == graph
    assert parse_graph(text.replace("-0.0", "0.0")) != graph


@pytest.mark.parametrize("name", ["graph-v1", "graph-v1-quantized", "graph-v1-grouped"])
def test_version_1_still_reads(name):
    text = (ROOT / f"tests/fixtures/{name}.txt").read_text("utf-8")
    assert format_graph(parse_graph(text)) == text


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "  # note\n\n\t"),
        lambda text: text.replace(" ", "\t"),
    ],
)
def test_spelling_does_not_matter(retype):
    assert parse_graph(retype(VERSION_1)) == parse_graph(VERSION_1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y: f32[M, 8] = add(x, z)", "`z` is not defined"),
        ("y: f32[M, 9] = add(x, x)", "add: the shape must be"),
        ("y: f64[M, 8] = neg(x)", "expected a type"),
        ("y: f32[M, 8] = frob(x)", "no such op"),
        ("y: f32[M] = reduce(x, kind='sum')", "wrong operands or attributes"),
        ("y: f32[M, 8] = slice(x, starts=(0, 1), steps=(1, 1))", "must stay inside"),
        ("y: i64[N] = iota()", "a symbol that no input has"),
        ("x: f32[M, 8] = neg(x)", "defined twice"),
        ("y: f32[M, 8] = neg(x", "never closed"),
        ("import os", "expected `name: type"),
    ],
)
def test_broken_text_gives_its_line(line, message):
    with pytest.raises(fw.FusewrightError, match=rf"line 3, column \d+: .*{message}"):
        parse_graph(f"graph('g', version=1)\nx: f32[M, 8] = input()\n{line}\nresult(y)")


def test_a_newer_version_is_refused():
    with pytest.raises(fw.FusewrightError, match=r"version 2.*upgrade"):
        parse_graph("graph('g', version=2)")
