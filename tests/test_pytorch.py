"""Fused functions among PyTorch's own machinery: autograd, `torch.compile` and DTensor."""

import collections
import subprocess
import sys

import pytest
import torch
from support import ROOT, bf16, swiglu, swiglu_exactly
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.conformance.suite import gpu_target

DEVICE = "cuda" if gpu_target() == "sm90" else "cpu"
Stats = collections.namedtuple("Stats", "peak rows")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def data(*shape):
    return bf16(*shape, device=DEVICE)


def add_norm(x, residual, eps=1e-6):
    residual.copy_(x + residual)
    return fw.quantize(fw.rms_norm(residual, eps=eps), fw.FP8_1x128, layout="column"), residual


def fill(x, *, out):
    out.copy_(x * 2)


def mixed(x, scale, dtype):
    return {"y": (x * scale).to(dtype), "stats": Stats(x.amax(-1), x.shape[0] + 1), "tag": "ok"}


def test_kernels_build(one_variant):
    x = bf16(5, 256)
    for fn, args in ((swiglu, [x, bf16(512, 256)]), (add_norm, [x, x]), (mixed, [x, 0.5, x.dtype])):
        assert fw.fuse(fn).lower(*args).compile()._libraries
    assert fw.fuse(fill).lower(x, out=x).compile()._libraries


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_row_count(backend):
    op, counter = fw.fuse(swiglu), CompileCounterWithBackend(backend)
    w = torch.nn.Parameter(data(512, 256))
    compiled = torch.compile(lambda x: op(x, w=w).mT, backend=counter, fullgraph=True)
    for rows in (7, 300, 2):
        x = data(rows, 256)
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(compiled(x).detach().mT, swiglu_exactly(x, w.detach()))
    assert counter.frame_count == 1


@torch._dynamo.config.patch(error_on_recompile=True)
def test_writes_and_quantised_results_survive_compilation():
    compiled = torch.compile(fw.fuse(add_norm), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (5, 70):
        x, residual = data(rows, 256), data(rows, 256)
        total = x.double() + residual.double()
        q, same = compiled(x, residual)
        assert same is residual
        assert_close(residual, total)
        assert (q.format, q.scale.stride()) == (fw.FP8_1x128, (1, -(-rows // 4) * 4))
        normed = torch.nn.functional.rms_norm(residual.double(), [256], eps=1e-6)
        values = q.data.double() * q.scale.repeat_interleave(128, 1)
        assert (values - normed).norm() < 2**-4 * normed.norm()


def test_quantised_arguments_and_nested_calls_compile():
    inner = fw.fuse(lambda q: q.dequantize())
    outer = fw.fuse(lambda q, x: inner(q) + x)
    x = torch.randint(-4, 5, (5, 64)).float()
    q = fw.Quantized(x.to(torch.float8_e4m3fn), torch.full((5, 1), 2.0), fw.FP8_ROW)
    assert_close(torch.compile(outer, backend="aot_eager", fullgraph=True)(q, x), 3 * x)


def test_a_preallocated_output_and_any_shape_of_result_compile():
    write, describe = fw.fuse(fill), fw.fuse(mixed)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def both(x, out, scale):
        assert write(x, out=out[1:]) is None
        return describe(x, scale, x.dtype)

    for rows, scale in ((5, 0.5), (9, 4.0)):
        x, out = data(rows, 256), torch.zeros_like(data(rows + 1, 256))
        result = both(x, out, scale)
        assert_close(out, torch.cat([x[:1] * 0, x * 2]))
        assert_close(result["y"], x * scale)
        assert_close(result["stats"].peak, x.amax(-1))
        assert (result["stats"].rows, result["tag"]) == (rows + 1, "ok")


@torch._inductor.config.patch(fx_graph_cache=False)
def test_inductor_writes_through_views_at_symbolic_offsets():
    both = fw.fuse(lambda q, k: (q.copy_(q * 2), k.copy_(k * 3)))

    @torch.compile(fullgraph=True, dynamic=True)
    def step(buffer, start):
        q, k = buffer[start:].chunk(2, dim=-1)
        both(q.unflatten(1, (-1, 8)), k.unflatten(1, (-1, 8)))

    for rows, start in ((10, 3), (13, 5)):
        buffer = torch.ones(rows, 64, device=DEVICE)
        expected = buffer.clone()
        expected[start:, :32], expected[start:, 32:] = 2, 3
        step(buffer, start)
        assert buffer.equal(expected)


@pytest.mark.parametrize("fn", [swiglu, add_norm])
def test_the_custom_op_passes_opcheck(fn):
    ops, args = [], (data(5, 256), data(512 if fn is swiglu else 5, 256))

    def record(graph, inputs):
        targets = (x for node in graph.graph.nodes for x in (node.target, *node.args[:1]))
        ops.extend(x for x in targets if getattr(x, "namespace", None) == "fusewright")
        return graph

    torch.compile(fw.fuse(fn), backend=aot_autograd(fw_compiler=record), fullgraph=True)(*args)
    (op,) = ops
    assert [a.is_write for a in op._schema.arguments] == [False, fn is add_norm]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_autograd_notices_a_write_to_what_it_saved():
    saved, weight = data(5, 256), data(5, 256).requires_grad_()
    loss = (saved * weight).sum()
    fw.fuse(fill)(data(5, 256), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_can_be_written_and_stays_a_leaf():
    x, parameter = data(5, 256), torch.nn.Parameter(data(5, 256))
    fw.fuse(fill)(x, out=parameter)
    assert parameter.is_leaf
    assert_close(parameter.detach(), x * 2)


@pytest.mark.gpu
def test_a_bundle_runs_under_torch_compile_with_cuda_graphs(tmp_path):
    w = data(512, 256)
    fw.fuse(swiglu).lower(data(5, 256), w).compile().save(tmp_path / "op.fw")
    op = fw.load(tmp_path / "op.fw")
    compiled = torch.compile(lambda x: op(x, w), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = data(40, 256)
        assert_close(compiled(x), swiglu_exactly(x, w))


def test_two_ranks_of_a_tensor_parallel_mlp_agree_with_one(empty_cache):
    command = [sys.executable, ROOT / "examples/tensor_parallel.py", "--cpu"]
    printed = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=280
    ).stdout
    errors = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("rank")]
    assert len(errors) == 2
    assert max(errors) < 2**-7
    entries = [path for path in empty_cache.iterdir() if path.name != "build-pool"]
    assert len(list(empty_cache.glob("*/kernel.so"))) == len(entries) > 0


Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_containers_pass_from_one_fused_function_to_the_next(backend):
    def quantise(x, shape, fmt, window):
        return {"q": fw.quantize(x.reshape(shape) * window.high, fmt), "stats": Stats(x + 1, "tag")}

    first = fw.fuse(quantise)
    second = fw.fuse(lambda q, k: Pair(q.dequantize() * k[0], [q.format, 0.5, None]))

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def both(x):
        made = first(x, x.shape, fmt=fw.MXFP8, window=Pair(1, 2))
        return made["stats"], second(made["q"], [3])

    x = torch.randint(-4, 5, (5, 64), device=DEVICE).float()
    for _ in range(2):
        stats, pair = both(x)
        assert (type(stats), stats.rows) == (Stats, "tag") and stats.peak.equal(x + 1)
        assert (type(pair), pair.high) == (Pair, [fw.MXFP8, 0.5, None]) and pair.low.equal(x * 6)
