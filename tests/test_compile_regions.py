"""Where the `torch.compile` backend draws its regions, and what crosses their borders."""

import re

import pytest
import torch
from support import bf16
from test_compile import (  # noqa: F401
    assert_like_eager,
    before_lowering,
    compiled,
    fresh,
    matmuls_left,
)
from torch._inductor.fx_passes import pad_mm
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from fusewright.integrations import inductor
from fusewright.integrations.inductor.nodes import element_count


@pytest.fixture
def stored(monkeypatch):
    """The type and the element count of each result of a region."""
    found = set()

    def record(encoded):
        found.update((x.meta["val"].dtype, element_count(x)) for x in encoded.outputs)

    before_lowering(monkeypatch, record)
    return found


@pytest.fixture
def given(monkeypatch):
    """For each region, the type and the shape of each input, with its axes in memory order."""
    found = []

    def record(encoded):
        found.append([(x.dtype, *x.shape) for x in encoded.examples()])

    before_lowering(monkeypatch, record)
    return found


@torch.no_grad()
def test_a_region_widens_for_itself_what_inductor_widens_too(given):
    def fn(x):
        wide = x.float()
        return wide * wide.square().mean(-1, keepdim=True).rsqrt(), wide.cumsum(0)

    x = bf16(5, 64)
    for got, want in zip(compiled(fn)[0](x), fn(x), strict=True):
        assert_like_eager(got, want)
    assert given == [[(torch.bfloat16, 5, 64)]]


@torch.no_grad()
def test_a_gains_gradient_is_summed_where_its_terms_are_read():
    def fn(dy, x, w):
        dx = dy * x - (dy * x).mean(-1, keepdim=True)
        return dx @ w, (dy * x).sum((0, 1)), dy.sum(0)

    args, (fast, report) = (bf16(3, 5, 64), bf16(3, 5, 64), bf16(64, 32)), compiled(fn)
    for got, want in zip(fast(*args), fn(*args), strict=True):
        assert_like_eager(got, want)
    (left,) = (node for nodes in report.left.values() for node in nodes)
    assert left.args[1] == [0] and report.taken.total() == 1, report


def test_the_gradient_of_rope_reaches_its_gemms_as_one_dense_tensor(given):
    """Inductor would otherwise store each half padded with zeros, for us to add and transpose."""

    def fn(x, w, cos):
        q = (x @ w).view(3, 5, 2, 32).transpose(1, 2)
        return q * cos + torch.cat([-q[..., 16:], q[..., :16]], -1) * cos.flip(0)

    x, w, cos = bf16(3, 5, 48).requires_grad_(), bf16(48, 64).requires_grad_(), bf16(5, 32)
    dy = bf16(3, 2, 5, 32)
    ours, theirs = (torch.autograd.grad(f(x, w, cos), (x, w), dy) for f in (compiled(fn)[0], fn))
    for got, want in zip(ours, theirs, strict=True):
        assert_like_eager(got, want)
    assert [each[1:] for each in given[-1] if len(each) == 5] == [(3, 5, 2, 32)]


def test_the_gradient_of_repeated_heads_reaches_its_gemms_in_their_order(given):
    """Inductor sums over the repeats, and would otherwise store each head's tokens together."""

    def fn(x, w):
        v = (x.relu() @ w).view(3, 5, 2, 32).transpose(1, 2)
        return v[:, :, None].expand(3, 2, 4, 5, 32).reshape(3, 8, 5, 32)

    x, w, dy = bf16(3, 5, 48).requires_grad_(), bf16(48, 64).requires_grad_(), bf16(3, 8, 5, 32)
    ours, theirs = (torch.autograd.grad(f(x, w), (x, w), dy) for f in (compiled(fn)[0], fn))
    for got, want in zip(ours, theirs, strict=True):
        assert_like_eager(got, want)
    assert [each[1:] for each in given[-1] if len(each) > 4] == [(3, 5, 2, 32)]


def test_the_gradient_of_silu_has_no_exact_division(monkeypatch):
    found = []
    before_lowering(monkeypatch, lambda each: found.append(each.text))

    def fn(x, w, down):
        return functional.silu(x @ w) @ down

    args = [x.requires_grad_() for x in (bf16(7, 32), bf16(32, 64), bf16(64, 16))]
    ours, theirs = (torch.autograd.grad(f(*args).sum(), args) for f in (compiled(fn)[0], fn))
    for got, want in zip(ours, theirs, strict=True):
        assert_like_eager(got, want)
    assert "sigmoid" in found[-1] and not re.search("reciprocal|div", found[-1])


def test_no_region_holds_both_the_logits_and_their_gradient(given):
    """Inductor frees the logits before the matmuls allocate their results."""

    def fn(x, w, labels):
        return functional.cross_entropy((functional.rms_norm(x, (32,)) @ w.T).float(), labels)

    x, w, labels = bf16(7, 32).requires_grad_(), bf16(96, 32).requires_grad_(), torch.arange(7)
    fast, report = compiled(fn)
    ours, theirs = (torch.autograd.grad(f(x, w, labels), (x, w)) for f in (fast, fn))
    for got, want in zip(ours, theirs, strict=True):
        assert_like_eager(got, want)
    left = report.left["no matmul or norm could share its kernel"]
    assert torch.ops.aten.exp.default in [node.target for node in left]
    assert given[-1].count((torch.bfloat16, 7, 96)) == 1 and not matmuls_left(report)


