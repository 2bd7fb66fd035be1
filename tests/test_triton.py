"""The Triton backend: on the GPU where there is one, and else under Triton's interpreter."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from support import bf16, on_triton, output_of, python, sampled, swiglu, swiglu_exactly
from test_random_gemms import SEEDS, assert_same, problem, values
from test_random_graphs import PROBLEMS, seeded

import fusewright as fw
from fusewright.conformance.case import assert_close
from fusewright.conformance.cases import CASES
from fusewright.conformance.suite import Job, gpu_target, run_case

DEVICE = "cuda" if gpu_target() else "cpu"
TARGET = gpu_target() or "sm90"
gpu = pytest.mark.gpu

NARROW = {
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    torch.float8_e5m2: ml_dtypes.float8_e5m2,
}


@pytest.fixture(autouse=True)
def promises_are_kept(monkeypatch):
    """The interpreter moves single elements, so it would not notice a false promise of vectors."""
    from fusewright.backends.triton import ops

    def checked(base, offsets, inside, vector):
        addresses, mask = plain(base, offsets, inside, vector)
        if (count := math.prod(vector or ())) > 1:
            at, on = (x.handle.data.reshape(len(x.handle.data), -1) for x in (addresses, mask))
            at, on = ((x.T if vector[0] > 1 else x).reshape(-1, count) for x in (at, on))
            size = (base.dtype.element_ty.primitive_bitwidth + 7) // 8
            assert (on == on[:, :1]).all(), "a vector is masked in part"
            at = at[on[:, 0]]
            assert not (at[:, 0] % (count * size)).any(), "a vector is misaligned"
            assert (np.diff(at) == size).all(), "a vector is not dense"
        return addresses, mask

    if DEVICE == "cpu":
        plain = ops._addresses
        monkeypatch.setattr(ops, "_addresses", checked)


def fused(fn, **options):
    return fw.fuse(fn, backend="triton", **options)


@pytest.mark.parametrize("name", sampled(CASES, 20))
def test_conformance(name):
    where = "GPU" if gpu_target() else "CPU"
    assert run_case(CASES[name], Job(TARGET, "triton")) == f"passed on the {where}"


@pytest.mark.parametrize("name", ["views", "group-of-row-alone"])
def test_self_tests_keep_the_promises_at_widths_with_an_offset(name, monkeypatch, empty_cache):
    """One width in `views` is always odd, so no call takes that kernel's variant with vectors."""
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    assert run_case(CASES[name], Job(TARGET, "triton")).startswith("passed")


@pytest.mark.parametrize("name", sampled(CASES, 3))
def test_it_fuses_as_much_as_cute(name):
    assert len(CASES[name].lower("sm90", "triton")._program.kernels) <= CASES[name].kernels


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_random_gemms(seed):
    fn, args, _ = problem(seed)
    assert_same(values(fused(fn), args, DEVICE), values(fw.fuse(fn), args, "cpu"))


@seeded(2 * SEEDS)
@given(PROBLEMS)
def test_random_graphs(graph):
    graph.check(lambda *args: on_triton(graph.traced, *args), graph.calls[0])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_narrow_value_and_tie_converts_exactly(dtype):
    raw = np.uint16 if dtype.itemsize == 2 else np.uint8
    codes = np.arange(256**dtype.itemsize).astype(raw)
    with np.errstate(invalid="ignore"):
        exact = torch.from_numpy(codes.view(NARROW[dtype]).astype(np.float32))
    widened = on_triton(lambda x: x.float(), torch.from_numpy(codes).view(dtype))
    assert_same(widened, exact, equal_nan=True)

    steps = exact[exact.isfinite()].double().sort().values
    ties = ((steps[1:] + steps[:-1]) / 2).float()
    near = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    x = torch.cat([exact, ties, *near, torch.tensor([3.4e38, -1e30, 1e-45])])
    most = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    with np.errstate(invalid="ignore"):
        expected = x.clamp(-most, most).numpy().astype(NARROW[dtype]).astype(np.float32)
    rounded = on_triton(lambda x: x.to(dtype), x).float()
    assert_same(rounded, torch.from_numpy(expected), equal_nan=True)
    assert (rounded.signbit() == x.signbit())[~x.isnan()].all()


def test_negation_and_constants_keep_the_sign_of_zero():
    negated, scaled = on_triton(lambda x: (-x, x * -0.0), torch.tensor([0.0, -0.0, 2.0]))
    assert negated.signbit().tolist() == scaled.signbit().tolist() == [True, False, True]


