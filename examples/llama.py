"""A Llama decoder layer from `transformers`, with all but its attention run by Fusewright.

As a program, it checks one layer in BF16 and FP8, and on a GPU times it beside torch.compile.
"""

import functools

import torch
from torch.utils.benchmark import Timer
from transformers import LlamaConfig, LlamaModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fusewright as fw


def linear(x, w):
    """Activations are rounded as the weights are: to bfloat16, or to FP8 in blocks."""
    if isinstance(w, fw.Quantized):
        return fw.quantize(x, fw.FP8_1x128, layout="column") @ w.T
    return x.to(w.dtype) @ w.T


@fw.fuse
def before_attention(x, gain, qkv, cos, sin, heads, kv_heads, eps):
    y = linear(fw.rms_norm(x, gain, eps), qkv).unflatten(-1, (heads + 2 * kv_heads, -1))
    q, k, v = y.split([heads, kv_heads, kv_heads], dim=-2)
    q, k = (fw.rope(t, cos[..., None, :], sin[..., None, :]) for t in (q, k))
    return q.to(x.dtype), k.to(x.dtype), v.to(x.dtype)


@fw.fuse
def after_attention(attended, x, out, gain, gate_up, down, eps):
    h = (linear(attended, out) + x).to(x.dtype)
    gate, up = linear(fw.rms_norm(h, gain, eps), gate_up).chunk(2, dim=-1)
    return (linear(fw.silu(gate) * up, down) + h).to(x.dtype)


class FusedLayer(torch.nn.Module):
    """Stands in for a bfloat16 `LlamaDecoderLayer` without biases, on the device that it is on."""

    def __init__(self, layer, fp8=False):
        super().__init__()
        attention, mlp, self.layer = layer.self_attn, layer.mlp, layer
        if attention.config.attention_bias or attention.config.mlp_bias:
            raise ValueError("This example leaves out biases. Add them in `linear`.")

        def joined(*projections):
            w = torch.cat([projection.weight.detach() for projection in projections])
            return fw.quantize(w, fw.FP8_128x128) if fp8 else w

        self.qkv = joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out, self.down = joined(attention.o_proj), joined(mlp.down_proj)
        self.gate_up = joined(mlp.gate_proj, mlp.up_proj)

    def forward(self, x, position_embeddings, attention_mask=None, cache=None, **more):
        layer, attention = self.layer, self.layer.self_attn
        config, half = attention.config, attention.head_dim // 2
        counts, eps = (config.num_attention_heads, config.num_key_value_heads), config.rms_norm_eps
        cos, sin = (table[..., :half] for table in position_embeddings)
        gain = layer.input_layernorm.weight
        projected = before_attention(x, gain, self.qkv, cos, sin, *counts, eps)

        q, k, v = (t.transpose(1, 2) for t in projected)
        # Older releases of `transformers` have the second name.
        if (cache := more.get("past_key_values", cache)) is not None:
            k, v = cache.update(k, v, attention.layer_idx)
        attended, _ = sdpa_attention_forward(
            attention, q, k, v, attention_mask, scaling=attention.scaling
        )
        gain = layer.post_attention_layernorm.weight
        return after_attention(attended.flatten(2), x, self.out, gain, self.gate_up, self.down, eps)


def fuse_model(model, fp8=False):
    """Replace the layers of a `LlamaModel`."""
    model.layers = torch.nn.ModuleList(FusedLayer(layer, fp8) for layer in model.layers)


@torch.no_grad()
def compare(hidden, ffn, heads, tokens, device):
    """For each contender, its error against the original in float32, and a function to time."""
    config = LlamaConfig(
        vocab_size=8,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        num_hidden_layers=1,
    )
    with torch.device(device):
        model, x = LlamaModel(config).bfloat16(), torch.randn(1, tokens, hidden).bfloat16() / 32
        tables = model.rotary_emb(x, torch.arange(tokens)[None])
    (layer,) = model.layers
    exact = layer.float()(x.float(), position_embeddings=[table.float() for table in tables])
    contenders = {
        "transformers": layer.bfloat16(),
        "Fusewright, BF16": FusedLayer(layer),
        "Fusewright, FP8": FusedLayer(layer, fp8=True),
    }
    if device == "cuda":
        contenders["torch.compile"] = torch.compile(layer)
    for name, contender in contenders.items():
        run = functools.partial(contender, x, position_embeddings=tables)
        yield name, float((run() - exact).norm() / exact.norm()), run


@torch.no_grad()
def microseconds(runs):
    """Medians of turns, since the clock of a busy GPU drifts."""
    timers = [Timer("run()", globals={"run": run}) for run in runs]
    return torch.tensor([[t.timeit(10).mean * 1e6 for t in timers] for _ in range(15)]).median(0)[0]


if __name__ == "__main__":
    gpu = torch.cuda.is_available()
    sizes = (4096, 14336, 32, 4096, "cuda") if gpu else (512, 1024, 8, 64, "cpu")
    print("On", torch.cuda.get_device_name() if gpu else "the CPU reference, which is not timed")
    names, errors, runs = zip(*compare(*sizes), strict=True)
    times = microseconds(runs) if gpu else [None] * len(runs)
    for name, error, time in zip(names, errors, times, strict=True):
        print(f"{name:18} error {error:.1e}" + (f", {time:.0f} µs" if gpu else ""))