@torch.no_grad()
def test_embeddings_are_added_before_they_are_stored(given):
    def fn(words, places, ids):
        rows = functional.embedding(ids, words) * 8 + functional.embedding(ids // 2, places)
        return functional.layer_norm(rows, (64,))

    args = bf16(9, 64), bf16(5, 64), torch.randint(9, (3, 5))
    assert_like_eager(compiled(fn)[0](*args), fn(*args))
    assert given == [[(torch.bfloat16, 3, 5, 64)]]


PICKS = {
    "cross-entropy": lambda y, labels: functional.cross_entropy(y.float(), labels),
    "scaled": lambda y, labels: functional.cross_entropy(y.relu().float() * 3, labels),
    "index": lambda y, labels: y.float().log_softmax(-1)[torch.arange(len(y)), labels],
    "gather": lambda y, labels: y.float().softmax(-1).gather(1, labels[:, None]),
    "half a row": lambda y, labels: (y * y).float().chunk(2, -1)[1].gather(1, labels[:, None]),
    "shifted": lambda y, labels: functional.cross_entropy(y.float()[:-1], labels[1:]),
}


@pytest.mark.parametrize("name", PICKS)
def test_what_a_gather_picks_from_is_not_stored_in_fp32(name, stored):
    def fn(x, w, labels):
        return PICKS[name]((x * 2) @ w.T, labels)

    x, w, labels = bf16(7, 32), (bf16(96, 32) / 8).requires_grad_(), torch.randint(48, (7,))
    got, want = compiled(fn, fullgraph=True)[0](x, w, labels), fn(x, w, labels)
    assert_like_eager(got, want)
    assert_like_eager(*(torch.autograd.grad(y.sum(), w)[0] for y in (got, want)))
    assert stored and not any(dtype == torch.float32 and count > 7 for dtype, count in stored)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PICKS)
@torch.no_grad()
def test_inductor_computes_only_what_a_gather_picks(name, as_programs):
    def fn(x, w, labels):
        return PICKS[name]((x * 2) @ w.T, labels)

    args = bf16(7, 32), bf16(96, 32) / 8, torch.randint(48, (7,))
    got, (code,) = run_and_get_code(torch.compile(fn, backend=inductor.backend), *args)
    assert_like_eager(got, fn(*args))
    assert "fusewright.region" in code and not re.search(r"\([67], 96\).*float32", code)


@pytest.mark.parametrize("dim", [(), (1,), ((0, 1), True)])
@torch.no_grad()
def test_any_joins_a_region(dim):
    """Inductor puts one into every softmax whose operand is scaled."""

    def fn(x, w):
        return ((x @ w) > 3).any(*dim), (x @ w).relu().any(*dim)

    x, w = bf16(40, 32).round(), torch.eye(32, 3).bfloat16() * 2
    fast, report = compiled(fn)
    assert all(map(torch.equal, fast(x, w), fn(x, w))) and not report.left, report


@torch.no_grad()
def test_a_gather_copies_no_work_that_reads_more_than_it_writes(stored):
    def fn(x, gate, up, rows):
        return ((x @ gate).float().exp() * (x @ up).float())[rows]

    args = bf16(8, 32), bf16(32, 96) / 8, bf16(32, 96), torch.tensor([5, 1])
    assert_like_eager(compiled(fn)[0](*args), fn(*args))
    assert stored == {(torch.float32, 8 * 96)}


@pytest.fixture
def always_padded(monkeypatch):
    """Inductor's own pass, as on a GPU where each padding seems to pay."""
    monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    with torch._inductor.config.patch(force_shape_pad=True):
        yield


@pytest.mark.parametrize(("hidden", "stays_padded"), [(64, False), (61, True)])
@torch.no_grad()
def test_padding_stays_only_where_it_aligns_a_matrix(hidden, stays_padded, always_padded):
    def fn(x, up, bias, down):
        return (torch.addmm(bias, x * 2, up.T).relu() @ down.T).tanh()

    args = bf16(37, 32), bf16(hidden, 32) / 8, bf16(hidden), bf16(32, hidden) / 8
    fast, report = compiled(fn)
    assert_like_eager(fast(*args), fn(*args))
    assert ("constant_pad_nd" in str(report)) == stays_padded
    assert stays_padded or (report.taken.total(), report.left) == (1, {})


def test_a_weights_gradient_sums_over_unpadded_tokens(always_padded):
    def fn(x, w):
        return ((x * 2) @ w.T).tanh()

    x, w, (fast, report) = bf16(37, 32), (bf16(64, 32) / 8).requires_grad_(), compiled(fn)
    assert_like_eager(*(torch.autograd.grad(f(x, w).sum(), w)[0] for f in (fast, fn)))
    assert "constant_pad_nd" not in str(report)
