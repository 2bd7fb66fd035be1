"""A cross-entropy after a GEMM never stores the logits, however it is spelled.

Each spelling is a function of the logits `y` and the targets `t`. It takes its functions from `f`,
which is Fusewright when it is traced and PyTorch, in float64, for the expected values.
"""

import inspect
import math

import pytest
import torch
from support import bf16, sampled

import fusewright as fw
from fusewright.backends.cute import CuteBackend
from fusewright.backends.reference.graph import run_graph
from fusewright.conformance.case import assert_close
from fusewright.driver.simulated import Simulated
from fusewright.ir.kernels import Reduce
from fusewright.ir.target import TARGETS
from fusewright.passes import PASSES, run_passes
from fusewright.passes.context import Context
from fusewright.runtime.call import Call

SM90 = TARGETS["sm90"]
CONTEXT = Context(CuteBackend(), SM90, CuteBackend().templates(SM90))
ORDER = list(PASSES)
GRAPH_PASSES = ORDER[: ORDER.index("split_exponentials") + 1]
UNTIL_SCHEDULED = ORDER[len(GRAPH_PASSES) : ORDER.index("schedule")]


def top(y):
    return y.amax(-1, keepdim=True)


def total(y):
    return y.sum(-1, keepdim=True)


def hit(f, y, t):
    return f.arange(y.shape[-1]) == t[..., None]


def pick(f, y, t):
    return f.where(hit(f, y, t), y, 0.0).sum(-1)


def log_softmax(f, y):
    shifted = y - top(y)
    return shifted - f.log(total(f.exp(shifted)))


def softmax(f, y):
    weights = f.exp(y - top(y))
    return weights / total(weights)


def nll(f, y, t):
    return -pick(f, log_softmax(f, y), t)


def rounded(y):
    return y.to(torch.bfloat16).to(y.dtype)


def with_exponentials(terms, scale=1.0):
    """log(sum(terms(f, y, m))) + m - y[t], where both m and y[t] are times `scale`."""

    def loss(f, y, t, **_):
        m = top(y)
        return f.log(terms(f, y, m).sum(-1)) + (m[..., 0] - pick(f, y, t)) * scale

    return loss


def with_statistics(f, y, t, **_):
    m = top(y)
    s = total(f.exp(y - m))
    logp = y - m - f.log(s)
    return -pick(f, logp, t), m, s, pick(f, y, t) == m[..., 0], f.exp(logp).amax(-1)


def ignoring(f, y, t, **_):
    kept = t >= 0
    return f.where(kept, nll(f, y, f.where(kept, t, 0)), 0.0).sum() / kept.sum()


def smoothed(f, y, t, **_):
    logp = log_softmax(f, y)
    return -0.9 * pick(f, logp, t) - 0.1 * logp.mean(-1)


def smoothed_targets(f, y, t, **_):
    targets = hit(f, y, t) * 0.875 + 0.125 / y.shape[-1]
    return -(targets * log_softmax(f, y)).sum(-1).mean()


def z_loss(f, y, t, **_):
    z = f.logsumexp(y, -1)
    return (z - pick(f, y, t) + 1e-4 * z**2).mean()


def focal(f, y, t, **_):
    logp = log_softmax(f, y)
    return -pick(f, (1 - f.exp(logp)) ** 2 * logp, t)


def classes_second(f, y, t, **_):
    y = y.transpose(1, 2)
    logp = y - f.logsumexp(y, 1, keepdim=True)
    return -f.where(f.arange(y.shape[1])[:, None] == t[:, None], logp, 0.0).sum(1)


def padded_vocabulary(f, y, t, **_):
    real = f.arange(y.shape[-1]) < 250
    m = top(f.where(real, y, -math.inf))
    return f.log(f.where(real, f.exp(y - m), 0.0).sum(-1)) + m[..., 0] - pick(f, y, t)


