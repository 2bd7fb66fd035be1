"""How long a launch of the GEMM skeleton takes, from its geometry and the rates of an H100.

Every field of a `Geometry` is a number or a NumPy array, so that one call prices many sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.backends.costs.gemm import smooth_max


@dataclass(frozen=True)
class Geometry:
    """A step is one pipeline stage of one tile, and a line is 128 bytes of an operand."""

    ctas: Any
    wave: Any
    """CTAs that run at once."""
    split_k: Any
    multicast: Any
    shares_b: Any
    """Whether a cluster along M multicasts B."""
    shares_sm: Any
    """Whether two CTAs fit an SM."""
    overlaps: Any
    """Whether a tile's epilogue runs during the next mainloop."""

    steps: Any
    stages: Any
    piece: Any
    """Cycles of the tensor cores for one strip in one step, or for one promoted piece of it."""
    pieces: Any
    """The pieces of one warpgroup in one step."""
    warpgroups: Any
    """The warpgroups that share a tile."""
    promotes: Any
    promoted: Any
    """Sums that a thread adds for each piece."""
    column_scales: Any
    """Scales that a thread loads for each piece."""
    scales: Any
    """Scales that the producer copies in each step."""
    by_threads: Any
    """Cycles in each step for the operands that threads load."""
    decoding: Any
    """Instructions that one warp issues in each step to decode B."""

    lines: Any
    """Lines that reach a CTA in each step."""
    l2_lines: Any
    """The lines that a CTA requests itself, and does not get by multicast."""
    paired_lines: Any
    """The lines that a neighbouring SM requests too, so that one answer may serve both."""
    straddles: Any
    """Whether the rows of an operand start inside cache lines, so that a line takes two."""
    dram_bytes: Any
    reread_bytes: Any
    """Each byte of the operands, times the logarithm of the number of clusters that read it."""
    paired_bytes: Any
    """The bytes of the operand that neighbouring SMs share."""

    stored_bytes: Any
    """Bytes that one CTA stores for one tile."""
    epilogue_work: Any
    """Instructions of the busiest warp for one tile."""
    epilogue_waits: Any
    """Subtiles for which that warp waits on memory."""
    transposed: Any
    """With swap-AB, the sums that a CTA passes through shared memory."""

    @property
    def tensor_cycles(self) -> Any:
        return self.piece * self.pieces * self.warpgroups


@dataclass(frozen=True)
class Rates:
    """Cycles at 1.755 GHz for each thing that the formulas below count, and plain factors.

    They were fitted together to times measured on an H100, so none is a measurement by itself.
    docs/performance.md has the method.
    """

    launch: float = 1670
    launch_of_cluster: float = 299
    launch_of_full_sm: float = 428
    launch_of_crowded_sm: float = 950
    launch_of_later_wave: float = 3600
    beside_other_cta: float = 0.791

    tensor: float = 1.03
    tensor_in_pingpong: float = 1.01
    step: float = 6.48
    piece: float = 150
    promoted: float = 1.99
    promoting_alone: float = 0.455
    column_scale: float = 5.71
    scale: float = 0.731
    decoding: float = 1.5
    decoding_alone: float = 1.7
    request: float = 139
    line: float = 0.768
    l2_line: float = 0.0128
    l2_line_of_split: float = 0.0176
    paired: float = 0.571
    paired_across_clusters: float = 0.255
    straddling: float = 1.85
    drift: float = 0.172
    steps_to_drift: float = 58.6
    lines_at_limit: float = 0.45
    steps_to_scatter: float = 2500
    steps_to_scatter_sharing_b: float = 1800
    scattered: float = 0.16
    latency: float = 1610
    sharing_b: float = 5.72
    sharing_b_in_pingpong: float = 16.3

    dram_byte: float = 0.00059
    lines_in_flight: float = 1160
    stored_to_dram: float = 0.467
    tensor_beside_dram: float = 0.0991
    reread_byte: float = 0.000121
    paired_reread: float = 0.877
    later_waves: float = 0.267

    tile: float = 217
    instruction: float = 0.844
    hidden_in_tail: float = 0.6
    wait: float = 99
    stored_byte: float = 0.0257
    exchange: float = 445
    transposed: float = 0.0811
    split_cta: float = 69
    split_sum: float = 0.235

    power: float = 1.02
    power_in_pingpong: float = 0.88
    power_in_swap: float = 1.1
    power_of_l2_line: float = 0.253
    onset_of_power_limit: float = 865000

    sharpness_of_step: float = 3.89
    sharpness_of_decoding: float = 3
    sharpness_of_dram: float = 4.94
    sharpness_of_power: float = 2.31


def _drift(g: Geometry, r: Rates) -> Any:
    """Over many long tiles the CTAs drift apart, and the L2 holds fewer of each other's lines."""
    waves = np.ceil(g.ctas / g.wave)
    return 1 + r.drift * np.log2(waves) * g.steps / (g.steps + r.steps_to_drift)


def _scatter(g: Geometry, r: Rates) -> Any:
    """A tile that loads as fast as an SM can never catches up after a stall.

    Over a long launch such CTAs fall so far apart that they read their operands from DRAM again.
    """
    at_limit = np.logical_and(g.lines > r.lines_at_limit * g.tensor_cycles, not g.promotes)
    onset = np.where(g.shares_b, r.steps_to_scatter_sharing_b, r.steps_to_scatter)
    excess = np.clip(np.ceil(g.ctas / g.wave) * g.steps / onset - 1, 0, 4)
    return 1 + np.where(at_limit & np.equal(g.transposed, 0), r.scattered * excess, 0)


