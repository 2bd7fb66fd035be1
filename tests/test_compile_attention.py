"""The attention that the `torch.compile` backend takes. Here the CPU's kernel counts as a GPU's."""

import pytest
import torch
import transformers
from support import bf16
from test_compile import DECODER, SIZES, assert_like_eager, compiled, fresh  # noqa: F401
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fusewright.integrations.inductor import attention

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
        (lambda q: sdpa(q, q, q, q[..., :40].contiguous()), 64, "a mask in memory"),
        (lambda q: sdpa(q[:, :, :7], q, q, is_causal=True), 64, "not square"),
        (lambda q: sdpa(q.float(), q.float(), q.float()), 64, "not in 16 bits"),
        (lambda q: sdpa(q, q, q), 320, "would store its scores"),
    ],
)
def test_what_stays_with_pytorch(fn, width, reason):
    (q,), (fast, report) = heads(2, width=width), compiled(fn)
    assert fast(q).equal(fn(q)) and not taken(report) and reason in str(report)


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
