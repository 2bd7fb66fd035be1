"""Operands that the mainloop computes: on Hopper, in Triton and for SM120."""

import ml_dtypes
import numpy as np
import pytest
import torch
from emulator import Emulated, emulated
from support import bf16, on_device, on_triton, output_of, python, sampled
from test_integer_weights import asymmetric, codes
from test_sm120 import check_build

import fusewright as fw
from fusewright.backends.cute.gemm.prologues import decoders
from fusewright.conformance.case import assert_close
from fusewright.conformance.cases import CASES, prologues
from fusewright.driver.self_tests import make_self_test

NAMES = [case.name for case in prologues.CASES]
BUILT_IN = [
    "uint4-groups-of-32-by-bfloat16",
    "uint4-groups-of-128-by-float8_e4m3fn",
    "int8-with-zero-points",
    "codebook-weights",
    "mxfp8-by-mxfp4",
]


def on_sm120(fn, *args):
    return Emulated(fw.fuse(fn).lower(*args, target="sm120"))(*args)


def on_hopper(fn, *args):
    return on_device(fw.fuse(fn), args, "cuda")


RUNS = [on_triton, on_sm120, pytest.param(on_hopper, marks=pytest.mark.gpu)]


def linear(x, w):
    return x @ w.T


@pytest.mark.parametrize("target", ["sm89", "sm120"])
@pytest.mark.parametrize("name", NAMES + BUILT_IN)
def test_it_is_one_kernel_and_stores_no_operand(name, target):
    program = CASES[name].lower(target)._program
    if (name, target) == ("uint4-with-lora", "sm120"):  # Its mainloop has no sums of products.
        assert [buffer.dtype.name for buffer in program.temporaries] == ["f32"]
    else:
        assert len(program.kernels) == 1 and not program.temporaries
    assert any(kernel.prologues for kernel in program.kernels)


