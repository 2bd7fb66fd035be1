"""Views, copies and writes: every tensor ends as it does in eager PyTorch."""

import pytest
import torch
from eager import assert_like_eager, function, whole
from support import bf16, like_pytorch

import fusewright as fw

LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "padded": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
}


ALIASES = [
    "y = x.T.contiguous(); y += 1; return y",
    "y = x.contiguous(); y += 1; return y",
    "y = x.contiguous(); x += 1; return y * 1",
    "y = x.reshape(-1); y *= 2; return y",
    "y = x.T.flatten(); y[1:] = 7; return y",
    "y = x[:, :4].reshape(-1); y -= 3; return y",
    "y = x[1:].reshape(-1); y -= 3; return y",
    "y = x.clone(); y += 1; return y",
    "y = x.float(); y += 1; return y",
    "y = x * 2; q, k = y.chunk(2); q *= 10; return y",
    "y = x * 2; q, k = y.chunk(2, -1); q *= 10; k += q; return y, q, k",
    "y = x * 2; z = y; z += 1; return y",
    "y = x * 2; z = y[0]; y += 1; return z",
    "y = x * 2; y[:, 2:5] = x[:, :3]; y[0] *= 3; return y",
    "y = x * 2; even, odd = y[:, ::2], y[:, 1::2]; even += 1; odd *= even; return even - odd",
    "y = x * 2; z = y.reshape(-1); z += 1; return y",
    "y = x.T * 2; z = y.contiguous(); z += 1; return y",
    "y = x * 1; y += 1; z = x ** 1; z += 1; return y + z",
    "y = x.sum(0); z = y[None]; z /= 2; return y",
    "x **= 2",
    "for row in x: row += 1",
    "for row in reversed(x): row += 1",
    "y = x + 1; z = y[:, 1]; z **= 3; return y",
    "bits = x.view(torch.int32); bits &= 0x7FFFFFFF; return x + 1",
    "y = x > 0; z = y[0]; z |= x[-1] < 0; return y",
    "y = (x > 0) * 1; z = y[0]; y += x.to(torch.int64) << 40; return z",
    "x[:, 0::2] = x[:, 1::2] + 1; x[:, 1::2] = 2",
    "x[1::2] = 0",
]


@pytest.mark.parametrize("body", ALIASES)
def test_a_write_reaches_the_tensors_that_it_reaches_in_pytorch(body):
    cases = [(4, layout) for layout in LAYOUTS.values()] + [(2, LAYOUTS["padded"])]
    cases += [(1, LAYOUTS["padded"])] * ("chunk(2)" not in body)
    calls = [lambda rows=rows, lay=lay: [lay(whole(rows, 8))] for rows, lay in cases]
    assert_like_eager(function(body), calls)


@pytest.mark.parametrize(
    "body",
    [
        "h = x + x; y = h.float(); y *= 3; return h, y",
        "y = x.float(); y += 1; return y",
        "y = (x * 64).to(x.dtype); y += 0.125; return y",
    ],
)
def test_a_cast_copies_where_pytorchs_type_is_narrow(body):
    assert_like_eager(function(body), [lambda: [whole(4, 8, dtype=torch.bfloat16) + 5]])


def test_a_float_argument_is_no_tensor():
    def fn(x, scale):
        before = scale
        scale *= 2
        half = kept = scale / 2
        half += 1
        return x * before + scale * kept + half

    assert_like_eager(fn, [lambda: [whole(2, 4), 3.0]])


def test_an_update_that_pytorch_refuses_makes_a_new_value():
    def fn(x):
        total, index = x.sum(-1, keepdim=True), fw.arange(8)
        total += x
        index /= 2
        return total + index

    x = whole(4, 8)
    assert torch.equal(fw.fuse(fn)(x), x.sum(-1, keepdim=True) + x + torch.arange(8) / 2)


def test_contiguous_returns_a_contiguous_tensor():
    fused, x = fw.fuse(lambda x: x.contiguous()), whole(4, 8)
    assert fused(x) is x
    assert fused(x[:, :5]).is_contiguous()
    assert torch.equal(fused(x[:, :5]), x[:, :5])


def test_a_write_that_only_reaches_a_copy_warns():
    out = torch.zeros(4, 8)
    with pytest.warns(UserWarning, match="does not reach the argument"):
        fw.fuse(function("x.reshape(-1).copy_(1)"))(out[:, :4])
    assert not out.any()


def test_strides_only_make_a_new_trace_where_a_write_shows_them():
    calls = [lambda lay=lay: [LAYOUTS[lay](whole(4, 8))] for lay in ("dense", "padded")]
    assert len(assert_like_eager(function("return x.reshape(-1) + 1"), calls)._traces) == 1


def test_updating_parts_of_a_product_stays_one_kernel():
    def fn(x, w):
        y = x @ w.T
        gate, up = y[:, ::2], y[:, 1::2]
        gate *= 2
        up += 1
        return gate * up

    assert len(fw.fuse(fn).lower(bf16(8, 64), bf16(128, 64)).kernels) == 1


def test_one_element_is_updated_once_beside_a_gemm_of_many_tiles():
    def fn(x, w, steps):
        y = x @ w.T
        steps[0] += 1
        return y

    like_pytorch(fn, bf16(300, 64), bf16(600, 64), torch.zeros(4))
