"""By the model, a memory-bound program takes at most three times its floor on an H100.

The floor is that of the bytes that the program must move, so a needless pass counts against it.
"""

import pytest
import torch
from eager import function

import fusewright as fw
from benchmarks import any_rows, known_cases, programs, suite
from fusewright.backends.costs import h100

MOST = 3
WORKLOADS = [*map(any_rows.workload, programs.draw(seed=0, count=112)), *known_cases.WORKLOADS]


def times_its_floor(workload):
    seconds = suite.lower_for_one_call(workload, "sm90")._forecast().times.seconds
    return seconds / h100.floor(workload.traffic)


@pytest.mark.parametrize("kind", sorted({workload.case.kind for workload in WORKLOADS}))
def test_programs_are_near_their_floor(kind):
    ratios = {w.label: times_its_floor(w) for w in WORKLOADS if w.case.kind == kind}
    assert not {label: round(ratio, 1) for label, ratio in ratios.items() if ratio > MOST}


@pytest.mark.parametrize(
    ("body", "shape", "bytes_each"),
    [
        ("x.permute(0, 2, 3, 1).contiguous()", (64, 256, 56, 56), 4),
        ("x.permute(0, 3, 1, 2).contiguous()", (64, 56, 56, 256), 4),
        ("x.permute(2, 1, 0).contiguous()", (200, 300, 400), 4),
        ("x.mT.contiguous()", (96, 1001, 327), 4),
        ("x.sum((0, 1))", (1, 16384, 4096), 2),
        ("x.sum((0, 2, 3))", (64, 256, 56, 56), 2),
        ("x.square().sum()", (8, 2048, 4099), 2),
        ("x.amax(-1)", (2, 30_000_001), 2),
        ("fw.softmax(x).to(x.dtype)", (2048, 50257), 4),
        ("x.mean((1, 2))", (32, 224, 224, 3), 2),
    ],
)
def test_other_ranks_and_spellings_are_near_their_floor(body, shape, bytes_each):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    times = fw.fuse(function(f"return {body}")).lower(x, target="sm90")._forecast().times
    assert times.seconds <= MOST * h100.floor(bytes_each * x.numel())


@pytest.mark.parametrize(
    "body",
    [
        "(y[place] * p.softmax(-1)[..., None]).sum(1)",
        "(y[place] * (p / p.sum(-1, keepdim=True))[..., None]).sum(1)",
        "(y[place] * p[..., None]).sum(1) / p.sum(-1, keepdim=True)",
        "(y[place[:, 1:]] * (p / p.sum(-1, keepdim=True))[:, 1:, None]).sum(1) + y[place[:, 0]]",
    ],
)
def test_a_sum_of_experts_may_normalise_its_weights(body):
    tokens, chosen, width = 4096, 6, 2880
    y = torch.empty(tokens * chosen, width, dtype=torch.bfloat16, device="meta")
    p = torch.empty(tokens, chosen, device="meta")
    fused = fw.fuse(function(f"return ({body}).to(y.dtype)", "y, place, p"))
    times = fused.lower(y, p.int(), p, target="sm90")._forecast().times
    assert times.seconds <= 2 * h100.floor(2 * width * tokens * (chosen + 1))


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("shape", [(4000, 16, 80), (16, 56, 56, 96), (32, 12, 197, 197)])
@pytest.mark.parametrize(
    "body", ["fw.rms_norm(x).to(x.dtype)", "(x * 2 + 1).to(x.dtype)", "x.abs().amax(-1)"]
)
def test_inner_axes_cost_little_more_than_one_axis_of_rows(body, shape, is_static):
    def seconds(x):
        def fn(x):
            for size in x.shape[0 if is_static else 1 :]:
                int(size)
            return function(f"return {body}")(x)

        return fw.fuse(fn).lower(x, target="sm90")._forecast().times.seconds

    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    assert seconds(x) < 1.25 * seconds(x.flatten(0, -2))


@pytest.mark.parametrize("width", [2, 3])
def test_millions_of_short_rows_do_not_wait_for_ctas_to_start(width):
    program = programs.Program("reduce-short", (8_000_000, width), "gated", "sum")
    assert times_its_floor(any_rows.workload(program)) < 1.3


@pytest.mark.parametrize("other", ["x", "x @ v.T"])
@pytest.mark.parametrize(
    "then", ["fw.quantize(y, fw.FP8_1x128)", "fw.rms_norm(y.unflatten(-1, (-1, 128))).to(x.dtype)"]
)
def test_blocks_of_a_product_that_is_joined_to_other_columns(other, then):
    x, w = (torch.empty(n, 4096, dtype=torch.bfloat16, device="meta") for n in (4096, 1024))
    body = f"y = torch.cat([{other}, x @ w.T], -1); return {then}"
    times = fw.fuse(function(body, "x, v, w")).lower(x, x, w, target="sm90")._forecast().times
    assert times.seconds <= 1.5 * times.floor
