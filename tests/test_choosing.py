"""Which variants a GEMM gets, for which sizes, and how swap-AB tiles are fitted to M."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import schedule_at

import fusewright as fw
from fusewright.backends.cute.gemm.schedule import Schedule, WarpGrid
from fusewright.driver.simulated import Simulated
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import Variant
from fusewright.ir.regions import Extents
from fusewright.passes.choose import choose

SMS = 132


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def linear(x, w):
    return (x @ w.T).to(x.dtype)


def weight_gradient(dy, x):
    return (dy.T @ x).to(x.dtype)


def gemm(fn, *shapes, **options):
    return fw.fuse(fn, **options).lower(*(meta(*s) for s in shapes))._program.kernels[0]


def rows_on_the_busiest_sm(schedule, m, n):
    """Counted from the tiles alone, in rows of a tile 256 wide."""
    (rows, cols), (ctas_m, ctas_n) = schedule.tile, schedule.cluster
    across = math.ceil(n / (cols * ctas_n))
    if schedule.swap_ab:
        rows = max(schedule.fitted_rows(m, across, SMS, max), schedule.fewest_rows)
    clusters = math.ceil(m / (rows * ctas_m)) * across
    waves = math.ceil(clusters / schedule.clusters_in_a_wave(SMS))
    return waves * rows * cols / 256 / schedule.split_k


@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (6144, 4096), (5120, 17920)])
def test_one_more_row_never_adds_a_wave_of_work(n, k):
    kernel = gemm(linear, (1, k), (n, k))
    for m in range(513, 8192, 128):
        evenly = m * n / 256 / SMS
        assert rows_on_the_busiest_sm(schedule_at(kernel, m), m, n) < 1.35 * evenly, m


def swapped(m, n, **fields):
    return Schedule((m, n), (1, 1), False, 4, 8, 32, 1, swap_ab=True, row_step=8, **fields)


def test_a_tile_gets_the_fewest_rows_that_add_no_wave():
    schedule = swapped(160, 256, fewest_rows=104)
    assert [schedule.fitted_rows(m, 16, SMS, max) for m in (1, 1024, 1025, 1280)] == [
        8,
        128,
        136,
        160,
    ]
    for m, across in itertools.product(range(0, 5000, 7), (1, 16, 112, 600)):
        rows = schedule.fitted_rows(m, across, SMS, max)
        waves = (math.ceil(math.ceil(m / each) * across / SMS) for each in (rows, 160))
        assert 0 < rows <= 160 and rows % 8 == 0 and next(waves) == next(waves)


@pytest.mark.parametrize(("team", "reduces"), [(1, False), (1, True), (4, True)])
@pytest.mark.parametrize("split", [1, 3, 8])
def test_the_warps_of_a_cluster_take_each_part_of_a_tile_once(team, reduces, split):
    for (m, n), warps in (((64, 64), 4), ((192, 192), 12), ((128, 256), 8)):
        grid = WarpGrid.of(swapped(m, n, split_k=split), warps, 1, team, reduces=reduces)
        taken = [
            ((down + strip * grid.down) * team + warp % team, across)
            for rank, warp in itertools.product(range(split), range(grid.busy_warps))
            for down, across in [divmod(warp // team * split + rank, grid.across)]
            for strip in range(grid.strips * (down < grid.down))
        ]
        inside = sorted(place for place in taken if place[0] < m // 16)
        assert inside == list(itertools.product(range(m // 16), range(n // grid.cols)))
        assert grid.busy_warps <= warps


def normed_heads(head, **options):
    def normed(x, w):
        return fw.rms_norm((x @ w.T).unflatten(-1, (-1, head)))

    return gemm(normed, (4, 1024), (1024, 1024), **options)


@pytest.mark.parametrize("head", [128, 256])
def test_few_rows_of_wide_blocks_are_spread_over_the_warps(head):
    schedule = schedule_at(normed_heads(head), 16)
    grid = WarpGrid.of(schedule, 8, 1, 1, reduces=False)
    assert grid.down * schedule.strip_rows >= 16 and schedule.strip_rows == 2


def test_batch_invariance_keeps_one_order_within_blocks():
    kernel = normed_heads(128, batch_invariant=True)
    assert len({variant.schedule.strip_rows for variant in kernel.variants}) == 1


def test_a_dynamic_k_is_split_where_it_is_long():
    kernel = gemm(weight_gradient, (512, 256), (512, 512), dynamic={"dy": [0]})
    assert schedule_at(kernel, 64).split_k == 1
    assert schedule_at(kernel, 65536).split_k >= 4


def test_the_launcher_picks_by_k():
    fused = fw.fuse(lambda dy, x: dy.T @ x, dynamic={"dy": [0]})
    op, ran = Simulated(fused.lower(meta(512, 64), meta(512, 64))), []
    for name, kernel in op.functions.items():
        op.functions[name] = lambda *a, kernel=kernel: (ran.append(kernel.variant), kernel(*a))
    for tokens in (8, 8192):
        ones = torch.ones(tokens, 64, dtype=torch.bfloat16)
        assert (op(ones, ones) == tokens).all()
    assert ran[0].schedule.split_k == 1 < ran[1].schedule.split_k


def test_batch_invariance_keeps_every_variant_that_adds_in_one_order():
    kernel = gemm(linear, (4, 14336), (4096, 14336), batch_invariant=True)
    assert len({variant.schedule.split_k for variant in kernel.variants}) == 1
    assert schedule_at(kernel, 16).tile[0] <= 64 < schedule_at(kernel, 8192).tile[0]


def test_batch_invariance_keeps_one_width_of_partials():
    kernel = gemm(lambda x, w: (x @ w.T).sum(-1), (4, 4096), (4096, 4096), batch_invariant=True)
    assert len({(v.schedule.tile[1], v.schedule.subtile) for v in kernel.variants}) == 1


def test_traces_with_fixed_row_counts_add_in_the_same_order():
    def fixed(x, w):
        return linear(x.reshape(int(x.shape[0]), -1), w)

    kernels = (gemm(fixed, (m, 7168), (256, 7168), batch_invariant=True) for m in (2, 300, 20000))
    assert len({variant.schedule.split_k for k in kernels for variant in k.variants}) == 1


def test_regions_give_each_cell_to_the_cheapest_variant_that_is_worth_a_build():
    """Rows of the table are M and columns are K. The last variant never gains 5%."""
    tables = {
        "large": [[9, 9], [9, 9], [5, 5]],
        "small": [[1, 1], [20, 8], [20, 20]],
        "short": [[20, 20], [2, 20], [20, 20]],
        "idle": [[20, 0.99], [20, 20], [20, 20]],
    }
    cells = {"m": [Cell(8, 0), Cell(64, 1), Cell(None, 2)], "k": [Cell(100, 0), Cell(None, 1)]}
    # A typical size is also its cell's place in the table, less an offset that keeps sizes rising.
    cells = {name: [c._replace(typical=c.typical + 1000) for c in cs] for name, cs in cells.items()}
    model = SimpleNamespace(
        least_gain=(0.05, 0),
        cells=lambda dynamic: cells,
        cycles=lambda v, at: np.array(tables[v.schedule], float)[at.m - 1000, at.k - 1000],
    )
    kernel = gemm(linear, (4, 64), (8, 64), dynamic={"x": [0, 1]})
    variants = choose(kernel, model, [Variant(name, ()) for name in tables], most=12)

    def winner(m, k):
        meant = (v for v in variants if any(r.holds(Extents(m, 8, k, 1)) for r in v.regions))
        return next(meant).schedule

    found = [[winner(m, k) for k in (100, 101)] for m in (0, 8, 9, 64, 65)]
    assert found == [["small"] * 2] * 2 + [["short", "small"]] * 2 + [["large"] * 2]
    assert len(variants) == 3


def test_the_kernels_of_a_function_share_a_budget_of_builds():
    def layer(x, w1, w2, w3, w4):
        for w in (w1, w2, w3, w4):
            x = (x @ w.T).to(x.dtype)
        return x

    weights = [meta(n, k) for k, n in itertools.pairwise((4096, 6144, 5120, 14336, 4096))]
    kernels = fw.fuse(layer).lower(meta(16, 4096), *weights)._program.kernels
    assert [len(kernel.variants) for kernel in kernels] == [8, 8, 8, 8]