@pytest.mark.parametrize("name", sampled(NAMES + BUILT_IN, 4))
def test_in_triton(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    CASES[name].check(CASES[name].lower("sm90", "triton").compile(), device)


@pytest.mark.parametrize("name", sampled(BUILT_IN[::-1] + NAMES, 5))
def test_on_sm120(name):
    CASES[name].check(Emulated(CASES[name].lower("sm120")), "cpu")


@pytest.mark.parametrize("name", sampled(BUILT_IN[::-1], 3))
def test_a_self_test_has_finite_sums_and_passes(name):
    lowered = CASES[name].lower("sm120")
    (kernel,) = lowered._program.kernels
    test = make_self_test(lowered._program, kernel, kernel.variants[0], lowered._symbols)
    assert torch.tensor(test.samples[0].values).int().view(torch.float32).isfinite().all()
    memory = test.memory(torch.device("cpu"))
    assert test.mismatch(memory)
    emulated(lowered._source(kernel, kernel.variants[0]))(*test.bound(memory), 1, 0)
    assert test.mismatch(memory) is None


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    ("fmt", "scales"),
    [(fw.MXFP4, ml_dtypes.float8_e8m0fnu), (fw.NVFP4, ml_dtypes.float8_e4m3fn)],
    ids=["mxfp4", "nvfp4"],
)
def test_every_fp4_code_times_every_scale(run, fmt, scales):
    """The identity picks out each weight. A row that holds a NaN or an infinity is spoilt."""
    data = torch.arange(16, dtype=torch.uint8).mul(0x0F).add(0x0F).repeat(256, 1)
    every = torch.arange(256, dtype=torch.uint8)
    w = fw.Quantized(data, every[:, None].repeat(1, 32 // fmt.block[1]), fmt)
    elements = codes(data, ml_dtypes.float4_e2m1fn)
    assert all(len(half.view(torch.int64).unique()) == 16 for half in elements[0].view(16, 2).T)
    exact = elements * torch.from_numpy(every.numpy().view(scales).astype(np.float64))[:, None]
    finite = exact.float().isfinite().all(1)
    y = run(linear, torch.eye(32).bfloat16(), w).T
    assert y[finite].double().equal(exact[finite]) and not y[~finite].isfinite().all(1).any()


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_integer_weights_are_rounded_once(run, dtype):
    w, exact = asymmetric(256, 64)
    assert run(linear, torch.eye(64, dtype=dtype), w).T.equal(exact.to(dtype).float())


@pytest.mark.parametrize("run", RUNS)
def test_weights_and_tables_with_other_strides(run):
    def fn(x, rows, data):
        return x[rows] @ data.to(x.dtype).T

    x, data = bf16(9, 129)[:, 1:], torch.randint(-9, 9, (40, 256), dtype=torch.int8)[:, ::2]
    rows = torch.tensor([8, 0, -1, 3, 3])
    assert_close(run(fn, x, rows, data), x[rows].double() @ data.double().T)


def test_rows_that_a_reduction_chooses_are_stored_first():
    def fn(scores, table, w):
        return table[scores.argmax(-1)] @ w.T

    scores, table, w = torch.randn(5, 300), bf16(300, 64), bf16(24, 64)
    program = fw.fuse(fn).lower(scores, table, w, target="sm89")._program
    assert [len(buffer.shape) for buffer in program.temporaries] == [1]
    assert_close(on_triton(fn, scores, table, w), fn(scores, table.double(), w.double()))


@pytest.mark.parametrize(
    ("weights", "w"),
    [(lambda w: w.bfloat16(), torch.ones(8, 64)), (lambda w: (w * 3).bfloat16(), bf16(8, 64))],
    ids=["narrowed", "scaled"],
)
def test_an_operand_that_is_not_widened_is_stored(weights, w):
    lowered = fw.fuse(lambda x, w: x @ weights(w).T).lower(bf16(4, 64), w, target="sm89")
    assert len(lowered.kernels) == 2


def test_a_short_last_group_is_widened_first_and_explained():
    x, w = bf16(4, 80), fw.quantize(bf16(8, 80), fw.Format(torch.int4, 32))
    assert "first writes the operand" in fw.fuse(linear).lower(x, w, target="sm89").explain()
    assert_close(on_triton(linear, x, w), x.double() @ w.dequantize().bfloat16().double().T)


@pytest.mark.parametrize(
    ("name", "target", "reason"),
    [
        ("codebook-weights", "sm100", "the cute backend has no prologues on sm100"),
        ("uint4-on-the-left", "sm90", "takes its left operand as it is stored"),
        ("uint4-untransposed", "sm90", "these weights are in blocks along N"),
    ],
)
def test_cute_widens_first_and_says_why(name, target, reason):
    assert reason in CASES[name].lower(target).explain()


def test_hopper_stores_quantised_activations_and_still_decodes_the_weights():
    program = CASES["nvfp4-operands"].lower("sm90")._program
    (widened,) = program.temporaries
    assert not isinstance(widened.shape[0], int) and len(program.kernels[-1].prologues) == 1


def shifted(w):
    return ((w[..., None] >> 4 * fw.arange(2)) & 15).flatten(-2)


@pytest.mark.parametrize(
    ("unpack", "least"),
    [
        (shifted, 0),
        (lambda w: torch.stack([w & 15, w >> 4], -1).flatten(-2) - 8, -8),
        (lambda w: torch.stack([w % 16, w // 16], -1).flatten(-2).float() - 7, -7),
        (lambda w: fw.where(shifted(w) < 8, shifted(w), shifted(w) - 16), -8),
        (lambda w: torch.stack([w >> 4, w & 15], -1).flatten(-2), None),
        (lambda w: torch.stack([w & 15, w >> 3], -1).flatten(-2), None),
        (lambda w: shifted(w) * 2, None),
        (lambda w: shifted(w) + 500, None),
    ],
)
def test_hopper_knows_4_bit_integers_by_their_values(unpack, least):
    def fn(x, w, scale):
        return x @ (unpack(w) * scale.repeat_interleave(64, -1)).to(x.dtype).T

    arguments = bf16(4, 256), torch.ones(64, 128, dtype=torch.uint8), bf16(64, 4)
    (kernel,) = fw.fuse(fn).lower(*arguments, target="sm90")._program.kernels
    found = decoders(kernel)[0].nibbles
    if least is None:
        assert found is None or found.scale is None
    else:
        assert (found.least, found.node) == (least, kernel.products[0].b.body)


def test_a_code_that_reads_another_byte_of_its_word_is_not_taken_for_a_nibble():
    def fn(x, w):
        codes = (w[..., None] >> (4 * fw.arange(8)).int()) & 15
        return x @ (codes * ((w[..., None] & 0x10001) != 0x10001)).flatten(-2).to(x.dtype).T

    lowered = fw.fuse(fn).lower(bf16(4, 256), torch.ones(64, 32).int(), target="sm90")
    (kernel,) = lowered._program.kernels
    assert decoders(kernel)[0].staged and decoders(kernel)[0].nibbles is None


@pytest.mark.parametrize("name", sampled(["mxfp4-experts-of-gathered-rows", *BUILT_IN], 6))
def test_it_builds_for_sm120_without_spills(name):
    assert check_build(CASES[name].lower("sm120"), "sm_120a") == 0


def test_triton_loads_packed_weights_in_vectors(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = """
        import torch, fusewright as fw
        from fusewright.passes import choose

        choose._BUILDS = choose._FEWEST_VARIANTS = 1
        x, rows = torch.ones(64, 512).bfloat16(), torch.arange(16)
        w = fw.quantize(torch.ones(256, 512), fw.Format(torch.int4, 128))
        fw.fuse(lambda x, rows, w: x[rows] @ w.T).lower(x, rows, w, target="sm80").compile()
    """
    output_of(python(script))
    (code,) = (text for p in tmp_path.glob("*/fused.ptx") if "mma" in (text := p.read_text()))
    assert not any(f"ld.global.{narrow}" in code for narrow in ("b8", "u8", "b16", "u16"))
