"""Traced tensors mean what PyTorch's do."""

import collections

import ml_dtypes
import numpy as np
import pytest
import torch
from support import bf16, like_pytorch

import fusewright as fw

EXPRESSIONS = [
    "x[1]", "x[-1, 2]", "x[:, 1:4]", "x[..., ::2]", "x[1:, -2:, 1::3]", "x[None, :, None]",
    "x[5:2]", "x[:99]", "x[::2]", "x[:-1] - x[1:]", "x.mT", "x[0].T", "x.transpose(0, -1)",
    "x.permute(1, 2, 0)", "x.reshape(-1, 8)", "x.reshape(6, -1)", "x.reshape(8, 3, 6) + 1",
    "x.mT.reshape(-1, 9)", "x.view(x.shape[0], -1)", "x.flatten()", "x.flatten(1)[:, 5:17]",
    "x.unflatten(-1, (2, -1))", "x.unsqueeze(1).squeeze(1)", "x[:1].squeeze()", "x.chunk(3, -1)",
    "x.chunk(2, 1)", "x.chunk(2)", "x.split(3, -1)", "x.split([1, 5], 1)",
    "x[:, :1].expand(-1, 4, -1)",
    "x.sum()", "x.sum(1)", "x.sum((0, 2), keepdim=True)", "x.mean(0)", "x.mean()", "x.amax(-1)",
    "x.amin((0, 1))", "x - x.mean(1, keepdim=True)", "x[:, :0].sum(1)", "x.clamp(-0.5, 0.5)",
    "x.clamp(max=x[0])", "1 - x / 2", "2 / (x.square() + 1)", "x ** 3", "x.abs() ** 0.5", "2 ** x",
    "(x.abs() + 1) ** -2", "-abs(x)", "(x > 0) & (x <= 1)", "(x > 0).sum(-1)", "(x > 0) * 3",
    "x * x.shape[0] / x.shape[-1] ** 0.5", "x.shape[0] - x", "x * (8 % x.shape[0])",
    "sum(row for row in x)",
]  # fmt: skip


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    like_pytorch(eval(f"lambda x: {expression}"), bf16(3, 6, 8))


STATEMENTS = [
    "a.copy_(b)", "a.copy_(2.5)", "a[1] = b[0]", "a[:, 2:5] += b[:, :3]", "a[:, 1::3] = 7",
    "a[::2] = b[::2]", "a.T[1:3] = b.T[:2]", "a.view(-1)[3:11] = b[1]", "a.view(-1, 4)[:, 0] = 1",
    "a[:, :5] = b[:, :5]; a[:, 3:] = b[:, :5] * 2", "a[:2] = 1; a.copy_(a * b)",
    "a.copy_(a.sum(0))", "a.copy_((a * 1)[:, :5].T.sum())", "a[1:] = a[:-1] * 1",
    "old = a[0]; a *= 2; b[1] = old", "a.copy_(a * a.amax()); b -= a",
]  # fmt: skip


@pytest.mark.parametrize("statement", STATEMENTS)
def test_later_reads_see_a_write(statement):
    scope = {}
    exec(f"def fn(a, b):\n    {statement}\n    return a + b, a[1:, 1::2] * 1", scope)
    like_pytorch(scope["fn"], torch.randn(5, 8), torch.randn(5, 8))


def test_a_write_rounds():
    def fn(x, out):
        out.copy_(x)
        return out - x

    x, out = torch.randn(4, 8), bf16(4, 8)
    assert torch.equal(fw.fuse(fn)(x, out), x.bfloat16().float() - x)


def test_arithmetic_is_fp32_until_a_cast():
    x = torch.full((2, 8), 300.0, dtype=torch.float16)
    result = fw.fuse(lambda x: x * x / x)(x)
    assert result.dtype == torch.float32
    assert torch.equal(result, x.float())


