"""Fusions compose, however they are spelled, and a refusal only costs the work that it is about."""

import pytest
import torch

import fusewright as fw
from fusewright.conformance.case import assert_close, poisoned
from fusewright.driver.fused import Fused, Options
from fusewright.driver.simulated import Simulated

ROWS, K, SIZE = 5, 16, 64


def whole(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape).to(dtype)


def checked(fn, *args, target="sm90"):
    """The Program of `fn(library, *args)`, which must do what `fn` does in float64 PyTorch."""
    exact = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    expected = fn(torch, *exact)
    # One schedule is enough here, and choosing among many is most of the time of lowering.
    options = Options(pinned={"swap_ab": False, "pingpong": False, "cluster": (1, 1)})
    lowered = Fused(lambda *given: fn(fw, *given), options).lower(*args, target=target)
    with poisoned():
        results = Simulated(lowered)(*args)
    for got, want in zip((*results, *args), (*expected, *exact), strict=True):
        if torch.is_tensor(got):
            assert_close(got, want)
    return lowered._program


def write_rows(lib, cache, slots, rows):
    if lib is fw:
        fw.scatter_rows(cache, slots, rows)
    else:
        cache[slots] = rows


def rotate_half(lib, y, cos, sin):
    low, high = y.chunk(2, -1)
    return y * cos + lib.cat([-high, low], -1) * sin


def nested(lib, y, cos, sin):
    return lib.cat([rotate_half(lib, y[..., :32], cos, sin), y[..., 32:]], -1)


def in_three_parts(lib, y, cos, sin):
    (low, high, rest), cos, sin = y.split([16, 16, 32], -1), cos[..., :16], sin[..., :16]
    return lib.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def in_place(lib, y, cos, sin):
    y = y * 2
    y[..., 32:] = rotate_half(lib, y[..., 32:], cos, sin)
    return y


@pytest.mark.parametrize("rotate", [nested, in_three_parts, in_place])
def test_a_partial_rotation_and_a_scale_for_each_head_go_into_the_cache(rotate):
    def layer(lib, x, wq, wk, cos, sin, slots, cache, peaks):
        q, k = (rotate(lib, (x @ w.T).unflatten(-1, (-1, SIZE)), cos, sin) for w in (wq, wk))
        peak = k.abs().amax(-1, keepdim=True)
        write_rows(lib, cache, slots, k - peak)
        write_rows(lib, peaks, slots, peak[..., 0])
        return [q.transpose(0, 1)]

    tables = whole(ROWS, 1, 32), whole(ROWS, 1, 32), torch.randperm(9)[:ROWS]
    caches = torch.zeros(9, 2, SIZE), torch.zeros(9, 2)
    weights = whole(4 * SIZE, K), whole(2 * SIZE, K)
    assert len(checked(layer, whole(ROWS, K), *weights, *tables, *caches).kernels) == 1


def test_a_write_that_must_wait_keeps_to_its_segment():
    def layer(lib, x, w, slots, cache):
        q, v = (x @ w.T).split([128, 64], -1)
        write_rows(lib, cache, slots, v + cache[0])
        return [q * 2]

    args = whole(ROWS, K), whole(192, K), torch.arange(ROWS), whole(9, 64, dtype=torch.float32)
    gemm, _ = checked(layer, *args).kernels
    assert len(gemm.segments) == 2


SUMS = {
    "difference": lambda first, second, scale: first - second,
    "scaled in two steps": lambda first, second, scale: first + 1 + second * 32 / 12,
    "both scaled": lambda first, second, scale: -first * 0.5 + 3 * second,
    "scaled by an argument": lambda first, second, scale: (first + scale * second) * 2,
}


def summed(combine, target="sm90"):
    def fn(lib, a, w, b, v, scale):
        return [combine(a @ w.T, b @ v.T, scale)]

    args = whole(2, ROWS, K), whole(24, K), whole(2, ROWS, 8), whole(24, 8), 0.3
    return checked(fn, *args, target=target)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_matmuls_has_one_set_of_accumulators(name):
    (kernel,) = summed(SUMS[name]).kernels
    assert (kernel.parts, len(kernel.products)) == (1, 2)


def test_a_backend_that_declines_a_sum_gets_two_gemms_and_its_reason_is_kept():
    program = summed(SUMS["difference"], target="sm120")
    assert len(program.kernels) == 2
    assert "several products" in " ".join(program.reasons.values())


def test_a_user_that_does_not_fit_leaves_the_others_in_the_epilogue():
    def fn(lib, x, w):
        y = x @ w.T
        return y * 3, y.unflatten(-1, (-1, 16)).amax(-1), y[1:, :5].T + 1

    gemm, row = checked(fn, whole(ROWS, K), whole(64, K)).kernels
    assert {"out.0", "out.1"} <= {store.buffer.name for store in gemm.stores}
    assert [store.buffer.name for store in row.stores] == ["out.2"]


def test_a_block_that_reaches_past_a_slice_keeps_its_last_columns():
    def fn(lib, x, w):
        y = x @ w.T
        blocks = y.unflatten(-1, (-1, 32))
        return [(blocks - blocks.amax(-1, keepdim=True)).flatten(-2)[:, :70]]

    checked(fn, whole(ROWS, K), whole(96, K))


def crossing(lib, x):
    return [(x - x.mean((1, 2), keepdim=True)).sum(1)]


def interleaved(lib, x):
    out = lib.cat([x, x]) * 0
    out[0::2], out[1::2] = x, x * 2
    return [out]


def sinkhorn(lib, x):
    x = x * x + 1
    for _ in range(16):
        x = x / x.sum(-1, keepdim=True)
        x = x / x.sum(-2, keepdim=True)
    return [x]


def hadamard(lib, x):
    for _ in range(7):
        x = lib.cat([x[..., ::2] + x[..., 1::2], x[..., ::2] - x[..., 1::2]], -1)
    return [x]


@pytest.mark.parametrize("fn", [crossing, interleaved, sinkhorn, hadamard])
def test_graphs_that_refuse_again_and_again_still_lower(fn):
    checked(fn, whole(4, 6, 128, dtype=torch.float32))
