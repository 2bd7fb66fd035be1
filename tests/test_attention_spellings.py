"""Attention as people write it, with the kernels that each spelling takes."""

import math
import random

import pytest
import torch
from support import SLOW_WITHOUT_GPU, bf16, sampled
from test_attention import DEVICE, lowered, position_mask
from test_gradients import ROUNDED
from torch import einsum
from torch.nn.functional import pad, rms_norm, softmin
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusewright as fw
from benchmarks.suite import with_only_launched_gemms
from fusewright.conformance.case import poisoned
from fusewright.conformance.cases.softmaxes import softmax_exactly
from fusewright.driver.simulated import Simulated

QUERIES, KEYS, WIDTH = 37, 70, 32


def scores(q, k):
    return q @ k.mT / 5


def attended(x, v):
    return x.softmax(-1).to(v.dtype) @ v


def distances(q):
    return torch.arange(KEYS, device=q.device) - torch.arange(QUERIES, device=q.device)[:, None]


def by_hand(q, k, v):
    x = scores(q, k)
    weights = torch.exp(x - x.max(dim=-1, keepdim=True).values)
    return weights.to(v.dtype) @ v / weights.sum(-1)[..., None]


def grouped_einsum(q, k, v):
    x = einsum("bkgtd,bksd->bkgts", q.unflatten(1, (2, 2)), k[:, :2]) / 5
    weights = x.masked_fill(distances(q) > 0, -math.inf).softmax(-1).to(v.dtype)
    return einsum("bkgts,bksd->btkgd", weights, v[:, :2])


def flattened(q, k, v):
    return torch.bmm(scores(q, k).softmax(-1).flatten(0, 1).to(v.dtype), v.flatten(0, 1))


def causal(q, k):
    return scores(q, k).masked_fill(distances(q) > 0, -math.inf)


def by_powers_of_two(q, k, v):
    x = causal(q, k) * math.log2(math.e)
    weights = (x - x.amax(-1, keepdim=True)).exp2()
    return (weights / weights.sum(-1, keepdim=True)).to(v.dtype) @ v


def by_logsumexp(q, k, v):
    x = causal(q, k)
    return (x - x.logsumexp(-1, keepdim=True)).exp().to(v.dtype) @ v


def with_logsumexp(q, k, v):
    x = causal(q, k)
    return attended(x, v) + x.logsumexp(-1, keepdim=True)


def with_a_column_of_sinks(q, k, v):
    """As gpt-oss is written in `transformers`."""
    x = causal(q, k)
    x = torch.cat([x, v[:1, :, :1, :1].expand(*x.shape[:-1], 1)], -1)
    return (x - x.max(-1, keepdim=True).values).softmax(-1)[..., :-1].to(v.dtype) @ v


def with_empty_rows(zeroed):
    def fn(q, k, v):
        hidden = distances(q) > -5
        return zeroed(scores(q, k).masked_fill(hidden, -math.inf).softmax(-1), hidden).to(v) @ v

    return fn


def after_a_write(q, k, v):
    k[:, :, :QUERIES] = q
    return sdpa(q, k, v)


def into_the_queries(q, k, v):
    return q.copy_(sdpa(q, k, v)) + 1


