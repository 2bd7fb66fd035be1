"""The attention that the `torch.compile` backend takes. Here the CPU's kernel counts as a GPU's."""

import math

import pytest
import torch
import transformers
from support import bf16
from test_compile import DECODER, SIZES, assert_like_eager, compiled, fresh  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fusewright.driver.fused import Fused
from fusewright.integrations import inductor
from fusewright.integrations.inductor import attention, masks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    own = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    monkeypatch.setattr(attention, "KERNELS", [*attention.KERNELS, own])


def taken(report):
    return sum(count for what, count in report.taken.items() if "attention" in what)


def heads(*counts, tokens=40, width=64):
    return [bf16(2, tokens, count, width, device=DEVICE).transpose(1, 2) for count in counts]


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.2}])
@pytest.mark.parametrize("shared", [4, 2])
def test_without_a_mask_it_is_one_kernel(shared, options):
    def fn(q, k, v):
        return sdpa(q, k, v, enable_gqa=shared < 4, **options)

    fast, report = compiled(fn)
    args = heads(4, shared, shared)
    assert_like_eager(fast(*args), fn(*args))
    assert taken(report) == 1 and all(what.endswith("kernels: 1") for what in report.taken)


def added(seen, fill=-math.inf):
    return torch.where(seen, 0, fill).bfloat16()


def with_nan(i, j):
    return added(j <= i).masked_fill((i == 5) & (j == 20), math.nan)


LOWEST = torch.finfo(torch.bfloat16).min
STARTS = torch.tensor([0, 17], device=DEVICE)[:, None, None, None]
MASKS = {
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: (j <= i) & (i - j < 9),
    "padding": lambda i, j: j >= STARTS,
    "rows with no key": lambda i, j: added((j <= i) & (j >= STARTS)),
    "holes": lambda i, j: (j <= i) & ((i < 20) | (j % 3 == 0)),
    "lowest": lambda i, j: added((j <= i) & (j >= STARTS), LOWEST),
    "lowest of float16": lambda i, j: added(j <= i, -65504),
    "a fill that hides nothing": lambda i, j: added(j <= i, -2),
    "a bias": lambda i, j: added(j <= i) + ((j - i) / 8).bfloat16(),
    "a key far above the zeros": lambda i, j: added(j != 7 + 0 * i, 2**16),
    "expanded": lambda i, j: added(j <= i).expand(2, 4, -1, -1),
    "NaN": with_nan,
}


@pytest.mark.parametrize("tokens", [41, pytest.param(700, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_the_heads_share(name, tokens):
    positions = torch.arange(tokens, device=DEVICE)
    mask = MASKS[name](positions[:, None], positions)
    (fast, report), args = compiled(lambda *args: sdpa(*args)), heads(4, 4, 4, tokens=tokens)
    got = fast(*args, mask).double()
    want = sdpa(*(x.double() for x in args), mask.double() if mask.is_floating_point() else mask)
    assert got.isnan().equal(want.isnan())
    assert (got - want).nan_to_num().norm() < 2**-8 * want.nan_to_num().norm()
    assert taken(report) == 1 and all(what.endswith("kernels: 1") for what in report.taken)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("window", (22, 31, True)),
        ("lowest of float16", (0, 31, True)),
        ("holes", (0, 31, False)),
        ("a fill that hides nothing", (0, 41, False)),
        ("a key far above the zeros", (7, 8, False)),
    ],
)
def test_the_range_of_one_query(name, expected):
    mask = MASKS[name](torch.tensor([[30]]), torch.arange(41))
    found = masks._measured(mask if mask.is_floating_point() else added(mask))
    assert tuple(x.item() for x in found) == expected


@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_padded_prompts_of_any_length_measure_their_mask_once(codegen, monkeypatch, caplog):
    config = transformers.LlamaConfig(**{**SIZES, **DECODER, "num_hidden_layers": 3})
    model = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16).requires_grad_(False)
    measured, measure = [], masks._key_range
    monkeypatch.setattr(masks, "_key_range", lambda *args: measured.append(1) or measure(*args))
    fast, report = compiled(model, dynamic=True)
    if codegen:
        fast = torch.compile(model, backend=inductor.backend, dynamic=True)
    for batch, tokens in (3, 45), (5, 150):
        prompts = torch.randint(96, (batch, tokens), device=DEVICE)
        seen = (torch.arange(tokens) >= 6 * torch.arange(batch)[:, None]).to(DEVICE)
        got, want = (f(prompts, seen).logits[seen].double() for f in (fast, model))
        assert (got - want).norm() < 2**-7 * want.norm()
    assert not [record for record in caplog.records if record.name == "fusewright"]
    assert codegen or (taken(report), len(measured)) == (3, 1)