SPELLINGS = {
    "exp(y - m)": with_exponentials(lambda f, y, m: f.exp(y - m)),
    "log-softmax, where": lambda f, y, t, **_: nll(f, y, t),
    "exp(-m + y)": with_exponentials(lambda f, y, m: f.exp(-m + y)),
    "exp(-(m - y))": with_exponentials(lambda f, y, m: f.exp(-(m - y))),
    "exp((y - m) * 0.5)": with_exponentials(lambda f, y, m: f.exp((y - m) * 0.5), 0.5),
    "exp((m - y) / -0.7)": with_exponentials(lambda f, y, m: f.exp((m - y) / -0.7), 1 / 0.7),
    "exp(3 y - 3 m)": with_exponentials(lambda f, y, m: f.exp(3 * y - 3 * m), 3),
    "exp2": with_exponentials(lambda f, y, m: 2 ** ((y - m) * math.log2(math.e))),
    "expanded maximum": with_exponentials(lambda f, y, m: f.exp(y - m.expand(y.shape))),
    "y / temperature": lambda f, y, t, heat, **_: nll(f, y / heat, t),
    "(y - m) / temperature": lambda f, y, t, heat, **_: f.exp((y - top(y)) / heat).sum(-1),
    "negative temperature": lambda f, y, t, heat, **_: f.exp((y + top(-y)) / -heat).sum(-1),
    "temperature of a row": lambda f, y, t, **_: f.exp((y - top(y)) * (t % 3)[..., None]).sum(-1),
    "logsumexp, where": lambda f, y, t, **_: -pick(f, y - f.logsumexp(y, -1, keepdim=True), t),
    "no maximum": lambda f, y, t, **_: pick(f, f.log(total(f.exp(y))) - y, t),
    "one-hot product": lambda f, y, t, **_: -(hit(f, y, t) * log_softmax(f, y)).sum(-1),
    "negated one-hot": lambda f, y, t, **_: (log_softmax(f, y) * -(hit(f, y, t) * 1.0)).sum(),
    "masked fill": lambda f, y, t, **_: f.where(~hit(f, y, t), 0.0, -log_softmax(f, y)).sum(-1),
    "pick by maximum": lambda f, y, t, **_: f.where(hit(f, y, t), log_softmax(f, y), -1e3).amax(-1),
    "offset vocabulary": lambda f, y, t, **_: f.where(
        (f.arange(y.shape[-1]) + 100 == t[..., None]) & (t > 0)[..., None], log_softmax(f, y), 0.0
    ).sum(-1),
    "log of softmax": lambda f, y, t, **_: -pick(f, f.log(f.softmax(y, -1)), t),
    "log of a pick": lambda f, y, t, **_: -f.log(pick(f, softmax(f, y), t) + 1e-9),
    "one-hot, log of softmax": lambda f, y, t, **_: -(hit(f, y, t) * f.log(softmax(f, y))).sum(-1),
    "soft cap": lambda f, y, t, **_: nll(f, f.tanh(y / 3) * 3, t),
    "rounded logits": lambda f, y, t, **_: nll(f, rounded(y), t),
    "label smoothing": smoothed,
    "smoothed targets": smoothed_targets,
    "smoothed log of softmax": lambda f, y, t, **_: -f.log(f.softmax(y, -1)).mean(-1),
    "soft labels": lambda f, y, t, q, **_: -(q * log_softmax(f, y)).sum(-1),
    "KL divergence": lambda f, y, t, q, **_: (q * (f.log(q) - log_softmax(f, y))).sum(-1),
    "entropy": lambda f, y, t, **_: -(softmax(f, y) * log_softmax(f, y)).sum(-1),
    "class weights": lambda f, y, t, q, **_: -pick(f, q[0, 0] * log_softmax(f, y), t),
    "z-loss": z_loss,
    "focal": focal,
    "ignore_index": ignoring,
    "ignored rows": lambda f, y, t, **_: f.where((t >= 0)[..., None], log_softmax(f, y), 0.0).sum(),
    "sum over tokens": lambda f, y, t, **_: f.where(hit(f, y, t), log_softmax(f, y), 0.0).sum(),
    "flat logits": lambda f, y, t, **_: nll(f, y.flatten(0, 1), t.flatten()).mean(),
    "flat log-softmax": lambda f, y, t, **_: pick(f, log_softmax(f, y).flatten(0, 1), t.flatten()),
    "next token": lambda f, y, t, **_: -pick(f, log_softmax(f, y)[:, :-1], t[:, 1:]),
    "shifted labels": lambda f, y, t, **_: nll(f, y, t.roll(-1, -1)).mean(),
    "classes second": classes_second,
    "padded vocabulary": padded_vocabulary,
    "argmax": lambda f, y, t, **_: (
        nll(f, y, t),
        f.where(y == top(y), f.arange(y.shape[-1]), y.shape[-1]).amin(-1),
    ),
    "accuracy": lambda f, y, t, **_: (
        ((y >= top(y)) & hit(f, y, t)).sum(-1),
        (y == top(y)).sum(-1),
    ),
    "shared statistics": with_statistics,
}


