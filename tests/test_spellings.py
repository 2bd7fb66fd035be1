"""PyTorch's own spellings inside `fw.fuse`, and containers as arguments."""

import collections
import pickle

import opinfo
import pytest
import torch
from eager import assert_like_eager, function, whole
from support import bf16, like_pytorch
from torch.nn import functional

import fusewright as fw
from fusewright.driver.simulated import Simulated

LISTED = opinfo.listed()


def test_a_few_samples_of_some_listed_operators():
    names = [name for name, heading in LISTED.items() if heading == "Every sample"]
    assert len(names) > 250
    for name in names[::10]:
        taken = [opinfo.outcomes(name, dtype, most=2) for dtype in opinfo.TYPES[1:3]]
        assert any(map(any, taken)) or any(opinfo.outcomes(name, torch.float32, most=2)), name


@pytest.mark.exhaustive
def test_every_sample_is_right_or_refused_and_the_manual_says_which():
    found = {name: opinfo.support(name) for name in opinfo.operators()}
    assert {name: heading for name, heading in found.items() if heading} == LISTED


@pytest.mark.parametrize(
    "body",
    [
        "F.softplus(x) + F.normalize(x, dim=-1) + x.std(0) + F.mse_loss(x, x.flip(0))",
        "F.pad(torch.tril(x).roll(1, 0), (1, -2, 1, 0)).repeat(2, 1)",
        "x * torch.arange(x.shape[0], device=x.device)[:, None] + x.new_tensor([1, 2] * 4)",
        "torch.ones(x.shape[0], 8, device=x.device) + torch.reshape(x, (x.shape[0], -1))",
        "F.cross_entropy(x, x.argmin(-1), label_smoothing=0.1)",
        "F.layer_norm(x, x.shape[-1:], eps=s) + F.leaky_relu(x, s) + torch.add(x, x, alpha=s)",
    ],
)
def test_one_trace_serves_every_row_count_and_float(body):
    fn = function(f"F = torch.nn.functional; return {body}", "x, s")
    like_pytorch(fn, torch.randn(5, 8), 0.25)
    fused = fw.fuse(fn)
    for rows, s in [(5, 0.25), (7, 0.5), (12, 2.0)]:
        x = torch.randn(rows, 8)
        torch.testing.assert_close(fused(x, s), fn(x, s))
    assert len(fused._traces) == 1


@pytest.mark.parametrize(
    "body",
    [
        "x.t().narrow(0, 1, 2).add_(1).relu_(); return x * 1",
        "torch.mul(x[0], 2, out=x[1]); return x.masked_fill_(x > 1, 7) * 1",
        "x.repeat(1, 1).zero_(); torch.roll(x, 0, 0).zero_(); return x * 1",
        "x.to(x.device).fill_(3); x.to(x.dtype, copy=True).zero_(); return x * 1",
        "z = torch.zeros_like(x); row = z[0]; z += x; return row",
        "x.t().ravel().zero_(); x.ravel()[0] = 9; return x * 1",
    ],
)
@pytest.mark.filterwarnings("ignore:As in PyTorch, this makes a copy")
def test_views_and_writes_are_pytorchs(body):
    assert_like_eager(function(body), [lambda: (whole(3, 4),)])


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("torch.nn.functional.silu(x)", torch.float32),
        ("torch.nn.functional.hardswish(x)", torch.float32),
        ("(x * 3).type_as(x)", torch.bfloat16),
        ("(x * 3).half()", torch.float16),
        ("x.softmax(-1, dtype=torch.bfloat16)", torch.bfloat16),
        ("torch.full_like(x, 0.1)", torch.bfloat16),
    ],
)
def test_only_what_names_a_type_rounds(body, dtype):
    fn, x = function(f"return {body}"), bf16(4, 8)
    exact = fn(x.double()).to(dtype)
    torch.testing.assert_close(fw.fuse(fn)(x), exact)


def test_views_of_a_transposed_copy_that_pytorch_would_refuse():
    x = whole(2, 3, 4)
    assert fw.fuse(lambda x: x.mT.clone().view(2, 12).view(24))(x).equal(x.mT.flatten())


def test_a_widened_matmul_is_the_same_kernel():
    args = bf16(4, 64), bf16(32, 64)
    plain, widened = (
        fw.fuse(fn).lower(*args).kernels
        for fn in (lambda x, w: x @ w.T, lambda x, w: functional.linear(x.float(), w.float()))
    )
    assert widened == plain


def test_llamas_modules_unchanged():
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(hidden_size=64, intermediate_size=128)
    model = torch.nn.Sequential(llama.LlamaRMSNorm(64), llama.LlamaMLP(config)).bfloat16()

    def fn(x, weights):
        return llama.rotate_half(torch.func.functional_call(model, weights, x))

    args = bf16(2, 5, 64), model.state_dict()
    fused = fw.fuse(fn)
    exact = fn(args[0].double(), {name: w.double() for name, w in args[1].items()})
    torch.testing.assert_close(fused(*args).double(), exact, rtol=0, atol=2**-7 * exact.abs().max())
    assert len(fused.lower(*args).kernels) <= 4


Pair = collections.namedtuple("Pair", "scale out")


def nested(xs, named):
    named["pair"].out.copy_(xs[0] * named["pair"].scale)
    return sum(xs) + named["q"].dequantize() * named["count"], list(named)


def test_containers_of_tensors_are_arguments():
    fused, q = fw.fuse(nested), fw.quantize(whole(2, 4), fw.INT8_ROW)
    for length, scale, order in [(2, 2.0, 1), (2, 3.0, 1), (3, 3.0, 1), (3, 3.0, -1)]:
        xs = [whole(2, 4) + i for i in range(length)]
        named = dict([("pair", Pair(scale, torch.zeros(2, 4))), ("q", q), ("count", 2)][::order])
        for op in (fused, Simulated(fused.lower(xs, named))):
            total, keys = op(xs, named)
            torch.testing.assert_close(total, sum(xs) + q.data * q.scale * 2)
            assert keys == list(named) and named["pair"].out.equal(xs[0] * scale)
            named["pair"].out.zero_()
    assert len(fused._traces) == 3


def test_containers_and_library_functions_under_torch_compile():
    fused = fw.fuse(lambda xs, named: xs[0] * xs[1] + named["b"])
    step = torch.compile(
        lambda x: fw.relu(fused([x, x + 1], {"b": x})), backend="aot_eager", fullgraph=True
    )
    x = whole(3, 4)
    assert step(x).equal((x * (x + 1) + x).relu())


def test_library_functions_take_plain_tensors():
    x, gain = torch.randn(3, 8), torch.randn(8)
    torch.testing.assert_close(fw.rms_norm(x, [8], gain), functional.rms_norm(x, [8], gain, 1e-6))
    torch.testing.assert_close(fw.softmax(x, 0), x.softmax(0))
    assert fw.cat([x, x], dim=1).equal(torch.cat([x, x], 1))
    assert pickle.loads(pickle.dumps(fw.silu)) is fw.silu
