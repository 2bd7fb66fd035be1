"""Equal maths gives equal kernels, and the canonical form keeps every bit."""

import cProfile
import inspect
import itertools
import math

import pytest
import torch
from support import bf16

import fusewright as fw
from fusewright.backends.cute import CuteBackend
from fusewright.backends.reference.graph import run_graph
from fusewright.ir.parser import parse_graph
from fusewright.ir.printer import format_graph
from fusewright.ir.target import TARGETS
from fusewright.passes import PASSES, run_passes
from fusewright.passes.context import Context
from fusewright.runtime.call import Call

SM90 = TARGETS["sm90"]
CONTEXT = Context(CuteBackend(), SM90, CuteBackend().templates(SM90), reassociate=True)
GRAPH_PASSES = list(PASSES)[: list(PASSES).index("split_exponentials") + 1]


def top(x):
    return x.amax(-1, keepdim=True)


SAME = {
    "operand order": (lambda a, b, i: (a + b) * fw.exp(a), lambda a, b, i: fw.exp(a) * (b + a)),
    "order among equals": (
        lambda a, b, i: fw.maximum(a * 2, b * 3) + (a == b),
        lambda a, b, i: (b == a) + fw.maximum(3 * b, 2 * a),
    ),
    "merged products": (lambda a, b, i: a * b + b * a, lambda a, b, i: 2 * (a * b)),
    "negated addend": (
        lambda a, b, i: a - b,
        lambda a, b, i: -b + a,
        lambda a, b, i: a + b * -1,
        lambda a, b, i: a + b / -1,
    ),
    "negated subtrahend": (lambda a, b, i: a + b, lambda a, b, i: a - (-b)),
    "two negations": (lambda a, b, i: -a - b, lambda a, b, i: -b - a, lambda a, b, i: -a + -b),
    "negative constant": (lambda a, b, i: a - 3, lambda a, b, i: -3 + a),
    "two negatives": (lambda a, b, i: -a - 3, lambda a, b, i: -3 - a, lambda a, b, i: -a + -3),
    "signs of products": (
        lambda a, b, i: b - a * 0.3,
        lambda a, b, i: b + a * -0.3,
        lambda a, b, i: 0.3 * -a + b,
    ),
    "signs of quotients": (
        lambda a, b, i: -(a / b),
        lambda a, b, i: a / -b,
        lambda a, b, i: -a / b,
    ),
    "squares": (
        lambda a, b, i: a * a,
        lambda a, b, i: (-a) ** 2,
        lambda a, b, i: a.abs().square(),
        lambda a, b, i: (-a).abs().abs() ** 2,
    ),
    "exact reciprocals": (
        lambda a, b, i: a * 4 + b * 0.125,
        lambda a, b, i: a / 0.25 + b / 8,
        lambda a, b, i: a * (1 / 0.25) - b / -8,
    ),
    "exponents": (
        lambda a, b, i: fw.exp(a - b) + fw.exp(-a),
        lambda a, b, i: fw.exp(-(b - a)) + fw.exp(0 - a),
    ),
    "integers": (
        lambda a, b, i: i * i - i,
        lambda a, b, i: 0 + -(i - i * i),
        lambda a, b, i: (0 - i) + i * i - 0,
        lambda a, b, i: i * -1 + i * i,
    ),
    "masks": (
        lambda a, b, i: fw.where(i == 1, a, b),
        lambda a, b, i: fw.where(i != 1, b, a),
        lambda a, b, i: fw.where(~(i == 1), b, a),
        lambda a, b, i: fw.where(~~(1 == i), a, fw.where(a < b, b, fw.minimum(b, b))),  # noqa: SIM300
    ),
    "integer comparisons": (
        lambda a, b, i: fw.where(i < 1, a, b),
        lambda a, b, i: fw.where(i >= 1, b, a),
        lambda a, b, i: fw.where(~(i >= 1), a, b),
    ),
    "one-hot": (
        lambda a, b, i: a * (i == 1),
        lambda a, b, i: (i == 1).to(torch.int64).float() * a,
        lambda a, b, i: fw.where(i != 1, 0.0, 1.0) * a,
    ),
    "widening casts": (
        lambda a, b, i: a.to(torch.bfloat16).to(torch.int8),
        lambda a, b, i: a.to(torch.bfloat16).float().to(torch.int8),
    ),
    "explicit broadcasts": (
        lambda a, b, i: a - fw.exp(top(b)),
        lambda a, b, i: a - fw.exp(top(b).expand(a.shape)),
        lambda a, b, i: -fw.exp(b.amax(-1)[:, None]).expand(a.shape) + a,
    ),
    "log-softmax": (
        lambda a, b, i: a - top(a) - fw.log(fw.exp(a - top(a)).sum(-1, keepdim=True)),
        lambda a, b, i: -fw.log(fw.exp(-top(a) + a).sum(-1)[:, None]) + (a + -1 * top(a)),
    ),
}

