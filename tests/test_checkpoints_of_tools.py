"""Checkpoints that the quantising tools' own packages write, against those packages' decoding.

The packages are too large for CI. A test is skipped unless its package can be imported:
compressed-tensors, nvidia-modelopt, auto-gptq, autoawq or gptqmodel.
"""

import importlib.machinery
import importlib.util
import json
import sys

import pytest
import torch
from safetensors.torch import save_file

import fusewright as fw
from fusewright.integrations.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
LAYER = "model.layers.0.mlp.down_proj"


def values(layer):
    weight = layer.weight.dequantize()
    return weight if layer.input_order is None else weight[:, layer.input_order.argsort()]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 384, "vocab_size": 32}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **layers, architectures=["LlamaForCausalLM"]))


@pytest.fixture
def module_of(monkeypatch):
    """Imports a module without its package's `__init__`, which needs an older transformers."""

    def load(name):
        package = name.partition(".")[0]
        if (spec := importlib.machinery.PathFinder.find_spec(package)) is None:
            pytest.skip(f"needs {package}")
        monkeypatch.setitem(sys.modules, package, importlib.util.module_from_spec(spec))
        return importlib.import_module(name)

    return load


def save(folder, module, config, file="config.json"):
    tensors = {f"{LAYER}.{name}": t.contiguous() for name, t in module.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / file).write_text(json.dumps(config))
    return Checkpoint(folder).layer(LAYER)


def on_a_grid(bits, groups, least_zero=1):
    """A layer whose weights are whole steps of their scales, with those and the zero points."""
    scales = 2.0 ** torch.randint(-8, 0, (64, int(groups.max()) + 1))
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    linear = torch.nn.Linear(len(groups), 64)
    codes = torch.randint(2**bits, linear.weight.shape)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


@pytest.mark.parametrize(
    ("bits", "group", "act_order"), [(4, 128, False), (4, 32, True), (8, 128, True), (4, -1, False)]
)
def test_auto_gptq(bits, group, act_order, module_of, tmp_path):
    kind = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    groups = (torch.randperm(256) if act_order else torch.arange(256)) // (group % 257)
    linear, scales, zeros = on_a_grid(bits, groups)
    theirs = kind(bits, group, 256, 64, True, weight_dtype=torch.float32)
    theirs.pack(linear, scales, zeros, groups.int())
    config = {"bits": bits, "group_size": group, "desc_act": act_order, "sym": False}
    layer = save(tmp_path, theirs, config, "quantize_config.json")
    assert values(layer).equal(linear.weight)
    assert (values(layer).T + layer.bias).equal(theirs(torch.eye(256)))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptqmodel_with_zero_points_of_0(bits, version, tmp_path):
    pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    groups = torch.randperm(256) // 32
    linear, scales, zeros = on_a_grid(bits, groups, least_zero=0)
    assert (zeros == 0).any()
    settings = {"bits": bits, "group_size": 32, "desc_act": True, "sym": False}
    theirs = TorchLinear(**settings, in_features=256, out_features=64, bias=True)
    theirs.pack_original(linear, scales, zeros, groups.int())
    config = QuantizeConfig(**settings, format=version)
    config.meta_set_versionable("quantizer", ["gptqmodel:7"])
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(theirs, config)
    layer = save(tmp_path, theirs, config.to_dict(), "quantize_config.json")
    assert values(layer).equal(linear.weight)


@pytest.mark.parametrize("group", [32, 128])
def test_autoawq(group, module_of, tmp_path):
    kind = module_of("awq.modules.linear.gemm").WQLinear_GEMM
    decode = module_of("awq.utils.packing_utils").dequantize_gemm
    linear, scales, zeros = on_a_grid(4, torch.arange(256) // group, least_zero=0)
    theirs = kind.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    layer = save(tmp_path, theirs, {"quantization_config": config})
    assert values(layer).equal(linear.weight)
    assert values(layer).equal(decode(theirs.qweight, theirs.qzeros, theirs.scales, 4, group).T)


SCHEMES = "W4A16 W4A16_ASYM W8A16 W8A8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4A16 MXFP4A16 MXFP8A16"


@pytest.mark.parametrize("scheme", SCHEMES.split())
def test_compressed_tensors(scheme, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization import utils

    model = llama().bfloat16()
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in filter(utils.is_module_quantized, model.modules()):
        args, weight = module.quantization_scheme.weights, module.weight.data
        divisor = getattr(module, "weight_global_scale", None)
        if divisor is not None:
            divisor.data = utils.generate_gparam(weight.min(), weight.max())
        rows, cols = (*module.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, cols, -1)
        found = utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, divisor)
        for part, value in zip((module.weight_scale, module.weight_zero_point), found, strict=True):
            part.data = value.view(part.shape).to(part.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    ours, theirs = values(Checkpoint(tmp_path).layer(LAYER)), model.get_submodule(LAYER).weight
    assert theirs.std() > 0.01 and ours.to(theirs.dtype).equal(theirs)


RECIPES = {
    "FP8_DEFAULT_CFG": fw.FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN_CFG": fw.FP8_ROW,
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": fw.FP8_128x128,
    "INT8_WEIGHT_ONLY_CFG": fw.INT8_ROW,
    "NVFP4_DEFAULT_CFG": fw.NVFP4,
    "W4A16_NVFP4_CFG": fw.NVFP4,
    "MXFP8_DEFAULT_CFG": fw.MXFP8,
    "MXFP4_DEFAULT_CFG": fw.MXFP4,
    "W4A8_MXFP4_FP8_CFG": fw.MXFP4,
}


def exported(recipe, folder):
    """The weights before ModelOpt quantised them."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = llama().bfloat16()
    before = model.get_submodule(LAYER).weight.data.clone()
    quantization.quantize(
        model, getattr(quantization, recipe), lambda m: m(torch.ones(1, 4).long())
    )
    export_hf_checkpoint(model, export_dir=folder)
    return before.float()


@pytest.mark.parametrize("recipe", RECIPES)
def test_modelopt(recipe, tmp_path):
    before = exported(recipe, tmp_path)
    checkpoint = Checkpoint(tmp_path)
    weight = checkpoint.layer(LAYER).weight
    four_bits = weight.format.element == torch.float4_e2m1fn_x2
    assert weight.format == RECIPES[recipe]
    assert (weight.dequantize() - before).norm() < (0.15 if four_bits else 0.04) * before.norm()
    if weight.format == fw.NVFP4:
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        suffixes = "", "_scale", "_scale_2"
        data, scale, second = (checkpoint.tensor(f"{LAYER}.weight{s}") for s in suffixes)
        theirs = NVFP4QTensor(before.shape, torch.float32, data).dequantize(
            scale=scale, double_scale=second, block_sizes={-1: 16}
        )
        torch.testing.assert_close(weight.dequantize(), theirs, rtol=2**-21, atol=0)