def arguments(vocabulary, bias=None):
    """Sums of small multiples of 1/8 are exact, so the logits round alike in every type."""
    generator = torch.Generator().manual_seed(vocabulary)

    def whole(*shape):
        return torch.randint(-2, 3, shape, generator=generator)

    target = torch.randint(vocabulary, (2, 9), generator=generator)
    target[0, :3] = torch.tensor([-100, 0, vocabulary - 1])
    return {
        "x": whole(2, 9, 32).bfloat16(),
        "w": whole(vocabulary, 32).bfloat16() / 8,
        "bias": whole(vocabulary) / 64 if bias is None else bias,
        "t": target,
        "q": torch.rand(2, 9, vocabulary, generator=generator) + 0.01,
        "heat": 0.75,
    }


def traced(spelling):
    return lambda x, w, bias, t, q, heat: spelling(fw, x @ w.T + bias, t, q=q, heat=heat)


def check(results, spelling, given):
    x, w, bias, q = (given[name].double() for name in ("x", "w", "bias", "q"))
    expected = spelling(torch, x @ w.T + bias, given["t"], q=q, heat=given["heat"])
    expected = expected if isinstance(expected, tuple) else (expected,)
    for result, exact in zip(results, expected, strict=True):
        assert_close(result, exact)


def rewritten(spelling, given):
    """The graph before fusion, whose results are checked."""
    fn = traced(spelling)
    trace, symbols = fw.fuse(fn)._trace(Call("f", inspect.signature(fn), (), given))
    *_, (_, graph) = run_passes(trace.graph, CONTEXT, GRAPH_PASSES)
    check(run_graph(graph, given, symbols), spelling, given)
    return graph


def widest_temporary(program):
    sizes = (size for buffer in program.temporaries for size in buffer.shape)
    return max((size for size in sizes if isinstance(size, int)), default=1)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_logits_are_never_stored(name):
    graph = rewritten(SPELLINGS[name], arguments(523))
    *_, (_, program) = run_passes(graph, CONTEXT, UNTIL_SCHEDULED)
    assert widest_temporary(program) <= 18
    # A sum over tokens waits for the finished losses, so it takes more small kernels.
    assert len(program.kernels) == 2 or not graph.results[0].shape


@pytest.mark.parametrize("vocabulary", [512, 523])
@pytest.mark.parametrize("name", sampled(SPELLINGS, 22))
def test_the_kernels_give_the_loss(name, vocabulary):
    given = arguments(vocabulary)
    lowered = fw.fuse(traced(SPELLINGS[name])).lower(**given)
    assert widest_temporary(lowered._program) <= 18
    results = Simulated(lowered)(**given)
    check(results if isinstance(results, tuple) else [results], SPELLINGS[name], given)


@pytest.mark.parametrize("vocabulary", [33, 200, 256])
def test_any_vocabulary_is_split(vocabulary):
    graph = rewritten(smoothed, arguments(vocabulary))
    *_, (_, program) = run_passes(graph, CONTEXT, UNTIL_SCHEDULED)
    assert len(program.kernels) == 2 and widest_temporary(program) == 2