def _step(g: Geometry, r: Rates, ctas: Any, sm_count: int) -> Any:
    """The cycles of so many CTAs side by side, if DRAM keeps up."""
    # With more CTAs than SMs, the SMs that have two set the pace.
    crowd = np.where(ctas > sm_count, 2, 1)
    tensor = np.where(g.overlaps, r.tensor_in_pingpong, r.tensor) * g.tensor_cycles * crowd
    # A warpgroup that promotes multiplies a piece, waits for it and adds it, all in sequence.
    adding = g.pieces * (r.piece + r.promoted * g.promoted + r.column_scale * g.column_scales)
    adding = np.where(g.warpgroups == 1, r.promoting_alone, 1) * adding
    one_warpgroup = g.pieces * g.piece + np.where(g.promotes, adding, r.step)
    into_sm = (r.request + r.line * g.lines) * crowd
    l2_line = np.where(g.split_k > 1, r.l2_line_of_split, r.l2_line)
    l2_line = np.where(g.straddles, r.straddling, 1) * l2_line
    paired = np.where(np.logical_or(g.multicast, g.split_k > 1), r.paired_across_clusters, r.paired)
    out_of_l2 = l2_line * _drift(g, r) * (g.l2_lines - paired * g.paired_lines) * ctas
    # A warp cannot decode while it issues MMAs, and a lone one cannot hide its own latencies.
    warps = g.warpgroups * np.where(g.shares_sm & (ctas > g.wave / 2), 2, 1)
    issuing = g.decoding * smooth_max(r.decoding * warps, r.decoding_alone)
    multiplying = np.maximum(tensor, one_warpgroup)
    busy = smooth_max(multiplying, issuing, sharpness=r.sharpness_of_decoding)
    limits = busy, into_sm, out_of_l2, r.latency / g.stages
    sharing = np.where(g.overlaps, r.sharing_b_in_pingpong, r.sharing_b) * g.shares_b
    step = smooth_max(*limits, g.by_threads, sharpness=r.sharpness_of_step)
    return step + sharing + r.scale * g.scales


def _dram(g: Geometry, r: Rates, ctas: Any) -> Any:
    """The cycles of so many CTAs' traffic. DRAM needs enough in flight to reach its rate."""
    in_flight = ctas * np.minimum(g.stages, g.steps) * g.l2_lines
    moved = ctas * (g.dram_bytes / g.ctas + r.stored_to_dram * g.stored_bytes)
    streaming = r.dram_byte * (1 + r.lines_in_flight / in_flight) * moved
    return streaming + r.tensor_beside_dram * g.steps * g.tensor_cycles


def _epilogue(g: Geometry, r: Rates) -> Any:
    exchange = np.where(g.transposed, r.exchange + r.transposed * g.transposed, 0)
    remote = g.transposed * (g.split_k - 1) / g.split_k
    adding = np.where(g.split_k > 1, r.split_cta * g.split_k + r.split_sum * remote, 0)
    return r.tile + exchange + adding + r.instruction * g.epilogue_work + r.wait * g.epilogue_waits


def _launch(g: Geometry, r: Rates, sm_count: int) -> Any:
    """A kernel starts early only on SMs where the one before it leaves room."""
    crowded = np.where(g.ctas > sm_count, r.launch_of_crowded_sm, 0)
    late = np.where(g.shares_sm, crowded, r.launch_of_full_sm)
    return r.launch + r.launch_of_cluster * g.multicast + late


def _at_power_limit(g: Geometry, r: Rates, busy: Any, sm_count: int) -> Any:
    """A long launch runs at the power limit, where time follows the work done by all SMs."""
    power = np.where(g.transposed, r.power_in_swap, r.power)
    power = np.where(g.overlaps, r.power_in_pingpong, power)
    loading = r.power_of_l2_line * _drift(g, r) * g.l2_lines
    energy = (power * g.tensor_cycles + loading) * g.steps * g.ctas
    share = busy / (busy + r.onset_of_power_limit)
    return smooth_max(busy, share * energy / sm_count, sharpness=r.sharpness_of_power)


def cycles(g: Geometry, r: Rates, sm_count: int) -> Any:
    full_waves = np.ceil(g.ctas / g.wave) - 1
    in_last = g.ctas - full_waves * g.wave
    epilogue, storing = _epilogue(g, r), r.stored_byte * g.stored_bytes / sm_count
    full, last = (g.steps * _step(g, r, ctas, sm_count) for ctas in (g.wave, in_last))

    # CTAs that split K are not persistent, so each wave of them starts anew.
    between = epilogue + storing * g.wave + np.where(g.split_k > 1, r.launch_of_later_wave, 0)
    between = np.where(g.shares_sm, r.beside_other_cta, 1) * between
    full = np.where(g.overlaps, smooth_max(full, epilogue), full + between)
    full = smooth_max(full, _dram(g, r, g.wave), sharpness=r.sharpness_of_dram)
    last = smooth_max(last, _dram(g, r, in_last), sharpness=r.sharpness_of_dram)

    # CTAs that miss the L2 on the same lines at the same time wait for each other.
    reread = r.reread_byte * (g.reread_bytes - r.paired_reread * g.paired_bytes)
    busy = (full_waves * full + last) * _scatter(g, r) + reread / (full_waves + 1) ** r.later_waves
    # On idle SMs the next kernel starts early, and prefetches during this one's epilogue.
    early = np.clip(sm_count / g.ctas - 1, 0, 1)
    tail = epilogue + storing * in_last - early * r.hidden_in_tail * r.instruction * g.epilogue_work
    return _launch(g, r, sm_count) + _at_power_limit(g, r, busy, sm_count) + tail
