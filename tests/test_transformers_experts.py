"""The fused layer of experts inside `transformers`, against that library's own in float64."""

import copy

import pytest
import torch
from support import bf16
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.integrations.moe import use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import fusewright as fw
from fusewright.integrations import transformers as integration

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS = 6


def qwen(activation="silu", kind=Qwen3MoeExperts):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": EXPERTS}
    return kind(Qwen3MoeConfig(**sizes, hidden_act=activation))


def gpt_oss():
    return GptOssExperts(GptOssConfig(hidden_size=64, intermediate_size=40, num_local_experts=6))


@use_experts_implementation(has_gate=False)
class Ungated(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = EXPERTS, Qwen3MoeExperts(config).act_fn
        self.up_proj = torch.nn.Parameter(torch.empty(EXPERTS, 32, 64))
        self.down_proj = torch.nn.Parameter(torch.empty(EXPERTS, 64, 32))


def with_implementation(module, name, dtype):
    integration.register()
    module = copy.deepcopy(module).to(DEVICE, dtype)
    module.config._experts_implementation = name
    return module


MODULES = {
    "silu": qwen,
    "gelu": lambda: qwen("gelu"),
    "gelu-tanh": lambda: qwen("gelu_pytorch_tanh"),
    "ungated": lambda: qwen("relu2", Ungated),
    "gpt-oss": gpt_oss,
}


@pytest.mark.parametrize("name", MODULES)
def test_it_computes_what_the_library_does(name):
    module = MODULES[name]()
    for parameter in module.parameters():
        parameter.data = bf16(*parameter.shape) / 2
    ours = with_implementation(module, "fusewright", torch.bfloat16)
    theirs = with_implementation(module, "batched_mm", torch.float64)
    for tokens in (9, 1):
        x, routing = bf16(tokens, 64, device=DEVICE), bf16(tokens, 3, device=DEVICE)
        # The id after the last is that of an expert on another device, and adds nothing.
        ids = torch.rand(tokens, EXPERTS + 1, device=DEVICE).topk(3).indices
        exact = theirs(x.double(), ids % EXPERTS, routing.double() * (ids < EXPERTS))
        result = ours(x, ids, routing)
        assert result.dtype == x.dtype and (result - exact).norm() < 2**-7 * exact.norm()


def test_it_takes_five_kernels_with_biases():
    ids, weights = torch.zeros(9, 4, dtype=torch.int64), (bf16(8, 64, 128), bf16(8, 64, 64))
    arguments = bf16(9, 64), ids, bf16(9, 4), *weights, bf16(8, 128), bf16(8, 64)
    assert len(integration._experts.lower(*arguments, "clamped", "", 1.7, 7.0).kernels) == 5


class OwnGate(Qwen3MoeExperts):
    def _apply_gate(self, gate_up):
        return gate_up[:, :32]


@pytest.mark.parametrize("make", [lambda: qwen("mish"), lambda: qwen(kind=OwnGate)])
def test_an_unknown_gate_is_an_error(make):
    module, x = (
        with_implementation(make(), "fusewright", torch.bfloat16),
        bf16(2, 64, device=DEVICE),
    )
    with pytest.raises(fw.FusewrightError, match="does not know"):
        module(x, torch.zeros(2, 1, dtype=torch.int64, device=DEVICE), x[:, :1])