ONE_KERNEL = {
    "by hand": by_hand,
    "powers of two": by_powers_of_two,
    "less its logsumexp": by_logsumexp,
    "with its logsumexp": with_logsumexp,
    "log_softmax": lambda q, k, v: causal(q, k).log_softmax(-1).exp().to(v.dtype) @ v,
    "softmin": lambda q, k, v: softmin(scores(q, k), -1).to(v.dtype) @ v,
    "column of sinks": with_a_column_of_sinks,
    "plus one": lambda q, k, v: pad(scores(q, k), (0, 1)).softmax(-1)[..., :-1].to(v.dtype) @ v,
    "head mask": lambda q, k, v: (scores(q, k).softmax(-1) * v[:1, :, :1, :1]).to(v.dtype) @ v,
    "masked again": with_empty_rows(lambda weights, hidden: weights.masked_fill(hidden, 0)),
    "nan_to_num": with_empty_rows(lambda weights, _: weights.nan_to_num()),
    "einsum": lambda q, k, v: einsum(
        "bhts,bhsd->bthd", (einsum("bhtd,bhsd->bhts", q, k) / 5).softmax(-1).to(v.dtype), v
    ),
    "grouped einsum": grouped_einsum,
    "flattened": flattened,
    "matrices": lambda q, k, v: attended(scores(q[0, 0], k[0, 0]), v[0, 0]),
    "keys first": lambda q, k, v: attended(scores(k, q).mT, v),
    "scaled queries": lambda q, k, v: attended((q / 4).to(k.dtype) @ k.mT, v),
    "rounded scores": lambda q, k, v: attended(scores(q, k).to(q.dtype), v),
    "large negative": lambda q, k, v: attended(scores(q, k).where(distances(q) < 1, -1e9), v),
    "added triangle": lambda q, k, v: attended(
        scores(q, k) + q.new_full((QUERIES, KEYS), -math.inf).triu(1), v
    ),
    "bias table": lambda q, k, v: attended(scores(q, k) + v[0, 0, :, 0][distances(q)], v),
    "repeated heads": lambda q, k, v: sdpa(q, *(x[:, :2].repeat_interleave(2, 1) for x in (k, v))),
    "one head of keys": lambda q, k, v: sdpa(q, k[:, :1], v[:, :1]),
    "one feature": lambda q, k, v: sdpa(q[..., :1], k[..., :1], v[..., :1]),
    "last query": lambda q, k, v: sdpa(q, k, v, is_causal=True)[:, :, -1],
    "norm of a head": lambda q, k, v: rms_norm(sdpa(q, k, v), (WIDTH,)),
    "bias of each key": lambda q, k, v: attended(scores(q, k) + v[:, :, None, :, 0], v),
    "scale of each query": lambda q, k, v: attended(scores(q, k) * q[..., :1], v),
    "halves swapped": lambda q, k, v: torch.cat(sdpa(q, k, v).chunk(2, -1)[::-1], -1),
    "gathered keys": lambda q, k, v: sdpa(
        q, *(x[:, :, distances(q)[0] * 3 % KEYS] for x in (k, v))
    ),
    "features first": lambda q, k, v: sdpa(*(x[:, :, :32].mT for x in (q, k, v))),
    "gated": lambda q, k, v: torch.nn.functional.glu(sdpa(q, k, v)),
}
SPELLINGS = {
    **{name: (fn, ["attention"]) for name, fn in ONE_KERNEL.items()},
    "mean of queries": (lambda q, k, v: sdpa(q, k, v).mean(2), ["attention", "row"]),
    "chained": (lambda q, k, v: sdpa(sdpa(q, k, v).to(q.dtype), k, v), ["attention"] * 2),
    "after a write": (after_a_write, ["row", "row", "attention"]),
    "into the queries": (into_the_queries, ["attention", "row"]),
    "shared scores": (
        lambda q, k, v: attended(scores(q[:, :1], k[:, :1]), v),
        ["gemm", "row", "gemm"],
    ),
}


@pytest.mark.parametrize(
    ("backend", "way"),
    [
        ("cute", "program"),
        pytest.param("cute", "kernels", marks=pytest.mark.gpu),
        pytest.param("triton", "kernels", marks=SLOW_WITHOUT_GPU),
    ],
)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name, backend, way):
    fn, skeletons = SPELLINGS[name]
    args = [bf16(2, 4, length, WIDTH) for length in (QUERIES, KEYS, KEYS)]
    want = fn(*(x.double() for x in args))
    low = with_only_launched_gemms(lowered(fn, *args, backend=backend, reassociate=True))
    assert [kernel.skeleton for kernel in low._program.kernels] == skeletons
    op, device = (Simulated(low), "cpu") if way == "program" else (low.compile(), DEVICE)
    with poisoned():
        got = op(*(x.to(device) for x in args))
    assert (got.cpu() - want).norm() < ROUNDED * want.norm()


@pytest.mark.parametrize("seed", sampled(range(200), 25))
def test_einsums_with_their_axes_in_any_order(seed):
    """`b` is a batch, `g` and `t` count queries, and `s` keys."""
    source = random.Random(seed)
    sizes = {name: source.choice([1, 2, 3, 3]) for name in "bgt"} | {"s": 19, "d": 16}
    axes = "bgtd", "bsd", "bsd", "bgt", "bgt"
    q, k, v, out, rows = ("".join(source.sample(x, len(x))) for x in axes)

    def attend(softmax, queries, keys, values):
        weights, top, total = softmax(einsum(f"{q},{k}->{rows}s", queries, keys) / 2)
        return einsum(f"{rows}s,{v}->{out}d", weights.to(values.dtype), values), top + total.log()

    def fn(*args):
        return attend(lambda x: fw.softmax(x, return_stats=True), *args)

    args = [bf16(*map(sizes.get, x)) for x in (q, k, v)]
    low = lowered(fn, *args, reassociate=True)
    assert "attention" in [kernel.skeleton for kernel in low._program.kernels]
    exact = attend(softmax_exactly, *(x.double() for x in args))
    for got, want in zip(Simulated(low)(*args), exact, strict=True):
        assert (got - want).norm() < ROUNDED * want.norm()


