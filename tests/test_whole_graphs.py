"""Graphs of several GEMMs and row stages: how they are cut up."""

import functools
import math

import pytest
import torch
from support import bf16, like_pytorch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.driver.simulated import Simulated


def cross_entropy(x, w, bias, target):
    logits = x @ w.T + bias
    hit = fw.arange(logits.shape[-1]) == target[..., None]
    return fw.logsumexp(logits) - fw.where(hit, logits, 0.0).sum(-1)


@pytest.mark.parametrize("vocabulary", [2048, 1031])
def test_cross_entropy_never_writes_the_logits(run, vocabulary):
    x, w, bias = bf16(2, 35, 64), bf16(vocabulary, 64), torch.randn(vocabulary) - 300
    bias[128:384] = -math.inf
    target = torch.randint(400, vocabulary, (2, 35))
    program = fw.fuse(cross_entropy).lower(x, w, bias, target)._program
    assert len(program.kernels) == 2
    assert not any(vocabulary in buffer.shape for buffer in program.temporaries)
    logits = x.double() @ w.double().T + bias
    expected = functional.cross_entropy(logits.mT, target, reduction="none")
    assert_close(run(cross_entropy, x, w, bias, target), expected)


def test_logsumexp_in_blocks_keeps_infinities_and_nan(run):
    extra = torch.zeros(4, 1024)
    extra[0], extra[1, 700], extra[2, 5] = -math.inf, math.inf, math.nan
    x, w = bf16(4, 16), bf16(1024, 16)
    expected = (x.double() @ w.double().T + extra).logsumexp(-1)
    assert_close(run(lambda x, w, extra: fw.logsumexp(x @ w.T + extra), x, w, extra), expected)


def block(attended, residual, out, gain, up):
    h = (attended @ out.T + residual).to(residual.dtype)
    gate, value = (fw.rms_norm(h, gain).to(h.dtype) @ up.T).chunk(2, dim=-1)
    return h, fw.silu(gate) * value


def test_reassociation_drops_the_norms_pass_and_is_as_accurate(one_variant):
    args = bf16(64, 256), bf16(64, 256), bf16(256, 256) / 16, bf16(256), bf16(512, 256) / 16
    attended, residual, out, gain, up = (t.double() for t in args)
    normed = functional.rms_norm(attended @ out.T + residual, [256], gain, eps=1e-6)
    gate, value = (normed @ up.T).chunk(2, dim=-1)
    exact = functional.silu(gate) * value

    errors, kernels = {}, {}
    for reassociate in (False, True):
        lowered = fw.fuse(block, reassociate=reassociate).lower(*args)
        assert lowered.compile()._libraries
        errors[reassociate] = (Simulated(lowered)(*args)[1] - exact).norm() / exact.norm()
        kernels[reassociate] = [kernel.skeleton for kernel in lowered._program.kernels]
    assert kernels == {False: ["gemm", "row", "gemm"], True: ["gemm", "gemm"]}
    assert errors[False] != errors[True]
    assert max(errors.values()) < 2**-8


def test_a_normalised_value_that_is_returned_stays_as_it_is():
    def fn(x, w):
        y = fw.rms_norm(x).to(x.dtype)
        return y, y @ w.T

    args = bf16(5, 64), bf16(8, 64)
    strict, free = (fw.fuse(fn, reassociate=r).lower(*args).explain() for r in (False, True))
    assert strict == free


def written(fn, *args):
    """The type and the width of each buffer that links kernels."""
    like_pytorch(fn, *args, oracle=functools.partial(fn, narrow=lambda t: t.bfloat16().double()))
    program = fw.fuse(fn).lower(*args)._program
    return sorted((buffer.dtype.name, buffer.shape[-1]) for buffer in program.temporaries)


def whole(*shape):
    return torch.randint(-2, 3, shape).bfloat16()


def test_a_narrow_value_is_passed_on_and_what_follows_from_it_is_computed_again():
    def fn(x, w, v, narrow=None):
        y = (narrow or (lambda t: t.to(x.dtype)))(x @ w.T)
        later = y @ v.T
        return later * (y * 3) + (y + 1) * later.abs()

    assert written(fn, whole(9, 16), whole(64, 16), whole(64, 64)) == [("bf16", 64)]


def test_a_gated_value_is_passed_on_after_the_gate():
    def fn(x, w, v, narrow=None):
        gate, up = (x @ w.T).chunk(2, -1)
        return gate * up + x @ v.T

    assert written(fn, whole(9, 16), whole(128, 16), whole(64, 16)) == [("f32", 64)]


@pytest.mark.parametrize(("terms", "kept"), [(2, []), (6, [("f32", 64)])])
def test_row_work_is_stored_only_where_computing_it_again_reads_more(terms, kept):
    def fn(w, *parts, narrow=None):
        total = sum(parts)
        return (narrow or (lambda t: t.to(w.dtype)))(total) @ w.T + total

    parts = [whole(9, 64) for _ in range(terms)]
    assert written(fn, whole(64, 64), *parts) == [("bf16", 64), *kept]


