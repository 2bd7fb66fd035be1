import math

import pytest
import torch
from support import ROOT, sampled

import fusewright as fw
from fusewright.backends.reference.graph import run_graph
from fusewright.backends.released import templates_of
from fusewright.conformance.case import assert_close
from fusewright.conformance.cases import CASES
from fusewright.driver.registry import backend_for
from fusewright.ir.definitions import inlined
from fusewright.ir.parser import parse_graph
from fusewright.ir.printer import format_graph
from fusewright.ir.target import TARGETS
from fusewright.passes import run_passes
from fusewright.passes.context import Context

VERSION_1 = (ROOT / "tests/fixtures/graph-v1.txt").read_text("utf-8")
VERSION_2 = (ROOT / "tests/fixtures/graph-v2.txt").read_text("utf-8")


@pytest.mark.parametrize("name", sampled(CASES, 2))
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
    assert parse_graph(text.replace("version=1", "version=2")) == parse_graph(text)


def test_version_2_still_reads_and_means_the_same():
    graph = parse_graph(VERSION_2)
    assert format_graph(graph) == VERSION_2
    k, v, slots = *torch.randn(2, 3, 2, 64), torch.tensor([5, 35, -1])
    k_cache, v_cache = torch.zeros(8, 16, 2, 64), torch.zeros(8, 2, 16, 64)
    arguments = {"k": k, "v": v, "slots": slots, "k_cache": k_cache, "v_cache": v_cache}
    run_graph(graph, arguments, {"S0": 3, "S1": 2, "S2": 8, "S3": 16, "S4": 8, "S5": 16})
    for cache, rows in ((k_cache, k), (v_cache.transpose(1, 2), v)):
        expected = torch.zeros(8, 16, 2, 64)
        expected[[0, 2], [5, 3]] = rows[:2]
        assert torch.equal(cache, expected)


def block_scaled_arguments():
    """For the fixtures of x @ w.T in NVFP4 and a @ b.T in MXFP8, with the exact products."""
    x, w, a, b = (
        fw.quantize(torch.randn(rows, 96), fmt, layout=layout)
        for rows, fmt, layout in [
            (130, fw.NVFP4, "swizzled"),
            (40, fw.NVFP4, "row"),
            (130, fw.MXFP8, "row"),
            (40, fw.MXFP8, "swizzled"),
        ]
    )
    exact = [p.dequantize().double() @ q.dequantize().double().T for p, q in [(x, w), (a, b)]]
    return [part for q in (x, w, a, b) for part in (q.data, q.scale)], exact


@pytest.mark.parametrize("name", ["graph-v1-block-scaled", "graph-v3"])
@pytest.mark.parametrize(("target", "coded"), [("sm90", 0), ("sm120", 4)])
def test_block_scaled_operands_of_any_version_reach_the_mma(name, target, coded):
    graph = parse_graph((ROOT / f"tests/fixtures/{name}.txt").read_text("utf-8"))
    backend = backend_for(TARGETS[target])
    context = Context(backend, TARGETS[target], templates_of(backend, TARGETS[target]))
    *_, (_, lowered) = run_passes(graph, context, ["simplify", "scale_in_mma"])
    assert format_graph(lowered).count("= scaled(") == coded

    tensors, exact = block_scaled_arguments()
    given = {node.attrs["name"]: t for node, t in zip(graph.inputs, tensors, strict=True)}
    for stage in (graph, inlined(lowered)):
        results = run_graph(stage, given, {"S0": 130, "S1": 130})
        for result, expected in zip(results, exact, strict=True):
            assert_close(result, expected)


@pytest.mark.parametrize("name", ["graph-v3", "graph-v3-attention"])
def test_version_3_is_written_as_it_was(name):
    text = (ROOT / f"tests/fixtures/{name}.txt").read_text("utf-8")
    assert format_graph(parse_graph(text)) == text


def test_stored_attention_is_one_kernel():
    graph = parse_graph((ROOT / "tests/fixtures/graph-v3-attention.txt").read_text("utf-8"))
    backend = backend_for(TARGETS["sm89"])
    context = Context(backend, TARGETS["sm89"], templates_of(backend, TARGETS["sm89"]))
    *_, (_, program) = run_passes(graph, context)
    assert [kernel.skeleton for kernel in program.kernels] == ["attention"]


def test_old_text_with_other_arithmetic_is_not_read_as_a_composite():
    text = (ROOT / "tests/fixtures/graph-v1-block-scaled.txt").read_text("utf-8")
    assert format_graph(parse_graph(text)).count("dequantize(") == 4
    without_signs = text.replace("const(value=8)", "const(value=0)")
    assert format_graph(parse_graph(without_signs)).count("dequantize(") == 2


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
        ("y: f32[M, 8] = input(strides=(8, 1))", "`input` needs version=2"),
        ("y: f32[8*M] = as_strided(x, offset=0, strides=(1,))", "`as_strided` needs version=2"),
        ("y: bf16[M, 8] = dequantize(x, x, block=8)", "`dequantize` needs version=3"),
        ("y: f32[M, 8] = sin(x)", "`sin` needs version=3"),
        ("y: f32[M, 8] = gather(x, x, batch=1)", "`gather` needs version=3"),
        ("import os", "expected `name: type"),
    ],
)
def test_broken_text_gives_its_line(line, message):
    with pytest.raises(fw.FusewrightError, match=rf"line 3, column \d+: .*{message}"):
        parse_graph(f"graph('g', version=1)\nx: f32[M, 8] = input()\n{line}\nresult(y)")


def test_a_newer_version_is_refused():
    with pytest.raises(fw.FusewrightError, match=r"version 4.*upgrade"):
        parse_graph("graph('g', version=4)")
