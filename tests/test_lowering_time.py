"""Lowering takes work in proportion to the graph. Calls are counted, as times would be flaky."""

import cProfile
import inspect

import pytest
import torch

import fusewright as fw
from fusewright.backends.released import templates_of
from fusewright.driver.fused import Fused, Options
from fusewright.driver.registry import backend_for
from fusewright.ir.target import TARGETS
from fusewright.passes import PASSES, run_passes
from fusewright.passes.context import Context
from fusewright.runtime.call import Call

TARGET = TARGETS["sm90"]
CONTEXT = Context(backend_for(TARGET), TARGET, templates_of(backend_for(TARGET), TARGET))
UNSCHEDULED = list(PASSES)[: list(PASSES).index("schedule")]
"""Scheduling costs the same for each distinct kernel, and would hide the growth of the rest."""


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def sinkhorn(count):
    def fn(x):
        for _ in range(3 * count):
            x = x / x.sum(-1, keepdim=True)
            x = x / x.sum(-2, keepdim=True)
        return x

    return fn, [meta(64, 256)]


def butterflies(count):
    def fn(x):
        for _ in range(4 * count):
            even, odd = x[:, ::2], x[:, 1::2]
            x = fw.cat([even + odd, even - odd], -1)
        return x

    return fn, [meta(8, 1024)]


def repeated_maxima(count):
    def fn(x):
        found = []
        for _ in range(8 * count):
            found.append(x.amax(-1, keepdim=True))
            x = fw.where(x == found[-1], -1e30, x)
        return fw.cat(found, -1) * 2

    return fn, [meta(8, 256)]


def many_inputs(count):
    return lambda *xs: sum(xs), [meta(8, 64) for _ in range(15 * count)]


def many_outputs(count):
    return lambda x: [x * (i + 2) for i in range(15 * count)], [meta(8, 64)]


def many_shapes(count):
    return lambda *xs: [x * 2 for x in xs], [meta(8, 64 + i) for i in range(6 * count)]


def many_outputs_of_a_gemm(count):
    def fn(x, w):
        y = x @ w.T
        return [y * (i + 2) for i in range(12 * count)]

    return fn, [meta(8, 64), meta(64, 64)]


def layers(count):
    def fn(x, gain, up, down):
        for i in range(count):
            gate, value = (fw.rms_norm(x, gain[i]).to(x.dtype) @ up[i].T).chunk(2, -1)
            x = ((fw.silu(gate) * value).to(x.dtype) @ down[i].T + x).to(x.dtype)
        return x

    return fn, [meta(7, 64), meta(20, 64), meta(20, 256, 64), meta(20, 64, 128)]


def norms(count):
    def fn(x):
        for _ in range(4 * count):
            x = fw.rms_norm(x)
        return x

    return fn, [meta(7, 64)]


def calls_to_lower(fn, args):
    with cProfile.Profile() as profile:
        trace, _ = Fused(fn, Options())._trace(Call("fn", inspect.signature(fn), args, {}))
        *_, (_, program) = run_passes(trace.graph, CONTEXT, UNSCHEDULED)
    assert program.kernels
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "graph",
    [
        sinkhorn,
        butterflies,
        repeated_maxima,
        many_inputs,
        many_outputs,
        many_shapes,
        many_outputs_of_a_gemm,
        layers,
        norms,
    ],
)
def test_ten_times_the_graph_takes_about_ten_times_the_work(graph):
    """Quadratic growth would be a hundred times."""
    calls_to_lower(*graph(1))
    assert calls_to_lower(*graph(10)) < 20 * calls_to_lower(*graph(1))