@pytest.mark.parametrize(("name", "limit"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
def test_narrow_casts_round_to_even_and_saturate(name, limit):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    every = every[~every.isnan()]
    actual = fw.fuse(lambda x: x.to(getattr(torch, name)))(every)
    expected = every.float().clamp(-limit, limit).numpy().astype(getattr(ml_dtypes, name))
    assert np.array_equal(actual.view(torch.uint8).numpy(), expected.view(np.uint8))


def test_results_mirror_the_return_value():
    Pair = collections.namedtuple("Pair", "doubled same")
    x = bf16(3, 4)
    result = fw.fuse(lambda x: {"pair": Pair(x * 2, x), "rest": [None, x.shape[0], "a"]})(x)
    assert torch.equal(result["pair"].doubled, x.float() * 2)
    assert result["pair"].same is x
    assert result["rest"] == [None, 3, "a"]


def test_keywords_defaults_and_star_arguments():
    fused = fw.fuse(lambda x, *more, scale=2.0, **named: (x + sum(more) + named["y"]) * scale)
    x = torch.ones(2, 2)
    assert torch.equal(fused(x, x, x, y=x), x * 8)
    assert torch.equal(fused(x, y=x, scale=0.5), x)
    assert torch.equal(fused(x, scale=0.25, y=x), x / 2)


def test_a_fused_function_inlines_into_another():
    inner = fw.fuse(lambda x, y: x * y)
    outer = fw.fuse(lambda x: inner(x, y=x) + 1)
    assert len(outer.lower(bf16(2, 8)).kernels) == 1
    assert torch.equal(outer(torch.full((2, 8), 3.0)), torch.full((2, 8), 10.0))


class Counted:
    def __init__(self, fn, **options):
        self.traces = 0

        def counting(x, y=None):
            self.traces += 1
            return fn(x) if y is None else fn(x, y)

        self.op = fw.fuse(counting, **options)

    def traces_after(self, *calls):
        for args in calls:
            self.op(*args)
        return self.traces


def test_rows_are_symbolic_even_when_first_seen_as_one_or_equal_to_n():
    w = bf16(8, 8)
    calls = [(bf16(m, 8), w) for m in (1, 8, 5, 0)]
    assert Counted(lambda x, w: x @ w.T).traces_after(*calls) == 1
    assert Counted(lambda x, w: x @ w.T).traces_after(*calls[1:]) == 1


def test_a_vector_follows_the_rows_that_it_scales():
    calls = [(bf16(m, 8), bf16(m)) for m in (8, 3, 1)]
    assert Counted(lambda x, u: x * u[:, None]).traces_after(*calls) == 1


def test_the_last_axis_is_static_unless_named():
    calls = [(bf16(2, n), bf16(n)) for n in (8, 9, 10)]
    assert Counted(fw.rms_norm).traces_after(*calls) == 3
    assert Counted(fw.rms_norm, dynamic={"x": [-1]}).traces_after(*calls) == 1


def test_floats_are_run_time_and_ints_are_not():
    x = bf16(2, 8)
    assert Counted(lambda x, y: x * y).traces_after((x, 1.0), (x, 2.0)) == 1
    assert Counted(lambda x, y: x * y).traces_after((x, 1), (x, 2), (x, True), (x, 2)) == 3


def test_a_branch_on_a_size_is_guarded():
    counted = Counted(lambda x: x + 1 if x.shape[0] > 4 else x - 1)
    assert [counted.op(torch.zeros(m, 2))[0, 0].item() for m in (9, 4, 5, 1)] == [1, -1, 1, -1]
    assert counted.traces == 2


def test_an_axis_that_broadcast_as_one_is_traced_again():
    fused = fw.fuse(lambda x, y: x + y)
    for a, b in ((1, 1), (5, 1), (5, 5), (1, 3)):
        x, y = torch.randn(a, 4), torch.randn(b, 4)
        assert torch.equal(fused(x, y), x + y)


def test_many_specialisations_warn():
    fused, x = fw.fuse(lambda x, n: x + n), bf16(2, 2)
    for n in range(8):
        fused(x, n)
    with pytest.warns(UserWarning, match="specialised more than 8 times.*`n` was fixed"):
        fused(x, 8)


def test_a_long_chain_needs_no_recursion():
    def fn(x):
        for _ in range(1500):
            x = x + 1
        return x

    like_pytorch(fn, torch.zeros(2, 8))
