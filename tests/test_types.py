"""Booleans, bytes, powers and shifts give PyTorch's values, as do its ways to call a function."""

import math

import pytest
import torch
from support import on_program, on_reference
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import assert_close

EXACT = [
    "~m.amax(-1)", "~m.amin(0)", "~(m * m[0])", "~(m + m[0])", "(m + m[0]).sum(-1)", "m + m + 1",
    "~lib.maximum(m, m[0])", "~lib.minimum(m, m[0])", "m.sum()",
    "(~u).to(torch.uint8)", "~(u & 15)", "~(u >> 4)", "~u.amax(-1)", "~lib.where(m, u, 3)",
    "~lib.cat([u, u[:, :2] | 1], -1)", "~u[0] + 0", "~u.to(torch.int32)", "~(u + n)",
    "~(u.to(torch.int16) - 300)", "~u.view(torch.int8)", "~u.sum(0)", "~(u & m)",
    "(2 ** n).to(torch.int32)", "3 ** n", "(-1) ** (n - 9)", "(-3) ** n", "0 ** n", "1 ** (n - 9)",
    "2 ** (n - 9)", "3 ** (n - 9)", "10 ** n.to(torch.int64)", "7 ** (n.to(torch.int64) * 99)",
    "(2.0 ** n).to(torch.int32)", "0.5 ** (n - 9)", "(-2.0) ** (n - 9)", "10.0 ** (n % 11)",
    "(2 ** n.float()).to(torch.int32)", "4 ** (n.float() - 9)", "0 ** n.float()",
    "(n << 20) ** 2.0", "n ** 3",
]  # fmt: skip


@pytest.mark.parametrize("run", [on_reference, on_program])
def test_exact_expressions(run):
    def fn(m, u, n, lib=fw):
        return [eval(text, {"torch": torch, "lib": lib, "m": m, "u": u, "n": n}) for text in EXACT]

    m = torch.tensor([[0, 1, 0, 1, 0], [0] * 5, [1] * 5, [1, 1, 0, 1, 0]]).bool()
    u = (torch.arange(20) * 255 // 19).view(4, 5).byte()
    n = torch.arange(20, dtype=torch.int32).view(4, 5)
    actual = run(lambda m, u, n: fn(m, u, n), m, u, n)
    for text, got, want in zip(EXACT, actual, fn(m, u, n, torch), strict=True):
        assert got.tolist() == want.tolist(), text
        assert (got.dtype == torch.bool) == (want.dtype == torch.bool), text
        assert got.is_floating_point() == want.is_floating_point(), text


@pytest.mark.parametrize("bits", [32, 64])
def test_a_shift_by_a_count_out_of_range_shifts_everything_out(run, bits):
    dtype, low = getattr(torch, f"int{bits}"), -(2 ** (bits - 1))
    counts = [0, 3, bits - 1, bits, bits + 1, -1, low, low + 1, -low - 1, 2 ** (bits // 2) + 1]
    values = torch.tensor([1, -5], dtype=dtype)[:, None]
    left, right = run(lambda a, b: (a << b, a >> b), values, torch.tensor(counts, dtype=dtype))
    assert left.tolist() == [[1, 8, low, *[0] * 7], [-5, -40, low, *[0] * 7]]
    assert right.tolist() == [[1, *[0] * 9], [-5, *[-1] * 9]]


CALLS = [
    "lib.softmax(x, 0)", "lib.softmax(x, 1)", "lib.softmax(x, -1)", "lib.softmax(x, dim=1)",
    "lib.rms_norm(x, (8,), eps=1e-6)", "lib.rms_norm(x, x.shape[-1:], w[0], 0.5)",
    "lib.rms_norm(x, [6, 8], w, eps=None)", "lib.rms_norm(x, normalized_shape=[8], eps=0.5)",
    "lib.layer_norm(x, (8,))", "lib.layer_norm(x, x.shape[1:], w, w * 2, 0.5)",
    "lib.layer_norm(x, w.shape, bias=w)",
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS)
def test_pytorchs_positional_arguments(call):
    x, w = torch.randn(3, 6, 8), torch.randn(6, 8)
    ours, theirs = (eval(f"lambda x, w: {call}", {"lib": lib}) for lib in (fw, functional))
    assert_close(fw.fuse(ours)(x, w), theirs(x.double(), w.double()))


def test_a_width_as_the_second_argument_of_a_norm_is_no_weight():
    x = torch.randn(3, 8)
    plain = functional.rms_norm(x.double(), [8], eps=1e-6)
    for options in ({}, {"dynamic": {"x": [-1]}}):
        assert_close(fw.fuse(lambda x: fw.rms_norm(x, x.shape[-1]), **options)(x), plain)
    assert_close(fw.fuse(lambda x: fw.rms_norm(x, weight=8))(x), plain * 8)
    assert_close(fw.fuse(lambda x, w: fw.rms_norm(x, w))(x, 8.0), plain * 8)
    with pytest.warns(UserWarning, match="taken as the weight"):
        assert_close(fw.fuse(lambda x: fw.rms_norm(x, 2))(x), plain * 2)


def test_softmax_takes_a_dtype_after_its_axis():
    x = torch.randn(3, 8)
    actual = fw.fuse(lambda x: fw.softmax(x, 0, torch.bfloat16))(x)
    assert actual.dtype == torch.bfloat16
    assert_close(actual, x.bfloat16().double().softmax(0))


def test_a_float_mask_keeps_its_meaning_and_warns():
    x, mask = torch.zeros(2, 4), torch.tensor([0, -math.inf, 0, -math.inf])
    with pytest.warns(UserWarning, match="0 and -inf, add it") as caught:
        p = fw.fuse(lambda x, mask: fw.softmax(x, mask))(x, mask)
    assert p.tolist() == [[0, 0.5, 0, 0.5]] * 2
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "test",
    [
        "isinstance(x.shape[0], int)", "isinstance(x.shape[0] * 2, float)",
        "isinstance(x.shape[0], __import__('numbers').Integral)",
        "isinstance(x.shape, torch.Size)", "isinstance(x.shape[:1], tuple)",
        "isinstance(x, torch.Tensor)", "torch.is_tensor(x[0] * s)", "isinstance(x, float)",
        "isinstance(s, float)", "isinstance(s * 2, (int, float))", "torch.is_tensor(s)",
    ],
)  # fmt: skip
def test_a_type_test_takes_pytorchs_branch(test):
    fn, x = eval(f"lambda x, s: x + (1 if {test} else 2)"), torch.zeros(3, 4)
    assert torch.equal(fw.fuse(fn)(x, 0.5), fn(x, 0.5))