def test_a_dynamic_vocabulary_along_the_rows_of_the_gemm():
    def loss(x, w, t):
        y = w @ x.T
        return fw.logsumexp(y, 0) - fw.where(fw.arange(y.shape[0])[:, None] == t, y, 0.0).sum(0)

    x, t = bf16(9, 32), torch.arange(9) % 5
    lowered = fw.fuse(loss).lower(x, bf16(523, 32), t)
    assert len(lowered.kernels) == 2
    assert not any(
        lowered._graph.inputs[1].shape[0] in b.shape for b in lowered._program.temporaries
    )
    for w in (bf16(523, 32), bf16(5, 32)):
        exact = torch.nn.functional.cross_entropy(x.double() @ w.double().T, t, reduction="none")
        assert_close(Simulated(lowered)(x, w, t), exact)


def biased(columns, value, rest=0.0):
    bias = torch.full([523], rest)
    bias[columns] = value
    return bias


EXTREMES = {
    "a block of -inf": biased(slice(100, 300), -math.inf),
    "a large mask": biased(slice(100, 300), -(2.0**30)),
    "a large offset": biased(slice(None), 2.0**16),
    "one NaN": biased(5, math.nan),
    "one infinity": biased(520, math.inf),
    "all -inf": biased(slice(None), -math.inf),
}


@pytest.mark.parametrize("extreme", EXTREMES)
@pytest.mark.parametrize(
    "name",
    ["(y - m) / temperature", "one-hot product", "label smoothing", "soft labels", "entropy"],
)
def test_extreme_logits_give_what_pytorch_gives(name, extreme):
    rewritten(SPELLINGS[name], arguments(523, EXTREMES[extreme]))


def test_a_rounded_log_softmax_is_picked_bit_for_bit():
    def spelling(f, y, t, **_):
        logp = rounded(y - top(y) * 1.001)
        return pick(f, logp, t), (hit(f, y, t) * logp).sum(-1)

    graph = rewritten(spelling, arguments(523))
    assert all(
        len(node.shape) < 3 or node.shape[-1] == 1
        for node in graph.nodes
        if node.dtype.name == "bf16" and node.op == "cast"
    )


@pytest.mark.parametrize(
    "spelling",
    [
        lambda f, y, t, **_: (y - y.mean(-1, keepdim=True)).square().sum(-1),
        lambda f, y, t, **_: (softmax(f, y), f.exp(y - top(y)).sum(-1)),
        lambda f, y, t, **_: f.exp(y / top(y)).sum(-1),
        lambda f, y, t, **_: f.logsumexp(y[..., :500].unflatten(-1, (5, 100)), -1),
        lambda f, y, t, **_: pick(f, softmax(f, y), t) + f.tanh(softmax(f, y)).sum(-1),
    ],
    ids=[
        "variance",
        "softmax as a result",
        "scaled by a statistic",
        "uneven heads",
        "one sum that cannot move",
    ],
)
def test_other_uses_of_late_values_are_left_alone(spelling):
    graph = rewritten(spelling, arguments(523))
    assert not any(node.op == "pad" for node in graph.nodes)


@pytest.mark.parametrize("vocabulary", [50257, 51200])
def test_the_log_probabilities_of_next_tokens_store_no_logits(vocabulary):
    def fn(x, w, ids):
        return (x @ w.T)[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])

    x, w = bf16(4, 512, 64, device="meta"), bf16(vocabulary, 64, device="meta")
    lowered = fw.fuse(fn).lower(x, w, torch.empty(4, 512, dtype=torch.int64, device="meta"))
    assert lowered._forecast().workspace < 4 * 512 * vocabulary / 4


@pytest.mark.parametrize("vocabulary", [256, 1000, 32768, 50257])
@pytest.mark.parametrize("classes", [1, 2])
def test_one_kernel_finishes_all_blocks_of_a_row(classes, vocabulary):
    def loss(x, w, t):
        y = (x @ w.T).movedim(2, classes)
        return y.log_softmax(classes).gather(classes, t.unsqueeze(classes))

    x, w = (torch.empty(n, dtype=torch.bfloat16) for n in [(3, 7, 32), (vocabulary, 32)])
    program = fw.fuse(loss).lower(x, w, torch.empty(3, 7, dtype=torch.long))._program
    gemm, _ = program.kernels
    assert not gemm.find(Reduce) and widest_temporary(program) <= max(7, -(-vocabulary // 128))
