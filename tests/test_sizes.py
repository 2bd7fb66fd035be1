"""Symbolic sizes: Python's arithmetic on them, empty axes, and which calls share a trace."""

import pytest
import torch
from support import bf16, on_program

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.driver.simulated import Simulated

NUMBERS = [
    "n // -3", "n % -3", "-n // 4", "n >> 1", "n << 2", "1 << n", "n & 3", "(n + 7) & ~7", "n & 5",
    "n | 1", "n ^ k", "~n", "+n", "abs(3 - n)", "divmod(n, 4)[0]", "divmod(17, n + 1)[1]",
    "n // (k - 9)", "n * k // 6", "(2 * n + 1) // 2", "n * k % 4", "round(n)", "2 ** n",
    "n.bit_length()", "x.shape.numel()", "x.shape[:2].numel()", "len(str(n * 50))",
    "int(f'{n:03d}')", "sum(range(n))", "n * n * 2 ** 70 // 2 ** 70",
]  # fmt: skip


@pytest.mark.parametrize("number", NUMBERS)
def test_python_on_sizes(number):
    fn = eval(f"lambda x: (lambda n, k: (x + ({number}), {number}))(*x.shape[:2])")
    fused = fw.fuse(fn)
    for n, k in ((5, 2), (8, 3), (0, 3), (13, 2), (6, 4), (1, 1), (12, 6)):
        x = torch.zeros(n, k, 2)
        (got, value), (want, expected) = fused(x), fn(x)
        assert (got.tolist(), value, type(value)) == (want.tolist(), expected, int)


def test_a_shape_as_an_argument_and_as_a_result():
    fused = fw.fuse(lambda x, shape: (x.reshape(shape) * shape.numel(), x.shape))
    y, shape = fused(torch.ones(2, 6), torch.Size([3, 4]))
    assert (y.tolist(), shape, type(shape)) == ([[12] * 4] * 3, (2, 6), tuple)


def test_a_fused_function_of_constants_joins_its_caller():
    positions = fw.fuse(lambda n, step=1.0: fw.arange(n) * step)
    assert positions(3).tolist() == [0, 1, 2]
    outer = fw.fuse(lambda x, step: x + positions(3) + positions(x.shape[0], step)[:, None])
    assert outer(torch.zeros(2, 3), 10.0).tolist() == [[0, 1, 2], [10, 11, 12]]
    assert positions(2, 10.0).tolist() == [0, 10]


def whole(*shape):
    return torch.randint(-2, 3, shape).bfloat16()


EMPTY_OR_DIFFERENCES = {
    "empty-rows-in-a-batch": (lambda x, w: x @ w.T, [(5, 0, 32), (8, 32)]),
    "empty-batch": (lambda x, w: (x @ w.T).sum((0, 1)), [(0, 5, 32), (8, 32)]),
    "rider-of-an-empty-gemm": (lambda x, w, k: (x @ w, k * 2), [(0, 4, 16), (0, 16, 8), ()]),
    "rider-of-a-gemm-without-rows": (lambda x, w, k: (x @ w, k * 2), [(0, 16), (16, 8), (1,)]),
    "rider-of-empty-rows": (lambda x, k: (x * k, k * 2, x.sum()), [(0, 16), ()]),
    "sum-of-a-difference": (lambda c, n: c[:, n.shape[1] :].sum(1), [(2, 7, 8), (2, 3, 8)]),
    "rows-of-a-difference": (lambda c, n, w: c[n.shape[0] :] @ w.T, [(9, 16), (4, 16), (8, 16)]),
    "width-of-a-difference": (lambda c, n: c[n.shape[0] :].T * 2, [(9, 16), (4, 16)]),
    "a-difference-and-one": (lambda c, n: c.T[:, n.shape[0] - 1 :] * 2, [(9, 16), (4, 16)]),
    "no-difference": (lambda c, n: c[:, n.shape[1] :].sum(1), [(2, 3, 8), (2, 3, 8)]),
}


@pytest.mark.parametrize("name", EMPTY_OR_DIFFERENCES)
def test_sizes_that_are_zero_or_a_difference(run, name):
    fn, shapes = EMPTY_OR_DIFFERENCES[name]
    args = [whole(*shape) + 3 for shape in shapes]
    actual, expected = run(fn, *args), fn(*(t.double() for t in args))
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    for got, want in pairs:
        assert (got.shape, got.tolist()) == (want.shape, want.tolist())


GROUPED_VIEWS = [
    "y[3:]", "y[4]", "y[1::2]", "y[:4]", "y[1:] - y[:-1]", "y.view(2, 3, 8)[1]",
    "y.view(2, 3, 8)[:, 1]", "y.view(2, 3, 8).transpose(0, 1)", "y[2:].sum(-1)", "y.T[:, 2:]",
]  # fmt: skip


@pytest.mark.parametrize("view", GROUPED_VIEWS)
def test_a_view_of_a_grouped_matmul_keeps_its_groups(view):
    take = eval(f"lambda y: {view} * 1")
    x, w, offsets = whole(6, 16), whole(2, 16, 8), torch.tensor([0, 3, 5], dtype=torch.int32)
    product = torch.cat([x[:3] @ w[0], x[3:5] @ w[1], torch.zeros(1, 8)])
    actual = on_program(lambda x, w, o: take(fw.grouped_matmul(x, w, o)), x, w, offsets)
    assert actual.tolist() == take(product).tolist()


