"""Gradients against those of the same maths in float64 PyTorch."""

import math

import opinfo
import pytest
import torch
from eager import function
from hypothesis import given
from random_graphs import PROBLEMS, grouped
from support import bf16, sampled
from test_integer_weights import asymmetric
from test_random_graphs import SEEDS, seeded
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import fusewright as fw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAYS = pytest.mark.parametrize("backend", ["graph", "program", "triton"], indirect=True)
EXACT, ROUNDED = 1e-5, 2**-7
"""Errors relative to the norm: of fp32 arithmetic, and where a cotangent has 16 bits."""

pytestmark = pytest.mark.filterwarnings("ignore:As in PyTorch, this makes a copy")


@pytest.fixture
def backend(request):
    if request.param == "program":
        request.getfixturevalue("as_programs")
    return "triton" if request.param == "triton" else None


def gradients(fn, args, device, outputs=None):
    """Those of the float arguments, for fixed cotangents of the results and of what is written."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    given = [x.to(device, copy=True) for x in leaves]
    found = [y for y in tree_leaves([fn(*given), given]) if torch.is_tensor(y)]
    generator, loss = torch.Generator().manual_seed(1), 0
    for number, y in enumerate(found):
        cotangent = torch.randint(-4, 5, y.shape, generator=generator).to(y.device) / 4
        is_written = y._version or not any(y is x for x in given)
        if y.requires_grad and is_written and (outputs is None or number in outputs):
            loss = loss + torch.where(y.isfinite(), y * cotangent, 0).double().sum()
    wanted = [x for x in leaves if x.requires_grad]
    if not torch.is_tensor(loss):
        return list(map(torch.zeros_like, wanted))
    return torch.autograd.grad(loss, wanted, materialize_grads=True)


def check(fn, *args, oracle=None, error=EXACT, backend=None, outputs=None):
    """With an oracle, `fn` may be fused already."""
    fused = fn if hasattr(fn, "lower") else fw.fuse(fn, backend=backend)
    got = gradients(fused, args, DEVICE, outputs)
    exact = [x.double() if x.is_floating_point() else x for x in args]
    # PyTorch saves copies here, so it too can differentiate through what is overwritten.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        expected = gradients(oracle or fn, exact, "cpu", outputs)
    for number, (ours, exact) in enumerate(zip(got, expected, strict=True)):
        assert ours.isfinite().all(), f"gradient {number}"
        off, size = (ours.double() - exact).norm(), exact.norm()
        assert off <= error * size + 1e-6, f"gradient {number} is off by {off:.2e} of {size:.2e}"
    return fused


def narrow(x):
    """A rounding in the fused function, which the oracle leaves out."""
    return x if x.dtype == torch.float64 else x.to(torch.bfloat16)


BODIES = [
    "(x.exp() + y.abs().log() - x.abs().sqrt() * y.abs().rsqrt()) / (2 + y.tanh()) + x.erf()",
    "x.sin() * y.cos() + x.abs().log1p() + y.expm1() + 2**x + x.abs() ** y + x**3 + y.floor()",
    "torch.maximum(x, y) * torch.minimum(x, y[0]) + x.clamp(-y.abs(), y.abs())",
    "torch.where(x > y, x, 2 * y), F.cross_entropy(x, ids[:6], ignore_index=2)",
    "x[:, None] * y[None, :, :1] + x[0, 0] + y.expand(3, 6, 8).sum(0).mean(0)",
    "x.T.reshape(4, 12)[1:, 2::3].sum(0) * y.permute(1, 0)[::2, 1], x[1::4, 3:], x[6:]",
    "torch.cat([x, 2 * y, x[:2]]).square(), torch.stack([x, y], -1).flatten(1)[:, 1:].exp()",
    "x.amax(1) * y.amin((0, 1)), x.max(0).values, y.min(), x.topk(3).values * y[:, :3]",
    "x.cumsum(1) * y, x.flip(0, 1) * y.roll(2, 1), F.pad(x, (1, -2, 2, 0)), x.tril() * y",
    "x[ids] * y[ids, :1], x[:, ids], x[ids, ids], x.gather(0, ids[:4, None].expand(4, 8))",
    "x.gather(1, ids[:, None][:6]).exp(), (x * y).gather(1, ids[:, None][:6]), x[ids[0]]",
    "x.gather(1, ids.repeat(6, 11)) * 2, F.embedding(ids, x, padding_idx=2)",
    "x.index_add(0, ids[:6], y.exp(), alpha=2), x.scatter_add(1, ids[:6].expand(8, 6).T, y)",
    "F.rms_norm(x, [8], y[0]), F.layer_norm(x, [8], y[0], y[1]), x.var(0), F.normalize(y)",
    "x.softmax(0) * y, x.log_softmax(1), y.logsumexp(0)",
    "F.silu(x) * F.gelu(y), F.gelu(x, approximate='tanh'), F.softplus(y), F.elu(x), y.sinh()",
    "x * y.detach(), x.detach().exp() + y, (x * y).detach()",
]


@WAYS
@pytest.mark.parametrize("body", BODIES)
def test_each_rule(body, backend):
    fn = function(f"F = torch.nn.functional; return {body}", "x, y, ids")
    ids = torch.tensor([2, 0, 5, 2, 2, 1, 0])
    check(fn, torch.randn(6, 8), torch.randn(6, 8), ids, backend=backend)


@pytest.mark.parametrize(
    "body",
    [
        "x.relu()",
        "x.abs()",
        "x.clamp(0, 1)",
        "torch.maximum(x, y)",
        "x.amax(1)",
        "x.max(1).values",
        "(x + 2).log2()",
        "x.sinh()",
        "x ** (y + 2)",
        "F.softplus(x * 200) + F.silu(x * 200) + torch.sigmoid(x * -200) + F.gelu(x * 200)",
    ],
)
def test_kinks_ties_and_extremes(body):
    x = torch.tensor([[0.0, 1, 1, -1], [2, 0, 0, 2]])
    x = x.abs() if "**" in body else x
    check(function(f"F = torch.nn.functional; return {body}", "x, y"), x, x.flip(1))


@pytest.mark.parametrize("sink", [0.5, 300.0])
def test_a_softmax_with_a_sink_and_a_row_that_is_all_masked(sink):
    def exactly(x, sinks, mask):
        return torch.cat([x.masked_fill(~mask, -math.inf), sinks], 1).softmax(1)[:, :-1]

    mask = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]]).bool()
    sinks = torch.tensor([[sink], [sink], [0.0]])
    check(lambda x, s, m: fw.softmax(x, m, s), torch.randn(3, 4), sinks, mask, oracle=exactly)


def test_a_log_sum_exp_of_nothing_has_no_gradient():
    x = torch.tensor([[-math.inf, -math.inf], [0.0, -math.inf]], requires_grad=True)
    fw.logsumexp(x).backward(torch.ones(2))
    assert x.grad.tolist() == [[0, 0], [1, 0]]


def mlp(x, gain, first, second):
    gate, up = (narrow(functional.rms_norm(x, x.shape[-1:], gain, 1e-6)) @ first.T).chunk(2, -1)
    return narrow(x + narrow(functional.silu(gate) * up) @ second.T)


def mlp_arguments(*rows):
    return bf16(*rows, 64), bf16(64), bf16(192, 64) / 8, bf16(64, 96) / 8


@WAYS
def test_an_mlp_for_every_token_count(backend):
    fused = fw.fuse(mlp, backend=backend)
    for rows in [(2, 33), (3, 1), (1, 130), (0, 2)]:
        check(fused, *mlp_arguments(*rows), oracle=mlp, error=ROUNDED)
    assert len(fused._traces) == 1


@WAYS
@pytest.mark.parametrize(
    ("a", "b"),
    [((5, 16), (16,)), ((16,), (3, 16, 8)), ((2, 3, 5, 16), (2, 1, 16, 8)), ((5, 16), (3, 16, 8))],
)
def test_matmuls_that_broadcast(a, b, backend):
    check(lambda a, b: a @ b, bf16(*a), bf16(*b), error=ROUNDED, backend=backend)


def test_float16_keeps_its_digits():
    x, w = torch.randn(9, 64).half(), torch.randn(32, 64).half() / 8
    check(lambda x, w: functional.gelu(x @ w.T), x, w, error=2**-10)


@WAYS
@pytest.mark.parametrize("vocabulary", [512, 300, 40])
def test_a_head_with_large_and_confident_logits(vocabulary, backend):
    """Rounding such logits to 16 bits would swamp the gradient of a token that is nearly right."""

    def head(x, w, bias, targets):
        return functional.cross_entropy(x @ w.T + bias, targets, reduction="none")

    x, w, bias = bf16(12, 64), bf16(vocabulary, 64), torch.full([vocabulary], -200.0)
    targets = (x.float() @ w.float().T).argmax(-1)
    check(head, x, w, bias, targets, error=ROUNDED if vocabulary > 40 else 2**-5, backend=backend)


def written_out(y, targets, top):
    return top + (y - top).exp().sum(-1, keepdim=True).log() - y.gather(-1, targets[..., None])


LOSSES_OF_SEQUENCES = {
    "flattened": lambda y, t: functional.cross_entropy(y.flatten(0, 1), t.flatten()),
    "classes second": lambda y, t: functional.cross_entropy(y.mT, t, reduction="none"),
    "logsumexp": lambda y, t: y.logsumexp(-1) - y.gather(-1, t[..., None])[..., 0],
    "written out": lambda y, t: written_out(y, t, y.amax(-1, keepdim=True).detach()),
    "written out, through the maximum": lambda y, t: written_out(y, t, y.amax(-1, keepdim=True)),
}


@pytest.mark.parametrize("backend", ["program", "triton"], indirect=True)
@pytest.mark.parametrize("name", LOSSES_OF_SEQUENCES)
def test_a_head_over_sequences(name, backend):
    def head(x, w, targets):
        return LOSSES_OF_SEQUENCES[name](x @ w.T, targets)

    args = bf16(2, 3, 64), bf16(264, 64) / 4, torch.randint(264, (2, 3))
    check(head, *args, error=ROUNDED, backend=backend)


@pytest.mark.parametrize("extreme", ["amax", "amin"])
@pytest.mark.parametrize("axes", [-1, 0, (0, 1)])
def test_an_extreme_of_a_product_is_found_again(extreme, axes):
    x, w = bf16(270, 64), bf16(150, 64).repeat(2, 1)  # Each extreme is in two blocks.
    check(lambda x, w: getattr(x @ w.T, extreme)(axes), x, w, error=ROUNDED)


def test_an_unused_sum_of_exponentials_may_overflow():
    def fn(x, w, shift):
        return torch.where(shift[:, 0] < 0, 0.0, (x @ w.T - shift).exp().sum(-1))

    check(fn, bf16(2, 64), bf16(300, 64) / 8, torch.tensor([[1.0], [-200.0]]), error=ROUNDED)


def experts(x, gate_up, down, router):
    best, ids = (x @ router.T).topk(2)
    order, place, offsets = fw.sort_by_group(ids, router.shape[0])
    gate, up = fw.grouped_matmul(x[order // 2], gate_up.mT, offsets).chunk(2, dim=-1)
    y = narrow(fw.grouped_matmul(narrow(fw.silu(gate) * up), down.mT, offsets))
    return (y[place] * fw.softmax(best)[..., None]).sum(1)


def experts_exactly(x, gate_up, down, router):
    best, ids = (x @ router.T).topk(2)
    gate, up = (gate_up[ids] @ x[:, None, :, None]).chunk(2, dim=2)
    return ((down[ids] @ (functional.silu(gate) * up))[..., 0] * best.softmax(1)[..., None]).sum(1)


@WAYS
def test_a_layer_of_experts(backend):
    args = bf16(90, 32), bf16(5, 48, 32) / 6, bf16(5, 32, 24) / 5, bf16(5, 32) / 6
    check(experts, *args, oracle=experts_exactly, error=ROUNDED, backend=backend)


@pytest.mark.parametrize("offsets", [[0, 64, 64, 300], [7, 9, 290, 291], [0, 0, 0, 0]])
def test_groups_that_are_empty_long_or_leave_rows_out(offsets):
    args = bf16(300, 16), bf16(3, 16, 24), torch.tensor(offsets, dtype=torch.int32)
    check(lambda *a: fw.grouped_matmul(*a), *args, oracle=grouped, error=ROUNDED)


@WAYS
@pytest.mark.parametrize(
    ("rows", "k", "n", "offsets"),
    [
        (1, 8, 8, [0, 1, 1]),
        (70, 1, 9, [2, 69]),
        (70, 9, 1, [-5, 30, 99]),
        (129, 33, 7, [0, 65, 129]),
    ],
)
def test_grouped_weights_with_sizes_of_one_or_odd_ones(rows, k, n, offsets, backend):
    args = bf16(rows, k), bf16(len(offsets) - 1, k, n), torch.tensor(offsets, dtype=torch.int32)

    def exactly(x, w, marks):
        return grouped(x, w, marks.clamp(0, rows))

    check(lambda *a: fw.grouped_matmul(*a), *args, oracle=exactly, error=ROUNDED, backend=backend)


@pytest.mark.parametrize(
    "body",
    [
        "y.copy_(x * y); return y.exp()",
        "y[1:3] += x[:2].square(); y[:, 0] = 1; return x * y",
        "z = x * y; z[::2].mul_(y[::2]); z.T[0].zero_(); return z",
        "x.mul_(x); y.index_add_(0, ids, x[:3])",
        "y.zero_()",
        "\n    with torch.no_grad():\n        z = x.exp()\n    return z * x, z",
    ],
)
@WAYS
def test_writes_in_place(body, backend):
    args = torch.randn(8, 4), torch.randn(8, 4), torch.tensor([5, 0, 5])
    check(function(body, "x, y, ids"), *args, backend=backend)


def test_scattered_rows():
    def exactly(cache, rows, slots):
        cache[1:][slots[slots >= 0]] = rows[slots >= 0].exp()

    def fn(cache, rows, slots):
        fw.scatter_rows(cache[1:], slots, rows.exp())

    check(fn, torch.randn(6, 4), torch.randn(3, 4), torch.tensor([4, -1, 0]), oracle=exactly)


@pytest.mark.parametrize("outputs", [[0], [1], [2], [0, 2]])
def test_an_output_without_a_cotangent_costs_nothing_and_makes_no_nan(outputs):
    def fn(x, y):
        return torch.cat([x * y, y]), (x * 0).sqrt() if 1 not in outputs else x.exp(), y[1:] + 1

    check(fn, torch.randn(3, 4), torch.randn(3, 4), outputs=outputs)


def straight_through(x, fmt):
    return x + (fw.quantize(x.detach().float().to(DEVICE), fmt).dequantize().cpu() - x).detach()


@pytest.mark.parametrize("fmt", [fw.FP8_1x128, fw.INT8_ROW, fw.MXFP4, fw.Format(torch.int4, 128)])
def test_quantising_passes_gradients_straight_through(fmt):
    def fn(x, w):
        q = fw.quantize(w, fmt)
        return x @ q.T, q[8:].dequantize().square(), fw.quantize(x, fmt) @ q[:8].T

    def exactly(x, w):
        q = straight_through(w, fmt)
        return x @ q.T, q[8:].square(), straight_through(x, fmt) @ q[:8].T

    check(fn, bf16(9, 128), bf16(24, 128), oracle=exactly, error=ROUNDED)


@WAYS
@pytest.mark.parametrize("kind", ["gptq", "mxfp4"])
def test_a_lora_on_frozen_4_bit_weights(kind, backend):
    w, values = asymmetric(48, 64)
    if kind == "mxfp4":
        w = fw.quantize(bf16(48, 64), fw.MXFP4)
        values = w.dequantize()

    def lora(x, a, b, w):
        return x @ w.T + narrow(x @ a.T) @ b.T

    def fn(x, a, b, data, bits, zero):
        scale = bits.view(w.scale.dtype)
        return lora(
            x,
            a,
            b,
            fw.Quantized(data, scale, w.format, zero_point=zero if kind == "gptq" else None),
        )

    bits = w.scale.view(torch.int16 if kind == "gptq" else torch.uint8)
    frozen = w.data.view(torch.uint8), bits, w.zero_point if kind == "gptq" else bits
    args = bf16(7, 64), bf16(8, 64), bf16(48, 8), *frozen
    oracle = lambda x, a, b, *_: lora(x, a, b, values.double())  # noqa: E731
    check(fn, *args, oracle=oracle, error=ROUNDED, backend=backend)


def test_scales_can_be_trained():
    data = torch.randint(-100, 100, (16, 32), dtype=torch.int8)
    check(
        lambda x, scale, data: x @ fw.Quantized(data, scale, fw.INT8_ROW).T,
        *(bf16(5, 32), torch.rand(16, 1), data),
        oracle=lambda x, scale, data: x @ (data * scale).T,
        error=ROUNDED,
    )


class RoundsCotangentsOfMatmuls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.matmul, torch.Tensor.__matmul__) and result.requires_grad:
            result.register_hook(lambda g: g if g is None else g.bfloat16().double())
        return result


@pytest.mark.usefixtures("as_programs")
@seeded(2 * SEEDS)
@given(PROBLEMS)
def test_random_graphs(problem):
    """Whole numbers are full of ties and kinks. Sums may cancel, so the oracle rounds too."""
    args = problem.calls[0].arguments()

    def exactly(*args):
        with RoundsCotangentsOfMatmuls():
            return [y * 1 for y in problem.compute(*args, torch)]

    check(lambda *a: [y * 1 for y in problem.traced(*a)], *args, oracle=exactly, error=ROUNDED)


@pytest.mark.parametrize("name", sampled(opinfo.listed(), 15))
def test_pytorchs_own_samples(name):
    if name not in opinfo.operators():
        pytest.skip("this version of PyTorch has no samples of it")
    opinfo.check_gradients(name)
