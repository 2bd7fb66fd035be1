"""The attention skeleton: what is found, which keys are walked, and how it rounds."""

import math
import random

import pytest
import torch
from support import bf16, on_triton, output_of, python, sampled
from test_first_use import verdicts
from test_gradients import ROUNDED
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusewright as fw
from fusewright.conformance.case import assert_close, poisoned
from fusewright.conformance.cases import CASES, attention
from fusewright.conformance.cases.attention import LN2
from fusewright.conformance.cases.softmaxes import softmax_exactly
from fusewright.driver.simulated import Simulated
from fusewright.ir.kernels import reachable

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = [case.name for case in attention.CASES]
BACKENDS = pytest.mark.parametrize("backend", ["triton", "cute"])
RUNNING = pytest.mark.parametrize(
    "backend", ["triton", pytest.param("cute", marks=pytest.mark.gpu)]
)


def lowered(fn, *args, **options):
    return fw.fuse(fn, **options).lower(*args, target="sm90")


def skeletons(fn, *args, **options):
    return [kernel.skeleton for kernel in lowered(fn, *args, **options)._program.kernels]


def run(fn, *args, **options):
    with poisoned():
        return fw.fuse(fn, **options)(*(x.to(DEVICE) for x in args)).cpu()


def whole(*shape, spread=1.0):
    return (spread * torch.randn(shape)).round().bfloat16()


def built_in(q, k, v):
    return sdpa(q, k, v)


def plain(q, k, v):
    return fw.softmax(q @ k.mT).to(v.dtype) @ v


@pytest.mark.parametrize("name", NAMES)
@BACKENDS
def test_no_scores_are_stored(name, backend):
    program = CASES[name].lower("sm90", backend)._program
    *before, kernel = program.kernels
    assert kernel.skeleton == "attention" and len(before) == (name == "attend-packed")
    assert all(len(buffer.shape) == 1 for buffer in program.temporaries)


@pytest.mark.parametrize("name", sampled(NAMES[::-1], 3))
def test_in_triton(name):
    CASES[name].check(CASES[name].lower("sm90", "triton").compile(), DEVICE)


@pytest.mark.parametrize("name", sampled(NAMES, 8))
def test_on_the_reference_of_its_tiles(name):
    CASES[name].check(Simulated(CASES[name].lower("sm90", "triton")), "cpu")