RESHAPES = {
    "a.view(-1, 512) @ b.T": ["t, 4, 128", "8, 512"],
    "a.transpose(0, 1).reshape(-1, 512) * 2": ["4, t, 128"],
    "a.transpose(0, 1).reshape(a.shape[1], 512) * 2": ["4, t, 128"],
    "a.view(a.shape[0], -1, 512) * 2": ["t, 3, 4, 128"],
    "a.view(-1, 256) * 2": ["t, 4, 128"],
    "a.reshape(-1, 8, 64).sum(1)": ["t * 8, 64"],
    "a.reshape(-1, 8, 64).amax(1)": ["t, 8, 64"],
    "a.reshape(4, -1) * 2": ["4, t, 3"],
}
FIXED_AT_FIRST = {
    "a // 16": ["t,"],
    "a % 16": ["3, t"],
    "a.sum() * a": ["t,"],
    "a.T @ b": ["t, 8", "t, 16"],
    "a.flatten(0, 1).T @ b.flatten(0, 1)": ["2, t, 8", "2, t, 16"],
}


@pytest.mark.parametrize("expression", RESHAPES | FIXED_AT_FIRST)
@pytest.mark.parametrize("first", [1, 8])
def test_a_new_token_count_does_not_compile_again(expression, first):
    fn, shapes = eval(f"lambda a, b=None: {expression}"), (RESHAPES | FIXED_AT_FIRST)[expression]
    fused = fw.fuse(fn)
    for tokens in (first, 4, 7, 16, 1, 2, 33):
        args = [whole(*eval(shape, {"t": tokens})) for shape in shapes]
        args = [(x * 21).long() for x in args] if "16" in expression else args
        expected = fn(*(x.double() for x in args))
        assert_close(fused(*args).double(), expected)
    assert len(fused._traces) == (1 if expression in RESHAPES else 2)
    assert_close(Simulated(fused.lower(*args))(*args).double(), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_sizes_of_layers_stay_fixed_although_they_change(transposed):
    def layer(x, gain, w, bias):
        return fw.rms_norm(x, gain).to(x.dtype) @ (w.T if transposed else w) + bias

    fused = fw.fuse(layer)
    for n, k in ((64, 32), (128, 64), (32, 96)):
        args = bf16(5, k), bf16(k), bf16(n, k) if transposed else bf16(k, n), bf16(n)
        assert fused.lower(*args).explain() == fw.fuse(layer).lower(*args).explain()
        assert fused._traces[-1].interface.arguments[2].shape == args[2].shape


def test_a_quantised_vector_keeps_a_fixed_length():
    fused = fw.fuse(lambda u: fw.quantize(u, fw.NVFP4, layout="swizzled"))
    assert [len(fused.lower(bf16(n)).kernels) for n in (1024, 2048, 4096)] == [1, 1, 1]


def test_after_freezing_a_compile_is_an_error_that_names_the_cause():
    fused, unused = fw.fuse(lambda x, n: x * n), fw.fuse(lambda x: x + 1)
    fused(torch.ones(2, 8), 2)
    fw.freeze()
    try:
        assert fused(torch.ones(5, 8), 2).tolist() == [[2] * 8] * 5
        for call, cause in [
            (lambda: fused(torch.ones(2, 9), 2), r"`x` has shape \(2, 9\), and must have \(2, 8\)"),
            (lambda: fused(torch.ones(2, 8), 3), "`n` was fixed at 2"),
            (lambda: fused(torch.ones(8, 2).T, 2), "`x` has another major order"),
            (lambda: unused(torch.ones(2)), "it has not been called yet"),
        ]:
            with pytest.raises(fw.FusewrightError, match=rf"fw.freeze\(\)`, because {cause}"):
                call()
    finally:
        fw.freeze(False)
    assert fused(torch.ones(2, 9), 3).tolist() == [[3] * 9] * 2


@pytest.mark.parametrize(
    "number",
    [
        lambda x: torch.tensor(x.shape[0]).sqrt().item(),
        lambda x: torch.tensor(x.shape).prod().item(),
        lambda x: torch.as_tensor(data=[[x.shape[0], 0.5]]).sum().item(),
        lambda x: torch.ones(x.shape[0], 2).sum().item(),
    ],
)
def test_pytorch_takes_a_symbolic_size_as_its_number(number):
    fused = fw.fuse(lambda x: x * number(x))
    for rows in (3, 5):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fused(x), x * number(x))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, s: x * torch.tensor(x.shape[0]), "not an argument of a fused function"),
        (lambda x, s: x * torch.arange(x.shape[0]), r"make it here with `device=x\.device`"),
        (lambda x, s: x * torch.tensor(s), "has no data"),
        (lambda x, s: x * torch.tensor([x.sum()]), "has no data"),
    ],
)
def test_a_tensor_made_while_tracing_is_an_error_at_its_line(fn, message):
    with pytest.raises(fw.FusewrightError, match=rf"(?s){message}.*test_sizes\.py"):
        fw.fuse(fn)(torch.randn(3, 4), 2.0)


def test_blocks_over_a_difference_of_sizes():
    quantize = fw.fuse(lambda c, n: fw.quantize(c[:, :, n.shape[0] :], fw.FP8_1x128))
    c = torch.arange(1.0, 121.0).view(2, 5, 12)
    scales = on_program(quantize, c, torch.zeros(3, 4)).scale
    torch.testing.assert_close(scales, c[:, :, 3:].amax(-1, keepdim=True) / 448)


def test_a_product_of_single_elements_after_another_gemm():
    def fn(x, w, a, b):
        return x @ w.T, a[:1, :1] @ b[:1, :1]

    args = whole(5, 16), whole(8, 16), whole(2, 8) + 3, whole(2, 8) + 3
    for got, want in zip(on_program(fn, *args), fn(*(t.double() for t in args)), strict=True):
        assert got.tolist() == want.tolist()