DIFFERENT = {
    "reciprocal": (lambda a, b, i: a / b, lambda a, b, i: a * (1 / b)),
    "inexact constant": (lambda a, b, i: a / 3, lambda a, b, i: a * (1 / 3)),
    "negated difference": (lambda a, b, i: -(a - b), lambda a, b, i: b - a),
    "negated sum": (lambda a, b, i: -(a + b), lambda a, b, i: -a - b),
    "adding zero": (lambda a, b, i: (a + 0) * b, lambda a, b, i: a * b),
    "subtracting from zero": (lambda a, b, i: 0 - a, lambda a, b, i: -a),
    "comparing NaN": (lambda a, b, i: ~(a < b), lambda a, b, i: a >= b),
    "rounding twice": (
        lambda a, b, i: a.to(torch.float16).to(torch.bfloat16),
        lambda a, b, i: a.to(torch.bfloat16),
    ),
}

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    3.0,
    1.0041,
    -1.7,
    1e-45,
    -1e-39,
    3e38,
    -math.inf,
    math.inf,
    math.nan,
]
A, B = torch.tensor(list(itertools.product(SPECIAL, SPECIAL))).T.reshape(2, 13, 13)
ARGUMENTS = {"a": A, "b": B, "i": torch.arange(169).reshape(13, 13) % 5 - 2}


def traced(fn, *args):
    fused = fw.fuse(fn)
    trace, symbols = fused._trace(Call("f", inspect.signature(fn), args, {}))
    return trace.graph, symbols


def bits(x):
    """Every NaN counts as the same."""
    if not x.is_floating_point():
        return x.tolist()
    return x.float().nan_to_num(123.0, math.inf, -math.inf).view(torch.int32).tolist()


def canonical(fn):
    """The canonical text and the result's bits, which must be those of the traced graph."""
    graph, symbols = traced(fn, *ARGUMENTS.values())
    *_, (_, result) = run_passes(graph, CONTEXT, ["simplify", "canonicalize"])
    (before,), (after,) = (run_graph(g, ARGUMENTS, symbols) for g in (graph, result))
    assert bits(before) == bits(after)
    *_, (_, again) = run_passes(result, CONTEXT, ["canonicalize"])
    assert again == result
    return format_graph(result), bits(after)


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_the_same_bits_have_one_form(name):
    first, *others = map(canonical, SAME[name])
    assert others == [first] * len(others)


@pytest.mark.parametrize("name", DIFFERENT)
def test_spellings_whose_bits_differ_stay_apart(name):
    (one_text, one_result), (other_text, other_result) = map(canonical, DIFFERENT[name])
    assert one_text != other_text and one_result != other_result


def _hit(i):
    return fw.arange(13) == i[:, :1] * 7


@pytest.mark.parametrize(
    ("fn", "is_folded"),
    [
        (lambda a, b, i: fw.where(_hit(i), b[:, :1], 0.0).sum(1), True),
        (lambda a, b, i: fw.where(_hit(i), a[:, :1], 0.0).T.sum(0), True),
        (lambda a, b, i: fw.where(_hit(i), i[:, 1:2], 0).sum(1), True),
        (lambda a, b, i: fw.where(_hit(i), a[:, :1], 0.0).sum(0), False),
        (lambda a, b, i: fw.where(_hit(i), a[:, :1], 0.0)[:, 1:].sum(1), False),
        (lambda a, b, i: fw.where(_hit(i), a[:, :1], 1.0).sum(1), False),
        (lambda a, b, i: fw.where(_hit(i), a, 0.0).sum(1), False),
        (lambda a, b, i: fw.where(fw.arange(13) == i, a[:, :1], 0.0).sum(1), False),
    ],
)
def test_the_sum_of_a_one_hot_row_is_its_value(fn, is_folded):
    """Some indices are negative, and some are past the row's end."""
    text, _ = canonical(fn)
    assert ("reduce" not in text) == is_folded