@pytest.mark.skipif(DEVICE == "cuda", reason="it needs Triton's interpreter")
@pytest.mark.parametrize("name", sampled(NAMES[::-1], len(NAMES)))
def test_its_self_tests_pass(name):
    low = CASES[name].lower("sm89")

    def function(kernel, variant):
        return low._context.backend.load(low._source(kernel, variant), low._context.target)

    assert set(verdicts(low, function)) == {"passed"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@RUNNING
def test_the_only_error_is_one_rounding_of_each_weight(dtype, backend):
    q, k, v = (torch.randn(2, n, 64).to(dtype) for n in (70, 300, 300))
    weights = (q.double() @ k.double().mT / 8).softmax(-1)
    error = (run(built_in, q, k, v, backend=backend) - weights @ v.double()).abs()
    bound = torch.finfo(dtype).eps / 2 * (weights @ v.double().abs())
    assert (error <= bound).all() and error.max() > 0


def position_mask(source, depth):
    """The text of a mask over `i` for queries, `j` for keys and `n` for a length."""
    number = source.choice([0, 1, 3, 17, 63, 64, 65, 130, -5])
    if depth and source.random() < 0.8:
        a, b = position_mask(source, depth - 1), position_mask(source, depth - 1)
        return source.choice([f"({a} & {b})", f"({a} | {b})", f"(~{a})", f"({a} & ~{b})"])
    block = source.choice([2, 48, 64])
    left, right = source.choice(
        [
            ("j", f"i + {number}"),
            ("i - j", number),
            (f"{number} - j", "-i"),
            ("abs(j - i)", number),
            (f"j // {block}", f"i // {block}"),
            (f"(j - {number}) // {block}", "1"),
            ("j", "n"),
            ("n - i", "j + 1"),
            ("i", "n"),
            (f"j % {block}", "1"),
            ("2 * j", "i"),
        ]
    )
    return f"({left} {source.choice(['<', '<=', '>', '>=', '==', '!='])} {right})"


@pytest.mark.parametrize("seed", sampled(range(300), 25))
@RUNNING
def test_any_mask_of_positions(seed, backend):
    source = random.Random(seed)
    text = position_mask(source, source.randrange(3))
    queries, keys = source.choice([1, 70, 200]), source.choice([5, 128, 257])

    def mask(lib, n):
        i, j = lib.arange(queries)[:, None], lib.arange(keys)
        return eval(text, {"i": i, "j": j, "n": n[:, None, None]})

    def fn(q, k, v, n):
        return fw.softmax(q @ k.mT * LN2, mask(fw, n)).to(v.dtype) @ v

    q, k, v = whole(2, queries, 16, spread=0.5), whole(2, keys, 16), bf16(2, keys, 16)
    n = torch.tensor([source.randrange(-2, 300), 64], dtype=torch.int32)
    weights, *_ = softmax_exactly(q.double() @ k.double().mT * LN2, mask(torch, n))
    assert skeletons(fn, q, k, v, n, reassociate=True) == ["attention"]
    assert_close(run(fn, q, k, v, n, backend=backend, reassociate=True), weights @ v.double(), text)


@pytest.mark.parametrize(
    "name",
    ["sdpa-causal"]
    + [f"attend-{x}" for x in ("window", "both-ways", "chunks", "prefix", "packed")]
    + ["attend-as-in-transformers"],
)
def test_a_mask_that_is_a_range_leaves_no_test_in_the_scores(name):
    kernel = CASES[name].lower("sm90", "triton")._program.kernels[-1]
    assert {value.op for value in reachable([kernel.products[0].a.body])}.isdisjoint(["lt", "le"])


@RUNNING
def test_keys_that_no_query_of_a_tile_sees_are_never_used(backend):
    """So they may hold NaN, with no mask on the values."""

    def fn(q, k, v, length):
        return fw.softmax(q @ k.mT * LN2, fw.arange(k.shape[-2]) < length).to(v.dtype) @ v

    q, k, v = whole(1, 4, 32, spread=0.5), whole(1, 300, 32), bf16(1, 300, 32)
    k[:, 131:], v[:, 131:] = math.nan, math.nan
    want = (q.double() @ k[:, :131].double().mT * LN2).softmax(-1) @ v[:, :131].double()
    assert_close(run(fn, q, k, v, torch.tensor(131), backend=backend, reassociate=True), want)


@RUNNING
def test_new_lengths_compile_nothing(backend):
    fused = fw.fuse(lambda q, k, v: sdpa(q, k, v, scale=LN2), backend=backend)
    for queries, keys in (5, 9), (1, 200), (130, 1), (3, 0), (0, 3):
        q, k, v = whole(2, queries, 32, spread=0.5), whole(2, keys, 32), bf16(2, keys, 48)
        want = (q.double() @ k.double().mT * LN2).softmax(-1) @ v.double()
        assert_close(fused(*(x.to(DEVICE) for x in (q, k, v))).cpu(), want)
    assert len(fused._traces) == 1


@RUNNING
def test_a_query_has_the_same_bits_in_any_batch(backend):
    def fn(q, k, v, position):
        seen = (fw.arange(k.shape[-2]) - position[:, None]).abs() < 90
        return fw.softmax(q @ k.mT / 8, seen).to(v.dtype) @ v

    options = {"backend": backend, "reassociate": True, "batch_invariant": True}
    q, k, v, position = bf16(1, 150, 64), bf16(1, 400, 64), bf16(1, 400, 64), torch.arange(150) * 2
    together = run(fn, q, k, v, position, **options)
    assert run(fn, q[:, 140:142], k, v, position[140:142], **options).equal(together[:, 140:142])


@BACKENDS
def test_few_queries_split_their_keys_and_many_do_not(backend):
    fused = fw.fuse(lambda q, k, v: sdpa(q, k, v, enable_gqa=True), backend=backend)

    def current(queries):
        q, k = (
            torch.empty(1, n, length, 128).bfloat16() for n, length in ((32, queries), (8, 8192))
        )
        text = fused.lower(q, k, k, target="sm90").explain()
        return next(line for line in text.splitlines() if "this call" in line)

    assert "split into" in current(1) and "split into" not in current(4096)


@BACKENDS
def test_long_sequences_of_one_length_are_not_split(backend):
    q = torch.empty(4, 32, 4096, 128, dtype=torch.bfloat16, device="meta")
    text = lowered(lambda q: sdpa(q, q, q), q, backend=backend, dynamic={"q": [2]}).explain()
    assert "split into" not in next(line for line in text.splitlines() if "this call" in line)


def test_a_divisor_that_a_query_shares_is_inverted_once():
    def fn(q, k, v, temperature):
        return fw.softmax(q @ k.mT / 3 / temperature[:, None]).to(v.dtype) @ v

    q, temperature = whole(2, 40, 32, spread=0.5), 1 / (3 * LN2 * torch.randint(1, 3, [40]))
    low = lowered(fn, q, q, q, temperature, reassociate=True)
    (kernel,) = low._program.kernels
    divisions = [value for value in kernel.body if value.op == "div"]
    assert not any(kernel.varies_along(x, (*kernel.k, *kernel.n)) for x in divisions)
    want = (q.double() @ q.double().mT / 3 / temperature[:, None]).softmax(-1) @ q.double()
    assert_close(Simulated(low)(q, q, q, temperature), want)


@pytest.mark.parametrize(
    "mask",
    [
        lambda i, j: j <= i,
        lambda i, j: (j <= i) & (i - j < 300),
        lambda i, j: (j <= i) | (j < 2000),
        lambda i, j: i // 700 == j // 700,
    ],
)
def test_explain_counts_the_keys_that_a_mask_leaves(mask):
    def forecast(mask_of):
        low = lowered(lambda q: sdpa(q, q, q, mask_of(fw.arange(4099))), q)
        (kernel,), found = low._program.kernels, low._forecast()
        return kernel.flops_needed(found.symbols), found.times.seconds

    q, at = torch.empty(3, 32, 4099, 128, dtype=torch.bfloat16, device="meta"), torch.arange(4099)
    share = mask(at[:, None], at).double().mean().item()
    (flops, seconds), whole = forecast(lambda x: mask(x[:, None], x)), forecast(lambda x: None)
    assert flops == pytest.approx(4 * q.numel() * 4099 * share, rel=0.05)
    assert share * 0.95 < seconds / whole[1] < share + 0.1


def test_explain_counts_every_key_if_lengths_are_data():
    def fn(q, length):
        return sdpa(q, q, q, fw.arange(q.shape[-2]) < length)

    assert "does    1.07 GFLOP" in lowered(fn, bf16(4, 1024, 64), torch.tensor([5])).explain()


def test_explain_says_why_it_is_not_one_kernel():
    q, wide = bf16(2, 40, 64), bf16(2, 40, 320)
    assert "With `reassociate=True`, this attention is one" in lowered(plain, q, q, q).explain()
    assert "heads of a fixed size, up to 256" in lowered(built_in, wide, wide, wide).explain()
    for target in "sm100", "sm120":
        assert (
            "has no attention skeleton" in fw.fuse(built_in).lower(q, q, q, target=target).explain()
        )


def test_weights_that_are_also_a_result_are_stored():
    def fn(q, k, v):
        weights = fw.softmax(q @ k.mT * LN2)
        return weights.to(v.dtype) @ v, weights

    q = whole(2, 40, 32, spread=0.5)
    assert "attention" not in skeletons(fn, q, q, q, reassociate=True)


def test_projections_around_it_keep_their_own_kernels():
    def layer(x, qkv, out, cos, sin):
        q, k, v = (y.unflatten(-1, (-1, 32)) for y in (x @ qkv.T).chunk(3, -1))
        q, k = (torch.cat([y[..., :16] * cos, y[..., 16:] * sin], -1) for y in (q, k))
        q, k, v = (y.to(x.dtype).transpose(0, 1) for y in (q, k, v))
        attended = sdpa(q, k, v, is_causal=True, scale=LN2).transpose(0, 1).flatten(1)
        return x + attended.to(x.dtype) @ out.T

    args = whole(70, 64, spread=0.4), whole(192, 64, spread=0.3), bf16(64, 64)
    args += whole(70, 1, 16), whole(70, 1, 16)
    assert skeletons(layer, *args) == ["gemm", "attention", "gemm"]
    want = layer(*(x.double() for x in args))
    assert (on_triton(layer, *args) - want).norm() < ROUNDED * want.norm()


def test_its_gradient_is_that_of_pytorch():
    def gradients(fn, args):
        args = [x.clone().requires_grad_() for x in args]
        y = fn(*args)
        return torch.autograd.grad(y, args, torch.linspace(-1, 2, y.numel()).view_as(y).to(y))

    def fn(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    args = [bf16(2, heads, 40, 32, device=DEVICE) for heads in (4, 2, 2)]
    exact = gradients(fn, [x.double() for x in args])
    for got, want in zip(gradients(fw.fuse(fn, backend="triton"), args), exact, strict=True):
        assert (got - want).norm() < ROUNDED * want.norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k: sdpa(q, q, q, dropout_p=0.1), "no random numbers"),
        (lambda q, k: sdpa(q, q, q.float()), "no float32 queries, keys or values"),
        (lambda q, k: sdpa(q, k, k, enable_gqa=True), "4 heads of queries cannot share 3"),
    ],
)
def test_what_it_refuses(call, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.fuse(call)(bf16(1, 4, 8, 32), bf16(1, 3, 8, 32))


def test_triton_builds_it_with_tensor_cores_and_vectors(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = """
        import torch, fusewright as fw
        from torch.nn.functional import scaled_dot_product_attention as sdpa
        from fusewright.passes import choose

        choose._BUILDS = choose._FEWEST_VARIANTS = 1
        q = torch.ones(8, 32, 4096, 64, dtype=torch.bfloat16, device="meta")
        fn = lambda q, k, v: sdpa(q, k, v, is_causal=True)
        fw.fuse(fn, backend="triton").lower(q, q, q, target="sm90").compile()
    """
    output_of(python(script))
    (code,) = (text for p in tmp_path.glob("*/fused.ptx") if "wgmma" in (text := p.read_text()))
    assert not any(f"ld.global.{narrow}" in code for narrow in ("b16", "u16"))
