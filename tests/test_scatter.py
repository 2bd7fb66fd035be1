"""`scatter_rows` into the paged caches that inference engines keep."""

import pytest
import torch
from eager import assert_like_eager, function, whole
from support import bf16, like_pytorch

import fusewright as fw
from fusewright.runtime.call import Call
from fusewright.runtime.guards import require_match

PAGES, SLOTS, HEADS, SIZE = 5, 4, 3, 8

CACHES = {
    "view": ((PAGES, SLOTS, HEADS, SIZE), "cache.view(-1, HEADS, SIZE), slots"),
    "flatten": ((PAGES, SLOTS, HEADS, SIZE), "cache.flatten(0, 1), slots"),
    "rows": ((PAGES, SLOTS, HEADS, SIZE), "cache.view(-1, HEADS * SIZE), slots"),
    "k and v first": ((2, PAGES, SLOTS, HEADS, SIZE), "cache.view(2, -1, HEADS, SIZE)[1], slots"),
    "some heads": ((PAGES, SLOTS, HEADS + 2, SIZE), "cache.flatten(0, 1)[:, 2:], slots"),
    "pair": ((PAGES, SLOTS, HEADS, SIZE), "cache, pair"),
    "k and v in a page": ((PAGES, 2, SLOTS, HEADS, SIZE), "cache[:, 1], pair"),
    "heads first": ((PAGES, HEADS, SLOTS, SIZE), "cache.transpose(1, 2), pair"),
}


def paged(place):
    """The function, and the same in PyTorch for the slots that are in range."""
    head = f"HEADS, SIZE = {HEADS}, {SIZE}; "
    pair = f"pair = slots // {SLOTS}, slots % {SLOTS}; dst, index = {place}; "
    rows = "k.reshape(k.shape[0], *dst.shape[-1 - (dst.ndim > 2):]) * 2"
    kept = f"ok = (slots >= 0) & (slots < {PAGES * SLOTS}); k, slots = k[ok], slots[ok]; "
    return (
        function(f"{head}{pair}fw.scatter_rows(dst, index, {rows})", "cache, slots, k"),
        function(f"{head}{kept}{pair}dst[index] = {rows}", "cache, slots, k"),
    )


@pytest.mark.parametrize("name", CACHES)
def test_scatter_into_a_paged_cache(name):
    shape, place = CACHES[name]
    slots = torch.tensor([19, 0, -1, 6, 20, 9, 3])
    calls = [lambda n=n: [whole(*shape) + 20, slots[:n], whole(n, HEADS, SIZE)] for n in (7, 2, 0)]
    fn, eager = paged(place)
    fused = assert_like_eager(fn, calls, eager)
    assert len(fused._traces) == 1
    assert len(fused.lower(*calls[0]()).kernels) == 1


def test_a_page_and_a_slot_are_each_checked(run):
    cache = torch.zeros(3, 2, 4, 8)
    page, slot = torch.tensor([0, 0, 1, 3, 2, 1]), torch.tensor([4, 1, -1, 0, 3, 2]).int()

    def fn(cache, page, slot, k, mask):
        fw.scatter_rows(cache, (page, slot), k, mask)

    run(fn, cache[:, 1], page, slot, torch.arange(1.0, 7)[:, None], torch.arange(6) < 5)
    assert cache[..., 7].tolist() == [
        [[0] * 4, [0, 2, 0, 0]],
        [[0] * 4, [0] * 4],
        [[0] * 4, [0, 0, 0, 5]],
    ]


def test_a_cache_with_other_strides_is_traced_again_or_refused():
    fn, eager = paged("cache, pair")
    shape = PAGES, SLOTS, HEADS, SIZE
    caches = [
        lambda: whole(*shape),
        lambda: whole(PAGES, 2, *shape[1:])[:, 1],
        lambda: whole(PAGES, HEADS, SLOTS, SIZE).transpose(1, 2),
        lambda: whole(PAGES, SLOTS, HEADS, SIZE + 3)[..., :SIZE],
    ]
    slots, k = torch.tensor([19, 0, 6]), whole(3, HEADS, SIZE)
    fused = assert_like_eager(fn, [lambda c=c: [c(), slots, k] for c in caches], eager)
    compiled = fused.lower(caches[0](), slots, k)._interface
    call = Call("fn", compiled.signature, [caches[1](), slots, k], {})
    with pytest.raises(fw.FusewrightError, match=r"must have the strides \(96, 24, 8, 1\)"):
        require_match(call, compiled)
    with pytest.raises(fw.FusewrightError, match=r"not evenly spaced.*\(page, slot\)"):
        fw.fuse(paged("cache.view(-1, HEADS, SIZE), slots")[0])(caches[1](), slots, k)


def test_a_scatter_leaves_what_is_read_of_the_cache_as_it_was(run):
    def fn(cache, page, slot):
        fw.scatter_rows(cache, (page, slot), cache[1] + 100)

    cache, expected = whole(2, 4, 8), whole(2, 4, 8)
    page, slot = torch.tensor([1, 1, 1, 1]), torch.tensor([1, 2, 3, 0])
    expected[page, slot] = expected[1] + 100
    run(fn, cache, page, slot)
    assert torch.equal(cache, expected)


def test_a_scatter_of_rows_that_are_read_from_its_own_destination():
    def update(table, index, w):
        fw.scatter_rows(table, index, table[index - 1] @ w + table[index])

    def exactly(table, index, w):
        table[index] = table[index - 1] @ w + table[index]

    like_pytorch(update, bf16(9, 64), torch.tensor([3, 4, 8]), bf16(64, 64), oracle=exactly)
