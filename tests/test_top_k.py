"""topk and cumsum give PyTorch's results. Its stable sort is the oracle for ties."""

import pytest
import torch
from support import bf16, like_pytorch, on_program, on_reference

import fusewright as fw
from fusewright.conformance.cases.primitives import SPECIAL, ties
from fusewright.conformance.cases.top_k import sorted_first
from fusewright.driver.simulated import Simulated


def assert_sorted_first(x, k, dim=-1, largest=True, ways=(on_reference, on_program)):
    values, indices = sorted_first(x, k, dim, largest)
    for way in ways:
        got = way(lambda x: x.topk(k, dim, largest), x)
        torch.testing.assert_close(got.values, values, rtol=0, atol=0, equal_nan=True)
        assert (got.indices.dtype, got.indices.tolist()) == (torch.int64, indices.tolist())
        assert (got.values.signbit() == values.signbit())[values == values].all()


@pytest.mark.parametrize("largest", [True, False])
def test_special_values_keep_their_order_and_the_sign_of_zero(run, largest):
    assert_sorted_first(torch.cartesian_prod(SPECIAL, SPECIAL), 2, largest=largest, ways=[run])


@pytest.mark.parametrize(("k", "dim"), [(0, 1), (1, 0), (5, 0), (7, 1), (9, -1), (64, 1)])
def test_ties_and_nan_along_any_axis(k, dim):
    x = ties(5, 67, 9, dtype=torch.bfloat16).make(0, torch.default_generator)
    assert_sorted_first(x, k, dim, largest=k != 7)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_the_extremes_of_integers(dtype, largest):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, 0, limits.max - 1, limits.max], dtype=dtype)
    assert_sorted_first(torch.cartesian_prod(values, values, values), 3, largest=largest)


@pytest.mark.parametrize(
    ("k", "message"),
    [(65, "from 0 to 64"), (-1, "from 0 to 64"), (2.0, "constant k"), (9, "has 8 elements")],
)
def test_a_k_out_of_range_names_the_limit(k, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.fuse(lambda x: x.topk(k))(torch.ones(2, 8))


def test_too_few_rows_are_refused_after_a_call_that_had_enough():
    fused = fw.fuse(lambda x: x.topk(3, 0).indices)
    assert fused(torch.arange(4.0)[:, None]).tolist() == [[3], [2], [1]]
    with pytest.raises(fw.FusewrightError, match="has 2 elements"):
        fused(torch.ones(2, 1))


@pytest.mark.parametrize(
    ("k", "length", "dtype", "largest"),
    [
        (1, 5001, torch.bfloat16, False),
        (2, 2049, torch.float32, True),
        (16, 6144, torch.float16, False),
        (17, 513, torch.float32, False),
        (50, 5003, torch.bfloat16, True),
        (64, 4096, torch.float32, True),
    ],
)
def test_ties_and_nan_in_long_rows(k, length, dtype, largest):
    x = torch.randn(6, length).to(dtype)
    x[1] = SPECIAL[torch.randint(len(SPECIAL), (length,))]
    x[2], x[3] = -torch.inf if largest else torch.nan, torch.arange(length) // 3
    x[4, :-7], x[5] = x[2, :-7], x[5].round().clamp(max=0)
    assert_sorted_first(x, k, largest=largest)
    assert_sorted_first(x.T.contiguous(), k, 0, not largest, ways=[on_reference])


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("dtype", "k"), [(torch.int32, 3), (torch.int32, 20), (torch.int64, 3)])
def test_integers_in_long_rows(dtype, k, largest):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, (2, 2, 2101), dtype=dtype)
    x[0, 0], x[0, 1] = limits.min, limits.max
    assert_sorted_first(x, k, largest=largest)


@pytest.mark.parametrize("k", [4, 40])
def test_one_function_takes_changing_batches_and_lengths(k):
    fused = fw.fuse(lambda x: x.topk(k), dynamic={"x": [0, 1]})
    for shape in [(2, 3000), (1, 3000), (7, 2049), (3, 4096), (2, 40), (5, 301)]:
        x = torch.randn(shape)
        for op in (fused, Simulated(fused.lower(x))):
            assert op(x).indices.tolist() == sorted_first(x, k)[1].tolist()
    assert len(fused._traces) == 2


@pytest.mark.parametrize("k", [8, 64])
@pytest.mark.parametrize("prepare", [lambda x, t: x.float() / t, lambda x, t: x * t + x.abs()])
def test_a_long_row_is_not_stored_after_elementwise_work(prepare, k):
    x, t = torch.empty(64, 128257, dtype=torch.bfloat16, device="meta"), torch.ones(64, 1)
    forecast = fw.fuse(lambda x, t: prepare(x, t).topk(k)).lower(x, t.to("meta"))._forecast()
    assert forecast.workspace < x.nbytes / 20


@pytest.mark.parametrize("experts", [9, 60, 128, 160, 256])
def test_a_routers_scores_are_never_written(experts):
    router = fw.fuse(lambda x, w: fw.softmax(x @ w.T).topk(8))
    assert len(router.lower(bf16(300, 256), bf16(experts, 256)).kernels) == 1


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("experts", [3, 60, 255])
def test_a_router_never_chooses_the_padding_of_its_tile(experts, largest):
    x, w = torch.ones(5, 8).bfloat16(), torch.randint(1, 4, (experts, 8)).bfloat16()
    w = -w if largest else w  # The zeros past the last expert would beat every score.
    got = on_program(lambda x, w: (x @ w.T).topk(3, largest=largest), x, w)
    values, indices = sorted_first(x.float() @ w.float().T, 3, largest=largest)
    assert (got.values.tolist(), got.indices.tolist()) == (values.tolist(), indices.tolist())


@pytest.mark.parametrize(
    ("experts", "k"), [(8, 1), (8, 2), (16, 2), (32, 4), (60, 4), (128, 8), (256, 8)]
)
def test_a_router_keeps_its_choice_in_its_epilogue_before_a_sort(experts, k):
    def route(x, w):
        best, ids = (x @ w.T).topk(k)
        return best, *fw.sort_by_group(ids, experts)

    router = fw.fuse(route).lower(bf16(300, 256), bf16(experts, 256))._program.kernels[0]
    assert not any(store.buffer.shape[-1] == experts for store in router.stores)


@pytest.mark.parametrize("length", [0, 1, 37, 256, 257, 4096, 4099])
@pytest.mark.parametrize("dim", [0, -1])
def test_running_totals_of_any_length(length, dim):
    x = torch.randn(3, length).movedim(-1, dim).contiguous()
    like_pytorch(lambda x: (x.cumsum(dim), (x > 0).cumsum(dim)), x)


def test_running_totals_as_kernels(run):
    x = torch.randint(-(2**31), 2**31, (3, 300), dtype=torch.int32)
    torch.testing.assert_close(run(lambda x: x.cumsum(1), x), x.cumsum(1))


@pytest.mark.parametrize("length", [40, 700])
def test_infinity_and_nan_only_reach_later_totals(length):
    x = torch.ones(2, length)
    x[0, 20], x[1, 35] = torch.inf, torch.nan
    like_pytorch(lambda x: x.cumsum(1), x)


def test_one_function_takes_running_totals_of_changing_lengths():
    fused = fw.fuse(lambda x: x.cumsum(0, dtype=torch.int32))
    for length in (5, 300, 256, 301, 5000, 1):
        x = torch.randint(9, (length, 2))
        torch.testing.assert_close(fused(x), x.cumsum(0, dtype=torch.int32))
    assert len(fused._traces) <= 4
