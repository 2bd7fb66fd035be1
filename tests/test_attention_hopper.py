"""The CuTe skeleton of attention: how it loads, what it narrows, and every schedule on a GPU."""

import random
from dataclasses import replace

import pytest
import torch
from support import bf16, built_with_each, sampled
from test_attention import NAMES, lowered, whole
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusewright as fw
from fusewright.backends.cute.attention.operands import Operands
from fusewright.backends.cute.attention.scores import fitting_32_bits, shortcut_in
from fusewright.conformance.case import assert_close, poisoned
from fusewright.conformance.cases import CASES, attention
from fusewright.conformance.cases.attention import LN2
from fusewright.passes.schedule import candidates


def operands(name):
    return Operands(CASES[name].lower("sm90")._program.kernels[-1])


def with_each_schedule(name, most=None):
    """The case, built for each schedule that is not split."""
    low = replace(CASES[name], pinned={}).lower("sm90")
    kernel = low._program.kernels[-1]
    variants = [v for v in candidates(kernel, low._context, lambda v: 0) if not v.split]
    return built_with_each(low, kernel, variants[:most])


def test_dense_keys_and_values_come_by_tma():
    assert all(lines.by_tma for lines in operands("attend-as-in-transformers").cache)


def test_pages_are_copied_as_they_are_even_under_a_where():
    keys, values = operands("paged-bf16").cache
    assert keys.stored and values.stored and values.guard and not keys.guard


@pytest.mark.parametrize("name", ["paged-fp8-split", "sdpa-scaled-int8-cache"])
def test_a_narrow_cache_is_read_in_whole_vectors(name):
    for lines in operands(name).cache:
        assert [layout.alignment for layout in lines.layouts.values()] == [16]


@pytest.mark.parametrize("name", ["paged-bf16", "paged-long-e5m2"])
def test_a_few_queries_take_the_kernel_whose_warps_divide_the_keys(name):
    low = CASES[name].lower("sm90")
    (kernel,) = low._program.kernels
    assert kernel.untuned(kernel.extents_at(low._symbols)).schedule.few_queries
    assert all(lines.stored for lines in Operands(kernel, raw_cache=True).cache)


@pytest.mark.parametrize("tokens", [2100, 4200, 13601, 40000])
def test_a_long_prompt_with_one_head_of_keys_is_not_split(tokens):
    q, k = (torch.empty(1, n, tokens, 256, dtype=torch.bfloat16, device="meta") for n in (4, 1))
    low = lowered(lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True), q, k, k)
    (kernel,) = low._program.kernels
    assert not kernel.untuned(kernel.extents_at(low._symbols)).split


def decoding_variant(batch, keys, dtype):
    q = torch.empty(batch, 32, 1, 128, dtype=torch.bfloat16, device="meta")
    k = torch.empty(batch, 8, keys, 128, dtype=dtype, device="meta")
    low = lowered(lambda q, k, v: sdpa(q, k.to(q.dtype), v.to(q.dtype), enable_gqa=True), q, k, k)
    (kernel,) = low._program.kernels
    return kernel.untuned(kernel.extents_at(low._symbols))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_decoding_splits_its_keys_to_fill_a_nearly_empty_last_wave(dtype):
    """An H100 holds 264 of these CTAs at once, and each sequence has eight."""
    assert decoding_variant(34, 4000, dtype).split
    assert not decoding_variant(33, 4000, dtype).split


@pytest.mark.parametrize(("batch", "keys"), [(2, 900), (3, 4400), (13, 6700)])
def test_decoding_of_few_sequences_takes_no_tile_of_many_queries(batch, keys):
    assert decoding_variant(batch, keys, torch.bfloat16).schedule.few_queries


def test_a_rounding_of_the_cache_is_kept():
    def fn(q, k):
        return sdpa(q, q, k[fw.arange(40)].to(torch.float8_e4m3fn).to(q.dtype))

    (kernel,) = lowered(fn, bf16(40, 64), bf16(50, 64))._program.kernels
    assert not Operands(kernel).values.stored


