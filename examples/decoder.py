"""A Llama or Qwen3-MoE decoder whose steps are all Fusewright's kernels, from embedding to token.

It has a paged cache, and keeps its lengths on the device, so a step never waits for the host.
Run it as `python examples/decoder.py [checkpoint] [bf16|fp8|int4]`.
"""

import sys

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw

PAGE = 64
FORMATS = {"bf16": None, "fp8": fw.FP8_128x128, "int4": fw.Format(torch.int4, 64)}
BF16 = torch.bfloat16


def quantized(w, format):
    """With scales in bfloat16, int4 is decoded two weights at a time."""
    w = fw.quantize(w, format)
    return fw.Quantized(w.data, w.scale.to(BF16), format) if format.element == torch.int4 else w


def rounded(x, w):
    """Activations for the weights `w`: FP8 for FP8, and otherwise bfloat16."""
    if isinstance(w, fw.Quantized) and w.format == fw.FP8_128x128:
        return fw.quantize(x, fw.FP8_1x128, layout="column")
    return x.to(BF16)


def linear(x, w):
    return rounded(x, w) @ w.T


def positions(lengths, count):
    return lengths[:, None] + fw.arange(count)


@fw.fuse
def embed(tokens, table):
    return table[tokens]


@fw.fuse(reassociate=True, dynamic={"x": [1]})
def project(x, gain, qkv, head_gains, rotations, keys, values, pages, lengths, eps):
    """Return the queries of the new tokens, and append their keys and values to the cache."""
    shared, width = map(int, keys.shape[-2:])
    y = linear(fw.rms_norm(x, gain, eps), qkv).unflatten(-1, (-1, width))
    q, k, v = y.split([y.shape[-2] - 2 * shared, shared, shared], dim=-2)
    if head_gains:
        q, k = (fw.rms_norm(t, own, eps) for t, own in zip((q, k), head_gains, strict=True))
    at = positions(lengths, x.shape[1])
    cos, sin = (table[at][:, :, None] for table in rotations)
    q, k = (fw.rope(t, cos, sin) for t in (q, k))
    slots = pages.gather(1, at // PAGE), at % PAGE
    fw.scatter_rows(keys, slots, k)
    fw.scatter_rows(values, slots, v)
    return q.to(BF16)


@fw.fuse(dynamic={"q": [1]})
def attend(q, keys, values, pages, lengths):
    k, v = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    seen = fw.arange(k.shape[2]) <= positions(lengths, q.shape[1])[:, None, :, None]
    y = scaled_dot_product_attention(q.transpose(1, 2), k, v, seen, enable_gqa=True)
    return y.transpose(1, 2).flatten(2).to(BF16)


def experts(x, gate_up, down, router, k):
    best, ids = linear(x, router).topk(k)
    order, place, offsets = fw.sort_by_group(ids, router.shape[0])
    gate, up = fw.grouped_matmul(rounded(x[order // k], gate_up), gate_up.mT, offsets).chunk(2, -1)
    y = fw.grouped_matmul(rounded(fw.silu(gate) * up, down), down.mT, offsets).to(BF16)
    return (y[place] * fw.softmax(best)[..., None]).sum(1)


@fw.fuse(reassociate=True, dynamic={"x": [1]})
def feed_forward(attended, x, out, gain, gate_up, down, routing, eps):
    h = (linear(attended, out) + x).to(BF16)
    normed = fw.rms_norm(h, gain, eps)
    if routing:
        y = experts(normed.to(BF16).flatten(0, 1), gate_up, down, *routing).view_as(h)
    else:
        gate, up = linear(normed, gate_up).chunk(2, dim=-1)
        y = linear(fw.silu(gate) * up, down)
    return (y + h).to(BF16)


def gumbel(seed, counter):
    """Noise from a hash of two integers, so that a graph needs no generator."""
    bits = seed
    for step in 0, counter, 0, 0:
        bits = (bits ^ bits >> 16 ^ step) % 2**32 * 0x45D9F3B % 2**32
    return -fw.log(-fw.log(((bits >> 9) + 0.5) / 2**23))


@fw.fuse(dynamic={"x": [1]})
def sample(x, gain, head, temperature, seeds, lengths, eps):
    """Draw each sequence's next token, and count the tokens that are now in the cache."""
    lengths += x.shape[1]
    noise = gumbel((seeds * 65599 + lengths)[:, None], fw.arange(head.shape[0]))
    logits = linear(fw.rms_norm(x[:, -1], gain, eps), head)
    return (logits + temperature[:, None] * noise).argmax(-1, keepdim=True)


class Decoder:
    """Copies the weights of a bfloat16 model from `transformers` to `device`, or to its own.

    Leave a large model on the CPU, so that the GPU holds its weights only once.
    """

    def __init__(self, model, form="bf16", batch=1, longest=1024, device=None):
        config, body, device = model.config, model.model, device or model.device
        if config.model_type not in ("llama", "qwen3_moe") or config.hidden_act != "silu":
            raise ValueError("This example takes Llama and Qwen3-MoE models with SiLU.")
        left_out = {
            "biases": any(name.endswith("bias") for name, _ in model.named_parameters()),
            "a sliding window": getattr(config, "sliding_window", None),
            "routing weights that do not add up to 1": not getattr(config, "norm_topk_prob", True),
            "this kind of RoPE": body.rotary_emb.rope_type not in ("default", "linear", "llama3"),
        }
        if feature := next(filter(left_out.get, left_out), None):
            raise ValueError(f"This example leaves out {feature}.")

        def moved(part):
            return getattr(part, "weight", part).to(device)

        def joined(*parts):
            w = torch.cat([moved(part) for part in parts], dim=-2)
            return quantized(w, FORMATS[form]) if FORMATS[form] else w

        def weights(layer):
            own, mlp = layer.self_attn, layer.mlp
            qkv = joined(own.q_proj, own.k_proj, own.v_proj)
            head_gains = hasattr(own, "q_norm") and (moved(own.q_norm), moved(own.k_norm))
            if hasattr(mlp, "experts"):
                routing = moved(mlp.gate), config.num_experts_per_tok
                rest = joined(mlp.experts.gate_up_proj), joined(mlp.experts.down_proj), routing
            else:
                rest = joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj), None
            shape = self.pages.numel(), PAGE, config.num_key_value_heads, own.head_dim
            cache = torch.zeros(2, *shape, dtype=BF16, device=device).unbind()
            after = joined(own.o_proj), moved(layer.post_attention_layernorm), *rest
            return (moved(layer.input_layernorm), qkv, head_gains), cache, after

        model.requires_grad_(False)
        self.pages = torch.randperm(batch * -(-longest // PAGE), device=device).view(batch, -1)
        self.lengths, self.seeds = (torch.zeros_like(self.pages[:, 0]) for _ in range(2))
        self.temperature = torch.zeros(batch, device=device)
        self.layers = [weights(layer) for layer in body.layers]
        angles = torch.arange(longest, device=device)[:, None] * moved(body.rotary_emb.inv_freq)
        self.table, self.rotations = moved(body.embed_tokens), (angles.cos(), angles.sin())
        tied = model.lm_head.weight is body.embed_tokens.weight
        head = self.table if tied else moved(model.lm_head)
        self.last, self.eps = (moved(body.norm), head), config.rms_norm_eps

    def step(self, tokens):
        """The next token of each sequence, after these (sequences, count) tokens."""
        x, state = embed(tokens, self.table), (self.pages, self.lengths)
        for before, cache, after in self.layers:
            q = project(x, *before, self.rotations, *cache, *state, self.eps)
            x = feed_forward(attend(q, *cache, *state), x, *after, self.eps)
        return sample(x, *self.last, self.temperature, self.seeds, self.lengths, self.eps)

    def stepper(self, latest):
        """A function that replaces `latest` by the next tokens. On a GPU it replays a graph."""
        if not latest.is_cuda:
            return lambda: latest.copy_(self.step(latest))
        self.step(latest)  # This builds the kernels, and the next step rewrites what it wrote.
        self.lengths -= 1
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            latest.copy_(self.step(latest))
        return graph.replay

    def weight_bytes(self):
        """What a step of one sequence reads. Of a mixture, that is the chosen experts."""

        def length(w):
            return w.data.nbytes + w.scale.nbytes if isinstance(w, fw.Quantized) else w.nbytes

        total = self.last[1].nbytes
        for (_, qkv, _), _, (out, _, *mlp, routing) in self.layers:
            share = routing[1] / len(routing[0]) if routing else 1
            total += length(qkv) + length(out) + share * sum(map(length, mlp))
        return total

    def generate(self, prompts, count):
        if prompts.shape[1] + count > len(self.rotations[0]):
            raise ValueError("The cache is too short for this many tokens. Raise `longest`.")
        self.lengths.zero_()
        latest = self.step(prompts)
        tokens, advance = [prompts, latest.clone()], self.stepper(latest)
        for _ in range(count - 1):
            advance()
            tokens.append(latest.clone())
        return torch.cat(tokens, dim=1)


def seconds(function, repeats=100):
    """On the GPU, for each call."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def speed(decoder):
    """Of one sequence, in the steps after those that it has taken."""
    step = seconds(decoder.stepper(torch.zeros_like(decoder.pages[:, :1])))
    source, target = torch.empty(2, 1 << 28, device="cuda").normal_()
    copied = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    share = decoder.weight_bytes() / step / copied
    return f"{1 / step:.0f} tokens a second, with weights at {share:.0%} of a copy's bandwidth"


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=BF16)
    decoder = Decoder(model, *sys.argv[2:], device=device)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(tokenizer.decode(decoder.generate(prompt["input_ids"].to(device), 24)[0]))
    if device == "cuda":
        print(speed(decoder))
