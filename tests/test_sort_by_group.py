"""`sort_by_group`, against PyTorch's stable sort."""

import pytest
import torch
from support import on_program, on_reference

import fusewright as fw
from fusewright.conformance.cases.routing import sorted_exactly
from fusewright.frontend import grouping


def sort(ids, groups):
    return fw.sort_by_group(ids, groups)


def check(results, ids, groups):
    assert [r.dtype for r in results] == [torch.int64, torch.int64, torch.int32]
    for got, want in zip(results, sorted_exactly(ids.long(), groups), strict=True):
        assert got.shape == want.shape and got.tolist() == want.tolist()


def test_the_results_by_example():
    order, place, offsets = on_reference(sort, torch.tensor([[2, 9], [0, 2], [-1, 0]]), 4)
    assert order.tolist() == [2, 5, 0, 3, 1, 4]
    assert place.tolist() == [[2, 4], [0, 3], [5, 1]]
    assert offsets.tolist() == [0, 2, 2, 4, 4]


def test_one_trace_of_two_kernels_serves_up_to_8192_tokens():
    op = fw.fuse(sort)
    for tokens in (3, 1, 31, 32, 33, 100):
        ids = torch.randint(-1, 18, (tokens, 8))
        check(op(ids, 16), ids, 16)
    assert len(op.lower(torch.empty(8192, 8, dtype=torch.int64), 16).kernels) == 2
    assert len(op._traces) == 1


@pytest.mark.parametrize("run", [on_reference, on_program])
@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (4, 0), (5, 1), (3, 7, 6), (3, 100)])
def test_any_shape(run, shape):
    ids = torch.randint(-2, 7, shape)
    check(run(sort, ids, 5), ids, 5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_the_extremes_of_each_type_are_in_no_group(dtype):
    info = torch.iinfo(dtype)
    ids = torch.tensor([info.max, 1, info.min, 0, info.max // 2 + 2, 1], dtype=dtype)
    check(on_program(sort, ids, 2), ids, 2)


def test_either_side_of_each_change_of_method(monkeypatch):
    monkeypatch.setattr(grouping, "_BLOCKS", (4, 8))
    op = fw.fuse(sort)
    for tokens in (8, 9, 32, 33):
        for ids in torch.randint(-1, 4, (tokens, 2)), torch.full((tokens, 2), 2):
            check(op(ids, 3), ids, 3)
    assert len(op._traces) == 3


@pytest.mark.parametrize(
    ("dtype", "groups", "message"),
    [
        (torch.float32, 4, "tensor of integers"),
        (torch.bool, 4, "tensor of integers"),
        (torch.int32, 0, "1 or more"),
        (torch.int32, 4.0, "number of groups"),
        (torch.int32, 2**31, r"the limit on both is 2\^30"),
    ],
)
def test_bad_arguments(dtype, groups, message):
    with pytest.raises(fw.FusewrightError, match=message):
        on_reference(sort, torch.zeros(3, dtype=dtype), groups)
