"""Quantised tensors and offsets in the forms that checkpoints and serving engines hold them."""

import itertools

import pytest
import torch
from support import bf16, on_program, on_reference
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.conformance.quantization import values_of

E4M3 = torch.float8_e4m3fn
BOTH = pytest.mark.parametrize("run", [on_reference, on_program])


def whole(*shape, dtype=E4M3):
    return torch.randn(shape).round().to(dtype)


def one_kernel(fn, *args):
    return len(fw.fuse(fn).lower(*args).kernels) == 1


@BOTH
@pytest.mark.parametrize("n", [48, 32], ids=["oblong", "square"])
def test_a_row_of_scales_beside_either_form_of_the_weights(run, n):
    x, w, scale = whole(5, 32), whole(n, 32), torch.rand(1, n) + 0.5
    exact = x.double() @ w.double().T * scale
    for fn, args in (
        (lambda x, q: x @ q.T, [fw.Quantized(w, scale, fw.FP8_ROW)]),
        (lambda x, q: x @ q, [fw.Quantized(w.T, scale, fw.FP8_ROW)]),
        (lambda x, w, s: x @ fw.Quantized(w, s, fw.FP8_ROW).T, [w, scale]),
        (lambda x, w, s: x @ fw.Quantized(w, s, fw.FP8_ROW), [w.T, scale]),
        (lambda x, w, s: x @ fw.Quantized(w.T, s, fw.FP8_ROW), [w, scale]),
    ):
        assert_close(run(fn, x, *args), exact)
        assert one_kernel(fn, x, *args)


def test_one_function_tells_square_weights_apart_by_their_dense_axis():
    op = fw.fuse(lambda w, s: fw.Quantized(w, s, fw.FP8_ROW).dequantize())
    w, scale = whole(8, 8), torch.rand(1, 8)
    assert op(w, scale).equal(w.float() * scale.T)
    assert op(w.T, scale).equal(w.float().T * scale)


@BOTH
def test_one_scale_for_each_of_q_k_and_v(run):
    widths, x, w, scale = [64, 16, 16], whole(5, 32), whole(96, 32), torch.tensor([1.0, 3, 7])
    exact = x.double() @ w.double().T * scale.repeat_interleave(torch.tensor(widths))

    def wrapped(w, scale):
        return fw.Quantized(w, scale, fw.FP8_TENSOR, widths=widths)

    assert_close(run(lambda x, q: x @ q.T, x, wrapped(w, scale)), exact)
    assert_close(run(lambda x, w, s: x @ wrapped(w, s).T, x, w, scale), exact)
    assert one_kernel(lambda x, w, s: x @ wrapped(w, s).T, x, w, scale)
    with pytest.raises(fw.FusewrightError, match="give their `widths=`"):
        fw.Quantized(w, scale, fw.FP8_TENSOR)
    with pytest.raises(fw.FusewrightError, match="add up to all of them"):
        wrapped(w[1:], scale)


def test_one_scale_for_each_half_of_each_expert():
    w, scale = whole(3, 8, 16), torch.rand(3, 2)
    exact = w.float() * scale.repeat_interleave(4, 1)[..., None]

    def values(w, scale):
        return fw.Quantized(w, scale, fw.FP8_TENSOR, widths=(4, 4)).dequantize()

    assert values(w, scale).equal(exact) and fw.fuse(values)(w, scale).equal(exact)


S = slice
ROWS = torch.tensor([1, 0, 1])