def test_a_result_is_read_back_where_that_is_less_than_its_inputs():
    def fn(x, residual, w):
        h = (x + residual).to(x.dtype)
        return h, fw.rms_norm(h).to(x.dtype) @ w.T + h

    *_, last = fw.fuse(fn).lower(bf16(9, 64), bf16(9, 64), bf16(64, 64))._program.kernels
    tiles = set(last.loads) - last.mainloop_loads
    assert [load.buffer.name for load in tiles] == ["out.0"]


def test_a_new_token_count_does_not_trace_gathered_positions_again():
    fused = fw.fuse(lambda x, table, at: fw.rope(x, *table[at][:, None].chunk(2, dim=-1)))
    for count in (5, 9):
        fused(bf16(count, 2, 8), bf16(20, 8), torch.arange(count))
    assert len(fused._traces) == 1


def layers(x, gain, up, down, count):
    for i in range(count):
        gate, value = (fw.rms_norm(x, gain[i]).to(x.dtype) @ up[i].T).chunk(2, -1)
        x = ((fw.silu(gate) * value).to(x.dtype) @ down[i].T + x).to(x.dtype)
    return x


def test_layers_share_their_workspace():
    shapes = (7, 64), (6, 64), (6, 256, 64), (6, 64, 128)
    program = fw.fuse(layers).lower(*(bf16(*shape) for shape in shapes), 6)._program
    assert len(program.temporaries) == 17
    assert len(set(program.slots.values())) <= 4


def test_a_norm_after_a_gemm_finishes_its_own_sums_at_fixed_sizes_too():
    def fn(x, w):
        y = (x @ w.T).view(2, 70, 512)
        return y * y.square().mean(-1, keepdim=True).rsqrt()

    args = bf16(140, 64), bf16(512, 64)
    assert len(fw.fuse(fn).lower(*args).kernels) == 2
    like_pytorch(fn, *args)


def test_a_norm_that_also_returns_its_statistic_finishes_its_own_sums():
    def fn(x, w):
        y = (x @ w.T).view(2, 70, 512)
        scale = y.square().mean(-1, keepdim=True).rsqrt()
        return y * scale, scale

    args = bf16(140, 64), bf16(512, 64)
    assert len(fw.fuse(fn).lower(*args).kernels) == 2
    like_pytorch(fn, *args)


@pytest.mark.parametrize(
    "parts",
    [
        lambda y: y.unflatten(-1, (-1, 192)).chunk(3, -1),
        lambda y: y.view(-1, 4, 3, 64).unbind(2),
        lambda y: y.view(-1, 2, 6, 64).split([4, 1, 1], 2),
    ],
)
def test_weights_that_alternate_by_head_are_not_copied(parts):
    def fn(x, w):
        q, k, v = parts(x @ w.T)
        return q * 0.125, k + 1, v.relu()

    args = bf16(5, 2048), bf16(768, 2048) / 32
    lowered = fw.fuse(fn).lower(*args, target="sm90")
    assert [kernel.skeleton for kernel in lowered._program.kernels].count("gemm") == 1
    assert "copies" not in lowered.explain()
    like_pytorch(fn, *args)


def test_heads_that_share_their_keys_are_rows_of_one_matrix():
    def fn(q, k):
        return q @ k.repeat_interleave(4, 1).mT

    args = bf16(2, 8, 3, 32), bf16(2, 2, 40, 32)
    lowered = fw.fuse(fn).lower(*args)
    assert len(lowered.kernels) == 1 and "copies" not in lowered.explain()
    like_pytorch(fn, *args)


@pytest.mark.parametrize(
    ("rows", "shape", "n", "is_batched"),
    [
        (lambda x: x.transpose(0, 1), (2, 9, 64), 2048, False),
        (lambda x: x[:, :-1], (9, 3, 64), 2048, False),
        (lambda x: x[:, -2:], (9, 5, 64), 32, False),
        (lambda x: x.transpose(1, 2).flatten(2), (9, 2, 3, 32), 32, False),
        (lambda x: x[:, :-1], (9, 3, 64), 32, True),
        (lambda x: x.expand(3, *x.shape), (9, 64), 2048, True),
    ],
)
def test_uneven_rows_read_the_weights_once_where_a_copy_is_cheap(rows, shape, n, is_batched):
    def fn(x, w):
        return rows(x) @ w.T + 1

    args = bf16(*shape), bf16(n, 64)
    (kernel,) = fw.fuse(fn).lower(*args)._program.kernels
    assert bool(kernel.batch) == is_batched
    like_pytorch(fn, *args)
