"""The example of a Llama layer."""

import importlib

import pytest
from support import DOWNLOADS, bf16, real_model

import fusewright as fw


@pytest.fixture
def llama():
    """It imports transformers, which takes seconds that only one worker need spend."""
    return importlib.import_module("examples.llama")


def test_a_layer_agrees_with_the_original(llama):
    errors = {name: error for name, error, _ in llama.compare(512, 1024, 8, 33, "cpu")}
    assert errors["Fusewright, BF16"] <= errors["transformers"]
    # E4M3 has four bits fewer than bfloat16, and here the weights are rounded too.
    assert errors["Fusewright, FP8"] < 2 * 2**4 * errors["transformers"]


@pytest.mark.parametrize(("fp8", "kernels"), [(False, 4), (True, 5)])
def test_the_kernels_after_attention(llama, fp8, kernels):
    out, gate_up, down = (
        fw.quantize(w, fw.FP8_128x128) if fp8 else w
        for w in (bf16(256, 256), bf16(1024, 256), bf16(256, 512))
    )
    x = bf16(2, 5, 256)
    lowered = llama.after_attention.lower(x, x, out, bf16(256), gate_up, down, 1e-5)
    assert len(lowered.kernels) == kernels


@DOWNLOADS
def test_the_same_greedy_tokens_on_a_real_checkpoint(llama):
    model, tokenizer, prompt = real_model("What is the capital of France?")
    original = model.generate(**prompt, max_new_tokens=24)
    llama.fuse_model(model.model)
    assert model.generate(**prompt, max_new_tokens=24).equal(original)
    assert "Paris" in tokenizer.decode(original[0])