@pytest.mark.parametrize(
    ("fmt", "layout", "keys"),
    [
        (fw.FP8_TENSOR, "row", [1, (..., S(3, 9)), (S(None), S(None, None, 3)), ROWS]),
        (fw.FP8_ROW, "column", [-1, (0, S(5, 70, 2)), (..., S(3, 9)), ROWS]),
        (fw.FP8_128x128, "row", [(1, S(128, None)), (S(None), 130), (..., S(128, 200))]),
        (fw.MXFP4, "row", [(..., S(32, 96)), (0, 3), (..., S(34, 40)), (..., S(-64, None)), ROWS]),
        (fw.NVFP4, "swizzled", [1, S(1, None), ...]),
    ],
)
def test_indexing_selects_the_same_values_inside_and_outside(fmt, layout, keys):
    x = torch.randn(2, 256, 256) * torch.rand(2, 256, 1) * torch.rand(256)
    q = fw.quantize(x, fmt, layout=layout, global_scale=4.0)
    values = q.dequantize()
    for key in keys:
        assert q[key].shape == values[key].shape and q[key].dequantize().equal(values[key])
        if key is ROWS:
            assert on_program(lambda q, rows: q[rows].dequantize(), q, key).equal(values[key])
        else:
            assert q[key].data.untyped_storage().data_ptr() == q.data.data_ptr()
            assert on_program(picking(key), q).equal(values[key])
    assert [part.dequantize().equal(v) for part, v in zip(q, values, strict=True)] == [True] * 2


def picking(key):
    return lambda q: q[key].dequantize()


@BOTH
def test_slices_of_weights_multiply(run):
    x, w = whole(5, 256), fw.Quantized(whole(384, 256), torch.rand(3, 2), fw.FP8_128x128)
    exact = x.double() @ w.dequantize().double()[128:].T
    for fn in (lambda x, w: x @ w[128:].T, lambda x, w: x @ w.T[:, 128:]):
        assert_close(run(fn, x, w), exact)
        assert one_kernel(fn, x, w)
    assert w.T[:, 130].dequantize().equal(w.dequantize()[130])


