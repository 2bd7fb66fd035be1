"""Reading checkpoints. Each layout is written here from its definition, in Python's integers."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import bf16, on_program

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.conformance.quantization import FP4, values_of
from fusewright.integrations.checkpoints import Checkpoint

N, K = 16, 128
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def words(matrix, bits=4, order=None):
    """Each row as int32. Digit i of a word is element `order[i]` of its part of the row."""
    order = order or range(32 // bits)

    def word(part):
        return (sum(part[at] << bits * i for i, at in enumerate(order)) + 2**31) % 2**32 - 2**31

    parts = matrix.reshape(-1, len(order)).tolist()
    return torch.tensor(list(map(word, parts)), dtype=torch.int32).view(len(matrix), -1)


def integers(bits, group, act_order=False, sym=False, least_zero=1):
    groups = (torch.randperm(K) if act_order else torch.arange(K)) // group
    codes, scales = torch.randint(2**bits, (N, K)), torch.randn(N, K // group).half()
    zeros = torch.randint(least_zero, 2**bits, scales.shape)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
    return (
        codes,
        scales,
        zeros,
        groups.int(),
        (codes - zeros[:, groups]) * scales[:, groups].float(),
    )


def gptq(bits=4, group=32, act_order=False, sym=False, least_zero=1, **more):
    codes, scales, zeros, groups, exact = integers(bits, group, act_order, sym, least_zero)
    less = 0 if more.get("checkpoint_format") == "gptq_v2" else 1
    tensors = {".qweight": words(codes, bits).T, ".qzeros": words(zeros.T - less, bits)}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group if group < K else -1}
    config |= {"desc_act": act_order, "sym": sym, **more}
    return config, {**tensors, ".scales": scales.T, ".g_idx": groups, ".bias": bf16(N)}, exact


def awq():
    (codes, scales, zeros, _, exact), order = (
        integers(4, 32, least_zero=0),
        [0, 2, 4, 6, 1, 3, 5, 7],
    )
    tensors = {".qweight": words(codes.T, 4, order), ".qzeros": words(zeros.T, 4, order)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return config, {**tensors, ".scales": scales.T}, exact


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def packed(bits=4, sym=True, act_order=False):
    codes, scales, zeros, groups, exact = integers(bits, 32, act_order, sym, least_zero=0)
    tensors = {".weight_packed": words(codes, bits), ".weight_scale": scales}
    tensors |= {} if sym else {".weight_zero_point": words(zeros.T, bits).T}
    tensors |= {".weight_g_idx": groups} if act_order else {}
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32}
    config = compressed("pack-quantized", **weights, symmetric=sym)
    return config, {**tensors, ".weight_shape": torch.tensor([N, K])}, exact


def nvfp4(tool="modelopt"):
    data, scales = torch.randint(256, (N, K // 2)).byte(), torch.randn(N, K // 16).to(E4M3)
    factor = 2.0 ** torch.randint(-20, 0, ())
    exact = (values_of(data, FP4) * scales.double().repeat_interleave(16, 1) * factor).float()
    if tool == "modelopt":
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        tensors = {".weight": data, ".weight_scale_2": factor, ".input_scale": torch.ones(())}
    else:
        weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        config = compressed("nvfp4-pack-quantized", **weights)
        tensors = {".weight_packed": data, ".weight_global_scale": 1 / factor[None]}
    return config, {**tensors, ".weight_scale": scales}, exact


def fp8():
    data, scale = torch.randn(N, K).to(E4M3), torch.rand(())
    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    return config, {".weight": data, ".weight_scale": scale}, data.float() * scale


def fp8_blocks(height=8):
    data, scales = torch.randn(N, K).to(E4M3), torch.rand(-(-N // height), 2)
    exact = data.float() * scales.repeat_interleave(height, 0).repeat_interleave(64, 1)[:N]
    config = {"quant_method": "fp8", "weight_block_size": [height, 64]}
    return config, {".weight": data, ".weight_scale_inv": scales}, exact


def int8():
    data, zeros = torch.randint(-128, 128, (N, K)), torch.randint(-128, 128, (N, 1))
    tensors = {".weight": data.char(), ".weight_zero_point": zeros.char()}
    config = compressed(
        "int-quantized", num_bits=8, type="int", strategy="channel", symmetric=False
    )
    return config, {**tensors, ".weight_scale": torch.full((N, 1), 0.5)}, (data - zeros) * 0.5


def gpt_oss():
    blocks, scales = torch.randint(256, (3, N, 4, 16)).byte(), torch.randint(100, 150, (3, N, 4))
    exact = (values_of(blocks, FP4) * values_of(scales.byte(), E8M0)[..., None]).flatten(2).float()
    tensors = {"_blocks": blocks, "_scales": scales.byte(), "_bias": bf16(3, N)}
    return {"quant_method": "mxfp4"}, tensors, exact


def plain():
    weight = bf16(N, K)
    return gptq()[0], {".weight": weight}, weight.float()


def saved(folder, config, **layers):
    tensors = {n + s: t.contiguous().clone() for n, each in layers.items() for s, t in each.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return Checkpoint(folder)


def values(layer):
    weight, _, order = layer
    weight = weight.dequantize() if isinstance(weight, fw.Quantized) else weight.float()
    return weight if order is None else weight[..., order.argsort()]


IN_ORDER = {
    "gptq": gptq,
    "gptq symmetric": lambda: gptq(sym=True),
    "gptq by row": lambda: gptq(8, K),
    "gptq v2": lambda: gptq(least_zero=0, checkpoint_format="gptq_v2"),
    "gptqmodel": lambda: gptq(least_zero=0, meta={"quantizer": ["gptqmodel:4"]}),
    "awq": awq,
    "packed": packed,
    "packed with zero points": lambda: packed(sym=False),
    "packed int8": lambda: packed(8),
    "int8": int8,
    "nvfp4 of compressed-tensors": lambda: nvfp4("compressed-tensors"),
    "nvfp4 of modelopt": nvfp4,
    "fp8": fp8,
    "fp8 blocks": fp8_blocks,
    "gpt-oss": gpt_oss,
    "plain": plain,
}


@pytest.mark.parametrize("layout", IN_ORDER)
def test_a_layer_whole_in_shards_and_joined(layout, tmp_path):
    (config, first, exact), (_, second, other) = IN_ORDER[layout](), IN_ORDER[layout]()
    checkpoint = saved(tmp_path, config, up=first, up_2=second)
    assert values(checkpoint.layer("up")).equal(exact)
    assert values(checkpoint.layer("up", columns=(1, 2))).equal(exact[..., K // 2 :])
    both = checkpoint.layer(["up", "up_2"], rows=(1, 2))
    assert values(both).equal(torch.cat([exact[..., N // 2 :, :], other[..., N // 2 :, :]], -2))
    biases = [t[..., N // 2 :] for each in (first, second) for s, t in each.items() if "bias" in s]
    assert both.bias.equal(torch.cat(biases, -1)) if biases else both.bias is None


@pytest.mark.parametrize("make", [lambda: gptq(act_order=True), lambda: packed(act_order=True)])
def test_activation_order(make, tmp_path):
    (config, tensors, exact), x = make(), bf16(3, K)
    checkpoint = saved(tmp_path, config, q=tensors, k=tensors, other=make()[1])
    weight, _, order = checkpoint.layer(["q", "k"])
    product = on_program(lambda x, w, order: x[:, order] @ w.T, x, weight, order)
    assert_close(product, x.double() @ exact.bfloat16().double().repeat(2, 1).T)
    with pytest.raises(fw.FusewrightError, match=r"`q`.*activation order"):
        checkpoint.layer("q", columns=(0, 2))
    with pytest.raises(fw.FusewrightError, match=r"'other'.*orders differ"):
        checkpoint.layer(["q", "other"])


@pytest.mark.parametrize("make", [nvfp4, awq])
def test_experts_that_are_stored_one_by_one(make, tmp_path):
    made, x = {name: make() for name in "abcd"}, bf16(5, K)
    checkpoint = saved(tmp_path, made["a"][0], **{name: each[1] for name, each in made.items()})
    weight = checkpoint.layer([["a", "b"], ["c", "d"]]).weight
    exact = torch.stack([each[2] for each in made.values()]).view(2, 2 * N, K).bfloat16().double()
    product = on_program(fw.grouped_matmul, x, weight.mT, torch.tensor([0, 2, 5]).int())
    assert_close(product, torch.cat([x[:2].double() @ exact[0].T, x[2:].double() @ exact[1].T]))


def test_settings_for_each_layer(tmp_path):
    (config, narrow, exact), (other, wide, other_exact) = packed(), int8()
    own = {**other["config_groups"]["group_0"], "targets": ["re:.*wn$"], "format": other["format"]}
    config["config_groups"]["group_1"] = own
    checkpoint = saved(tmp_path, config, up=narrow, down=wide)
    assert values(checkpoint.layer("up")).equal(exact)
    assert values(checkpoint.layer("down")).equal(other_exact)
    with pytest.raises(fw.FusewrightError, match="differ in `format`"):
        checkpoint.layer(["up", "down"])

    (config, narrow, exact), (other, wide, other_exact) = nvfp4(), fp8()
    layers = {"quantized_layers": {"up": config, "down": other}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", **layers}
    checkpoint = saved(tmp_path, config, up=narrow, down=wide)
    assert values(checkpoint.layer("up")).equal(exact)
    assert values(checkpoint.layer("down")).equal(other_exact)


@pytest.mark.parametrize(
    ("make", "file", "settings"),
    [
        (gptq, "quantize_config.json", {"bits": 4, "group_size": 32}),
        (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (fp8, "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        (gpt_oss, "config.json", {"text_config": {"quantization_config": gpt_oss()[0]}}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_tools_own_config_file(make, file, settings, encoding, tmp_path):
    _, tensors, exact = make()
    saved(tmp_path, None, up=tensors)
    (tmp_path / file).write_text(json.dumps(settings), encoding)
    assert values(Checkpoint(tmp_path).layer("up")).equal(exact)


def test_files_and_their_index(tmp_path):
    config, tensors, exact = awq()
    saved(tmp_path, config, up=tensors)
    save_file({"up.scales": 2 * tensors[".scales"].contiguous()}, tmp_path / "2.safetensors")
    with pytest.raises(fw.FusewrightError, match=r"`up\.scales` is in .* and in "):
        Checkpoint(tmp_path).layer("up")
    files = {f"up{suffix}": "model.safetensors" for suffix in tensors}
    index = {"weight_map": {**files, "up.scales": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert values(Checkpoint(tmp_path).layer("up")).equal(2 * exact)

    (tmp_path / "quant_config.json").write_text('{"q_group_size": 64}')
    with pytest.raises(fw.FusewrightError, match="disagree on `group_size`"):
        Checkpoint(tmp_path).layer("up")
    (tmp_path / "quant_config.json").unlink()
    (tmp_path / "2.safetensors").write_text("version https://git-lfs")
    with pytest.raises(fw.FusewrightError, match=r"2\.safetensors cannot be read"):
        Checkpoint(tmp_path).layer("up")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(fw.FusewrightError, match=r"config\.json cannot be read"):
        Checkpoint(tmp_path)
    with pytest.raises(fw.FusewrightError, match="has no safetensors files"):
        Checkpoint(tmp_path / "missing")


@pytest.mark.parametrize(
    ("make", "settings", "tensors", "message"),
    [
        (gptq, {"quant_method": "hqq"}, {}, "`quant_method` is hqq"),
        (gptq, {"bits": 3}, {}, r"3 - at `\$.bits`"),
        (gptq, {"bits": 8}, {}, r"`up.scales` .* implies .*\(2, 16\)"),
        (gptq, {"group_size": 0}, {}, "`group_size` is 0"),
        (gptq, {"checkpoint_format": "marlin"}, {}, "'marlin'"),
        (gptq, {"is_marlin_format": True}, {}, "is_marlin_format"),
        (gptq, {"quant_method": "awq"}, {}, "`up.scales`"),
        (gptq, {}, {".g_idx": torch.zeros(K).int()}, "`up.g_idx` does not put 32 columns"),
        (gptq, {"desc_act": True}, {".g_idx": None}, "no tensor `up.g_idx`"),
        (gptq, {}, {".qzeros": torch.full((4, 2), -1).int()}, "`up.qzeros` holds 15"),
        (lambda: gptq(sym=True), {"format": "gptq_v2"}, {}, "`up.qzeros` .* `sym` is true"),
        (awq, {"version": "gemv"}, {}, "'gemv'"),
        (packed, {"format": "marlin-24"}, {}, "'marlin-24'"),
        (packed, {"transform_config": {"config_groups": {}}}, {}, "may rotate"),
        (packed, {"config_groups": {}}, {}, "target of 0"),
        (packed, {}, {".weight_shape": torch.tensor([N, 64])}, "`up.weight_packed` is not 16 by"),
        (
            packed,
            {},
            {".weight_zero_point": torch.ones(2, 4).int()},
            "`up.weight_zero_point` is no",
        ),
        (nvfp4, {"quant_algo": "NVFP4_SVD"}, {}, "'NVFP4_SVD'"),
        (nvfp4, {"group_size": 32}, {}, "`group_size` 32"),
        (nvfp4, {}, {".pre_quant_scale": torch.ones(K)}, "`up.pre_quant_scale` is no part"),
        (fp8, {}, {".weight": bf16(N, K)}, "`up.weight_scale` is no part"),
        (gpt_oss, {}, {"_scales": torch.ones(3, N, 4)}, "`up_scales` is torch.float32"),
    ],
)
def test_an_unknown_layout_is_an_error(make, settings, tensors, message, tmp_path):
    config, stored, _ = make()
    stored = {suffix: t for suffix, t in (stored | tensors).items() if t is not None}
    with pytest.raises(fw.FusewrightError, match=f"Cannot read `up`.*{message}"):
        saved(tmp_path, config | settings, up=stored).layer("up")


@pytest.mark.parametrize(
    ("make", "names", "shard", "message"),
    [
        (awq, "up", {"columns": (0, 8)}, "`up`.*start at 16, inside a block of 32"),
        (fp8_blocks, "up", {"rows": (1, 4)}, "`up`.*start at 4, inside a block of 8"),
        (lambda: fp8_blocks(32), ["up", "up"], {}, "'up'.*inside a block of rows"),
        (fp8, "up", {"rows": (0, 3)}, "16 rows do not make 3 equal shards"),
        (fp8, "up", {"rows": (2, 2)}, r"Give \(shard, shards\)"),
        (fp8, "up.weight", {}, "without `.weight`"),
        (fp8, [], {}, "a layer's name or a list"),
        (fp8, [["up"], ["up", "up"]], {}, "do not fit together"),
    ],
)
def test_a_bad_request_is_an_error(make, names, shard, message, tmp_path):
    config, tensors, _ = make()
    with pytest.raises(fw.FusewrightError, match=message):
        saved(tmp_path, config, up=tensors).layer(names, **shard)