@pytest.mark.parametrize(
    ("bias", "op", "fits"),
    [
        (lambda i, j, n: i - j, "sub", True),
        (lambda i, j, n: (i - j).clamp(0, 99) * 1000, "mul", True),
        (lambda i, j, n: (i - j) % 7 * 2**20, "mul", True),
        (lambda i, j, n: i + j, "add", False),
        (lambda i, j, n: (i - j) * 2, "mul", False),
        (lambda i, j, n: n[0] - j, "sub", False),
    ],
)
def test_positions_take_32_bits_only_where_they_cannot_overflow(bias, op, fits):
    def fn(q, k, n):
        i, j = fw.arange(q.shape[0])[:, None], fw.arange(k.shape[0])
        return fw.softmax(q @ k.mT + bias(i, j, n)).to(k.dtype) @ k

    args = bf16(5, 64), bf16(9, 64), torch.tensor([3], dtype=torch.int32)
    (kernel,) = lowered(fn, *args, reassociate=True, dynamic={"k": [0]})._program.kernels
    last = [x for x in kernel.body if x.op == op and x.dtype.kind == "int"][-1]
    assert (last in fitting_32_bits(kernel)) == fits


@pytest.mark.parametrize(
    ("bias", "holds"),
    [
        (lambda x, flags: fw.where(flags[:, None], 0, x), True),
        (lambda x, flags: fw.where(flags[:, None], 2 * x, x[:, :1]), False),
        (lambda x, flags: fw.where(flags[:, None], -x, x), None),
        (lambda x, flags: fw.where(flags, 0, x), None),
    ],
)
def test_queries_that_select_no_load_take_a_shortcut(bias, holds):
    def fn(q, x, flags):
        return fw.softmax(q @ q.mT + bias(x, flags)).to(q.dtype) @ q

    args = bf16(40, 64), bf16(40, 40), torch.ones(40, dtype=torch.bool)
    (kernel,) = lowered(fn, *args, reassociate=True)._program.kernels
    found = shortcut_in(kernel, kernel.products[0].a.body)
    assert (found and found.holds) is holds


@pytest.mark.parametrize("name", sampled(NAMES[::-1], 15))
def test_it_builds_into_a_bundle_that_loads(name, tmp_path):
    (op,) = with_each_schedule(name, most=1)
    op.save(tmp_path / "case.fw")
    assert fw.load(tmp_path / "case.fw")._plan.launches == op._plan.launches


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_every_schedule(name):
    for op in with_each_schedule(name):
        CASES[name].check(op, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [32, 80, 128, 256])
def test_many_tiles_for_each_cta(width):
    """The sequences fill several sections of the L2, and end within tiles."""
    fused = fw.fuse(lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=LN2, enable_gqa=True))
    source = random.Random(width)
    for batch, heads, keys in (7, 3, 2500), (90, 1, 333), (1, 7, 4099):
        keys += source.randrange(64)
        q = whole(batch, 5 * heads, keys, width, spread=0.3).cuda()
        k, v = whole(batch, 5, keys, width).cuda(), bf16(batch, 5, keys, width, device="cuda")
        with poisoned():
            got = fused(q, k, v)
        for own, *given in zip(got, q, k, v, strict=True):
            want = sdpa(*(x.double() for x in given), is_causal=True, scale=LN2, enable_gqa=True)
            assert_close(own, want)
        assert got.equal(fused(q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_graph_of_a_decoding_step_follows_the_lengths(dtype):
    q, pages = whole(3, 2, 4, 128, spread=0.3).cuda(), whole(400, 16, 2, 128).cuda().to(dtype)
    table, lengths = torch.randperm(400)[:390].view(3, -1).cuda(), torch.ones(3).int().cuda()
    fused = fw.fuse(attention.paged, reassociate=True)
    fused(q, pages, pages, table, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = fused(q, pages, pages, table, lengths)
    for given in [2080, 1, 777], [0, 2049, 64]:
        lengths.copy_(torch.tensor(given))
        graph.replay()
        want = attention.paged_exactly(q.double(), pages.double(), pages.double(), table, lengths)
        assert_close(got, want)


@pytest.mark.gpu
def test_views_that_are_not_aligned_or_that_repeat():
    q, k = whole(2, 3, 150, 65, spread=0.3).cuda()[..., 1:], whole(2, 1, 64, 200).cuda().mT
    k, v = k.expand(2, 3, -1, -1), bf16(2, 3, 400, 64, device="cuda")[:, :, ::2]
    fused = fw.fuse(lambda q, k, v: sdpa(q, k, v, scale=LN2))
    fused(*(x.contiguous() for x in (q, k, v)))
    assert_close(fused(q, k, v), sdpa(q.double(), k.double(), v.double(), scale=LN2))
