"""How long a launch of the GEMM skeleton takes, from its geometry and the rates of an H100.

Every field of a `Geometry` is a number or a NumPy array, so that one call prices many sizes.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.backends.costs.gemm import smooth_max


@dataclass(frozen=True)
class Geometry:
    ctas: Any
    wave: Any
    """CTAs that run at once."""
    steps: Any
    stages: Any
    piece: Any
    """Cycles that the tensor cores take for one strip's MMAs of one step, or for one piece's."""
    pieces: Any
    """Those of one warpgroup."""
    warpgroups: Any
    """That share the tile."""
    promotes: Any
    promoted: Any
    """Sums that a thread adds for each piece."""
    column_scales: Any
    """Scales that a thread loads for each piece."""
    by_threads: Any
    """Cycles in each step for the operands that threads load."""
    lines: Any
    """Of 128 bytes, that reach a CTA in one step."""
    l2_lines: Any
    """Those that it requests itself, and does not get by multicast."""
    paired_lines: Any
    """Those of them that the neighbouring SM requests too, so that one answer may serve both."""
    dram_bytes: Any
    reread_bytes: Any
    """Each of those, times the logarithm of the number of clusters that ask the L2 for it."""
    paired_bytes: Any
    stored_bytes: Any
    """By one CTA for one tile."""
    epilogue_work: Any
    """Instructions of the busiest warp for one tile."""
    epilogue_waits: Any
    """Subtiles for which that warp waits on memory."""
    transposed: Any
    """Sums that a CTA passes through shared memory."""
    split: Any
    multicast: Any
    overlaps: Any
    """Whether a tile's epilogue runs during the next mainloop."""
    shares_sm: Any
    """Whether two CTAs fit an SM."""


@dataclass(frozen=True)
class Rates:
    """In cycles of the nominal clock, fitted by least squares to times measured on an H100."""

    # RATES
    launch: float = 1380
    launch_of_cluster: float = 417
    launch_of_full_sm: float = 271
    launch_of_split_cta: float = 3130
    line: float = 2.13
    l2_line: float = 0.0221
    latency: float = 1570
    dram_byte: float = 0.000621
    dram_latency: float = 0.0000000154
    tensor: float = 1.09
    power_of_tensor: float = 0.000000716
    power_of_l2_line: float = 0.0000168
    power_of_line: float = 0.0000116
    multicast_step: float = 0.103
    tile: float = 494
    tile_of_pingpong: float = 0.0000156
    instruction: float = 1.19
    wait: float = 107
    stored_byte: float = 0.044
    stored_to_dram: float = 0.557
    exchange: float = 399
    transposed: float = 0.132
    split: float = 0.0000000000224
    split_cta: float = 107
    split_sum: float = 0.153
    hidden_by_other_cta: float = 1
    sharpness_of_step: float = 12.3
    sharpness_of_dram: float = 4.19
    step: float = 141
    step_of_piece: float = 233
    gap_of_piece: float = 0.000434
    promoted: float = 0.459
    column_scale: float = 2.05
    reread: float = 0.0000323
    first_line: float = 0.00000000000458
    paired: float = 0.549
    drift: float = 0.0000000025
    uneven: float = 0.17
    paired_reread: float = 0.833
    contended: float = 0.0000932
    first_wave: float = 0.259
    launch_of_pingpong: float = 85.5
    # END


def _multiplying(g: Geometry, r: Rates) -> tuple[Any, Any]:
    """Cycles for one step: of the tensor cores, and of one warpgroup from start to end."""
    adding = r.step_of_piece + r.promoted * g.promoted + r.column_scale * g.column_scales
    gap, wait = (
        np.where(g.promotes, r.gap_of_piece, 0),
        np.where(g.promotes, adding, r.step / g.pieces),
    )
    return g.pieces * (g.warpgroups * g.piece + gap), g.pieces * (wait + g.piece)


def _wave(g: Geometry, r: Rates, ctas: Any, sm_count: int) -> Any:
    """The mainloops of so many CTAs side by side, if memory keeps up."""
    tensor, serial = _multiplying(g, r)
    crowd = 1 + np.clip(ctas / sm_count - 1, 1e-9, 1) ** r.uneven
    l2_lines = g.l2_lines - r.paired * g.paired_lines
    limits = (
        r.tensor * tensor * crowd,
        r.line * g.lines * crowd,
        r.l2_line * l2_lines * ctas,
        r.latency / g.stages,
        serial,
        g.by_threads,
    )
    # A busy GPU runs at its power limit, where all work lowers the clock.
    energy = r.power_of_tensor * tensor + r.power_of_line * g.lines + r.power_of_l2_line * l2_lines
    step = smooth_max(*limits, sharpness=r.sharpness_of_step) + energy * ctas / sm_count
    return g.steps * (step + r.multicast_step * g.multicast)


def _reread(g: Geometry, r: Rates) -> Any:
    return g.reread_bytes - r.paired_reread * g.paired_bytes


def _memory(g: Geometry, r: Rates, ctas: Any) -> Any:
    """For the traffic of so many CTAs. Memory reaches its full rate only with enough in flight."""
    in_flight = ctas * np.minimum(g.stages, g.steps) * g.l2_lines
    moved = (g.dram_bytes + r.reread * _reread(g, r)) / g.ctas + r.stored_to_dram * g.stored_bytes
    return r.dram_byte * (1 + r.dram_latency * 1000 / in_flight) * moved * ctas


def _epilogue(g: Geometry, r: Rates) -> Any:
    exchange = np.where(g.transposed, r.exchange + r.transposed * g.transposed, 0)
    remote = g.transposed * (g.split - 1) / g.split
    adding = np.where(g.split > 1, r.split + r.split_cta * g.split + r.split_sum * remote, 0)
    return r.tile + exchange + adding + r.instruction * g.epilogue_work + r.wait * g.epilogue_waits


def cycles(g: Geometry, r: Rates, sm_count: int) -> Any:
    earlier = np.ceil(g.ctas / g.wave) - 1
    in_last = g.ctas - earlier * g.wave
    epilogue, storing = _epilogue(g, r), r.stored_byte * g.stored_bytes / sm_count

    # CTAs that split K are not persistent, so each wave of them starts anew.
    between = epilogue + storing * g.wave + np.where(g.split > 1, r.launch_of_split_cta, 0)
    between = np.where(g.shares_sm, r.hidden_by_other_cta * between, between)
    full, last = (_wave(g, r, ctas, sm_count) for ctas in (g.wave, in_last))
    full = np.where(g.overlaps, smooth_max(full, epilogue) + r.tile_of_pingpong, full + between)

    # CTAs drift apart, so memory limits them partly wave by wave and partly as a whole.
    limited = functools.partial(smooth_max, sharpness=r.sharpness_of_dram)
    for_full, for_last = (_memory(g, r, ctas) for ctas in (g.wave, in_last))
    by_wave = earlier * limited(full, for_full) + limited(last, for_last)
    as_whole = limited(earlier * full + last, earlier * for_full + for_last)
    busy = by_wave + r.drift / (1 + r.drift) * (as_whole - by_wave)

    start = r.launch + r.launch_of_cluster * g.multicast + r.first_line * g.lines
    start = start + np.where(g.shares_sm, 0, r.launch_of_full_sm)
    busy = busy + r.contended * _reread(g, r) / (earlier + 1) ** r.first_wave
    start = start + np.where(g.overlaps, r.launch_of_pingpong, 0)
    return start + busy + epilogue + storing * in_last