def test_integer_ops_at_their_edges():
    a, b = torch.tensor([7, -7, 7, -7, 5, -5]), torch.tensor([2, -2, -2, 64, 0, 70])
    results = on_triton(lambda a, b: (a // b, a % b, a << b, a >> b), a, b)
    assert [result.tolist() for result in results] == [
        [3, 3, -4, -1, 0, -1],
        [1, -1, -1, 57, 0, 65],
        [28, 0, 0, 0, 5, 0],
        [1, -1, 0, -1, 5, -1],
    ]


@pytest.mark.parametrize("limit", [0.5, -0.5])
def test_a_scalar_condition_meets_a_tensor(limit):
    x = bf16(5, 12)
    assert on_triton(lambda x, s: (x > 0) & (s > 0), x, limit).equal((x > 0) & (limit > 0))


def test_more_groups_than_one_search_takes():
    x, w = bf16(40, 16), bf16(300, 8, 16)
    offsets = torch.tensor([2] * 130 + [11] * 170 + [33], dtype=torch.int32)
    expected = torch.zeros(40, 8, dtype=torch.float64)
    for group, rows in ((129, slice(2, 11)), (299, slice(11, 33))):
        expected[rows] = x[rows].double() @ w[group].double().T
    assert_close(
        on_triton(lambda x, w, at: fw.grouped_matmul(x, w.mT, at), x, w, offsets), expected
    )


@pytest.mark.parametrize("target", sampled(["sm80", "sm89", "sm90"], 2))
def test_kernels_compile_to_vectors_and_tensor_cores(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = """
        import sys, torch, fusewright as fw

        @fw.fuse(backend="triton")
        def mlp(x, w):
            fmt = fw.INT8_ROW if sys.argv[1] == "sm80" else fw.FP8_1x128
            gate, up = (fw.quantize(fw.rms_norm(x), fmt) @ w.T).chunk(2, dim=-1)
            return (fw.silu(gate) * up).to(x.dtype)

        x, w = torch.randn(256, 1024).bfloat16(), torch.randn(512, 1024)
        w = fw.quantize(w, fw.INT8_ROW if sys.argv[1] == "sm80" else fw.FP8_128x128)
        print(mlp.lower(x, w, target=sys.argv[1]).compile())
    """
    assert output_of(python(script, target)) == f"<mlp, compiled for {target}>"
    code = "".join(path.read_text() for path in tmp_path.glob("*/fused.ptx"))
    assert f".target sm_{target[2:]}" in code
    for instruction in ("ld.global.v4", "st.global.v4", "cp.async.cg", "mma"):
        assert instruction in code
    assert "cvt.rz.f16" not in code


def test_a_bundle_is_refused(tmp_path):
    op = fused(swiglu).lower(bf16(4, 64), bf16(32, 64)).compile()
    with pytest.raises(fw.FusewrightError, match="triton backend cannot save bundles"):
        op.save(tmp_path / "op.fw")
    assert not (tmp_path / "op.fw").exists()


def test_fp8_is_refused_where_the_gpu_lacks_it():
    op = fw.fuse(lambda x: fw.quantize(x, fw.FP8_ROW))
    with pytest.raises(fw.FusewrightError, match="float8_e4m3fn, which sm80 lacks"):
        op.lower(bf16(4, 64), target="sm80")
    assert "by the triton backend" in op.lower(bf16(4, 64), target="sm89").explain()


MISUSES = {
    "sys.modules['triton'] = None": "`triton` extra",
    "os.environ['TRITON_INTERPRET'] = '1'": "Set it before Python starts",
    "pass": "the backend 'triton' runs on cuda",
}


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    script = """
        import os, sys, torch, triton, fusewright as fw

        for misuse in reversed(sys.argv[1:]):
            op = fw.fuse(lambda x: x * 2, backend="triton")
            exec(misuse)
            try:
                op(torch.ones(4))
            except fw.FusewrightError as problem:
                print(problem.message)
            os.environ.pop("TRITON_INTERPRET", None)
    """
    messages = output_of(python(script, *MISUSES)).splitlines()
    for expected, message in zip(reversed(MISUSES.values()), messages, strict=True):
        assert expected in message


@gpu
def test_a_new_row_count_compiles_nothing_and_is_captured(monkeypatch):
    op, w = fused(swiglu), bf16(512, 256, device="cuda")
    op(bf16(4096, 256, device="cuda"), w)
    monkeypatch.setattr("triton.compile", None)
    x, graph = bf16(3, 256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(x, w)
    x.normal_()
    graph.replay()
    assert_close(y, swiglu_exactly(x, w))


@gpu
def test_offsets_past_two_to_the_31():
    x, w = bf16(2**22 + 1, 256, device="cuda"), bf16(512, 256, device="cuda")
    y = fused(lambda x, w: (x @ w.T).to(x.dtype))(x, w)
    assert_close(y[-300:], x[-300:].double() @ w.double().T)
    normed = fused(lambda y: fw.rms_norm(y).to(y.dtype))(y)[-300:]
    assert_close(normed, torch.nn.functional.rms_norm(y[-300:].double(), [512], eps=1e-6))


@gpu
def test_batch_invariance():
    op = fused(lambda x, w: (x @ w.T).sum(-1), batch_invariant=True)
    x, w = bf16(3000, 256, device="cuda"), bf16(512, 256, device="cuda")
    assert op(x[77:78], w).equal(op(x, w)[77:78])