def test_two_spellings_of_an_epilogue_emit_the_same_source():
    def plain(x, w, bias, residual):
        gate, up = (x @ w.T + bias).chunk(2, -1)
        return (fw.relu(gate) * up - residual * 0.5).to(x.dtype)

    def mirrored(x, w, bias, residual):
        gate, up = (bias.expand(x.shape[0], -1) + x @ w.T).chunk(2, -1)
        return (-residual / 2 + up * fw.where(gate <= 0, 0.0, gate)).to(x.dtype)

    args = bf16(9, 64), bf16(128, 64), bf16(128), bf16(9, 64)
    (one,), (other,) = (fw.fuse(fn).lower(*args).kernels for fn in (plain, mirrored))
    assert one.source == other.source


def test_logsumexp_emits_the_same_source_as_pytorchs_decomposition_of_it():
    def decomposed(x):
        largest = x.amax(-1)
        shift = fw.where(largest.abs() != math.inf, largest, 0.0)
        return shift + fw.log(fw.exp(-shift[:, None] + x).sum(-1))

    (one,), (other,) = (
        fw.fuse(fn).lower(bf16(9, 512)).kernels for fn in (lambda x: fw.logsumexp(x), decomposed)
    )
    assert one.source == other.source


def test_a_norm_that_divides_is_deferred_too():
    def fn(x, gain, w):
        rms = fw.sqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return (gain * (x / rms)).to(x.dtype) @ w.T

    args = {"x": bf16(9, 64), "gain": bf16(64), "w": bf16(32, 64)}
    graph, symbols = traced(fn, *args.values())
    *_, (_, deferred) = run_passes(graph, CONTEXT, GRAPH_PASSES)
    assert [x.op for x in deferred.results[0].operands] == ["matmul", "sqrt"]
    x, gain, w = (t.double() for t in args.values())
    exact = torch.nn.functional.rms_norm(x, [64], gain, 1e-6) @ w.T
    assert (run_graph(deferred, args, symbols)[0] - exact).norm() < 2**-8 * exact.norm()


LAYER = """
r{i}: f32[M] = reduce(h{i}, kind='max', axes=(1,))
s{i}: f32[M, 1] = reshape(r{i})
t{i}: f32[M, 1] = add(s{i}, c{i})
n{i}: f32[M, 256] = mul(t{i}, h{i})
a{i}: bf16[M, 256] = cast(n{i})
w{i}: bf16[256, 256] = input()
y{i}: f32[M, 256] = matmul(a{i}, w{i})
m{i}: f32[M] = reduce(y{i}, kind='max', axes=(1,))
k{i}: f32[M, 1] = reshape(m{i})
g{i}: f32[M, 1] = neg(k{i})
d{i}: f32[M, 256] = add(g{i}, y{i})
e{i}: f32[M, 256] = exp(d{i})
z{i}: f32[M] = reduce(e{i}, kind='sum', axes=(1,))
u{i}: f32[M, 1] = reshape(z{i})
c{next}: f32[M, 1] = mul(u{i}, t{i})
h{next}: f32[M, 256] = add(c{next}, h{i})
result(z{i})
"""


def test_graph_passes_take_work_in_proportion_to_the_graph():
    """Calls are counted, since a time would include collecting other tests' garbage."""

    def calls(count):
        start = "graph('g', version=1)\nh0: f32[M, 256] = input()\nc0: f32[M, 1] = input()"
        graph = parse_graph(start + "".join(LAYER.format(i=i, next=i + 1) for i in range(count)))
        with cProfile.Profile() as profile:
            *_, (_, result) = run_passes(graph, CONTEXT, GRAPH_PASSES)
        assert format_graph(result).count("= exp(") == 2 * count
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(100) < 20 * calls(10)
