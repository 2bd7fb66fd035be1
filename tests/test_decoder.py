"""The example of a whole decoder, against `transformers` in float32."""

import importlib
import itertools
from dataclasses import replace

import pytest
import torch
from support import DOWNLOADS, real_model
from torch.utils._pytree import tree_leaves

import fusewright as fw
from fusewright.driver.fused import Fused

MODELS = pytest.mark.parametrize(
    ("kind", "form"), [*itertools.product(["llama", "qwen3_moe"], ["bf16", "fp8", "int4"])]
)


@pytest.fixture
def example():
    return importlib.import_module("examples.decoder")


def tiny(kind):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 300, "head_dim": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    # A rounding can swap the last expert chosen for the next. Both of these have little weight.
    experts = {"num_experts": 8, "num_experts_per_tok": 6, "moe_intermediate_size": 128}
    more = {**experts, "norm_topk_prob": True} if kind == "qwen3_moe" else {}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.08, **sizes, **counts, **more
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def regrets(example, model, form, prompt=61, count=6):
    """How far each generated token's logit is below the best, in units of the logits' spread."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    decoder = example.Decoder(model, form, batch=2, longest=128, device=device)
    tokens = decoder.generate(torch.randint(300, (2, prompt)).to(device), count).cpu()
    for name, w in model.float().named_parameters():
        if "proj" in name and example.FORMATS[form]:
            w.copy_(fw.quantize(w, example.FORMATS[form]).dequantize())
    logits = model(tokens).logits[:, prompt - 1 : -1]
    chosen = logits.gather(2, tokens[:, prompt:, None])[..., 0]
    return (logits.amax(-1) - chosen) / logits.std()


def check(regret, form):
    """A token drawn at random has about 3. FP8 activations move a logit by a tenth or more."""
    assert regret.mean() < (0.1 if form == "fp8" else 0.01)


@MODELS
def test_its_tokens_are_the_originals_best(example, kind, form):
    check(regrets(example, tiny(kind), form), form)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("as_programs")
@MODELS
def test_as_hoppers_programs(example, kind, form):
    check(regrets(example, tiny(kind), form), form)


@pytest.mark.exhaustive
@MODELS
def test_in_triton(example, kind, form, monkeypatch):
    for name in "embed", "project", "attend", "feed_forward", "sample":
        fused = getattr(example, name)
        monkeypatch.setattr(
            example, name, Fused(fused._fn, replace(fused._options, backend="triton"))
        )
    check(regrets(example, tiny(kind), form), form)


def test_a_llama_layer_is_six_kernels(example):
    decoder, x = example.Decoder(tiny("llama")), torch.zeros(1, 5, 256).bfloat16()
    (before, cache, after), state = decoder.layers[0], (decoder.pages, decoder.lengths)
    lowered = [
        example.project.lower(x, *before, decoder.rotations, *cache, *state, 1e-6),
        example.attend.lower(x.view(1, 5, 4, 64), *cache, *state),
        example.feed_forward.lower(x, x, *after, 1e-6),
    ]
    assert [len(each.kernels) for each in lowered] == [2, 1, 3]


def test_it_counts_the_weights_that_a_step_reads(example):
    model = tiny("qwen3_moe")
    matrices = {n: w.nbytes for n, w in model.named_parameters() if "proj" in n or "head" in n}
    read = sum(length * (6 / 8 if "experts" in name else 1) for name, length in matrices.items())
    assert example.Decoder(model).weight_bytes() == read


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_its_tensors_go_to_the_device_and_the_models_stay(example, kind):
    decoder = example.Decoder(model := tiny(kind), device="meta")
    held = [x for x in tree_leaves(vars(decoder)) if isinstance(x, torch.Tensor)]
    assert {x.device.type for x in held} == {"meta"}
    assert {x.device.type for x in model.state_dict().values()} == {"cpu"}


@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_head_is_copied_once(example, tied):
    model = tiny("llama")
    table = model.model.embed_tokens.weight
    model.lm_head.weight = table if tied else torch.nn.Parameter(table.clone())
    decoder = example.Decoder(model, device="meta")
    assert (decoder.last[1] is decoder.table) == tied


def test_a_model_that_it_would_get_wrong_is_refused(example):
    model = tiny("qwen3_moe")
    model.config.norm_topk_prob = False
    with pytest.raises(ValueError, match="leaves out routing weights"):
        example.Decoder(model)


def test_samples_follow_the_softmax(example):
    chances, count = torch.tensor([0.5, 0.25, 0.125, 0.125]), 8000
    head = chances.log()[:, None].expand(4, 8).bfloat16() / 4
    x, gain = torch.ones(count, 1, 8).bfloat16(), torch.ones(8).bfloat16()
    seeds, lengths = torch.arange(count), torch.zeros(count, dtype=torch.int64)
    first, second = (
        example.sample(x, gain, head, torch.full([count], 2.0), seeds, lengths, 0.0)[:, 0]
        for _ in range(2)
    )
    pairs = (first * 4 + second).bincount().view(4, 4) / count
    assert (pairs - chances.outer(chances)).abs().max() < 0.02 and (lengths == 2).all()


@DOWNLOADS
def test_the_same_greedy_tokens_on_a_real_checkpoint(example):
    model, _, prompt = real_model("Write three sentences about the Moon.")
    ours = example.Decoder(model).generate(prompt["input_ids"], 32)
    assert ours.equal(model.float().generate(**prompt, max_new_tokens=32))