@pytest.mark.parametrize("shift", [-300, 0, 300])
@pytest.mark.parametrize("name", ["powers of two", "with its logsumexp", "column of sinks"])
def test_a_respelled_softmax_keeps_its_range(name, shift):
    q, k, v = (bf16(2, 4, length, WIDTH) for length in (QUERIES, KEYS, KEYS))
    q[..., 0], k[..., 0] = shift, 5
    want = ONE_KERNEL[name](q.double(), k.double(), v.double())
    got = Simulated(lowered(ONE_KERNEL[name], q, k, v, reassociate=True))(q, k, v)
    assert (got - want).norm() < ROUNDED * want.norm() + 1e-30


def test_a_softmax_is_not_respelled_if_its_scores_are_stored_anyway():
    def fn(q, k, v):
        return by_logsumexp(q, k, v), causal(q, k)

    args = [bf16(2, 4, length, WIDTH) for length in (QUERIES, KEYS, KEYS)]
    free, strict = (Simulated(lowered(fn, *args, reassociate=x))(*args) for x in (True, False))
    assert free[0].equal(strict[0])


def ones(x):
    return torch.ones(x.shape[-2:], dtype=torch.bfloat16, device=x.device)


MASKINGS = {
    "masked_fill": lambda x, seen, fill: x.masked_fill(~seen, fill),
    "where": lambda x, seen, fill: x.where(seen, fill),
    "floats": lambda x, seen, fill: x.masked_fill(seen.bfloat16() == 0, fill),
    "hidden floats": lambda x, seen, fill: x.masked_fill(ones(x).where(~seen, 0) > 0, fill),
    "one minus": lambda x, seen, fill: x.masked_fill((1 - seen.float()).bool(), fill),
    "added": lambda x, seen, fill: x + (fill * ones(x)).masked_fill(seen, 0),
    "subtracted": lambda x, seen, fill: x - torch.where(seen, 0.0, -fill),
    "logarithm": lambda x, seen, _: x + seen.float().log(),
    "scaled after": lambda x, seen, fill: x.masked_fill(~seen, fill) / 2,
}
FILLS = -math.inf, torch.finfo(torch.bfloat16).min, -1e9


def masked(masking, mask, fill):
    def fn(q, k, v, n):
        i, j = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
        seen = eval(mask, {"i": i[:, None], "j": j, "n": n, "torch": torch})
        # Rounded as in a kernel, where a huge addend swallows the score.
        x = MASKINGS[masking](scores(q, k).float(), seen, fill)
        return x.softmax(-1).nan_to_num().to(v.dtype) @ v

    return fn


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(
    "mask", ["j <= i", "(i + j >= 0).tril()", "(j[:, None] + i.T >= 0).triu().T"]
)
def test_hidden_keys_are_not_walked(mask, masking, fill):
    """If they were, their values of NaN would reach the result."""
    fn = masked(masking, mask, fill)
    args = [*(bf16(1, length, WIDTH) for length in (QUERIES, 300, 300)), torch.tensor(0)]
    want = fn(*(x.double() for x in args))
    args[2][:, 256:] = math.nan
    got = lowered(fn, *args, backend="triton", reassociate=True).compile()(
        *(x.to(DEVICE) for x in args)
    )
    assert (got.cpu() - want).norm() < ROUNDED * want.norm()


@pytest.mark.parametrize("seed", sampled(range(600), 20))
def test_any_mask_applied_in_any_way(seed):
    """A row whose keys all have a finite fill gives them equal weights."""
    source = random.Random(seed)
    mask, masking = position_mask(source, source.randrange(3)), source.choice(list(MASKINGS))
    fn = masked(masking, mask, source.choice([*FILLS, -1e4, -3.0]))
    keys, n = source.choice([5, 128, 257]), torch.tensor(source.randrange(-2, 300))
    args = [bf16(2, length, 16) for length in (source.choice([1, 70]), keys, keys)]
    want = fn(*(x.double() for x in args), n)
    low = lowered(fn, *args, n, reassociate=True)
    assert [kernel.skeleton for kernel in low._program.kernels] == ["attention"]
    assert (Simulated(low)(*args, n) - want).norm() <= ROUNDED * want.norm(), (mask, masking)