def test_a_decoding_step_reads_its_static_cache_in_place():
    """PyTorch would first repeat each head of the cache for the queries that share it."""
    config = transformers.LlamaConfig(**{**SIZES, **DECODER, "num_hidden_layers": 2})
    model = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16).requires_grad_(False)
    prompt, (fast, report) = torch.randint(96, (2, 10), device=DEVICE), compiled(model)

    def step(forward):
        cache = transformers.StaticCache(config, max_cache_len=32)
        model(prompt[:, :-1], past_key_values=cache, use_cache=True)
        return forward(prompt[:, -1:], past_key_values=cache, use_cache=True).logits

    got, want = step(fast).double(), step(model).double()
    assert (got - want).norm() < 2**-7 * want.norm() and taken(report) == 2
    assert all(what.endswith("kernels: 1") for what in report.taken if "attention" in what)


@pytest.mark.parametrize(
    ("fn", "width", "reason"),
    [
        (lambda q: sdpa(q, q, q, q[..., :40].contiguous()), 64, "a bias for each head"),
        (lambda q: sdpa(q[:, :, :7], q, q, is_causal=True), 64, "not square"),
        (lambda q: sdpa(q.float(), q.float(), q.float()), 64, "not in 16 bits"),
        (lambda q: sdpa(q, q, q), 320, "would store its scores"),
    ],
)
def test_what_stays_with_pytorch(fn, width, reason):
    (q,), (fast, report) = heads(2, width=width), compiled(fn)
    assert fast(q).equal(fn(q)) and not taken(report) and reason in str(report)


def test_attention_stays_with_pytorch_where_ours_would_be_tritons(monkeypatch):
    lower = Fused.lower
    monkeypatch.setattr(Fused, "lower", lambda *args, target: lower(*args, target="sm80"))
    (q,), (fast, report) = heads(2), compiled(lambda q: sdpa(q, q, q))
    assert fast(q).equal(sdpa(q, q, q)) and "only known to be faster" in str(report)


def test_a_mask_that_repeats_along_the_keys_is_made_dense_for_pytorchs_kernels():
    strides = []

    def attend(q, k, v, attn_mask):
        strides.append(attn_mask.stride(-1))
        return sdpa(q, k, v, attn_mask)

    def backend(graph, inputs):
        attention.spread_masks_over_keys(graph)
        (call,) = graph.graph.find_nodes(op="call_function", target=sdpa)
        call.target = attend
        return torch.fx.Interpreter(graph).run

    def fn(q):
        return sdpa(q, q, q, attn_mask=(q[:, :1, :, :1] > -9).expand(-1, -1, -1, 40))

    (q,) = heads(2)
    assert_like_eager(torch.compile(fn, backend=backend)(q), sdpa(q, q, q))
    assert strides == [1]


def test_training_stays_with_pytorch():
    (q,), (fast, report) = heads(2), compiled(lambda q: sdpa(q, q, q))
    fast(q.requires_grad_()).sum().backward()
    assert not taken(report) and "part of training" in str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_each_of_pytorchs_kernels_prepares_the_mask_in_its_own_way(kernel):
    def fn(q, k, v, mask):
        with sdpa_kernel(kernel):
            return sdpa(sdpa(q, k, v, mask), k, v, mask)

    positions = torch.arange(333, device=DEVICE)
    args = *heads(4, 4, 4, tokens=333), MASKS["holes"](positions[:, None], positions)
    (fast, report), want = compiled(fn), fn(*args).double()
    for run in fast, torch.compile(fn, backend=inductor.backend):
        assert (run(*args).double() - want).norm() < 2**-7 * want.norm()
    assert taken(report) == 2
