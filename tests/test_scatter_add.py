"""`index_add` and `scatter_add`, against PyTorch."""

import math

import pytest
import torch
from support import bf16, like_pytorch, on_reference

import fusewright as fw


def index_add(table, index, source):
    return table.index_add(0, index, source)


def in_place(table, index, source):
    return table.index_add_(0, index, source)


def skipping(table, index, source):
    inside = (index >= 0) & (index < len(table))
    return table.index_add_(0, index[inside], source[inside])


def whole(*shape):
    """Sums of these are exact in any order."""
    return torch.randint(-9, 10, shape).float()


def with_fixed_count(fn):
    """A fixed number of indices takes fewer kernels, which the reference runs far sooner."""

    def fixed(table, index, source):
        int(math.prod(index.shape))
        return fn(table, index, source)

    return fixed


INDICES = {
    "uniform": lambda rows, count: torch.randint(rows, (count,)),
    "one row": lambda rows, count: torch.full((count,), rows - 1),
    "skewed": lambda rows, count: (torch.rand(count) ** 8 * rows).long(),
    "falling": lambda rows, count: (count - 1 - torch.arange(count)) * rows // count,
}


def test_one_trace_serves_any_count_and_any_skew():
    op = fw.fuse(index_add)
    for rows, count in (9, 2), (1, 1), (40, 9), (3, 65), (700, 1025):
        for make in INDICES.values():
            args = whole(rows, 3), make(rows, count), whole(count, 3)
            assert op(*args).equal(index_add(*args))
    assert len(op._traces) == 1


@pytest.mark.exhaustive
def test_more_indices_than_one_merge_sorts():
    count = 66_000
    args = whole(300), INDICES["skewed"](300, count), whole(count)
    assert on_reference(index_add, *args).equal(index_add(*args))


@pytest.mark.parametrize("rows", [5, 100], ids=["all rows", "only the named rows"])
def test_an_index_out_of_range_adds_nothing(rows):
    index = torch.tensor([4, -1, rows, 0, 4, -(2**63), 2**63 - 1, 2**32, 2**32 + 1, 1, rows - 1])
    args = bf16(rows, 6), index, bf16(len(index), 6)
    like_pytorch(with_fixed_count(in_place), *args, oracle=skipping)


def test_adding_in_place_to_a_long_table_moves_only_the_named_rows():
    table, source = (torch.empty(rows, 512, device="meta") for rows in (100_000, 300))
    program = fw.fuse(in_place).lower(table, torch.arange(300).to("meta"), source)._program
    moved = sum(kernel.bytes_moved({"S0": 100_000, "S1": 300}) for kernel in program.kernels)
    assert moved < table.nbytes / 10


def test_a_long_table_is_read_once_and_gets_the_bits_of_a_short_one():
    table, index, source = torch.randn(90, 8), torch.randint(6, (40,)), torch.randn(40, 8)
    fused = [fw.fuse(with_fixed_count(index_add)) for _ in range(2)]
    long, short = fused[0](table, index, source), fused[1](table[:6], index, source)
    assert long.equal(torch.cat([short, table[6:]]))
    *_, last = fused[0].lower(table, index, source)._program.kernels
    assert not last.loops


def test_later_reads_and_writes_see_an_addition_in_place():
    def read(table, index, source):
        before = table.sum(0)
        return before, table.index_add_(0, index, source, alpha=-2).sum(0)

    def written(table, index, source):
        table.index_add_(0, index, source)[1:].index_add_(0, index, source)

    for fn in read, written:
        like_pytorch(with_fixed_count(fn), whole(50, 4), torch.tensor([7, 0, 7, 48]), whole(4, 4))


def test_other_rows_keep_their_bits_beside_nan_and_infinity():
    table, source = torch.full((5, 2), -0.0), whole(20, 2)
    source[0, 0], source[1, 1], index = math.nan, math.inf, torch.arange(20) % 4
    got, want = on_reference(index_add, table, index, source), index_add(table, index, source)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert got[4].signbit().all()


@pytest.mark.parametrize("rows, count, width", [(4, 0, 3), (0, 0, 3), (4, 6, 0)])
def test_empty_tensors(rows, count, width):
    args = bf16(rows, width), torch.zeros(count, dtype=torch.int64), bf16(count, width)
    like_pytorch(lambda *args: (index_add(*args), in_place(*args)), *args)


@pytest.mark.parametrize(
    "fn, table, index, source",
    [
        (lambda t, i, s: t.index_add(1, i, s), (2, 5, 3), (11,), (2, 11, 3)),
        (lambda t, i, s: t.index_add_(-1, i.to(torch.int32), s), (3, 40), (6,), (3, 6)),
        (lambda t, i, s: t.index_add(0, i * 0, s, alpha=0.5), (), (), ()),
        (
            lambda t, i, s: (t * 0).index_add(0, i.flatten(), s.flatten(0, 1) * 2),
            (5, 4),
            (3, 2),
            (3, 2, 4),
        ),
        (lambda t, i, s: t.scatter_add(0, i, s), (5, 4), (7, 3), (8, 4)),
        (lambda t, i, s: t.scatter_add_(-1, i, s), (2, 3, 5), (2, 3, 9), (2, 3, 9)),
        (lambda t, i, s: t.scatter_add(0, i[:, None].expand(-1, 4), s), (5, 4), (7,), (7, 4)),
        (lambda t, i, s: t.scatter_add(1, i[:, None].expand(-1, 4), s), (7, 5), (7,), (7, 4)),
    ],
)
def test_other_axes_and_spellings(fn, table, index, source):
    like_pytorch(with_fixed_count(fn), whole(*table), torch.randint(5, index), whole(*source))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
def test_counts_are_exact_and_keep_their_type(dtype):
    large = 2**60 + 1 if dtype == torch.int64 else 1
    args = torch.zeros(9, dtype=dtype), torch.randint(7, (7,)), torch.full((7,), large).to(dtype)
    got = on_reference(index_add, *args)
    assert got.dtype == dtype and got.equal(index_add(*args))


def test_an_expanded_index_is_sorted_once_and_not_for_each_column():
    def expanded(table, index, source):
        return table.scatter_add(0, index[:, None].expand(-1, 8), source)

    args = whole(5, 8), torch.arange(4), whole(4, 8)
    sources = ([k.source for k in fw.fuse(fn).lower(*args).kernels] for fn in (expanded, index_add))
    assert next(sources) == next(sources)


@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda t, i: t.index_add(0, i[None], t), "takes a vector"),
        (lambda t, i: t.index_add(0, i[:2], t), r"Give it the shape \(2, 3\)"),
        (lambda t, i: t.index_add(0, i * 1.0, t), "rows are chosen by integers"),
        (lambda t, i: t.index_add(2, i, t), "has no axis 2"),
        (lambda t, i: i.index_add(0, i, t[:, 0]), "int64 cannot hold sums of .*float32"),
        (lambda t, i: t.scatter_add(0, i, t), "needs as many axes"),
        (lambda t, i: t.scatter_add(0, i[:, None], t[:2]), "Axis 0 is 4 in the index"),
        (lambda t, i: t[0, :1].expand(2**31).index_add(0, i, t[:, 0]), r"limit on both is 2\^30"),
    ],
)
def test_errors(fn, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.fuse(fn)(whole(4, 3), torch.arange(4))
