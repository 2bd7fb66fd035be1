"""any, all, argmax and gathers give PyTorch's results and types, and read their rows once."""

import pytest
import torch
from eager import function
from support import bf16, like_pytorch, on_program, on_reference

import fusewright as fw
from fusewright.conformance.cases.primitives import SPECIAL, ties


def assert_as_pytorch(body, *args, ways=(on_reference, on_program)):
    """Nothing here rounds, so PyTorch in the same types is exact."""
    fn = function(f"return [{body}]", ", ".join("xijk"[: len(args)]))
    for way in ways:
        torch.testing.assert_close(way(fn, *args), fn(*args), rtol=0, atol=0, equal_nan=True)


def with_ties(*shape, dtype=torch.float32):
    return ties(*shape, dtype=dtype).make(0, torch.default_generator)


def test_each_pair_of_special_values_is_ordered_as_in_pytorch(run):
    other_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([SPECIAL, other_nans])
    pairs = torch.cartesian_prod(values, values)
    assert_as_pytorch("*x.max(1), *x.min(1)", pairs, ways=[run])


@pytest.mark.parametrize("dim", [0, 1, -1, None])
def test_ties_and_nan_along_any_axis(dim):
    body = f"x.argmax({dim}), x.argmin(dim={dim}, keepdim=True)"
    assert_as_pytorch(body, with_ties(5, 37, 9, dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_the_extremes_of_integers(dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, limits.min + 1, 0, limits.max - 1, limits.max], dtype=dtype)
    triples = torch.cartesian_prod(values, values, values)
    assert_as_pytorch("*x.max(1), *x.min(1, True), x.argmax(), x.min()", triples)


def test_the_other_forms_of_max_and_min():
    body = "x.max(), x.max(i), x.min(other=i), *(x > 0).max(0), *x[:, :1].min(1), *x[0, 0].max(0)"
    assert_as_pytorch(body, with_ties(4, 6), with_ties(6))
    result = on_reference(lambda x: x.max(dim=1), torch.tensor([[1.0, 3, 3]]))
    assert (result.values.item(), result.indices.item()) == (3, 1)


def test_a_row_too_long_for_one_key(monkeypatch):
    """Keys with two bits for the position make short rows take that way too."""
    monkeypatch.setattr("fusewright.frontend.selection._POSITION_BITS", 2)
    assert_as_pytorch("x.argmax(1), x.argmin(1)", with_ties(20, 9))


def test_an_empty_axis_is_refused_after_a_call_that_had_rows():
    fused = fw.fuse(lambda x: x.argmax(0))
    assert fused(torch.eye(3)).tolist() == [0, 1, 2]
    with pytest.raises(fw.FusewrightError, match="Axis 0 is empty"):
        fused(torch.ones(0, 3))


@pytest.mark.parametrize("dim", [None, 1, (0, -1), ()])
@pytest.mark.parametrize("rows", [3, 0])
def test_any_and_all(dim, rows):
    x = with_ties(4, 3, 2)[:, :rows]
    body = f"x.any({dim}), x.all({dim}, True), (x > 0).any(dim={dim}), i.all({dim})"
    assert_as_pytorch(body, x, (x > 0).to(torch.uint8) * 7)


def test_softmax_takes_its_axis_by_name():
    x = torch.randn(5, 6)
    torch.testing.assert_close(on_reference(lambda x: fw.softmax(x, dim=0), x), x.softmax(0))


@pytest.mark.parametrize(
    "body",
    [
        "x[:, i], x[..., j - 3], x[1, :, i], x[None, 1:, i, None]",
        "x[i, i], x[:, j, i], x[i, :, j], x[i, None, i], x[i, 0, i]",
        "x[i[0], :, i], x[:, i[1], j], x[i[0], i[1]]",
        "x.index_select(0, i), x.index_select(-1, i.to(torch.int32)), x.index_select(1, i[0])",
        "x.gather(0, k), x.gather(1, k), x.gather(dim=-1, index=k), x[0, 0].gather(0, i)",
        "x.mT.gather(1, k), (-x).gather(2, k), (-x).gather(1, k[:, :1]), x.gather(0, k[:0])",
        "x.take_along_dim(j[None], 1), x[:1].take_along_dim(j[:, None], 2), x.take_along_dim(j)",
    ],
)
def test_gathers(body):
    i, j, k = (torch.randint(4, shape) for shape in [(6,), (2, 6), (3, 4, 2)])
    assert_as_pytorch(body, with_ties(4, 5, 6) + torch.randn(4, 5, 6), i, j, k)


def test_an_index_out_of_range_takes_the_nearest():
    x, index = torch.arange(6.0).view(2, 3), torch.tensor([[-1, 7], [-9, 1]])
    assert on_program(lambda x, i: x.gather(1, i), x, index).tolist() == [[2, 2], [3, 4]]


def test_one_trace_of_a_gather_serves_every_row_count():
    fused = fw.fuse(lambda x, i: (x.gather(1, i), x[fw.arange(x.shape[0]), i[:, 0]]))
    for rows in (5, 9):
        x, i = torch.randn(rows, 8), torch.randint(8, (rows, 3))
        fw.freeze(rows == 9)
        try:
            results = fused(x, i)
        finally:
            fw.freeze(False)
        torch.testing.assert_close(results, (x.gather(1, i), x[range(rows), i[:, 0]]))
    assert len(fused.lower(x, i).kernels) == 1


@pytest.mark.parametrize(
    "body",
    [
        "y.argmax(-1)",
        "(fw.softcap(y.to(x.dtype), 30.0) / t[:, None] - fw.log(-fw.log(u))).max(-1)",
        "(y - fw.logsumexp(y, keepdim=True))[fw.arange(x.shape[0]), t], y.argmax(-1)",
    ],
)
def test_an_lm_head_does_not_write_its_logits(body):
    fn = function(f"y = x @ w.T; return {body}", "x, w, u, t")
    args = bf16(64, 64), bf16(5003, 64), torch.rand(64, 5003), torch.arange(64)
    program = fw.fuse(fn).lower(*args, target="sm89")._program
    assert len(program.kernels) == 2
    assert all(store.value.op.endswith("reduce") for store in program.kernels[0].stores)


def test_a_targets_log_probability():
    def fn(x, w, targets):
        y = x @ w.T
        return (y - fw.logsumexp(y, keepdim=True)).gather(-1, targets)

    def exactly(x, w, targets):
        return (x @ w.T).log_softmax(-1).gather(-1, targets)

    like_pytorch(fn, bf16(9, 64), bf16(300, 64), torch.randint(300, (9, 1)), oracle=exactly)


@pytest.mark.parametrize("target", ["sm89", "sm120"])
def test_a_few_long_rows_are_split(target):
    lowered = fw.fuse(lambda x: x.max(-1)).lower(bf16(2, 1 << 18), target=target)
    assert "split into 16 ranges" in lowered.explain()
