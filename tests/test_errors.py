"""Each mistake names the user's line and the fix."""

import math

import pytest
import torch
from support import WITHOUT_COMPILER, bf16, output_of, python
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusewright as fw

CAPTURED = torch.ones(8)
ODD_BLOCKS = fw.Format(torch.int8, 4)

MISTAKES = [
    (lambda x, w: x @ w, r"\(4, 8\) and \(6, 8\) cannot be multiplied.*Transpose"),
    (lambda x, w: x + w, r"do not broadcast.*4 in one and 6 in another"),
    (lambda x, w: (x * 2) @ w.T, r"left operand.*float32.*\.to\(torch.bfloat16\)"),
    (lambda x, w: x @ w.T.to(torch.float16), r"bfloat16 and float16.*one type"),
    (lambda x, w: x if x.sum() > 0 else -x, r"cannot branch.*fw\.where"),
    (lambda x, w: max(x.sum(), w.sum()), r"cannot branch"),
    (lambda x, w: math.sqrt(x.sum()), r"cannot become a Python number.*fw\.sqrt"),
    (lambda x, w: x.sum().item(), r"cannot become a Python number"),
    (lambda x, w: x + CAPTURED, r"not an argument.*Pass it"),
    (lambda x, w: CAPTURED * x, r"not an argument.*Pass it"),
    (lambda x, w: torch.acos(x), r"needs `aten::acos`.*outside the fused function"),
    (lambda x, w: torch.nn.functional.dropout(x), r"draws random numbers.*pass them in"),
    (lambda x, w: torch.nn.functional.linear(x, w.T), r"`linear` cannot take these"),
    (lambda x, w: torch.add(x, CAPTURED), r"not an argument.*Pass it"),
    (lambda x, w: sdpa(x, w, w, causal_lower_right(4, 6)), r"CausalBias.*fw\.arange"),
    (lambda x, w: causal_lower_right(x.shape[0], 6), r"CausalBias.*fw\.arange"),
    (lambda x, w: flex_attention(x, w, w), r"FlexAttention cannot be traced.*softmax"),
    (lambda x, w: x.to("cpu"), r"one device.*`device=x\.device`"),
    (lambda x, w: x.is_cuda, r"no `\.is_cuda`"),
    (lambda x, w: x.stride(), r"has no memory"),
    (lambda x, w: x.long().add_(0.5), r"float32 \(4, 8\) cannot be written to.*int64"),
    (lambda x, w: (x.float() * 2) @ w.float().T, r"left operand.*float32"),
    (lambda x, w: x.reshape(3, -1), r"cannot become \(3, -1\).*multiply to 32"),
    (lambda x, w: x.sum(2), r"no axis 2.*-2 to 1"),
    (lambda x, w: x[4], r"outside an axis of 4"),
    (lambda x, w: x[:, ::-1], r"positive integer"),
    (lambda x, w: x[x > 0], r"fw\.where"),
    (lambda x, w: x // 2, r"takes integers"),
    (lambda x, w: fw.arange(4) ** 2**63, r"must fit int64"),
    (lambda x, w: x.round(decimals=0.5), r"`decimals` is 0.5.*integer"),
    (lambda x, w: fw.arange(4).round(decimals=1), r"only for floats"),
    (lambda x, w: x.argmax((0, 1)), r"no axis \(0, 1\).*an integer"),
    (lambda x, w: x[:, :0].argmin(1), r"Axis 1 is empty"),
    (lambda x, w: x[:0].max(), r"Axis 0 is empty"),
    (lambda x, w: x.max(x, True), r"an axis or another tensor"),
    (lambda x, w: x.any(2), r"no axis 2"),
    (lambda x, w: torch.nonzero(x), r"needs `aten::nonzero`"),
    (lambda x, w: x.gather(1, fw.arange(4)), r"as many axes as \(4, 8\).*index\[:, None\]"),
    (lambda x, w: x.gather(1, fw.arange(5)[:, None]), r"Axis 0 is 5 in the index, and only 4"),
    (lambda x, w: x.gather(1, x), r"index is bfloat16.*integers"),
    (lambda x, w: x.take_along_dim(fw.arange(5)[:, None], 1), r"do not broadcast"),
    (lambda x, w: x.index_select(0, fw.arange(2)[None]), r"takes a vector, and got \(1, 2\)"),
    (lambda x, w: x[:, [0, 1]], r"list cannot be an index.*tensors of integers"),
    (lambda x, w: x[:, CAPTURED.long()], r"not an argument.*Pass it"),
    (lambda x, w: x.to(torch.float64), r"float64.*Use one of"),
    (lambda x, w: x[:1].expand(4, 8).copy_(x), r"expanded view repeats"),
    (lambda x, w: x.sum(along=1), r"`sum` cannot take these.*along"),
    (lambda x, w: fw.relu(x, True), r"it is `relu\(x\)`"),
    (lambda x, w: fw.rms_norm(x, [4]), r"\[4\] is not how the shape \(4, 8\) ends"),
    (lambda x, w: fw.softmax(x, 0, dim=1), r"`softmax\(x, dim, dtype\)`"),
    (lambda x, w: x ** "2", r"Cannot compute with a str"),
    (lambda x, w: x.copy_(w.T), r"do not broadcast"),
    (lambda x, w: x[0].copy_(x), r"does not fit \(8,\)"),
    (lambda x, w: fw.cat([x, w], 1), r"cannot be joined"),
    (lambda x, w: x.split([3, 3], 1), r"do not make up an axis of 8"),
    (lambda x, w: fw.gelu(x, "fast"), r'"none" or "tanh"'),
    (lambda x, w: fw.quantize(x, "fp8"), r"not a format.*fw\.Format"),
    (lambda x, w: fw.quantize(x, fw.NVFP4, layout="tiled"), r"no layout 'tiled'.*swizzled"),
    (lambda x, w: fw.quantize(x[:, :7], fw.NVFP4), r"for FP4 of even width"),
    (lambda x, w: fw.quantize(x, fw.NVFP4, global_scale=w), r"must be one number"),
    (lambda x, w: fw.quantize(x, fw.NVFP4).data + 1, r"\.dequantize\(\)"),
    (lambda x, w: fw.scatter_rows(x * 2, fw.arange(4), x), r"rows of an argument"),
    (lambda x, w: fw.alibi_slopes(0), r"number of heads"),
    (lambda x, w: fw.quantize(x, ODD_BLOCKS) @ w.T, r"multiple of 128.*\.dequantize\(\)\.to"),
    (lambda x, w: x @ fw.quantize(w, fw.FP8_ROW), r"cannot be multiplied.*Transpose"),
    (lambda x, w: fw.grouped_matmul(x, w.T[None], x[0, :2]), r"`offsets` is bfloat16.*int32"),
    (lambda x, w: fw.grouped_matmul(x, w.T, fw.arange(2).to(torch.int32)), r"\(G, K, N\)"),
    (lambda x, w: fw.group_of_row(fw.arange(1).to(torch.int32), 4), r"the end of the last"),
]


@pytest.mark.parametrize(("fn", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_in_the_function(fn, message):
    with pytest.raises(fw.FusewrightError, match=message) as caught:
        fw.fuse(fn)(bf16(4, 8), bf16(6, 8))
    assert f"{__file__}:{fn.__code__.co_firstlineno}\n    (lambda x, w:" in str(caught.value)


def add(x, y):
    return x + y


def store(x, out):
    out.copy_(x * 2)


X = torch.ones(4, 8)

BAD_CALLS = [
    (lambda: fw.fuse(add)(X, X.to("meta")), r"`x` is on cpu and `y` is on meta.*y\.to\('cpu'\)"),
    (lambda: fw.fuse(add)(X, X.double()), r"`y` is torch.float64"),
    (lambda: fw.fuse(add)(X), r"add\(x, y\).*missing"),
    (lambda: fw.fuse(add)(X, [X, {1}]), r"`y_1` is a set"),
    (lambda: fw.fuse(add)(X, X.to_sparse()), r"dense copy"),
    (lambda: fw.fuse(add, backend="cute")(X, X), r"'cute' runs on cuda"),
    (lambda: fw.fuse(add, backend="cuda"), r"no backend 'cuda'.*cute, cutlass_cpp, reference"),
    (lambda: fw.fuse(add, dynamic={"z": [0]}), r"`dynamic=` has 'z'"),
    (lambda: fw.fuse(add).lower(X, X, target="sm70"), r"no target 'sm70'.*sm90"),
    (lambda: fw.fuse(add, backend="cute").lower(X, X, target="sm89"), r"not serve sm89"),
    (lambda: fw.fuse(store)(X, X), r"`out` is written in place, but overlaps `x`"),
    (lambda: fw.fuse(store)(X[:, :5], X[:, 3:]), r"overlaps `x`"),
    (lambda: fw.fuse(store)(X, torch.ones(8).expand(4, 8)), r"share memory"),
    (lambda: fw.fuse(lambda xs: xs.pop())([X]), r"changes a list or a dict"),
    (lambda: fw.Format(torch.float16, 32), r"Elements cannot be torch.float16"),
    (lambda: fw.Format(torch.int8, (0, 32)), r"not a block"),
    (lambda: fw.Format(torch.int8, 32, torch.float8_e8m0fnu), r"cannot follow 'exact'"),
    (lambda: fw.Format(torch.int8, 32, amax_floor=-1), r"0 or more"),
    (lambda: fw.Quantized(X, X, fw.INT8_ROW), r"`data` is torch.float32"),
    (lambda: fw.Quantized(X.char(), X, fw.INT8_ROW), r"`scale` has shape \(4, 8\).*\(4, 1\)"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_a_bad_call(call, message):
    with pytest.raises(fw.FusewrightError, match=message) as caught:
        call()
    assert f"{__file__}:{call.__code__.co_firstlineno}\n" in str(caught.value)


def test_column_ranges_of_one_matrix_do_not_overlap():
    both = torch.ones(4, 8)
    fw.fuse(store)(both[:, :4], both[:, 4:])
    assert both.tolist() == [[1] * 4 + [2] * 4] * 4


def test_overlap_is_checked_on_every_call():
    fused, x = fw.fuse(store), torch.ones(4, 8)
    fused(x, torch.ones(4, 8))
    with pytest.raises(fw.FusewrightError, match="overlaps"):
        fused(x, x)


def test_a_value_kept_from_another_trace():
    kept = []
    fw.fuse(lambda x: kept.append(x))(X)
    with pytest.raises(fw.FusewrightError, match="left over from another call"):
        fw.fuse(lambda x: x + kept[0])(X)


def test_a_missing_compiler(empty_cache):
    script = """
import torch, fusewright as fw
lowered = fw.fuse(lambda x: x + 1).lower(torch.ones(2, 2))
try:
    lowered.compile()
except fw.FusewrightError as error:
    print(error)
"""
    message = output_of(python(WITHOUT_COMPILER + script))
    assert "pip install '.[cute]'" in message
    assert message.endswith("at <string>:7")


def test_a_missing_linker(empty_cache, monkeypatch):
    monkeypatch.setenv("PATH", str(empty_cache))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(fw.FusewrightError, match="Install gcc"):
        fw.fuse(add).lower(X, X).compile()