@pytest.mark.parametrize(
    ("fmt", "layout", "key", "message"),
    [
        (fw.FP8_128x128, "row", S(64, None), "inside a block of 128"),
        (fw.FP8_128x128, "row", S(None, None, 2), "give a plain slice"),
        (fw.MXFP4, "row", (..., S(0, 3)), "even bounds"),
        (fw.MXFP8, "row", (0, 0), "can only be sliced"),
        (fw.MXFP8, "swizzled", S(0, 64), "every 128 of their rows"),
        (fw.MXFP8, "row", 256, "outside an axis of 256"),
        (fw.MXFP8, "row", None, "takes integers, slices"),
    ],
)
def test_an_index_that_the_scales_cannot_follow(fmt, layout, key, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.quantize(torch.ones(256, 64), fmt, layout=layout)[key]


def test_writing_to_a_slice_leaves_the_rest_alone():
    def fill(q, x):
        q[: x.shape[0]] = fw.quantize(x, q.format)

    op = fw.fuse(fill)
    for rows in (2, 5):
        q = fw.quantize(torch.ones(8, 64), fw.MXFP8)
        op(q, torch.full((rows, 64), 1024.0))
        assert q.dequantize()[:, 0].tolist() == [1024] * rows + [1] * (8 - rows)
    with pytest.raises(fw.FusewrightError, match="shares scales"):
        op(fw.quantize(torch.ones(8, 64), fw.FP8_TENSOR), torch.ones(2, 64))


def test_an_argument_that_shares_its_scales_can_be_read_and_not_written():
    fill, read = (
        fw.fuse(lambda q, x: q.copy_(fw.quantize(x, q.format))),
        fw.fuse(lambda q: q.dequantize()),
    )
    q, x = fw.quantize(torch.ones(4, 64), fw.FP8_ROW), torch.full((4, 32), 8.0)
    # A whole tensor with the slice's shapes and strides makes the next call a warm one.
    fill(fw.Quantized(q.data.clone()[:, :32], q.scale.clone(), fw.FP8_ROW), x)
    with pytest.raises(fw.FusewrightError, match=r"`q_scale` is written.*outside this slice"):
        fill(q[:, :32], x)
    part = q[:, :32]
    with pytest.raises(fw.FusewrightError, match="outside this slice"):
        make_fx(lambda x: fill(part, x))(x)
    assert q.dequantize().equal(torch.ones(4, 64)) and read(q[:, :32]).equal(torch.ones(4, 32))


@BOTH
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("fmt", "layout"),
    [(fw.FP8_ROW, "row"), (fw.MXFP8, "column"), (fw.NVFP4, "row"), (fw.NVFP4, "swizzled")],
)
def test_scattering_rows_into_a_quantised_cache(run, fmt, layout, paged):
    def store(cache, slots, x):
        if paged:
            rows = fw.quantize(x, fmt, global_scale=cache.global_scale)
            fw.scatter_rows(cache, (slots // 4, slots % 4), rows, slots != 5)
        else:
            fw.scatter_rows(cache, slots, x, slots != 5)

    before, x, slots = torch.randn(80, 2, 64), torch.randn(5, 2, 64) * 9, [77, -1, 3, 80, 5]
    after = before.clone()
    after[[77, 3]] = x[[0, 2]]
    cache, expected = (
        fw.quantize(t.view(20, 4, 2, 64) if paged else t, fmt, layout=layout, global_scale=8.0)
        for t in (before, after)
    )
    run(store, cache, torch.tensor(slots), x)
    assert values_of(cache.data, fmt.element).equal(values_of(expected.data, fmt.element))
    assert cache.scale.float().equal(expected.scale.float())
    assert one_kernel(store, cache, torch.tensor(slots), x)


@BOTH
def test_projecting_keys_and_values_into_one_quantised_cache(run):
    def store(x, w, cache, slots):
        for half, rows in zip(cache, (x @ w.T).chunk(2, dim=-1), strict=True):
            fw.scatter_rows(half, slots, rows)

    x, w, slots = whole(3, 16), whole(256, 16), torch.tensor([5, 0, 2])
    values = torch.ones(2, 6, 128)
    cache = fw.quantize(values, fw.FP8_1x128)
    run(store, x, w, cache, slots)
    values[:, slots] = torch.stack((x.float() @ w.float().T).chunk(2, dim=-1))
    assert cache.dequantize().equal(fw.quantize(values, fw.FP8_1x128).dequantize())


@BOTH
def test_a_cache_with_one_scale_keeps_it(run):
    cache = fw.Quantized(torch.zeros(4, 16).to(E4M3), torch.tensor(0.5), fw.FP8_TENSOR)
    x, slots = whole(2, 16).float(), torch.tensor([3, 1])
    run(lambda q, at, x: fw.scatter_rows(q, at, fw.quantize(x, fw.MXFP8)), cache, slots, x)
    assert cache.scale == 0.5
    assert cache.dequantize().equal(torch.zeros(4, 16).index_put([slots], x))


def test_scattering_part_of_a_block_is_an_error():
    cache = fw.quantize(torch.ones(256, 128), fw.FP8_128x128)
    with pytest.raises(fw.FusewrightError, match="whole blocks"):
        fw.fuse(lambda q, at: fw.scatter_rows(q, at, 0.0))(cache, torch.tensor([1]))


def experts(x, w, bias, offsets):
    return fw.grouped_matmul(x, w, offsets) + bias[fw.group_of_row(offsets, x.shape[0])]


def test_one_function_takes_offsets_in_every_form():
    x, w, bias = bf16(9, 16), bf16(3, 16, 8), torch.randn(3, 8)
    chosen, op = [0] * 4 + [2] * 5, fw.fuse(experts)
    exact = (x.double()[:, None] @ w[chosen].double())[:, 0] + bias[chosen]
    for values, dtype in itertools.product(([0, 4, 4, 9], [4, 4, 9]), (torch.int32, torch.int64)):
        offsets = torch.tensor(values, dtype=dtype)
        assert_close(op(x, w, bias, offsets), exact)
        assert_close(on_program(experts, x, w, bias, offsets), exact)
    assert_close(op(x, w, bias, torch.tensor([-(2**32) + 2, 4, 4, 2**32])), exact)
    with pytest.raises(fw.FusewrightError, match="2 offsets for 3 groups"):
        op(x, w, bias, torch.tensor([4, 9]))


def test_group_of_row_does_not_guess_whether_the_zero_is_there():
    def groups_first(x, w, ends, groups):
        return fw.group_of_row(ends, fw.arange(9) + 0, groups), fw.grouped_matmul(x, w, ends)

    args = bf16(9, 16), bf16(3, 16, 8), torch.tensor([4, 4, 9])
    assert on_program(groups_first, *args, 3)[0].tolist() == [0] * 4 + [2] * 5
    with pytest.raises(fw.FusewrightError, match="as `groups=`"):
        fw.fuse(groups_first)(*args, None)
