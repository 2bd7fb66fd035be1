"""Attention as people write it, with the kernels that each spelling takes."""

import math
import random

import pytest
import torch
from support import SLOW_WITHOUT_GPU, bf16, sampled
from test_attention import DEVICE, lowered
from test_gradients import ROUNDED
from torch import einsum
from torch.nn.functional import rms_norm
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


def after_a_write(q, k, v):
    k[:, :, :QUERIES] = q
    return sdpa(q, k, v)


def into_the_queries(q, k, v):
    return q.copy_(sdpa(q, k, v)) + 1


ONE_KERNEL = {
    "by hand": by_hand,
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
